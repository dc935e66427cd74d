"""MLA's loader for what TMA cannot bring: listed keys, small pages, and float8 that has scales or a wider rope part.

`find_slots` turns each KV tile into 64 slots of the cache, and `gather` copies those rows, a half of the channels at a
time. Such float8 lands in the back of a 16-bit buffer, and `widen_half` converts it in place.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from ...common import Pointers, Strides, at2
from ...runtime.gluon import barrier, gather_load, reinterpret, row_width, swizzled
from ..problem import Numbers
from .rings import (
    PLAIN,
    WARP,
    Ring,
    column_runs,
    new_barriers,
    new_buffers,
    new_ring,
    panels,
    publish,
    signal,
    wait_empty,
    wait_full,
)
from .tiles import Tile, Tiles, ask_for_next, take_tile
from .warps import rolled, uniform

HALF, ROPE = gl.constexpr(256), gl.constexpr(64)
LEFT_SLOTS, _RIGHT_SLOTS = gl.constexpr(3), gl.constexpr(2)
_GATHERED = gl.constexpr(65)  # arrivals: each lane's copies, and one signal that passes on what `find_slots` wrote
_KEYS = gl.constexpr(64)  # in a KV tile
_LEAD = gl.constexpr(8)  # of `find_slots` on the scores, in KV tiles: its own, `gather`'s, and a ring of up to six


class Found(NamedTuple):
    slots: Ring  # -1 for a key that is skipped
    kept: gl.shared_memory_descriptor  # a bit for each of the others, in two words a KV tile


class Latents(NamedTuple):
    """KV tiles as the products read them. The right half is scored last and accumulated first, so it has less room."""

    left: Ring
    right: Ring
    ropes: gl.shared_memory_descriptor  # beside each slot of the left ring


class Half(NamedTuple):
    """Where a half's rows land, in the cache's dtype."""

    latents: Ring
    ropes: Ring  # with the same barriers


@gluon.jit
def new_latents(LEFT_READERS: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """Also returns, for each half, the barriers at which its loads land."""
    dtype: gl.constexpr = gl.bfloat16 if C.bfloat16 else gl.float16
    WRITERS: gl.constexpr = _GATHERED if C.box == 1 and not C.widened else 1
    left = new_ring(new_buffers(dtype, [LEFT_SLOTS, _KEYS, HALF]), LEFT_SLOTS, WRITERS, LEFT_READERS)
    right = new_ring(new_buffers(dtype, [_RIGHT_SLOTS, _KEYS, HALF]), _RIGHT_SLOTS, WRITERS, 1)
    if WRITERS == 1:  # something is done to what lands, or may have to be
        LOADERS: gl.constexpr = _GATHERED if C.widened else 1
        landed = new_barriers(LEFT_SLOTS, LOADERS), new_barriers(_RIGHT_SLOTS, LOADERS)
    else:
        landed = left.full, right.full
    return Latents(left, right, new_buffers(dtype, [LEFT_SLOTS, _KEYS, ROPE])), landed


@gluon.jit
def new_float8_halves(C: gl.constexpr) -> gl.tuple:
    """For `mla_float8`. Each half is freed by itself, but they are full together."""
    full = new_barriers(C.stages, 2 * (_GATHERED if C.box == 1 else 1))
    left = Ring(new_buffers(gl.float8e4nv, [C.stages, _KEYS, HALF]), full, new_barriers(C.stages, 1))
    right = Ring(new_buffers(gl.float8e4nv, [C.stages, _KEYS, HALF]), full, new_barriers(C.stages, 1))
    ropes = Ring(new_buffers(gl.float8e4nv, [C.stages, _KEYS, ROPE]), full, left.empty)
    return Half(left, ropes), Half(right, ropes)


@gluon.jit
def wait_for_keys(ring: Ring, item: gl.tensor, C: gl.constexpr) -> gl.tensor:
    slot = wait_full(ring, item)
    if C.box == 1 and not C.widened:  # wgmma sees what cp.async wrote only after a fence
        fence_async_shared()
    return slot


@gluon.jit
def new_found() -> Found:
    slots = new_ring(gl.allocate_shared_memory(gl.int32, [1, _KEYS], PLAIN), 1, 1, 1)
    return Found(slots, gl.allocate_shared_memory(gl.int32, [2 * _LEAD, 1], PLAIN))


@gluon.jit
def _as_loaded(buffers: gl.shared_memory_descriptor, cache: gl.tensor) -> gl.shared_memory_descriptor:
    if cache is not None and cache.dtype.element_ty == gl.float8e4nv:
        COLUMNS: gl.constexpr = buffers.shape[0] * buffers.shape[2] // 64
        buffers = reinterpret(buffers, gl.float8e4nv, [COLUMNS, _KEYS, 128], swizzled(gl.float8e4nv))
    return buffers


@gluon.jit
def landing(t: Pointers, ring: Ring, ropes: gl.shared_memory_descriptor, landed: gl.shared_memory_descriptor) -> Half:
    latents = Ring(_as_loaded(ring.data, t.key_cache), landed, ring.empty)
    return Half(latents, Ring(_as_loaded(ropes, t.rope_cache), landed, ring.empty))


@gluon.jit
def _back(half: Half, slot: gl.tensor) -> gl.shared_memory_descriptor:
    """Where a slot's rows land: all of it, or its second half if they are to be widened."""
    data = half.latents.data
    if panels(half.latents) > 1:
        data = reinterpret(data, data.dtype, [data.shape[0] // 2, _KEYS, HALF], swizzled(data.dtype))
        slot = 2 * slot + 1
    return data.index(slot)


@gluon.jit
def _scales(half: Half, slot: gl.tensor, ROWS: gl.constexpr, i: gl.tensor) -> gl.shared_memory_descriptor:
    """The two scales of each row in the i-th run. They wait at the front of the buffer."""
    RUNS: gl.constexpr = _KEYS * 16 // ROWS
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return reinterpret(half.latents.data.index(4 * slot), gl.float32, [RUNS, ROWS, 2], layout).index(i)


@gluon.jit
def _entries(t: Pointers, s: Strides, tile: Tile, kv_tile: gl.tensor) -> gl.tensor:
    """The KV tile's keys as they were listed. Past the list, each is -1 in the list's dtype."""
    places = kv_tile * _KEYS + gl.arange(0, _KEYS, WARP)
    exists = places.to(gl.uint32) < tile.kv_len.to(gl.uint32)
    if t.indices is not None:
        entries = gl.load(at2(t.indices, s.indices, tile.q_start, places), exists, -1)
    else:
        entries = gl.where(exists, places, -1)
    return entries


@gluon.jit
def find_slots(t: Pointers, s: Strides, n: Numbers, tiles: Tiles, found: Found, C: gl.constexpr) -> None:
    """A role of one warp. A key whose page is not in the cache gets a row of zeros, and if listed is skipped."""
    tile, index, item = take_tile(tiles, 0), 0, 0
    places = gl.arange(0, _KEYS, WARP)
    while tile.steps > 0:
        upcoming = _entries(t, s, tile, tile.last_kv_tile)
        stop = tile.kv_len if t.indices is None else tile.stop
        for step in range(tile.steps):
            ask_for_next(tiles, tile, step)
            keys, seen = upcoming.to(gl.uint32), upcoming.to(gl.uint64) < stop.to(gl.uint64)
            ids = gl.load(at2(t.block_table, s.block_table, tile.seq, keys // C.page), seen, -1).to(gl.uint32)
            upcoming = _entries(t, s, tile, tile.last_kv_tile - step - 1)
            kept = ids <= n.last_key_block.to(gl.uint32)
            slot = wait_empty(found.slots, item)
            found.slots.data.index(slot).store(gl.where(kept, (ids * C.page + keys % C.page).to(gl.int32), -1))
            if t.indices is not None:
                for word in gl.static_range(2):
                    bits = gl.sum(gl.where(kept & (places // 32 == word), 1 << places % 32, 0), 0)
                    found.kept.index(item % _LEAD * 2 + word).store(gl.full([1], bits, gl.int32, WARP))
            barrier()
            signal(found.slots.full, slot)
            item += 1
        index += 1
        tile = take_tile(tiles, index)


@gluon.jit
def kept_bits(found: Found, item: gl.tensor) -> gl.tuple:
    """Of a KV tile that has landed."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    low, high = found.kept.index(item % _LEAD * 2).load(layout), found.kept.index(item % _LEAD * 2 + 1).load(layout)
    return gl.sum(low, 0), gl.sum(high, 0)


@gluon.jit
def is_kept(bits: gl.tuple, keys: gl.tensor) -> gl.tensor:
    return (gl.where(keys < 32, bits[0], bits[1]) >> keys % 32) & 1 != 0


@gluon.jit
def hide_skipped(scores: gl.tensor, bits: gl.tuple, keys: gl.tensor) -> gl.tensor:
    if uniform(bits[0] & bits[1]) != -1:
        scores = gl.where(is_kept(bits, keys), scores, float("-inf"))
    return scores


@gluon.jit
def _gather(
    target: gl.shared_memory_descriptor, cache: gl.tensor, strides: gl.tuple, slots: gl.tensor, SIZE: gl.constexpr,
    C: gl.constexpr,
) -> None:  # fmt: skip
    """Copies SIZE channels of each slot. A row that is skipped becomes zeros."""
    WIDTH: gl.constexpr = target.shape[1]
    EACH: gl.constexpr = min(row_width(target.dtype) // 8, WIDTH)  # channels a lane: 16 bytes, or all
    ACROSS: gl.constexpr = 1 if EACH == WIDTH else 8
    layout: gl.constexpr = gl.BlockedLayout([1, EACH], [32 // ACROSS, ACROSS], [gl.num_warps(), 1], [1, 0])
    slots = gl.convert_layout(slots, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    channels, rows = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :], slots.to(gl.uint32)
    if strides[0] == C.page * strides[1]:  # one multiplication
        pointers = cache + channels + rows.to(gl.int64) * strides[1]
    else:
        pointers = at2(cache + channels, strides, rows // C.page, rows % C.page)
    gather_load(target, pointers, slots >= 0 if SIZE == WIDTH else (slots >= 0) & (channels < SIZE))


@gluon.jit
def gather(t: Pointers, s: Strides, tiles: Tiles, found: Found, halves: gl.tuple, C: gl.constexpr) -> None:
    """A role of two warps. They read a KV tile's slots once: a read among the copies would wait for those before it."""
    by_eight_lanes: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0]))
    steps, index, item = take_tile(tiles, 0).steps, 0, 0
    while steps > 0:
        for _ in range(steps):
            source = found.slots.data.index(wait_full(found.slots, item))
            slots, own = source.load(by_eight_lanes), source.load(gl.BlockedLayout([1], [32], [2], [0]))
            barrier()
            signal(found.slots.empty, 0)
            for i in gl.static_range(2):
                half = halves[i]
                # Neither value changes, but compilers cannot tell, and so keep no address from one half to the next.
                slot = uniform(wait_empty(half.latents, item))
                slots |= slot >> 31
                _gather(_back(half, slot), t.key_cache + i * HALF, s.key_cache, slots, HALF, C)
                if t.rope_cache is not None and i == 0:
                    _gather(half.ropes.data.index(slot), t.rope_cache, s.rope_cache, slots, ROPE, C)
                if t.scale_cache is not None:
                    _gather(_scales(half, slot, _KEYS, 0), t.scale_cache + 2 * i, s.scale_cache, own, 2, C)
                async_copy.mbarrier_arrive(half.latents.full.index(slot), increment_count=False)
                signal(half.latents.full, slot)
            item += 1
        index += 1
        steps = take_tile(tiles, index).steps


@gluon.jit
def _widened(x: gl.tensor, scale: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    if scale is not None:
        x = x.to(gl.float32) * scale
    elif dtype == gl.bfloat16:  # converted directly, each value would go through the slow special function unit
        x = x.to(gl.float32)
    return x.to(dtype)


@gluon.jit
def widen_half(
    t: Pointers, half: Half, ring: Ring, ropes: gl.shared_memory_descriptor, item: gl.tensor, RIGHT: gl.constexpr,
    C: gl.constexpr,
) -> None:  # fmt: skip
    """Fills `ring`'s slot from the float8 in its back, 128 channels at a time. Each is read before anything is written
    over it."""
    layout: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [0, 1])
    slot = wait_full(half.latents, item)
    RUN: gl.constexpr = 32 if C.rows == 64 else 64  # rows; beside `mla`'s accumulators, few registers are left
    for turn in range(rolled(_KEYS // RUN)):
        i = _KEYS // RUN - 1 - turn  # the scales lie under the first rows
        if t.scale_cache is not None:
            both = _scales(half, slot, RUN, i)
            scales = both.slice(0, 1, dim=1).load(layout), both.slice(1, 1, dim=1).load(layout)
        for group in gl.static_range(2):
            narrow = column_runs(half.latents, slot, 2 + group, RUN, i)
            columns = narrow.slice(0, 64, dim=1).load(layout), narrow.slice(64, 64, dim=1).load(layout)
            barrier()
            for j in gl.static_range(2):
                x = _widened(columns[j], None if t.scale_cache is None else scales[group], ropes.dtype)
                column_runs(ring, slot, 2 * group + j, RUN, i).store(x)
        if half.ropes.data.dtype == gl.float8e4nv and not RIGHT:
            rope = column_runs(half.ropes, slot, 0, RUN, i).slice(0, 64, dim=1).load(layout)
            barrier()
            column_runs(Ring(ropes, ring.full, ring.empty), slot, 0, RUN, i).store(_widened(rope, None, ropes.dtype))
    publish()
    signal(ring.full, slot)
