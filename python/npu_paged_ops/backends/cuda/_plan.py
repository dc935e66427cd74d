"""The launches that serve a call. Every kernel is `kernel(t, s, n, C, *tensor_maps)`:

    t   pointers, by tensor name; None for a tensor that the call lacks
    s   each tensor's strides in elements, by the same names; 0 for an axis of size 1, so that it broadcasts
    n   numbers, by name: int32, `Int64` or float32
    C   a frozen dataclass of compile-time constants

A kernel is specialised only on dtypes, C, the strides of caches and the alignment of data rows.
"""

import ctypes
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.backends.cuda import _driver, _gpu, _triton
from npu_paged_ops.backends.cuda._triton import Pointer, record

_ELEMENT_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint32: "u32",
}


class Int64(int):
    """A number that a kernel gets in 64 bits."""


_NUMBER_TYPES = {int: "i32", Int64: "i64", float: "fp32"}


class SharedMemoryExceeded(RuntimeError):
    """A kernel, as compiled, needs more shared memory than its GPU has."""


class _Step(NamedTuple):
    kernel: Any  # compiled, unless interpreting
    programs: int
    constants: Any


class _DirectStep(NamedTuple):
    launch: _driver.Launch
    maps: list[tuple[int, int, _driver.Boxes]]  # (parameter, tensor, boxes)


def same_names(*names: str) -> dict[str, str | None]:
    return {name: name for name in names}


def is_aligned(x: Tensor) -> bool:
    """Whether rows can be moved in 16 bytes. The token stride counts even for one token, as it will for more."""
    strides = [stride for size, stride in zip(x.shape[1:-1], x.stride()[1:-1], strict=True) if size > 1]
    return x.data_ptr() % 16 == 0 and all(n * x.itemsize % 16 == 0 for n in (*strides, x.stride(0), x.shape[-1]))


