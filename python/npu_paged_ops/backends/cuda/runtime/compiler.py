"""Compiles and loads kernels. Everything that relies on Triton's internals is here, or in `l2_hints`.

Triton's JIT wrapper is not used. It costs 15 us a launch, and it recompiles when a size or an address happens to be a
multiple of 16. Here a kernel is specialised on its `Signature` alone.
"""

import collections
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from . import l2_hints
from .gpu import Gpu

RELEASE = ".".join(triton.__version__.split(".")[:2])
# Gluon kernels, rewritten PTX and `parameters` lean on what any release may change, so each is checked first.
RELEASES = ("3.6", "3.7", "3.8", "3.9")
_HASHING = threading.Lock()


class KernelTooLarge(RuntimeError):
    """A kernel, as compiled, needs more shared or tensor memory than its GPU has."""


class Pointer(NamedTuple):
    """All that compiled code knows about a tensor."""

    element: str
    strides: tuple[int | None, ...]  # None: passed at run time
    alignment: int  # the address and every stride are multiples of this many bytes; or 0


class Signature(NamedTuple):
    """Its names are in pairs, not in records: two records are equal whatever their fields are called."""

    pointers: tuple[tuple[str, Pointer | None], ...]  # the last is the scratch
    numbers: tuple[tuple[str, str], ...]  # each one's type
    constants: Any
    maps: tuple[tuple[str, tuple[int, ...]], ...]  # the element type and the box of each tensor map
    streaming_flag: int | None  # the parameter that says whether its asynchronous copies read each byte once


class Binary(NamedTuple):
    function: int
    threads: int
    shared_bytes: int


def _once(function: Callable[..., Any]) -> Any:
    """`functools.cache`, where a thread waits for another only if that one is working on the same arguments."""
    cached, locks = functools.cache(function), collections.defaultdict[Any, threading.Lock](threading.Lock)

    def call(*args: Any) -> Any:
        with locks[args]:
            return cached(*args)

    vars(call)["cache_clear"] = cached.cache_clear
    return call


