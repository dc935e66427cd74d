"""Cache load and store. A row is one head of one token, and a program moves a tile of consecutive rows."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl

from npu_paged_ops.ops.cache import LoadCall, StoreCall
from npu_paged_ops.ops.rope import RopeAndStoreCall

from . import settings
from .common import SCAN, Numbers, Pointers, Strides, at, at2, at3, begin, clamp, split_rows
from .runtime.gpu import Gpu
from .runtime.plan import Int64, Kernel, Plan, Work, plan
from .settings import cdiv, power_of_2_above


@dataclass(frozen=True)
class Head:
    """K's or V's."""

    size: int
    width: int  # channels in a step
    scaled: bool = False


@dataclass(frozen=True)
class CacheConstants:
    kv_heads: int
    page: int
    k: Head
    v: Head
    rows: int
    dependent_launch: bool
    cumsum: bool = False
    groups: int = 0  # of a key's channels, with a `scale_cache`. Then `k` describes one of them
    groups_at_once: int = 0


def _constants(gpu: Gpu, call: LoadCall | StoreCall, k_scaled: bool = False, v_scaled: bool = False) -> CacheConstants:
    _, page, kv_heads, d = call.key_cache.shape
    dv = d if call.value_cache is None else call.value_cache.shape[3]
    (k_rows, k_width), (v_rows, v_width) = (settings.row_tile(size, call.key.itemsize) for size in (d, dv))
    k, v = Head(d, k_width, k_scaled), Head(dv, v_width, v_scaled)
    cumsum = isinstance(call, LoadCall) and call.cumsum
    return CacheConstants(kv_heads, page, k, v, min(k_rows, v_rows), gpu.dependent_launch, cumsum)


def paged_cache_load(call: LoadCall, gpu: Gpu) -> Plan:
    c = _constants(gpu, call)

    def work(call: LoadCall) -> Work:
        (batch, width), rows, blocks = call.block_table.shape, call.key.shape[0] * c.kv_heads, call.key_cache.shape[0]
        chunk = settings.load_chunk(rows, c.rows, cdiv(batch, SCAN.value), gpu)
        integers = {"batch": batch, "rows": rows, "chunk": chunk, "blocks": blocks, "capacity": width * c.page}
        return Work(integers, [cdiv(rows, chunk) if batch else 0])

    return plan(call, gpu, ("key_cache", "value_cache", "key", "value"), [Kernel(npo_cache_load, c, warps=4)], work)


def paged_cache_store(call: StoreCall, gpu: Gpu) -> Plan:
    c = store_constants(gpu, call)
    if call.scale_cache is not None:
        groups = call.scale_cache.shape[3]
        size = c.k.size // groups
        group = Head(size, settings.row_tile(size, call.key.itemsize)[1])
        c = replace(c, k=group, groups=groups, groups_at_once=min(power_of_2_above(groups), c.k.width // group.width))

    def work(call: StoreCall) -> Work:
        integers = store_integers(call, c)
        return Work(integers, [cdiv(integers["rows"], c.rows)])

    data = ("key", "value", "key_cache", "value_cache", "scale_cache")
    return plan(call, gpu, data, [Kernel(npo_cache_store, c, warps=4)], work, store_floats)


def store_constants(gpu: Gpu, call: StoreCall) -> CacheConstants:
    for name, rows, cache in (("key_cache", call.key, call.key_cache), ("value_cache", call.value, call.value_cache)):
        if rows is not None and cache is not None and rows.dtype != cache.dtype:
            gpu.require_float8(name, cache)
    k_scaled = call.k_scale is not None or call.k_scale_number is not None
    v_scaled = call.v_scale is not None or call.v_scale_number is not None
    return _constants(gpu, call, k_scaled, v_scaled)


def store_integers(call: StoreCall | RopeAndStoreCall, c: CacheConstants) -> dict[str, int]:
    return {"rows": call.key.shape[0] * c.kv_heads, "slots": Int64(call.key_cache.shape[0] * c.page)}


def store_floats(call: StoreCall | RopeAndStoreCall) -> dict[str, float]:
    return {"k_scale": call.k_scale_number or 1.0, "v_scale": call.v_scale_number or 1.0}


@triton.jit
def _sequence_rows(t: Pointers, s: Strides, n: Numbers, seq: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A sequence's row count, and with `cumsum` its first row. Offsets outside the output leave it no rows."""
    entry = tl.load(at(t.context_lens, s.context_lens, seq), seq < n.batch, 0)
    if C.cumsum:
        start = entry.to(tl.int64)
        stop = tl.load(at(t.context_lens, s.context_lens, seq + 1), seq < n.batch, 0).to(tl.int64)
        sane = (start >= 0) & (start <= stop) & (stop <= n.rows // C.kv_heads)
        count = tl.where(sane, stop - start, 0)
    else:
        count = clamp(entry, n.capacity).to(tl.int64)
        start = count * 0
    return count * C.kv_heads, start * C.kv_heads


@triton.jit
def _skip_sequences(t: Pointers, s: Strides, n: Numbers, row: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """How many sequences, in whole steps, end before `row`, and their rows. A sum costs far less than a prefix sum."""
    seqs, rows = tl.cast(0, tl.int32), row * 0
    if not C.cumsum:
        goes_on = n.batch > SCAN
        while goes_on:
            after = rows + tl.sum(_sequence_rows(t, s, n, seqs + tl.arange(0, SCAN), C)[0])
            if after <= row:
                seqs, rows = seqs + SCAN, after
            goes_on = (after <= row) & (seqs < n.batch)
    return seqs, rows


@triton.jit
def _read_rows(source: tl.tensor, live: tl.tensor, HEAD: tl.constexpr) -> tl.tuple:
    steps: tl.tuple = ()
    for start in tl.static_range(0, HEAD.size, HEAD.width):
        channels = start + tl.arange(0, HEAD.width)[None, :]
        steps += (tl.load(source[:, None] + channels, live[:, None] & (channels < HEAD.size), 0.0),)
    return steps


@triton.jit
def _write_rows(target: tl.tensor, steps: tl.tuple, live: tl.tensor, scale: tl.tensor, HEAD: tl.constexpr) -> None:
    for i in tl.static_range((HEAD.size + HEAD.width - 1) // HEAD.width):
        channels = i * HEAD.width + tl.arange(0, HEAD.width)[None, :]
        put(target[:, None] + channels, steps[i], live[:, None] & (channels < HEAD.size), scale, HEAD.scaled)


@triton.jit
def put(target: tl.tensor, x: tl.tensor, mask: tl.tensor, scale: tl.tensor, SCALED: tl.constexpr) -> None:
    """Stores `x`, or `x / scale` with one scale a row. The conversion to float8 saturates."""
    if SCALED:
        wide, divisor = tl.broadcast(x.to(tl.float32), scale[:, None])
        x = tl.div_rn(wide, divisor)
    if x.dtype != target.dtype.element_ty:
        x = x.to(tl.float32).to(target.dtype.element_ty)
    tl.store(target, x, mask)


@triton.jit
def npo_cache_load(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    """A program fills `n.chunk` rows of the outputs, from whichever sequences have a part in them."""
    begin(C)
    low = tl.program_id(0).to(tl.int64) * n.chunk
    high = tl.minimum(low + n.chunk, n.rows)

    base, before = _skip_sequences(t, s, n, low, C)
    first_seq, last_seq, start = n.batch, tl.cast(-1, tl.int32), before
    while (base < n.batch) & (before < high):
        seqs = base + tl.arange(0, SCAN)
        base += SCAN
        counts, starts = _sequence_rows(t, s, n, seqs, C)
        if not C.cumsum:
            starts = before + tl.cumsum(counts, 0) - counts
            before += tl.sum(counts)
            start += tl.sum(tl.where(starts + counts <= low, counts, 0))
        overlaps = (starts < high) & (starts + counts > low) & (counts > 0)
        first_seq = tl.minimum(first_seq, tl.min(tl.where(overlaps, seqs, n.batch)))
        last_seq = tl.maximum(last_seq, tl.max(tl.where(overlaps, seqs, -1)))

    for step in range(first_seq, last_seq + 1):
        seq = tl.cast(step, tl.int32)
        count, offset = _sequence_rows(t, s, n, seq, C)
        if C.cumsum:
            start = offset
        _load_sequence(t, s, n, seq, start, tl.maximum(start, low), tl.minimum(start + count, high), C)
        start += count


@triton.jit
def _load_sequence(
    t: Pointers, s: Strides, n: Numbers, seq: tl.tensor, start: tl.tensor, low: tl.tensor, high: tl.tensor,
    C: tl.constexpr,
) -> None:  # fmt: skip
    """Fills rows low..high-1 from the sequence whose first row is `start`. A token that it lacks is written as 0."""
    first_token = tl.cast(0, tl.int32)
    if t.seq_starts is not None:
        given = tl.load(at(t.seq_starts, s.seq_starts, seq))
        first_token = tl.where(given < 0, n.capacity, clamp(given, n.capacity))
    for base in range(low, high, C.rows):
        rows = tl.cast(base, tl.int32) + tl.arange(0, C.rows)
        exists = rows < high.to(tl.int32)
        out_token, head = split_rows(rows, C.kv_heads)
        token = (first_token + out_token - start.to(tl.int32) // C.kv_heads).to(tl.uint32)
        listed = exists & (token < n.capacity.to(tl.uint32))
        block = tl.load(at2(t.block_table, s.block_table, seq, token // C.page), listed, 0)
        found = listed & (block >= 0) & (block < n.blocks.to(block.dtype))
        k = _read_rows(at3(t.key_cache, s.key_cache, block, token % C.page, head), found, C.k)
        v = _read_rows(at3(t.value_cache, s.value_cache, block, token % C.page, head), found, C.v)
        _write_rows(at2(t.key, s.key, out_token, head), k, exists, None, C.k)
        _write_rows(at2(t.value, s.value, out_token, head), v, exists, None, C.v)


class Slots(NamedTuple):
    """Where a tile of rows goes. Each field is [rows]."""

    token: tl.tensor
    head: tl.tensor
    exists: tl.tensor
    block: tl.tensor
    page_row: tl.tensor
    valid: tl.tensor  # the row exists and its slot is in the cache


@triton.jit
def find_slots(t: Pointers, s: Strides, n: Numbers, tile: tl.tensor, C: tl.constexpr) -> Slots:
    rows = tile * C.rows + tl.arange(0, C.rows)
    token, head = split_rows(rows, C.kv_heads)
    exists = rows < n.rows
    slot = tl.load(at(t.slot_mapping, s.slot_mapping, token), exists, 0).to(tl.int64).to(tl.uint64)
    return Slots(token, head, exists, slot // C.page, slot % C.page, exists & (slot < n.slots.to(tl.uint64)))


@triton.jit
def row_scales(scale: tl.tensor, strides: tl.tuple, number: tl.tensor, head: tl.tensor) -> tl.tensor:
    scales = tl.full(head.shape, number, tl.float32) if scale is None else tl.load(at(scale, strides, head))
    return scales.to(tl.float32)


@triton.jit
def read_values(t: Pointers, s: Strides, to: Slots, C: tl.constexpr) -> tl.tuple:
    """Does not wait for the slots: rows are read whether or not they will be stored."""
    return _read_rows(at2(t.value, s.value, to.token, to.head), to.exists, C.v)


@triton.jit
def write_values(
    t: Pointers, s: Strides, n: Numbers, to: Slots, v: tl.tuple, valid: tl.tensor, C: tl.constexpr
) -> None:
    target = at3(t.value_cache, s.value_cache, to.block, to.page_row, to.head)
    _write_rows(target, v, valid, row_scales(t.v_scale, s.v_scale, n.v_scale, to.head), C.v)


@triton.jit
def _group_scales(largest_bits: tl.tensor) -> tl.tensor:
    """The least power of two that brings each magnitude within float8's range. Infinity and NaN stay."""
    least = tl.div_rn(largest_bits.to(tl.float32, bitcast=True), 448.0)
    least = tl.where(least < 1e-4, 1e-4, least)
    above = ((least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(least < math.inf, above, least)


@triton.jit
def _store_by_group(t: Pointers, s: Strides, to: Slots, C: tl.constexpr) -> None:
    """Tiles are [rows, groups, channels]."""
    source = at2(t.key, s.key, to.token, to.head)[:, None, None]
    target = at3(t.key_cache, s.key_cache, to.block, to.page_row, to.head)[:, None, None]
    scales = at3(t.scale_cache, s.scale_cache, to.block, to.page_row, to.head)[:, None, None]
    exists, valid = to.exists[:, None, None], to.valid[:, None, None]
    for first in range(0, C.groups, C.groups_at_once):
        groups = first + tl.arange(0, C.groups_at_once)[None, :, None]
        largest = tl.zeros([C.rows, C.groups_at_once, 1], tl.int32)  # as bits, whose maximum keeps a NaN
        steps: tl.tuple = ()
        for start in tl.static_range(0, C.k.size, C.k.width):
            channels = start + tl.arange(0, C.k.width)[None, None, :]
            offsets, inside = groups * C.k.size + channels, (groups < C.groups) & (channels < C.k.size)
            x = tl.load(source + offsets, exists & inside, 0.0).to(tl.float32)
            largest = tl.maximum(largest, tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2, keep_dims=True))
            steps += ((x, offsets, inside),)
        scale = _group_scales(largest)
        tl.store(scales + groups, scale, valid & (groups < C.groups))
        for i in tl.static_range(len(steps)):
            x, offsets, inside = steps[i]
            tl.store(target + offsets, (x * tl.div_rn(1.0, scale)).to(target.dtype.element_ty), valid & inside)


@triton.jit
def npo_cache_store(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    begin(C)
    to = find_slots(t, s, n, tl.program_id(0), C)
    if t.scale_cache is None:
        k = _read_rows(at2(t.key, s.key, to.token, to.head), to.exists, C.k)
    if t.value is not None:
        v = read_values(t, s, to, C)
    if t.scale_cache is not None:
        _store_by_group(t, s, to, C)
    if t.value is not None:
        write_values(t, s, n, to, v, to.valid, C)
    if t.scale_cache is None:
        target = at3(t.key_cache, s.key_cache, to.block, to.page_row, to.head)
        _write_rows(target, k, to.valid, row_scales(t.k_scale, s.k_scale, n.k_scale, to.head), C.k)