class Plan:
    """Serves every call of one signature.

    `data` and `others` map the kernels' tensor names to fields of `call`, or to None. Data has a dense last axis, whose
    stride is left out, and a row size that no batch changes. The scratch, `t.scratch`, is new for each call.
    """

    def __init__(self, call: Any, data: Mapping[str, str | None], others: Mapping[str, str | None]) -> None:
        self.device: torch.device = call[0].device
        self.gpu = _gpu.describe(self.device)
        self.scratch_floats = 0
        self.steps: list[_Step] = []
        self._direct: list[_DirectStep] = []
        self._index = self.device.index

        given = [field for field, x in call._asdict().items() if isinstance(x, Tensor)]
        self._tensors: dict[str, int] = {}  # the place among the tensors that the operator is given
        self._run_time_strides: list[int] = []
        pointers: dict[str, Pointer | None] = {}
        strides: dict[str, tuple[int, ...] | None] = {}
        for name, field in {**data, **others}.items():
            if field is not None and field in given:
                self._tensors[name] = given.index(field)
                pointer, steps = pointers[name], strides[name] = self._describe(getattr(call, field), name in data)
                self._run_time_strides += steps if None in pointer.strides else ()
            else:
                pointers[name] = strides[name] = None
        self._pointers, self._strides = record({**pointers, "scratch": Pointer("fp32", (), 4)}), record(strides)

        self._addresses = (ctypes.c_uint64 * (len(given) + 1))()  # of one call's tensors, and its scratch
        self._pack = struct.Struct(f"{len(given) + 1}Q").pack_into
        self._lock = threading.Lock()

    def _describe(self, x: Tensor, is_data: bool) -> tuple[Pointer, tuple[int, ...]]:
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)) or (0,)
        element = "u8" if x.dtype == torch.float8_e4m3fn and not self.gpu.float8 else _ELEMENT_TYPES[x.dtype]
        if not is_data:
            return Pointer(element, (None,) * len(strides), 0), strides
        constant = strides[:-1] if x.dim() == 4 else (None,) * (x.dim() - 1)
        return Pointer(element, constant, 16 // x.itemsize if is_aligned(x) else 0), strides[:-1]

    def set_numbers(self, **numbers: float) -> None:
        """Gives the kernels their `n`. It comes before any is added."""
        for name, number in numbers.items():
            if type(number) is int and number >= 1 << 31:
                raise ValueError(f"the Triton kernels take fewer than 2^31 {name}, got {number}")
        self._numbers = record(numbers)
        self._number_types = type(self._numbers)(*[_NUMBER_TYPES[type(x)] for x in self._numbers])

        # 8 bytes each, after the strides. A narrower parameter is read from the low ones.
        words = [int.from_bytes(ctypes.c_float(x), "little") if type(x) is float else x for x in self._numbers]
        words = [*self._run_time_strides, *words, 0]
        self._scalars = ctypes.create_string_buffer(struct.pack(f"{len(words)}q", *words))
        first_address, first_scalar = ctypes.addressof(self._addresses), ctypes.addressof(self._scalars)
        self._parameters = [first_address + 8 * i for i in (*self._tensors.values(), len(self._addresses) - 1)]
        self._parameters += range(first_scalar, first_scalar + 8 * len(words), 8)
        self._zero = self._parameters.pop()

    def add(
        self, kernel: Any, programs: int, constants: Any, warps: int, registers: int | None = None,
        maps: Sequence[tuple[str, _driver.Boxes]] = (), may_stream: bool = False,
    ) -> None:  # fmt: skip
        """Compiles the kernel even if it has no programs, so that a later batch finds it ready.

        With `may_stream`, the last number says whether the kernel reads each byte of the caches only once.
        """
        if programs >= 1 << 31:
            raise ValueError(f"the Triton kernels take fewer than 2^31 tiles of work, got {programs}")
        if not _gpu.INTERPRETING:
            map_types = tuple([(getattr(self._pointers, name).element, boxes.box) for name, boxes in maps])
            flag = len(self._parameters) - 1 if may_stream else None
            signature = _triton.Signature(self._pointers, self._number_types, constants, map_types, flag)
            kernel = _triton.compile_kernel(kernel, signature, warps, registers, self.gpu, self.device)
            if (needed := _triton.shared_bytes(kernel)) > self.gpu.shared_bytes:
                raise SharedMemoryExceeded(
                    f"{kernel.name} needs {needed} bytes of shared memory, and this GPU has {self.gpu.shared_bytes}"
                )
            if self.device.type == "cuda" and (binary := _triton.load(kernel, self.device)) and programs:
                parameters, slots = _triton.parameters(signature, self._parameters, self._zero)
                launch = _driver.Launch(*binary, programs, self.gpu.dependent_launch, parameters)
                placed = [(slot, self._tensors[name], boxes) for slot, (name, boxes) in zip(slots, maps, strict=True)]
                self._direct.append(_DirectStep(launch, placed))
        if programs:
            self.steps.append(_Step(kernel, programs, constants))

    def run(self, args: tuple[Any, ...], addresses: list[int]) -> None:
        if not self._direct:
            return self._run_through_triton(args)
        index = self._index
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self.run(args, addresses)
        if not _driver.thread.has_context:
            _driver.bind_context(index)
        stream = torch._C._cuda_getCurrentRawStream(index)
        scratch = self.scratch_floats and torch._C._cuda_cudaCachingAllocator_raw_alloc(4 * self.scratch_floats, stream)
        try:
            with self._lock:
                self._pack(self._addresses, 0, *addresses, scratch)
                for launch, maps in self._direct:
                    if maps:
                        held = [_driver.tensor_map(addresses[tensor], boxes) for _, tensor, boxes in maps]
                        for (parameter, _, _), (address, _) in zip(maps, held, strict=True):
                            launch.parameters[parameter] = address
                    launch.start(stream)
        finally:
            if scratch:  # the allocator reuses it only for later work on this stream
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)

    def _run_through_triton(self, args: tuple[Any, ...]) -> None:
        """In the interpreter, and on a release of Triton that we do not know."""
        scratch = torch.empty(self.scratch_floats, dtype=torch.float32, device=self.device)
        if _gpu.INTERPRETING:
            scratch.fill_(torch.nan)  # so that reading what no program wrote shows
        given = [x for x in args if isinstance(x, Tensor)]
        named = {name: given[i] for name, i in self._tensors.items()} | {"scratch": scratch}
        tensors = record({name: named.get(name) for name in self._pointers._fields})
        with torch.cuda.device_of(scratch):
            for kernel, programs, constants in self.steps:
                kernel[programs, 1, 1](tensors, self._strides, self._numbers, constants)
