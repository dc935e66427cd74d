"""What Gluon has renamed or changed between the releases that we support, and the layout that TMA writes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from .compiler import RELEASE

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
box_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
gather_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

# From 3.8, Triton makes a role's warps meet before its one thread arrives at an mbarrier.
ARRIVAL_MEETS = gl.constexpr(RELEASE not in ("3.6", "3.7"))
PTXAS_13 = gl.constexpr(RELEASE not in ("3.6", "3.7", "3.8"))  # for sm_90; it allocates registers differently from 12

_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))
_SWIZZLE_BYTES = 128


@gluon.constexpr_function
def swizzled(dtype: gl.dtype, channels: int = _SWIZZLE_BYTES, rank: int = 2) -> gl.NVMMASharedLayout:
    """What wgmma reads: [channels / row_width][rows][row_width]. Rows of 16 bytes have no swizzle."""
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(channels * bits // 8, _SWIZZLE_BYTES) & -32, bits, rank)


@gluon.constexpr_function
def row_width(dtype: gl.dtype) -> int:
    return 8 * _SWIZZLE_BYTES // dtype.primitive_bitwidth


@gluon.jit
def reinterpret(
    memory: gl.shared_memory_descriptor, dtype: gl.constexpr, shape: gl.constexpr, layout: gl.constexpr
) -> gl.shared_memory_descriptor:
    return (
        memory.reinterpret(dtype, shape, layout) if _PUBLIC_REINTERPRET else memory._reinterpret(dtype, shape, layout)
    )
