"""The launches that serve a call. Every kernel is `kernel(t, s, n, C, *tensor_maps)`:

    t   pointers, by tensor name; None for a tensor that the call lacks
    s   each tensor's strides in elements, by the same names; 0 for an axis of size 1, so that it broadcasts
    n   numbers, by name: float32, int32 or `Int64`
    C   a frozen dataclass of compile-time constants

A kernel is specialised only on dtypes, C, the strides of caches and the alignment of data rows.
"""

import array
import ctypes
import functools
import itertools
import logging
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.backends.cuda import _driver, _gpu, _triton
from npu_paged_ops.backends.cuda._triton import Pointer, record
from npu_paged_ops.ops._signatures import Geometry, Runner, Schema

LOG = logging.getLogger("npu_paged_ops")

_ELEMENT_TYPES = {
    torch.float64: "fp64",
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


_MAX_OPTIONS = 1024  # sets of values whose floats a plan remembers
_NUMBER_TYPES = {int: "i32", Int64: "i64", float: "fp32"}


class Kernel(NamedTuple):
    function: Any
    constants: Any
    warps: int
    registers: int | None = None  # the most for a thread
    maps: Sequence[tuple[str, _driver.Boxes]] = ()  # by tensor name
    may_stream: bool = False  # the last integer says whether it reads each byte of the caches only once


class Work(NamedTuple):
    """What a call's sizes decide."""

    integers: dict[str, int]
    programs: Sequence[int]  # of each kernel
    scratch_floats: int = 0


class _Step(NamedTuple):
    launch: _driver.Launch
    maps: list[tuple[int, int, int, _driver.Boxes]]  # (parameter, tensor, its first axis among all sizes, boxes)


class _Sized(NamedTuple):
    schema: Schema
    work: Work
    sizes: list[int]
    strides: list[int]  # the run-time ones
    words: bytes  # the run-time strides and the integers, 8 bytes each; a narrower parameter is read from the low ones
    steps: list[tuple[int, _Step]]  # those that have programs


def same_names(*names: str) -> dict[str, str | None]:
    return {name: name for name in names}


def is_aligned(x: Tensor) -> bool:
    """Whether rows can be moved in 16 bytes. The token stride counts even for one token, as it will for more."""
    strides = [stride for size, stride in zip(x.shape[1:-1], x.stride()[1:-1], strict=True) if size > 1]
    return x.data_ptr() % 16 == 0 and all(n * x.itemsize % 16 == 0 for n in (*strides, x.stride(0), x.shape[-1]))


def _describe(x: Tensor, is_data: bool, gpu: _gpu.Gpu) -> Pointer:
    element = "u8" if x.dtype == torch.float8_e4m3fn and not gpu.float8 else _ELEMENT_TYPES[x.dtype]
    if not is_data:
        return Pointer(element, (None,) * max(x.dim(), 1), 0)
    strides: tuple[int | None, ...] = (None,) * (x.dim() - 1)
    if x.dim() == 4:
        strides = (x.stride(0), *(x.stride(axis) * (x.shape[axis] > 1) for axis in (1, 2)))
    return Pointer(element, strides, 16 // x.itemsize if is_aligned(x) else 0)


class Plan:
    """Serves a family of calls (see `ops._signatures`). It compiles every kernel, even one that has no programs yet.

    `data` and `others` map the kernels' tensor names to fields of `call`, or to None. Data has a dense last axis, whose
    stride is left out. The scratch, `t.scratch`, is new for each call.

    `work` is asked for each new signature, and `floats` for each new set of options. Both get caches in the
    caller's layout, and neither may hold on to a tensor.
    """

    def __init__(
        self, call: Any, data: Mapping[str, str | None], others: Mapping[str, str | None], kernels: Sequence[Kernel],
        work: Callable[[Any], Work], floats: Callable[[Any], dict[str, float]] = lambda call: {},
    ) -> None:  # fmt: skip
        self._device: torch.device = call[0].device
        self._index, gpu = self._device.index, _gpu.describe(self._device)
        self.kernels, self.work, self._floats_of = kernels, work, floats

        given = {field: x for field, x in call._asdict().items() if isinstance(x, Tensor)}
        *starts, end = itertools.accumulate([x.dim() for x in given.values()], initial=0)
        self._tensors: dict[str, int] = {}  # the place among the tensors that the operator is given
        pointers: dict[str, Pointer | None] = dict.fromkeys([*data, *others])
        axes = []  # of the run-time strides, among those of all tensors; `end` stands for a stride of 0
        for name, field in {**data, **others}.items():
            if field in given:
                place = self._tensors[name] = list(given).index(field)
                pointer = pointers[name] = _describe(given[field], name in data, gpu)
                first = starts[place] if given[field].dim() else end
                axes += [first + axis for axis, stride in enumerate(pointer.strides) if stride is None]
        self._axes, self._pointers = axes, record({**pointers, "scratch": Pointer("fp32", (), 4)})

        # One buffer holds every parameter: the addresses, the scratch's, a signature's words, a zero, and the floats.
        first_floats, integers = floats(call), work(call).integers
        self._has_floats = bool(first_floats)
        self._float_bytes: dict[tuple[Any, ...], bytes] = {}  # by options, which may differ from layer to layer
        words = len(axes) + len(integers)
        layout = struct.Struct(f"{len(given) + 1}Q{8 * words}s8x{4 * len(first_floats)}s")
        self._buffer, self._lock = ctypes.create_string_buffer(layout.size), threading.Lock()
        self._pack, self._pack_words = layout.pack_into, struct.Struct(f"{words}q").pack
        *slots, zero = (ctypes.addressof(self._buffer) + 8 * i for i in range(len(given) + words + 2))
        parameters = [slots[place] for place in self._tensors.values()] + slots[len(given) :]
        streaming_flag = len(parameters) - 1
        parameters += [zero + 8 + 4 * i for i in range(len(first_floats))]
        number_types = record({name: _NUMBER_TYPES[type(x)] for name, x in (integers | first_floats).items()})

        self.compiled: list[Any] = []
        self._steps: list[_Step] = []
        for kernel in () if _gpu.INTERPRETING else kernels:
            map_types = tuple([(getattr(self._pointers, name).element, boxes.box) for name, boxes in kernel.maps])
            flag = streaming_flag if kernel.may_stream else None
            signature = _triton.Signature(self._pointers, number_types, kernel.constants, map_types, flag)
            compiled = _triton.compile_kernel(
                kernel.function, signature, kernel.warps, kernel.registers, gpu, self._device
            )
            self.compiled.append(compiled)
            if self._device.type == "cuda" and (binary := _triton.load(compiled, self._device)):
                addresses, map_slots = _triton.parameters(signature, parameters, zero)
                places = [(self._tensors[name], boxes) for name, boxes in kernel.maps]
                maps = [(slot, i, starts[i], boxes) for slot, (i, boxes) in zip(map_slots, places, strict=True)]
                self._steps.append(_Step(_driver.Launch(binary, gpu.dependent_launch, addresses), maps))
        LOG.info("served by %s", ", ".join(kernel.function.__name__ for kernel in kernels) or "no kernel")

    def runner(self, schema: Schema, args: tuple[Any, ...], geometry: Geometry) -> Runner:
        work = self.work(schema.parse(*args))
        if max(*work.integers.values(), *work.programs, 0) >= 1 << 31:
            for name, number in (*work.integers.items(), ("tiles of work", max(work.programs, default=0))):
                if type(number) is int and number >= 1 << 31:
                    raise ValueError(f"the Triton kernels take fewer than 2^31 {name}, got {number}")
        sizes, all_strides = [*geometry.sizes, 0], geometry.strides
        strides = [all_strides[axis] if sizes[axis] > 1 else 0 for axis in self._axes]
        steps = [step for step in zip(work.programs, self._steps, strict=False) if step[0]]
        words = self._pack_words(*strides, *work.integers.values())
        return functools.partial(self.run, _Sized(schema, work, sizes, strides, words, steps))

    def run(self, sized: _Sized, args: tuple[Any, ...], addresses: list[int]) -> None:
        schema, work, sizes, _, words, steps = sized
        if not steps:
            return self._run_through_triton(sized, args)
        index = self._index
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self.run(sized, args, addresses)
        if not _driver.thread.has_context:
            _driver.bind_context(index)
        floats = b""
        if self._has_floats:
            floats = self._float_bytes.get(args[schema.first_option :]) or self._pack_floats(schema, args)
        stream = torch._C._cuda_getCurrentRawStream(index)
        scratch = work.scratch_floats and torch._C._cuda_cudaCachingAllocator_raw_alloc(4 * work.scratch_floats, stream)
        try:
            with self._lock:
                self._pack(self._buffer, 0, *addresses, scratch, words, floats)
                for programs, (launch, maps) in steps:
                    if maps:
                        held = [_driver.tensor_map(addresses[i], sizes[axis], boxes) for _, i, axis, boxes in maps]
                        for (parameter, _, _, _), (address, _) in zip(maps, held, strict=True):
                            launch.parameters[parameter] = address
                    launch.start(programs, stream)
        finally:
            if scratch:  # the allocator reuses it only for later work on this stream
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)

    def _pack_floats(self, schema: Schema, args: tuple[Any, ...]) -> bytes:
        if len(self._float_bytes) >= _MAX_OPTIONS:
            self._float_bytes.clear()
        floats = array.array("f", self._floats_of(schema.parse(*args)).values()).tobytes()
        self._float_bytes[args[schema.first_option :]] = floats
        return floats

    def _run_through_triton(self, sized: _Sized, args: tuple[Any, ...]) -> None:
        """In the interpreter, and on a release of Triton that we do not know."""
        scratch = torch.empty(sized.work.scratch_floats, dtype=torch.float32, device=self._device)
        if _gpu.INTERPRETING:
            scratch.fill_(torch.nan)  # so that reading what no program wrote shows
        given, run_time = [x for x in args if isinstance(x, Tensor)], iter(sized.strides)
        tensors, strides = {}, {}
        for name, pointer in zip(self._pointers._fields[:-1], self._pointers, strict=False):
            tensors[name] = pointer and given[self._tensors[name]]
            strides[name] = pointer and tuple([next(run_time) if n is None else n for n in pointer.strides])
        numbers = record(sized.work.integers | self._floats_of(sized.schema.parse(*args)))
        with torch.cuda.device_of(scratch):
            for i, (kernel, programs) in enumerate(zip(self.kernels, sized.work.programs, strict=True)):
                if programs:
                    launch = (kernel.function if _gpu.INTERPRETING else self.compiled[i])[programs, 1, 1]
                    launch(record(tensors | {"scratch": scratch}), record(strides), numbers, kernel.constants)