@functools.cache
def _record_type(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Record", fields)


def record(items: Mapping[str, Any]) -> Any:
    """What a kernel can read by name."""
    return _record_type(tuple(items))(*items.values())


def _as_constexprs(x: Any) -> Any:
    """The compiler takes a field as a shape or as an argument only if it is wrapped."""
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        x = dataclasses.replace(x, **{name: _as_constexprs(value) for name, value in vars(x).items()})
    return tuple(map(_as_constexprs, x)) if isinstance(x, tuple) else tl.constexpr(x)


def _source(kernel: Any, signature: Signature) -> Any:
    t: dict[str, str] = {}
    s: dict[str, Any] = {}
    fixed: dict[tuple[int, ...], Any] = {(3,): _as_constexprs(signature.constants).value}
    hints: dict[tuple[int, ...], Any] = {}
    for i, (name, pointer) in enumerate(signature.pointers):
        if pointer is None:
            t[name] = s[name] = "constexpr"
            fixed[0, i] = fixed[1, i] = None
            continue
        t[name] = f"*{pointer.element}"
        if pointer.strides:
            s[name] = tuple("i64" if stride is None else "constexpr" for stride in pointer.strides)
        if pointer.alignment:
            hints[0, i] = [["tt.divisibility", pointer.alignment]]
        for axis, stride in enumerate(pointer.strides):
            if stride is not None:
                fixed[1, i, axis] = stride
            elif pointer.alignment:
                elements = 8 * pointer.alignment // tl.str_to_ty(pointer.element, None).primitive_bitwidth
                hints[1, i, axis] = [["tt.divisibility", elements]]
    arguments = {"t": record(t), "s": record(s), "n": record(dict(signature.numbers)), "C": "constexpr"}
    if not kernel.is_gluon():
        return ASTSource(kernel, arguments, fixed, hints)

    from triton.experimental.gluon._runtime import GluonASTSource

    from .gluon import swizzled

    for i in range(4 + len(signature.maps), len(kernel.arg_names)):  # a kernel may do without its maps
        arguments[kernel.arg_names[i]], fixed[i,] = "constexpr", None
    for name, (element, box) in zip(kernel.arg_names[4:], signature.maps, strict=False):
        arguments[name] = f"tensordesc<{element}{list(box)},{swizzled(tl.dtype(element), box[-1], len(box))!r}>"
    return GluonASTSource(kernel, arguments, fixed, hints)


def _hash_callees_first(function: Any) -> str:
    """Triton's hash of a function depends on which of its callees were hashed before. In any other order, a process
    whose calls came in a different sequence would miss the disk cache."""
    if function.hash is not None:
        return function.hash
    names, scope = function.fn.__code__.co_names, function.fn.__globals__
    found = [scope[name] for name in names if name in scope]
    found += [vars(module).get(name) for module in found if isinstance(module, types.ModuleType) for name in names]
    for callee in found:
        if isinstance(callee, triton.runtime.jit.JITCallable) and callee is not function:
            _hash_callees_first(callee)
    return function.cache_key


def compile_kernel(
    kernel: Any, signature: Signature, warps: int, registers: int | None, gpu: Gpu, device: torch.device
) -> Any:
    with _HASHING:
        _hash_callees_first(kernel)  # before a cache hashes it
    compiled = _compile(kernel, signature, warps, registers, gpu, device)
    for needed, most, what in (
        (compiled.metadata.shared, gpu.shared_bytes, "bytes of shared memory"),
        (compiled.metadata.tmem_size or 0, gpu.tensor_columns, "columns of tensor memory"),
    ):
        if needed > most:
            raise KernelTooLarge(f"{compiled.name} needs {needed} {what}, and this GPU has {most}")
    return compiled


@_once
def _compile(
    kernel: Any, signature: Signature, warps: int, registers: int | None, gpu: Gpu, device: torch.device
) -> Any:
    """One for each device, since a compiled kernel keeps the handle of the device that loaded it."""
    # Loops ask for their own stages. Newer releases fuse multiply and add only on request.
    options = {"num_warps": warps, "maxnreg": registers, "launch_pdl": gpu.dependent_launch}
    options |= {"num_stages": 1, "enable_fp_fusion": True}
    target = GPUTarget("cuda", gpu.capability, 32)
    compiled = triton.compile(_source(kernel, signature), target, options)
    if signature.streaming_flag is not None and gpu.capability == 90 and RELEASE in RELEASES and l2_hints.WANTED:
        l2_hints.add(compiled, signature.streaming_flag, target, options)
    return compiled


def is_instrumented() -> bool:
    """Triton's instrumentation adds parameters of its own."""
    return bool(triton.knobs.compilation.instrumentation_mode)


@_once
def load(compiled: Any, device: torch.device) -> Binary | None:
    """Loads the kernel on its device. None means that only Triton's public launch, `compiled[grid]`, may start it."""
    with torch.cuda.device(device):
        if RELEASE not in RELEASES or is_instrumented():
            compiled[1, 1, 1]
            return None
        # Triton 3.6's own way would first have a C compiler build a launcher for each kernel.
        shared, utilities = compiled.metadata.shared, triton.runtime.driver.active.utils
        _, function, *_ = utilities.load_binary(compiled.name, compiled.kernel, shared, device.index)
    return Binary(function, 32 * compiled.metadata.num_warps, shared)


def parameters(signature: Signature, leading: list[int], zero: int) -> tuple[list[int], list[int]]:
    """The addresses of all a kernel's parameters, and which of them are left for the tensor maps.

    `leading` has those of the pointers, the run-time strides and the numbers. A map is followed by a shape and strides
    that our kernels never read, and the last two parameters are scratch memory that they never ask for.
    """
    addresses, map_slots = list(leading), []
    for _, box in signature.maps:
        map_slots.append(len(addresses))
        addresses += [zero] * (1 + 2 * len(box))
    return [*addresses, zero, zero], map_slots
