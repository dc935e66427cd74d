"""RoPE, alone or fused with the store. A row is one head of one token, and a program takes a tile of rows."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from npu_paged_ops.ops.rope import RopeAndStoreCall, RopeCall

from . import cache, settings
from .cache import CacheConstants, put
from .common import Numbers, Pointers, Strides, at, at2, at3, begin, split_rows
from .runtime.gpu import Gpu
from .runtime.plan import Kernel, Plan, Work, plan
from .settings import cdiv, power_of_2_above


@dataclass(frozen=True)
class _Constants:
    heads: int
    d: int
    half: int  # R / 2
    pairs: int  # rotated in a step
    rest: int  # channels passed through in a step
    interleaved: bool
    rows: int
    dependent_launch: bool
    store: CacheConstants | None


def _constants(
    gpu: Gpu, x: Tensor, call: RopeCall | RopeAndStoreCall, store: CacheConstants | None, tile_bytes: int
) -> _Constants:
    (_, heads, d), half = x.shape, call.cos.shape[1]
    rows, width = settings.row_tile(d, x.itemsize, tile_bytes)
    pairs, rest = min(power_of_2_above(half), width), min(power_of_2_above(d - 2 * half), width)
    return _Constants(max(heads, 1), d, half, pairs, rest, call.style == "gptj", rows, gpu.dependent_launch, store)


def _table_integers(call: RopeCall | RopeAndStoreCall) -> dict[str, int]:
    return {"positions": call.cos.shape[0]} | ({} if call.axes is None else {"axes": call.positions.shape[0]})


def rope(call: RopeCall, gpu: Gpu) -> Plan:
    heads, row_bytes = call.x.shape[1], call.x.shape[2] * call.x.itemsize
    half, whole = (_constants(gpu, call.x, call, None, settings.TILE_BYTES // parts) for parts in (2, 1))

    def work(call: RopeCall) -> Work:
        rows = call.x.shape[0] * heads
        halved = settings.takes_half_tiles(rows * row_bytes, gpu)
        programs = (cdiv(rows, half.rows), 0) if halved else (0, cdiv(rows, whole.rows))
        return Work({"query_rows": rows, **_table_integers(call)}, programs)

    kernels = [Kernel(npo_rope, c, warps=4) for c in (half, whole)]
    return plan(call, gpu, ("x", "cos", "sin", "out"), kernels, work)


def rope_and_store(call: RopeAndStoreCall, gpu: Gpu) -> Plan:
    heads = call.query.shape[1]
    store = cache.store_constants(gpu, call.store)
    c = _constants(gpu, call.query, call, store, settings.TILE_BYTES)

    def work(call: RopeAndStoreCall) -> Work:
        integers, rows = cache.store_integers(call, store), call.query.shape[0] * heads
        key_tiles = cdiv(integers["rows"], store.rows)
        integers |= {"query_rows": rows, **_table_integers(call), "key_tiles": key_tiles}
        return Work(integers, [key_tiles + cdiv(rows, c.rows)])

    data = ("query", "key", "value", "cos", "sin", "key_cache", "value_cache")
    # Most calls are a decode step's few tokens, for which twice the threads cut the latency by a quarter.
    kernels = [Kernel(npo_rope_and_store, c, warps=8)]
    return plan(call, gpu, data, kernels, work, cache.store_floats)


@triton.jit
def _outside(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    return ((x < 0) | (x >= count.to(x.dtype))).to(tl.int32)


@triton.jit
def _positions(t: Pointers, s: Strides, n: Numbers, token: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Each row's position, and whether the tables have it.

    With axes a row has several, so its token stands for them. All must be in the tables, and every axis must exist.
    """
    if t.axes is None:
        position = tl.load(at(t.positions, s.positions, token), exists, 0)
        valid = exists & (position >= 0) & (position < n.positions.to(position.dtype))
    else:
        position, faults = token, tl.zeros_like(token)
        for axis in range(n.axes):
            given = tl.load(at2(t.positions, s.positions, tl.cast(axis, tl.int32), token), exists, 0)
            faults += _outside(given, n.positions)
        for start in tl.static_range(0, C.half, C.pairs):
            faults += tl.sum(_outside(_axes(t, s, start + tl.arange(0, C.pairs), C), n.axes))
        valid = exists & (faults == 0)
    return position, valid


