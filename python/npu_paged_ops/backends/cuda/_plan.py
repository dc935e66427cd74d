"""Compiles and launches kernels. Everything that relies on Triton's internals is here.

Every kernel is `kernel(t, s, n, C)`:

    t   pointers, by tensor name; None for a tensor that the call lacks
    s   each tensor's strides in elements, by the same names; 0 for an axis of size 1, so that it broadcasts
    n   numbers, by name: int32, `Int64` or float32
    C   a frozen dataclass of compile-time constants

Triton's JIT wrapper is not used. It costs 15 us a launch, and it recompiles when a size or an address happens to be a
multiple of 16. Here a kernel is specialised only on dtypes, C, the strides of caches and the alignment of data rows.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from npu_paged_ops.backends.cuda import _gpu

_KNOWN_RELEASES = ("3.6", "3.7", "3.8", "3.9")  # whose `CompiledKernel.run` we call directly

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


class SharedMemoryExceeded(RuntimeError):
    """A kernel, as compiled, needs more shared memory than its GPU has."""


class _Pointer(NamedTuple):
    """All that compiled code knows about a tensor."""

    element: str
    strides: tuple[int | None, ...]  # None: passed at run time
    multiple: int  # the address and every stride are multiples of this many elements, 16 bytes; or 0


class _Launch(NamedTuple):
    kernel: Any
    programs: int
    numbers: tuple[Any, ...]
    constants: Any


@functools.cache
def _record(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Record", fields)


def _named(items: Mapping[str, Any]) -> Any:
    return _record(tuple(items))(*items.values())


class Plan:
    """The launches that serve every call of one signature. Calling it with the operator's arguments runs them.

    `data` and `others` map the kernels' tensor names to fields of `call`, or to None. Data has a dense last axis, whose
    stride is left out, and a row size that no batch changes. The scratch, `t.scratch`, is new for each call.
    """

    def __init__(self, call: Any, data: Mapping[str, str | None], others: Mapping[str, str | None]) -> None:
        self.device: torch.device = call[0].device
        self.gpu = _gpu.describe(self.device)
        self.scratch_floats = 0
        self._launches: list[_Launch] = []
        self._indices: list[int | None] = []
        pointers: dict[str, _Pointer | None] = {}
        strides: dict[str, tuple[int, ...] | None] = {}
        for name, field in {**data, **others}.items():
            x = None if field is None else getattr(call, field)
            self._indices.append(None if x is None else call._fields.index(field))
            pointers[name], strides[name] = (None, None) if x is None else self._describe(x, name in data)
        self._pointers = _named({**pointers, "scratch": _Pointer("fp32", (), 4)})
        self._strides = _named(strides)

    def _describe(self, x: Tensor, is_data: bool) -> tuple[_Pointer, tuple[int, ...]]:
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)) or (0,)
        element = "u8" if x.dtype == torch.float8_e4m3fn and not self.gpu.float8 else _ELEMENT_TYPES[x.dtype]
        if not is_data:
            return _Pointer(element, (None,) * len(strides), 0), strides
        strides, multiple = strides[:-1], 16 // x.itemsize
        # The row size and the token stride count even for a single token, because they decide it for later batches.
        aligned = x.data_ptr() % 16 == 0 and all(n % multiple == 0 for n in (*strides, x.stride(0), x.shape[-1]))
        constant = strides if x.dim() == 4 else (None,) * len(strides)
        return _Pointer(element, constant, multiple if aligned else 0), strides

    def add(self, kernel: Any, programs: int, numbers: Mapping[str, float], constants: Any, warps: int) -> None:
        """Compiles the kernel even if it has no programs, so that a later batch finds it ready."""
        for name, number in {**numbers, "programs": programs}.items():
            if type(number) is int and number >= 1 << 31:
                raise ValueError(f"the Triton kernels take fewer than 2^31 {name}, got {number}")
        if not _gpu.INTERPRETING:
            types = _named({name: {int: "i32", Int64: "i64", float: "fp32"}[type(x)] for name, x in numbers.items()})
            compiled = _compile(kernel, self._pointers, types, constants, warps, self.gpu, self.device)
            if compiled.metadata.shared > self.gpu.shared_bytes:
                raise SharedMemoryExceeded(
                    f"{compiled.name} needs {compiled.metadata.shared} bytes of shared memory, "
                    f"and this GPU has {self.gpu.shared_bytes}"
                )
            kernel = _load(compiled, self.device) if self.device.type == "cuda" else compiled
        if programs:
            self._launches.append(_Launch(kernel, programs, _named(numbers), constants))

    def __call__(self, args: tuple[Any, ...]) -> None:
        if _gpu.INTERPRETING:
            return self._interpret(args)
        index = self.device.index
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self(args)
        scratch = self._new_scratch() if self.scratch_floats else None
        pointers = (
            *[None if i is None else args[i].data_ptr() for i in self._indices],
            0 if scratch is None else scratch.data_ptr(),
        )
        stream = torch._C._cuda_getCurrentRawStream(index)
        for launch, programs, numbers, constants in self._launches:
            launch(programs, stream, pointers, self._strides, numbers, constants)

    def _new_scratch(self) -> Tensor:
        return torch.empty(self.scratch_floats, dtype=torch.float32, device=self.device)

    def _interpret(self, args: tuple[Any, ...]) -> None:
        scratch = self._new_scratch().fill_(torch.nan)  # so that reading what no program wrote shows
        tensors = type(self._pointers)(*[None if i is None else args[i] for i in self._indices], scratch)
        for kernel, programs, numbers, constants in self._launches:
            kernel[(programs,)](tensors, self._strides, numbers, constants)


def same_names(*names: str) -> dict[str, str | None]:
    return {name: name for name in names}


def _as_constexprs(x: Any) -> Any:
    """The compiler takes a field as a shape or as an argument only if it is wrapped."""
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        x = dataclasses.replace(x, **{name: _as_constexprs(value) for name, value in vars(x).items()})
    return tuple(map(_as_constexprs, x)) if isinstance(x, tuple) else tl.constexpr(x)


@functools.cache
def _compile(
    kernel: Any, pointers: Any, numbers: Any, constants: Any, warps: int, gpu: _gpu.Gpu, device: torch.device
) -> Any:
    """One for each device, since a compiled kernel keeps the handle of the device that loaded it."""
    t: list[str] = []
    s: list[Any] = []
    fixed: dict[tuple[int, ...], Any] = {(3,): _as_constexprs(constants).value}
    hints: dict[tuple[int, ...], Any] = {}
    for i, pointer in enumerate(pointers):
        if pointer is None:
            t.append("constexpr")
            s.append("constexpr")
            fixed[0, i] = fixed[1, i] = None
            continue
        t.append(f"*{pointer.element}")
        s.append(tuple("i64" if stride is None else "constexpr" for stride in pointer.strides))
        if pointer.multiple:
            hints[0, i] = [["tt.divisibility", 16]]
        for axis, stride in enumerate(pointer.strides):
            if stride is not None:
                fixed[1, i, axis] = stride
            elif pointer.multiple:
                hints[1, i, axis] = [["tt.divisibility", pointer.multiple]]
    names = pointers._fields
    signature = {"t": _record(names)(*t), "s": _record(names[:-1])(*s[:-1]), "n": numbers, "C": "constexpr"}
    # Loops ask for their own stages. Newer releases fuse multiply and add only on request.
    options = {"num_warps": warps, "num_stages": 1, "launch_pdl": gpu.dependent_launch, "enable_fp_fusion": True}
    return triton.compile(ASTSource(kernel, signature, fixed, hints), GPUTarget("cuda", gpu.capability, 32), options)


@functools.cache
def _load(compiled: Any, device: torch.device) -> Callable[..., None]:
    """Loads the kernel on its device. Returns `launch(programs, stream, t, s, n, C)`."""
    with torch.cuda.device(device):
        compiled[1, 1, 1]

    def public(programs: int, stream: int, *args: Any) -> None:
        compiled[programs, 1, 1](*args, stream=stream)

    if ".".join(triton.__version__.split(".")[:2]) not in _KNOWN_RELEASES:
        return public
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def direct(programs: int, stream: int, t: Any, s: Any, n: Any, constants: Any) -> None:
        run(programs, 1, 1, stream, function, metadata, None, None, None, t, s, n, constants)

    return direct
