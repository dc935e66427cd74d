"""Starts a plan's kernels. A warm call packs its addresses into one buffer, and hands that to the driver."""

import array
import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops._limits import is_cache
from npu_paged_ops.ops._signatures import Family, Geometry, Runner, Schema

from . import compiler, driver, gpu
from .compiler import record
from .plan import Plan, Work

MAX_SCRATCH_FLOATS = 1 << 28  # 1 GiB, of a plan that may be served in slices
_MAX_OPTIONS = 1024  # sets of values whose floats a launcher remembers


class _Step(NamedTuple):
    launch: driver.Launch
    maps: list[tuple[int, int, int, driver.Boxes]]  # (parameter, tensor, its first axis among all sizes, boxes)

    def remapped(self, tensors: tuple[Tensor, ...]) -> "_Step":
        return self._replace(maps=[(p, i, axis, boxes.of(tensors[i], boxes.box)) for p, i, axis, boxes in self.maps])


class _Sized(NamedTuple):
    work: Work
    sizes: list[int]
    strides: list[int]  # the run-time ones
    words: list[bytes]  # each round's run-time strides and integers, 8 bytes each; a narrower one is the low bytes
    steps: list[tuple[int, _Step]]  # those that have programs


def prepare(function: Callable[[Any, gpu.Gpu], Plan], call: Any, schema: Schema) -> Family:
    launcher = Launcher(function(call, gpu.describe(call[0].device)), call, schema)
    return launcher.sliced_runner if launcher.plan.in_slices else launcher.runner


