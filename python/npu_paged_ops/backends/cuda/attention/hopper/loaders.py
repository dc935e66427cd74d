"""Loaders: all that knows where queries, keys and values lie. The other roles see only rings of full tiles.

K and V come by TMA, one box for each run of `C.box` rows of a page. A box that the sequence has no part in is asked for
outside the cache, which gives zeros. One that it owns only partly may bring NaN along. The mask hides that in K, but
0 * NaN is NaN, so in V the loader overwrites those rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...common import Pointers, Strides, at2, clamp
from ...runtime.gluon import box_load, gather_load, reinterpret
from ..problem import Numbers
from ..visibility import oldest_key
from .rings import PLAIN, WARP, Ring, publish, rolled, row_width, signal, swizzled, wait_empty, wait_full
from .softmax import mma_layout
from .tiles import ROWS, Tile, Tiles, ask_for_next, row_pointers, take_tile, tile_pointers


@gluon.jit
def _find_pages(
    table: gl.tensor, strides: gl.tuple, n: Numbers, tile: Tile, kv_tile: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    """Lane i gets the page of the KV tile's box i, or -1."""
    lane = gl.arange(0, 32, WARP)
    key = kv_tile * C.keys + lane * C.box
    owned = (lane < C.keys // C.box) & (key.to(gl.uint32) < tile.kv_len.to(gl.uint32))
    if C.windowed:
        owned &= key + C.box > oldest_key(n, tile.kv_len - tile.q_len, tile.kv_len, C)
    # TMA judges the ids, so nothing here waits for them. Cut to 32 bits, a wild one is still harmless.
    return gl.load(at2(table, strides, tile.seq, key.to(gl.uint32) // C.page), owned, -1).to(gl.int32)


@gluon.jit
def _copy_box(
    cache: gl.tensor, corner: gl.tuple, CHANNEL: gl.constexpr, arrived: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor, i: gl.tensor, C: gl.constexpr,
) -> None:  # fmt: skip
    """Fills the i-th run of `target`'s rows."""
    WIDTH: gl.constexpr = row_width(target.dtype)
    COLUMNS: gl.constexpr = target.shape[1] // WIDTH
    layout: gl.constexpr = cache.layout
    boxes = reinterpret(target, cache.dtype, [COLUMNS * C.keys // C.box, 1, C.box, 1, WIDTH], layout)
    for j in gl.static_range(COLUMNS):
        coordinates = [corner[0], corner[1], corner[2], CHANNEL + j * WIDTH]
        box_load(cache, coordinates, arrived, boxes.index(j * (C.keys // C.box) + i))


@gluon.jit
def _zero_rows(target: gl.shared_memory_descriptor, start: gl.tensor, stop: gl.tensor, C: gl.constexpr) -> None:
    """The swizzle keeps to a row of 128 bytes, so whole rows can be written as plain words."""
    COLUMNS: gl.constexpr = target.shape[1] // row_width(target.dtype)
    words = reinterpret(target, gl.int32, [COLUMNS * C.keys, 32], PLAIN)
    for row in range(start, stop):
        for j in gl.static_range(COLUMNS):
            words.index(j * C.keys + row).store(gl.zeros([32], gl.int32, WARP))


@gluon.jit
def _fill(
    ring: Ring, item: gl.tensor, cache: gl.tensor, PLACE: gl.constexpr, beside: gl.tuple, pages: gl.tensor, n: Numbers,
    tile: Tile, kv_tile: gl.tensor, landed: gl.tuple, cleaned: gl.tensor, C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Fills the ring's slot with the KV tile's PLACE-th run of channels. Returns the new count of `cleaned` ones."""
    slot = wait_empty(ring, item)
    target, arrived = ring.data.index(slot), ring.full.index(slot)
    if landed is not None:
        head = clamp(oldest_key(n, tile.kv_len - tile.q_len, tile.kv_len, C) - kv_tile * C.keys, gl.to_tensor(C.keys))
        tail = clamp(tile.kv_len - kv_tile * C.keys, gl.to_tensor(C.keys))
        dirty = (head | tail) & (C.box - 1) != 0
        if dirty:
            arrived = landed[PLACE].index(0)

    CHANNELS: gl.constexpr = target.shape[1] + (0 if beside is None else beside[1].shape[2])
    mbarrier.expect(arrived, C.keys * CHANNELS * target.dtype.primitive_bitwidth // 8)
    for i in range(rolled(C.keys // C.box)):
        page = gl.sum(gl.where(gl.arange(0, 32, WARP) == i, pages, 0), 0)
        corner = page, ((kv_tile * C.keys + i * C.box).to(gl.uint32) % C.page).to(gl.int32), tile.kv_head
        _copy_box(cache, corner, PLACE * target.shape[1], arrived, target, i, C)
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


@gluon.jit
def stream_pages(
    table: gl.tensor, strides: gl.tuple, n: Numbers, tiles: Tiles, cache: gl.tensor, rings: gl.tuple,
    landed: gl.tuple, beside: gl.tuple, LEADS: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """A role of one warp, whose `rings` divide the cache's channels. The one that LEADS asks for the next tile.

    Values need `landed`: for each ring, barriers on which the loader waits for a KV tile that it must clean.
    `beside` is None, or a second (cache, buffers) that fills with the first ring.
    """
    tile, index, item, cleaned = take_tile(tiles, 0), 0, 0, gl.to_tensor(0)
    while tile.steps > 0:
        upcoming = _find_pages(table, strides, n, tile, tile.last_kv_tile, C)
        for step in range(tile.steps):
            if LEADS:
                ask_for_next(tiles, tile, step)
            kv_tile, before = tile.last_kv_tile - step, cleaned
            pages, upcoming = upcoming, _find_pages(table, strides, n, tile, kv_tile - 1, C)
            for i in gl.static_range(len(rings)):
                # One such wide tile in flight an SM saturates memory. With more, some SMs run ahead and others lag.
                if len(rings) > 1:
                    wait_full(rings[i], item - 1, step > 0)
                cleaned = _fill(
                    rings[i], item, cache, i, None if i else beside, pages, n, tile, kv_tile, landed, before, C
                )
            item += 1
        index += 1
        tile = take_tile(tiles, index)


@gluon.jit
def stream_queries(t: Pointers, s: Strides, tiles: Tiles, ring: Ring, C: gl.constexpr) -> None:
    """A role of one warp. It gathers with cp.async, so that any group size packs densely."""
    WIDTH: gl.constexpr = row_width(ring.data.dtype)
    layout: gl.constexpr = gl.BlockedLayout([1, WIDTH // 8], [8, 4], [1, 1], [1, 0])
    rows = gl.arange(0, 8, gl.SliceLayout(1, layout))
    channels = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    tile, index = take_tile(tiles, 0), 0
    while tile.steps > 0:
        for consumer in range(rolled(C.consumers)):
            slot = wait_empty(ring, index * C.consumers + consumer)
            q = ring.data.index(slot)
            octets = reinterpret(q, q.dtype, [C.d // WIDTH * 8, 8, WIDTH], swizzled(q.dtype))
            for i in range(rolled(ROWS // 8)):
                pointers, exists = row_pointers(t.query, s.query, tile, consumer * ROWS + i * 8 + rows, C)
                for j in gl.static_range(C.d // WIDTH):
                    gather_load(octets.index(j * 8 + i), pointers + j * WIDTH + channels, exists)
            async_copy.mbarrier_arrive(ring.full.index(slot), increment_count=False)
        index += 1
        tile = take_tile(tiles, index)


@gluon.jit
def load_mla_queries(
    t: Pointers, s: Strides, tile: Tile, right: gl.shared_memory_descriptor, rope: gl.shared_memory_descriptor,
    C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Fills `right` and `rope`, and returns the left half as a wgmma operand."""
    HALF: gl.constexpr = right.shape[1]
    copying: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    gather_load(right, *tile_pointers(t.query + HALF, s.query, tile, 0, HALF, copying, C))
    gather_load(rope, *tile_pointers(t.q_rope, s.q_rope, tile, 0, rope.shape[1], copying, C))
    async_copy.commit_group()
    operand: gl.constexpr = gl.DotOperandLayout(0, mma_layout(C.keys), 2)
    left = gl.load(*tile_pointers(t.query, s.query, tile, 0, HALF, operand, C), 0.0)
    async_copy.wait_group(0)
    publish()
    return left
