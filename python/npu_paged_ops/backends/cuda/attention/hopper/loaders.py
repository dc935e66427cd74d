"""The loaders of K and V. Only they and `latents` know where those lie, and in what dtype: consumers see full tiles.

They come by TMA, one box for each run of `C.box` rows of a page, or of unpaged keys. A box that the tile has no part in
is asked for outside the tensor, which gives zeros, as do the channels past a head's end. One that it owns only partly
may bring NaN along. The mask hides that in K, but 0 * NaN is NaN, so in V the loader overwrites those rows.

Pages too small for a box are gathered row by row. float8 lands in a ring of its own, from which `widen` takes it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...common import Pointers, Strides, at, at2, clamp
from ...runtime.gluon import box_load, gather_load, reinterpret, row_width
from ..problem import Numbers, first_key_row
from ..visibility import oldest_key
from .addresses import column_start, first_value_channel, regrouped
from .rings import PLAIN, WARP, Ring, column_runs, panel_of, panels, publish, signal, wait_empty, wait_full
from .tiles import Tile, Tiles, ask_for_next, take_tile
from .warps import rolled

_GATHERED_ROWS = gl.constexpr(16)  # in a turn of `_gather`'s loop


@gluon.constexpr_function
def float8_box_width(size: int) -> int:
    """For a head of so many channels. TMA is slow on a box that it must pad."""
    return 128 if size % 128 == 0 else 64


@gluon.jit
def _owned_keys(t: Pointers, n: Numbers, tile: Tile, C: gl.constexpr) -> gl.tuple:
    """The range of keys that may be read."""
    if t.key_ranges is not None:
        oldest, stop = tile.oldest, tile.stop
    else:
        oldest, stop = oldest_key(n, tile.kv_len - tile.q_len, tile.kv_len, C), tile.kv_len
    return oldest, stop


@gluon.jit
def _find_boxes(
    t: Pointers, s: Strides, n: Numbers, tile: Tile, kv_tile: gl.tensor, VALUES: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    """The page of each of the KV tile's boxes, or without pages its first row. It is negative if none is owned."""
    box = gl.arange(0, max(C.keys // C.box, 32), WARP)
    key = kv_tile * C.keys + box * C.box
    oldest, stop = _owned_keys(t, n, tile, C)
    owned = (box < C.keys // C.box) & (key.to(gl.uint32) < stop.to(gl.uint32))
    if C.windowed:
        owned &= key + C.box > oldest
    if t.key is not None:
        found = gl.where(owned, first_key_row(t, s, n, tile.seq) + key, -C.box)
    else:
        if VALUES and t.value_block_table is not None:
            ids = at2(t.value_block_table, s.value_block_table, tile.seq, key.to(gl.uint32) // C.page)
        else:
            ids = at2(t.block_table, s.block_table, tile.seq, key.to(gl.uint32) // C.page)
        # TMA judges the ids, so nothing here waits for them. Cut to 32 bits, a wild one is still harmless.
        found = gl.load(ids, owned, -1).to(gl.int32)
    return found


@gluon.constexpr_function
def _stacked(count: int, box: list[int]) -> list[int]:
    return [count, *box]


@gluon.jit
def _copy_box(
    cache: gl.tensor, corner: gl.tuple, channel: gl.tensor, arrived: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor, i: gl.tensor, SIZE: gl.constexpr, tile: Tile, C: gl.constexpr,
) -> None:  # fmt: skip
    """Fills the i-th run of `target`'s rows."""
    WIDTH: gl.constexpr = min(row_width(target.dtype), target.shape[1])
    COLUMNS: gl.constexpr = target.shape[1] // WIDTH
    layout: gl.constexpr = cache.layout
    boxes = reinterpret(target, cache.dtype, _stacked(COLUMNS * C.keys // C.box, cache.block_shape), layout)
    for j in gl.static_range(COLUMNS):
        coordinates = corner
        coordinates += (column_start(channel + j * WIDTH, WIDTH, SIZE, tile, C),)
        box_load(cache, coordinates, arrived, boxes.index(j * (C.keys // C.box) + i))


@gluon.jit
def _zero_rows(target: gl.shared_memory_descriptor, start: gl.tensor, stop: gl.tensor, C: gl.constexpr) -> None:
    """The swizzle keeps to a row of up to 128 bytes, so whole rows can be written as plain words."""
    WIDTH: gl.constexpr = min(row_width(target.dtype), target.shape[1])
    COLUMNS: gl.constexpr = target.shape[1] // WIDTH
    WORDS: gl.constexpr = WIDTH * target.dtype.primitive_bitwidth // 32
    words = reinterpret(target, gl.int32, [COLUMNS * C.keys, WORDS], PLAIN)
    for row in range(start, stop):
        for j in gl.static_range(COLUMNS):
            words.index(j * C.keys + row).store(gl.zeros([WORDS], gl.int32, WARP))


@gluon.jit
def _clean(target: gl.shared_memory_descriptor, head: gl.tensor, tail: gl.tensor, C: gl.constexpr) -> None:
    """Zeroes what the boxes brought outside the rows head..tail."""
    if C.windowed:
        _zero_rows(target, head & -C.box, head, C)
    _zero_rows(target, tail, (tail + C.box - 1) & -C.box, C)


@gluon.jit
def _fill(
    t: Pointers, n: Numbers, ring: Ring, item: gl.tensor, cache: gl.tensor, channel: gl.tensor, beside: gl.tuple,
    boxes: gl.tensor, tile: Tile, kv_tile: gl.tensor, landed: gl.shared_memory_descriptor, cleaned: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Fills the ring's slot with the KV tile's channels from `channel`. Returns the new count of `cleaned` ones."""
    slot = wait_empty(ring, item)
    arrived = ring.full.index(slot)
    if landed is not None:
        oldest, stop = _owned_keys(t, n, tile, C)
        head = clamp(oldest - kv_tile * C.keys, gl.to_tensor(C.keys))
        tail = clamp(stop - kv_tile * C.keys, gl.to_tensor(C.keys))
        dirty = (head | tail) & (C.box - 1) != 0
        if dirty:
            arrived = landed.index(0)

    WIDTH: gl.constexpr = ring.data.shape[2]
    APART: gl.constexpr = t.key_rope is not None and landed is None  # the last panel has a tensor of its own
    CHANNELS: gl.constexpr = panels(ring) * WIDTH + (0 if beside is None or APART else beside[1].shape[2])
    SIZE: gl.constexpr = C.d if landed is None else C.dv
    mbarrier.expect(arrived, C.keys * CHANNELS * ring.data.dtype.primitive_bitwidth // 8)
    for i in range(rolled(C.keys // C.box)):
        corner: gl.tuple = (gl.sum(gl.where(gl.arange(0, 32, WARP) == i, boxes, 0), 0),)
        if t.key is None:
            corner += (((kv_tile * C.keys + i * C.box).to(gl.uint32) % C.page).to(gl.int32),)
        corner += (tile.kv_head,)
        for b in gl.static_range(panels(ring) - APART):
            _copy_box(cache, corner, channel + b * WIDTH, arrived, panel_of(ring, slot, b), i, SIZE, tile, C)
        if APART:
            _copy_box(beside[0], corner, 0, arrived, panel_of(ring, slot, panels(ring) - 1), i, SIZE, tile, C)
        elif beside is not None:
            START: gl.constexpr = 0 if t.rope_cache is not None else panels(ring) * WIDTH
            _copy_box(beside[0], corner, START, arrived, beside[1].index(slot), i, SIZE, tile, C)

    if landed is not None:
        if dirty:
            mbarrier.wait(arrived, cleaned & 1)
            for b in gl.static_range(panels(ring)):
                _clean(panel_of(ring, slot, b), head, tail, C)
            if beside is not None and t.rope_cache is None:
                _clean(beside[1].index(slot), head, tail, C)
            publish()
            signal(ring.full, slot)
            cleaned += 1
    return cleaned


@gluon.jit
def stream_boxes(
    t: Pointers, s: Strides, n: Numbers, tiles: Tiles, cache: gl.tensor, rings: gl.tuple, landed: gl.tuple,
    beside: gl.tuple, VALUES: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """A role of one warp, whose `rings` divide the channels. The one that loads the keys asks for the next tile.

    What is used as V needs `landed`: for each ring, barriers on which the loader awaits a KV tile that it must clean.
    `beside` is None, or a second (cache, buffers) that fills with the first ring: MLA's rope part, or a head's tail.
    An unpaged rope part has no buffers: it is the ring's last panel.
    """
    IN_FLIGHT: gl.constexpr = 16 // cache.dtype.primitive_bitwidth
    tile, index, item, cleaned = take_tile(tiles, 0), 0, 0, gl.to_tensor(0)
    while tile.steps > 0:
        upcoming = _find_boxes(t, s, n, tile, tile.last_kv_tile, VALUES, C)
        channel = first_value_channel(tile, C) if VALUES else 0
        for step in range(tile.steps):
            if not VALUES:
                ask_for_next(tiles, tile, step)
            kv_tile, before = tile.last_kv_tile - step, cleaned
            boxes, upcoming = upcoming, _find_boxes(t, s, n, tile, kv_tile - 1, VALUES, C)
            for i in gl.static_range(len(rings)):
                # 72 KB in flight an SM saturates memory. With more, some SMs run ahead and others lag.
                if len(rings) > 1:
                    wait_full(rings[i], item - IN_FLIGHT, step >= IN_FLIGHT)
                cleaned = _fill(
                    t, n, rings[i], item, cache, channel + i * rings[i].data.shape[2], None if i else beside, boxes,
                    tile, kv_tile, None if landed is None else landed[i], before, C,
                )  # fmt: skip
            item += 1
        index += 1
        tile = take_tile(tiles, index)


@gluon.jit
def _gather(
    cache: gl.tensor, strides: gl.tuple, last_block: gl.tensor, SIZE: gl.constexpr, channel: gl.tensor,
    pages: gl.shared_memory_descriptor, ring: Ring, slot: gl.tensor, tile: Tile, kv_tile: gl.tensor, C: gl.constexpr,
) -> None:  # fmt: skip
    """A row whose page is not in the cache becomes zeros."""
    WIDTH: gl.constexpr = row_width(ring.data.dtype)
    RUNS: gl.constexpr = C.keys // _GATHERED_ROWS
    layout: gl.constexpr = gl.BlockedLayout([_GATHERED_ROWS // 4, WIDTH // 8], [4, 8], [1, 1], [1, 0])
    rows = gl.arange(0, _GATHERED_ROWS, gl.SliceLayout(1, layout))
    channels = channel + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    head = at(cache, strides[2:], tile.kv_head) + channels
    runs = reinterpret(pages, gl.uint32, [RUNS, _GATHERED_ROWS], PLAIN)
    upcoming = runs.index(0).load(gl.SliceLayout(1, layout))
    for i in range(rolled(RUNS)):
        # A read of shared memory waits for the copies before it, so it is made a turn early.
        ids, upcoming = upcoming, runs.index((i + 1) & (RUNS - 1)).load(gl.SliceLayout(1, layout))
        keys = (rows if _GATHERED_ROWS % C.page == 0 else kv_tile * C.keys + i * _GATHERED_ROWS + rows).to(gl.uint32)
        pointers = at(at(head, strides, ids[:, None]), strides[1:], keys[:, None] % C.page)
        owned = (ids <= last_block.to(gl.uint32))[:, None]
        for j in gl.static_range(panels(ring) * ring.data.shape[2] // WIDTH):
            wanted = owned if SIZE % (panels(ring) * ring.data.shape[2]) == 0 else owned & (channels < SIZE - j * WIDTH)
            gather_load(column_runs(ring, slot, j, _GATHERED_ROWS, i), pointers + j * WIDTH, wanted)


@gluon.jit
def stream_rows(
    t: Pointers, s: Strides, n: Numbers, tiles: Tiles, pages: gl.shared_memory_descriptor, ring: Ring,
    VALUES: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    """`stream_boxes` for boxes of one row. Their ids pass through `pages`, to reach the lanes that copy each row."""
    tile, index, item = take_tile(tiles, 0), 0, 0
    while tile.steps > 0:
        upcoming = _find_boxes(t, s, n, tile, tile.last_kv_tile, VALUES, C)
        channel = first_value_channel(tile, C) if VALUES else 0
        for step in range(tile.steps):
            if not VALUES:
                ask_for_next(tiles, tile, step)
            kv_tile = tile.last_kv_tile - step
            pages.store(upcoming)
            upcoming = _find_boxes(t, s, n, tile, kv_tile - 1, VALUES, C)
            slot = wait_empty(ring, item)
            if VALUES:
                _gather(
                    t.value_cache, s.value_cache, n.last_value_block, C.dv, channel, pages, ring, slot, tile, kv_tile, C
                )
            else:
                _gather(t.key_cache, s.key_cache, n.last_key_block, C.d, channel, pages, ring, slot, tile, kv_tile, C)
            async_copy.mbarrier_arrive(ring.full.index(slot), increment_count=False)
            item += 1
        index += 1
        tile = take_tile(tiles, index)


@gluon.jit
def _narrow_columns(
    ring: Ring, slot: gl.tensor, j: gl.constexpr, RUN: gl.constexpr, i: gl.tensor
) -> gl.shared_memory_descriptor:
    """`column_runs` of 64 channels."""
    EACH: gl.constexpr = min(ring.data.shape[2] // 64, 2)
    return column_runs(ring, slot, j // EACH, RUN, i).slice(j % EACH * 64, 64, dim=1)


@gluon.jit
def _widen_tile(
    narrow: Ring, narrow_tails: gl.tuple, wide: Ring, tails: gl.shared_memory_descriptor, item: gl.tensor,
    VALUES: gl.constexpr, C: gl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: gl.constexpr = panels(wide) * wide.data.shape[2] // 64
    RUN: gl.constexpr = 64 if COLUMNS <= 2 else 32  # rows; a thread holds up to 64 bytes of them
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [0, 1])
    source, target = wait_full(narrow, item), wait_empty(wide, item)
    for i in range(C.keys // RUN):
        columns: gl.tuple = ()
        for j in gl.static_range(COLUMNS):
            columns += (_narrow_columns(narrow, source, j, RUN, i).load(layout),)
        for j in gl.static_range(COLUMNS):
            x = columns[j].to(gl.float16)
            column_runs(wide, target, j, RUN, i).store(regrouped(x, 4) if VALUES else x)
    if tails is not None:
        if C.box > 1:
            tail = narrow_tails[0].index(source)
        else:
            tail = panel_of(narrow, source, 0).slice(64, gl.constexpr(tails.shape[2]), dim=1)
        by_row: gl.constexpr = gl.BlockedLayout([1, 16], [32, 1], [4, 1], [0, 1])
        tails.index(target).store(tail.load(by_row).to(gl.float16))
    publish()
    signal(wide.full, target)
    signal(narrow.empty, source)


@gluon.jit
def widen(tiles: Tiles, k: gl.tuple, v: gl.tuple, C: gl.constexpr) -> None:
    """A role of four warps. It turns float8 tiles into float16, which holds each value exactly.

    `k` and `v` are each the float8 ring and the float16 one, with their tails. V's channels are `regrouped`, for the
    sake of the output's stores.
    """
    steps, index, item = take_tile(tiles, 0).steps, 0, 0
    while steps > 0:
        for _ in range(steps):
            _widen_tile(*k, item, False, C)
            _widen_tile(*v, item, True, C)
            item += 1
        index += 1
        steps = take_tile(tiles, index).steps
