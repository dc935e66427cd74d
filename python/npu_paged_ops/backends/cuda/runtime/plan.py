"""The kernels that serve a call. One is specialised only on dtypes, its constants, the strides of caches and the
alignment of data rows."""

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from npu_paged_ops.ops._limits import is_cache

from . import compiler, driver
from .compiler import Pointer, record
from .gpu import INTERPRETING, Gpu

LOG = logging.getLogger("npu_paged_ops")

_ELEMENT_TYPES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.bool: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint32: "u32",
}


class Int64(int):
    """A number that a kernel gets in 64 bits."""


_NUMBER_TYPES = {int: "i32", Int64: "i64", float: "fp32"}


class Kernel(NamedTuple):
    function: Any
    constants: Any
    warps: int
    registers: int | None = None  # the most for a thread
    maps: Sequence[tuple[str, driver.Boxes]] = ()  # by tensor name
    may_stream: bool = False  # the integer "streaming" says whether it reads each byte of the caches only once
    tensors: Collection[str] | None = None  # if it uses only these, plans that differ in the others share its code

    def uses(self, name: str) -> bool:
        return self.tensors is None or name in self.tensors or name == "scratch"


class Work(NamedTuple):
    """What a call's sizes decide."""

    integers: dict[str, int]
    programs: Sequence[int]  # of each kernel
    scratch_floats: int = 0
    rounds: int = 1  # of all the kernels, on one scratch. If there can be several, the integer "round" counts them

    def by_round(self) -> list[dict[str, int]]:
        return [self.integers, *(self.integers | {"round": i} for i in range(1, self.rounds))]


class Plan(NamedTuple):
    """Serves a family of calls (see `ops._signatures`).

    `work` is asked for each new signature, and `floats` for each new set of options. Both get caches in the
    caller's layout, and neither may hold on to a tensor.
    """

    gpu: Gpu
    pointers: Any  # a record of `Pointer` or None; the last is the scratch, which is new for each call
    kernels: Sequence[Kernel]
    signatures: list[compiler.Signature]
    compiled: list[Any]
    work: Callable[[Any], Work]
    floats: Callable[[Any], dict[str, float]]
    arguments: Mapping[str, str] = {}  # the operator's names, for the tensors that kernels know by another
    in_slices: bool = False  # the scratch grows with the batch, which may be cut between any two sequences


def alignment(x: Tensor) -> int:
    """The bytes, up to 16, that rows can be moved in. The token stride counts even for a single token."""
    strides = [stride for size, stride in zip(x.shape[1:-1], x.stride()[1:-1], strict=True) if size > 1]
    return math.gcd(16, x.data_ptr(), *(n * x.itemsize for n in (*strides, x.stride(0), x.shape[-1])))


def is_aligned(x: Tensor) -> bool:
    return alignment(x) == 16


def _describe(name: str, x: Tensor, is_data: bool, gpu: Gpu) -> Pointer:
    element = "u8" if x.dtype == torch.float8_e4m3fn and not gpu.float8 else _ELEMENT_TYPES[x.dtype]
    if not is_data:
        return Pointer(element, (None,) * max(x.dim(), 1), 0)
    if is_cache(name):
        strides = (x.stride(0), *(x.stride(axis) * (x.shape[axis] > 1) for axis in (1, 2)))
        return Pointer(element, strides, alignment(x))
    return Pointer(element, (None,) * (x.dim() - 1), 16 if is_aligned(x) else 0)


def _compile_ahead(*job: Any) -> None:
    with contextlib.suppress(Exception):  # `plan` asks for the same kernel, and raises it then
        compiler.compile_kernel(*job)


def plan(
    call: Any, gpu: Gpu, data: Sequence[str], kernels: Sequence[Kernel], work: Callable[[Any], Work],
    floats: Callable[[Any], dict[str, float]] = lambda call: {},
) -> Plan:  # fmt: skip
    """Compiles every kernel, side by side, even one that has no programs yet.

    Kernels get all the call's tensors. Those named in `data` have a dense last axis, whose stride is left out.
    """
    fields = [name for name, kind in type(call).__annotations__.items() if Tensor in (kind, *get_args(kind))]
    tensors = {name: getattr(call, name) for name in (*data, *fields)}
    described = {name: None if x is None else _describe(name, x, name in data, gpu) for name, x in tensors.items()}
    pointers = record({**described, "scratch": Pointer("fp32", (), 16)})
    integers = work(call).integers
    numbers = tuple((name, _NUMBER_TYPES[type(x)]) for name, x in (integers | floats(call)).items())
    signatures, jobs = [], []
    for kernel in () if INTERPRETING else kernels:
        maps = tuple([(getattr(pointers, name).element, boxes.box) for name, boxes in kernel.maps])
        used = tuple((name, x if kernel.uses(name) else None) for name, x in pointers._asdict().items())
        first_integer = sum(1 + x.strides.count(None) for _, x in used if x)  # among the kernel's parameters
        flag = first_integer + list(integers).index("streaming") if kernel.may_stream else None
        signatures.append(signature := compiler.Signature(used, numbers, kernel.constants, maps, flag))
        jobs.append((kernel.function, signature, kernel.warps, kernel.registers, gpu, call[0].device))
    # No pool: an executor refuses work once the main thread has ended, and multiprocessing's fixes the start method.
    for job in jobs[1:]:
        threading.Thread(target=_compile_ahead, args=job).start()
    compiled = [compiler.compile_kernel(*job) for job in jobs]
    LOG.info("served by %s", ", ".join(dict.fromkeys(kernel.function.__name__ for kernel in kernels)) or "no kernel")
    return Plan(gpu, pointers, kernels, signatures, compiled, work, floats)
