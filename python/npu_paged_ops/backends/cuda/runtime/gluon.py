"""What Gluon has renamed or changed between the releases that we support."""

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


@gluon.jit
def reinterpret(
    memory: gl.shared_memory_descriptor, dtype: gl.constexpr, shape: gl.constexpr, layout: gl.constexpr
) -> gl.shared_memory_descriptor:
    return (
        memory.reinterpret(dtype, shape, layout) if _PUBLIC_REINTERPRET else memory._reinterpret(dtype, shape, layout)
    )