@triton.jit
def _axes(t: Pointers, s: Strides, pairs: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(at(t.axes, s.axes, pairs), pairs < C.half, 0)


@triton.jit
def _rotate(
    t: Pointers, s: Strides, source: tl.tensor, target: tl.tensor, position: tl.tensor, exists: tl.tensor,
    valid: tl.tensor, scale: tl.tensor, SCALED: tl.constexpr, PASS_THROUGH: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Reads the rows that exist, without waiting for their positions, and writes the valid ones.

    A rotated value is rounded to the data's dtype before any scale, as it would be between two separate calls.
    """
    source, target, exists, valid = source[:, None], target[:, None], exists[:, None], valid[:, None]
    dtype: tl.constexpr = source.dtype.element_ty
    for start in tl.static_range(0, C.half, C.pairs):
        pairs = start + tl.arange(0, C.pairs)[None, :]
        both = 2 * start + tl.arange(0, 2 * C.pairs)[None, :]
        if C.interleaved:
            x = tl.load(source + both, exists & (both < 2 * C.half), 0.0)
            a, b = tl.split(tl.reshape(x, [source.shape[0], C.pairs, 2]))
        else:
            a = tl.load(source + pairs, exists & (pairs < C.half), 0.0)
            b = tl.load(source + C.half + pairs, exists & (pairs < C.half), 0.0)
        if t.axes is None:
            cos = tl.load(at(t.cos, s.cos, position)[:, None] + pairs, valid & (pairs < C.half), 0.0).to(tl.float32)
            sin = tl.load(at(t.sin, s.sin, position)[:, None] + pairs, valid & (pairs < C.half), 0.0).to(tl.float32)
        else:
            live = valid & (pairs < C.half)
            rows = tl.load(at2(t.positions, s.positions, _axes(t, s, pairs, C), position[:, None]), live, 0)
            cos = tl.load(at(t.cos, s.cos, rows) + pairs, live, 0.0).to(tl.float32)
            sin = tl.load(at(t.sin, s.sin, rows) + pairs, live, 0.0).to(tl.float32)
        wide_a, wide_b = a.to(tl.float32), b.to(tl.float32)
        a, b = tl.fma(wide_a, cos, -(wide_b * sin)).to(dtype), tl.fma(wide_b, cos, wide_a * sin).to(dtype)
        if C.interleaved:
            put(target + both, tl.interleave(a, b), valid & (both < 2 * C.half), scale, SCALED)
        else:
            put(target + pairs, a, valid & (pairs < C.half), scale, SCALED)
            put(target + C.half + pairs, b, valid & (pairs < C.half), scale, SCALED)
    if PASS_THROUGH:
        for start in tl.static_range(2 * C.half, C.d, C.rest):
            rest = start + tl.arange(0, C.rest)[None, :]
            put(target + rest, tl.load(source + rest, exists & (rest < C.d), 0.0), valid & (rest < C.d), scale, SCALED)


@triton.jit
def _rotate_tile(
    t: Pointers, s: Strides, n: Numbers, tile: tl.tensor, x: tl.tensor, x_strides: tl.tuple, out: tl.tensor,
    out_strides: tl.tuple, PASS_THROUGH: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    rows = tile * C.rows + tl.arange(0, C.rows)
    token, head = split_rows(rows, C.heads)
    exists = rows < n.query_rows
    position, valid = _positions(t, s, n, token, exists, C)
    source, target = at2(x, x_strides, token, head), at2(out, out_strides, token, head)
    _rotate(t, s, source, target, position, exists, valid, None, False, PASS_THROUGH, C)


@triton.jit
def npo_rope(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    begin(C)
    _rotate_tile(t, s, n, tl.program_id(0), t.x, s.x, t.out, s.out, True, C)


@triton.jit
def npo_rope_and_store(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    """The first `n.key_tiles` programs take K and V, and the others the queries."""
    begin(C)
    if tl.program_id(0) < n.key_tiles:
        to = cache.find_slots(t, s, n, tl.program_id(0), C.store)
        position, valid = _positions(t, s, n, to.token, to.exists, C)
        valid &= to.valid
        if t.value is not None:
            v = cache.read_values(t, s, to, C.store)
        source = at2(t.key, s.key, to.token, to.head)
        target = at3(t.key_cache, s.key_cache, to.block, to.page_row, to.head)
        scale = cache.row_scales(t.k_scale, s.k_scale, n.k_scale, to.head)
        _rotate(t, s, source, target, position, to.exists, valid, scale, C.store.k.scaled, True, C)
        if t.value is not None:
            cache.write_values(t, s, n, to, v, valid, C.store)
    else:
        _rotate_tile(t, s, n, tl.program_id(0) - n.key_tiles, t.query, s.query, t.query, s.query, False, C)