class Launcher:
    def __init__(self, plan: Plan, call: Any, schema: Schema) -> None:
        self.plan, self._schema, self._device, self._index = plan, schema, call[0].device, call[0].device.index
        given = schema.tensors(call)
        *starts, end = itertools.accumulate([x.dim() for x in given.values()], initial=0)
        self._tensors: dict[str, int] = {}  # the place among the tensors that the operator is given
        self._axes = []  # of the run-time strides, among those of all tensors; `end` stands for a stride of 0
        owners = []  # of those strides
        for name, pointer in zip(plan.pointers._fields[:-1], plan.pointers, strict=False):
            if pointer:
                owners += [name] * pointer.strides.count(None)
                place = self._tensors[name] = list(given).index(argument := plan.arguments.get(name, name))
                first = starts[place] if given[argument].dim() else end
                self._axes += [first + axis for axis, stride in enumerate(pointer.strides) if stride is None]

        # One buffer holds every parameter: the addresses, the scratch's, a signature's words, a zero, and the floats.
        words, floats = len(self._axes) + len(plan.work(call).integers), len(plan.floats(call))
        self._has_floats = bool(floats)
        self._float_bytes: dict[tuple[Any, ...], bytes] = {}  # by options, which may differ from layer to layer
        layout = struct.Struct(f"{len(given) + 1}Q{8 * words}s8x{4 * floats}s")
        self._buffer, self._lock = ctypes.create_string_buffer(layout.size), threading.Lock()
        self._pack, self._pack_words = layout.pack_into, struct.Struct(f"{words}q").pack
        *slots, zero = (ctypes.addressof(self._buffer) + 8 * i for i in range(len(given) + words + 2))
        parameters = [slots[place] for place in self._tensors.values()] + slots[len(given) :]
        parameters += [zero + 8 + 4 * i for i in range(floats)]
        owners = [*self._tensors, "scratch", *owners]  # of all parameters but the numbers

        self._steps: list[_Step] = []
        # Only a cache's strides are the same throughout a family.
        self._remaps = any(not is_cache(name) for kernel in plan.kernels for name, _ in kernel.maps)
        for kernel, signature, compiled in zip(plan.kernels, plan.signatures, plan.compiled, strict=False):
            if self._device.type == "cuda" and (binary := compiler.load(compiled, self._device)):
                used = [x for x, name in itertools.zip_longest(parameters, owners) if not name or kernel.uses(name)]
                addresses, map_slots = compiler.parameters(signature, used, zero)
                places = [(self._tensors[name], boxes) for name, boxes in kernel.maps]
                maps = [(slot, i, starts[i], boxes) for slot, (i, boxes) in zip(map_slots, places, strict=True)]
                self._steps.append(_Step(driver.Launch(binary, plan.gpu.dependent_launch, addresses), maps))

    def sliced_runner(self, args: tuple[Any, ...], geometry: Geometry) -> Runner:
        """A slice is of its batch's family, and at least as well aligned."""
        call = self._schema.parse(*args)
        if (floats := self.plan.work(call).scratch_floats) <= MAX_SCRATCH_FLOATS:
            return self.runner(args, geometry)
        batch, by_sequence = len(args[0]), self._schema.axes(call).firsts[0]
        size = max(batch * MAX_SCRATCH_FLOATS // floats, 1)

        def run(args: tuple[Any, ...], addresses: list[int]) -> None:
            for start in range(0, batch, size):
                part = tuple(
                    x[start : start + size] if name in by_sequence and x is not None else x
                    for name, x in zip(self._schema.names, args, strict=True)
                )
                tensors = tuple(x for x in part if isinstance(x, Tensor))
                self.runner(part, Geometry.of(tensors))(part, [x.data_ptr() for x in tensors])

        return run

    def runner(self, args: tuple[Any, ...], geometry: Geometry) -> Runner:
        work = self.plan.work(self._schema.parse(*args))
        if max(*work.integers.values(), *work.programs, 0) >= 1 << 31:
            for name, number in (*work.integers.items(), ("tiles of work", max(work.programs, default=0))):
                if type(number) is int and number >= 1 << 31:
                    raise ValueError(f"the Triton kernels take fewer than 2^31 {name}, got {number}")
        sizes, all_strides = [*geometry.sizes, 0], geometry.strides
        strides = [all_strides[axis] if sizes[axis] > 1 else 0 for axis in self._axes]
        steps = [step for step in zip(work.programs, self._steps, strict=False) if step[0]]
        if self._remaps:
            steps = [(programs, step.remapped(geometry.tensors)) for programs, step in steps]
        words = [self._pack_words(*strides, *integers.values()) for integers in work.by_round()]
        return functools.partial(self.run, _Sized(work, sizes, strides, words, steps))

    def run(self, sized: _Sized, args: tuple[Any, ...], addresses: list[int]) -> None:
        work, sizes, _, rounds, steps = sized
        if not steps:
            return self._run_through_triton(sized, args)
        index = self._index
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self.run(sized, args, addresses)
        if not driver.thread.has_context:
            driver.bind_context(index)
        floats = b""
        if self._has_floats:
            floats = self._float_bytes.get(args[self._schema.first_option :]) or self._pack_floats(args)
        stream = torch._C._cuda_getCurrentRawStream(index)
        scratch = work.scratch_floats and torch._C._cuda_cudaCachingAllocator_raw_alloc(4 * work.scratch_floats, stream)
        try:
            with self._lock:
                for words in rounds:
                    self._pack(self._buffer, 0, *addresses, scratch, words, floats)
                    for programs, (launch, maps) in steps:
                        if maps:
                            held = [driver.tensor_map(addresses[i], sizes[axis], boxes) for _, i, axis, boxes in maps]
                            for (parameter, _, _, _), (address, _) in zip(maps, held, strict=True):
                                launch.parameters[parameter] = address
                        launch.start(programs, stream)
        finally:
            if scratch:  # the allocator reuses it only for later work on this stream
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)

    def _pack_floats(self, args: tuple[Any, ...]) -> bytes:
        if len(self._float_bytes) >= _MAX_OPTIONS:
            self._float_bytes.clear()
        floats = array.array("f", self.plan.floats(self._schema.parse(*args)).values()).tobytes()
        self._float_bytes[args[self._schema.first_option :]] = floats
        return floats

    def _run_through_triton(self, sized: _Sized, args: tuple[Any, ...]) -> None:
        """In the interpreter, and on a release of Triton that we do not know."""
        scratch = torch.empty(sized.work.scratch_floats, dtype=torch.float32, device=self._device)
        if gpu.INTERPRETING:
            scratch.fill_(torch.nan)  # so that reading what no program wrote shows
        given, run_time = [x for x in args if isinstance(x, Tensor)], iter(sized.strides)
        tensors, strides = {}, {}
        for name, pointer in zip(self.plan.pointers._fields[:-1], self.plan.pointers, strict=False):
            tensors[name] = pointer and given[self._tensors[name]]
            strides[name] = pointer and tuple([next(run_time) if n is None else n for n in pointer.strides])
        floats = self.plan.floats(self._schema.parse(*args))
        steps = enumerate(zip(self.plan.kernels, sized.work.programs, strict=True))
        with torch.cuda.device_of(scratch):
            for integers, (i, (kernel, programs)) in itertools.product(sized.work.by_round(), steps):
                numbers = record(integers | floats)
                if programs:
                    launch = (kernel.function if gpu.INTERPRETING else self.plan.compiled[i])[programs, 1, 1]
                    t, s = ({k: x if kernel.uses(k) else None for k, x in xs.items()} for xs in (tensors, strides))
                    launch(record(t | {"scratch": scratch}), record(s), numbers, kernel.constants)
