"""Rings of buffers in shared memory, which join a program's roles. Item n lies in slot n % slots."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...runtime.gluon import ARRIVAL_MEETS, barrier, reinterpret, row_width, swizzled

WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    data: gl.shared_memory_descriptor  # one buffer a slot, or several `panels` of channels
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def new_buffers(dtype: gl.constexpr, shape: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, shape, swizzled(dtype, shape[2]))


@gluon.jit
def new_barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(barriers.index(i), arrivals)
    return barriers


@gluon.jit
def new_ring(
    data: gl.shared_memory_descriptor, slots: gl.constexpr, writers: gl.constexpr, readers: gl.constexpr
) -> Ring:
    return Ring(data, new_barriers(slots, writers), new_barriers(slots, readers))


@gluon.jit
def new_tile_ring(
    dtype: gl.constexpr, slots: gl.constexpr, rows: gl.constexpr, channels: gl.constexpr, writers: gl.constexpr,
    readers: gl.constexpr,
) -> Ring:  # fmt: skip
    """A buffer's sides are powers of two, so any other count of channels is cut into panels."""
    WIDTH: gl.constexpr = channels if channels & (channels - 1) == 0 and channels > 64 else 64
    data = new_buffers(dtype, [slots * ((channels + WIDTH - 1) // WIDTH), rows, WIDTH])
    return new_ring(data, slots, writers, readers)


@gluon.constexpr_function
def panels(ring: Ring) -> int:
    data, full, _ = ring  # it arrives without its names
    return data.shape[0] // full.shape[0]


@gluon.jit
def panel_of(ring: Ring, slot: gl.tensor, panel: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.data.index(slot * panels(ring) + panel)


@gluon.jit
def column_runs(
    ring: Ring, slot: gl.tensor, COLUMN: gl.constexpr, ROWS: gl.constexpr, i: gl.tensor
) -> gl.shared_memory_descriptor:
    """The i-th run of ROWS rows, in a slot's COLUMN-th 128 bytes of channels, or its COLUMN-th narrower panel."""
    WIDTH: gl.constexpr = min(row_width(ring.data.dtype), ring.data.shape[2])
    COLUMNS: gl.constexpr = ring.data.shape[2] // WIDTH
    RUNS: gl.constexpr = ring.data.shape[1] // ROWS
    panel = panel_of(ring, slot, COLUMN // COLUMNS)
    runs = reinterpret(panel, panel.dtype, [COLUMNS * RUNS, ROWS, WIDTH], swizzled(panel.dtype, WIDTH))
    return runs.index(COLUMN % COLUMNS * RUNS + i)


@gluon.jit
def slot_of(barriers: gl.shared_memory_descriptor, item: gl.tensor) -> gl.tensor:
    return (gl.to_tensor(item).to(gl.uint32) % barriers.shape[0]).to(gl.int32)


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, item: gl.tensor, laps_back: gl.constexpr, pred: gl.tensor) -> gl.tensor:
    slot, lap = slot_of(barriers, item), (gl.to_tensor(item).to(gl.uint32) // barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(slot), lap & 1 ^ laps_back, pred)
    return slot


@gluon.jit
def wait_full(ring: Ring, item: gl.tensor, pred: gl.tensor = True) -> gl.tensor:
    return wait(ring.full, item, 0, pred)


@gluon.jit
def wait_empty(ring: Ring, item: gl.tensor) -> gl.tensor:
    return wait(ring.empty, item, 1, True)


@gluon.jit
def signal(barriers: gl.shared_memory_descriptor, slot: gl.tensor, pred: gl.tensor = True) -> None:
    """One thread arrives for its role, whose warps must have met since they last touched what the barrier guards."""
    mbarrier.expect(barriers.index(slot), 0, pred)  # `arrive` would make them meet again


@gluon.jit
def release(ring: Ring, slot: gl.tensor, pred: gl.tensor) -> None:
    """Frees a slot. PTX promises only that a warp's wait covers its own part of a wgmma, so the warps meet first."""
    if not ARRIVAL_MEETS:
        barrier()
    signal(ring.empty, slot, pred)


@gluon.jit
def publish() -> None:
    """Orders a role's own use of shared memory before later use by wgmma or TMA."""
    hopper.fence_async_shared()
    barrier()
