"""Brings keys and values into shared memory, one box of the copy engine (TMA) for each run of `C.box` rows of a page.

A box that the sequence has no part in is asked for outside the cache, which gives zeros. One that it owns only partly
may bring NaN along. The mask hides that in K, but 0 * NaN is NaN, so in V the loader overwrites those rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common import at2
from ...runtime.gluon import box_load, reinterpret
from ..visibility import oldest_key
from .rings import PLAIN, SWIZZLE, WARP, Ring, publish, rolled, signal, wait_empty
from .tiles import Tile


@gluon.jit
def block_pages(
    table: gl.tensor, strides: gl.tuple, n: gl.tuple, tile: Tile, block: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Lane i gets the page of the block's box i, or -1."""
    lane = gl.arange(0, 32, WARP)
    key = block * C.keys + lane * C.box
    owned = (lane < C.keys // C.box) & (key.to(gl.uint32) < tile.kv_len.to(gl.uint32))
    if C.windowed:
        owned &= key + C.box > oldest_key(n, tile.kv_len - tile.q_len, tile.kv_len, C)
    # The copy engine judges the ids, so nothing here waits for them. Cut to 32 bits, a wild one is still harmless.
    return gl.load(at2(table, strides, tile.seq, key.to(gl.uint32) // C.page), owned, -1).to(gl.int32)


@gluon.jit
def _copy_box(
    cache: gl.tensor, corner: gl.tuple, CHANNEL: gl.constexpr, arrived: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor, i: gl.tensor, C: gl.constexpr,
) -> None:  # fmt: skip
    """Fills the i-th run of `target`'s rows."""
    COLUMNS: gl.constexpr = target.shape[1] // SWIZZLE
    layout: gl.constexpr = cache.layout
    boxes = reinterpret(target, cache.dtype, [COLUMNS * C.keys // C.box, 1, C.box, 1, SWIZZLE], layout)
    for j in gl.static_range(COLUMNS):
        coordinates = [corner[0], corner[1], corner[2], CHANNEL + j * SWIZZLE]
        box_load(cache, coordinates, arrived, boxes.index(j * (C.keys // C.box) + i))


@gluon.jit
def _zero_rows(target: gl.shared_memory_descriptor, start: gl.tensor, stop: gl.tensor, C: gl.constexpr) -> None:
    """The swizzle keeps to a row of 128 bytes, so whole rows can be written as plain words."""
    COLUMNS: gl.constexpr = target.shape[1] // SWIZZLE
    words = reinterpret(target, gl.int32, [COLUMNS * C.keys, 32], PLAIN)
    for row in range(start, stop):
        for j in gl.static_range(COLUMNS):
            words.index(j * C.keys + row).store(gl.zeros([32], gl.int32, WARP))


@gluon.jit
def _within_block(key: gl.tensor, block: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gl.minimum(gl.maximum(key - block * C.keys, 0), C.keys)


@gluon.jit
def copy_block(
    ring: Ring, item: gl.tensor, cache: gl.tensor, CHANNEL: gl.constexpr, beside: gl.tuple, pages: gl.tensor,
    n: gl.tuple, tile: Tile, block: gl.tensor, landed: gl.shared_memory_descriptor, cleaned: gl.tensor, C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Fills the ring's slot with a block's channels from CHANNEL on. `beside` is None, or a second (cache, buffers).

    Values need `landed`, barriers like the ring's, on which the loader waits for a block that it must clean.
    `cleaned` counts those blocks, and is returned.
    """
    slot = wait_empty(ring, item)
    target, arrived = ring.data.index(slot), ring.full.index(slot)
    if landed is not None:
        head, tail = (
            _within_block(oldest_key(n, tile.kv_len - tile.q_len, tile.kv_len, C), block, C),
            _within_block(tile.kv_len, block, C),
        )
        dirty = (head | tail) & (C.box - 1) != 0
        if dirty:
            arrived = landed.index(0)

    BYTES: gl.constexpr = 2 * C.keys * (target.shape[1] + (0 if beside is None else beside[1].shape[2]))
    mbarrier.expect(arrived, BYTES)
    for i in range(rolled(C.keys // C.box)):
        page = gl.sum(gl.where(gl.arange(0, 32, WARP) == i, pages, 0), 0)
        corner = page, ((block * C.keys + i * C.box).to(gl.uint32) % C.page).to(gl.int32), tile.kv_head
        _copy_box(cache, corner, CHANNEL, arrived, target, i, C)
        if beside is not None:
            _copy_box(beside[0], corner, 0, arrived, beside[1].index(slot), i, C)

    if landed is not None:
        if dirty:
            mbarrier.wait(arrived, cleaned & 1)
            if C.windowed:
                _zero_rows(target, head & -C.box, head, C)
            _zero_rows(target, tail, (tail + C.box - 1) & -C.box, C)
            publish()
            signal(ring.full, slot)
            cleaned += 1
    return cleaned
