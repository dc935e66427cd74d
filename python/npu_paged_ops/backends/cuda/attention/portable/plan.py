"""Plans the portable kernels."""

import functools
from dataclasses import dataclass

import torch

from npu_paged_ops.ops._backend import lacking
from npu_paged_ops.ops.attention import AttentionProblem

from ...runtime.compiler import KernelTooLarge
from ...runtime.gpu import Gpu
from ...runtime.plan import Kernel, Plan, Work, is_aligned
from ...settings import cdiv, power_of_2_above, power_of_2_below
from ..problem import LEAST_FACTOR, Constants, Schedule, plan_schedule
from ..results import JOIN_REGISTERS, join_lanes
from . import PLAIN_SCORES
from .settings import Settings, Shape, choose, share_count, split_count
from .split_kv import attend_tiles, join_tiles
from .splits import ENTRY, FINER, HEADER, JOIN, list_splits
from .stream_k import NOTE, attend_shares, join_shares

_INVARIANT_SPLITS = 32  # enough to fill a GPU with one long sequence of 8 KV heads
_LEAST_PIECE = 512  # keys; writing and joining a shorter piece costs more than it saves


@dataclass(frozen=True)
class _Part:
    start: int
    width: int  # a power of two
    stop: int  # the head's size, which start + width may pass


@dataclass(frozen=True)
class _Parts:
    each: tuple[_Part, ...]
    count: int
    width: int


@functools.cache
def _parts(size: int) -> _Parts:
    """At most two, each as wide as a tensor core needs."""
    first = max(power_of_2_below(size), 16)
    second = max(power_of_2_above(size - first), 16) if size > first else 0
    widths = (2 * first, 0) if second == first else (first if size else 0, second)
    each = tuple(_Part(start, width, size) for start, width in zip((0, first), widths, strict=True) if width)
    return _Parts(each, len(each), sum(widths))


@dataclass(frozen=True, kw_only=True)
class _Constants(Settings, Constants):
    key: _Parts
    rope: _Parts
    value_parts: _Parts
    one_query: bool
    aligned: bool  # KV tiles start at multiples of their size
    folded: bool  # the scores need only a positive factor, which the exponential's own multiply-add applies
    boost: float  # weights are 2^boost times too large, so that float16 does not flush small ones to 0
    adds_apart: bool  # tensor cores truncate small terms of a large sum, by 0.3% of it over 128k keys
    late_sum: bool
    never_split: bool
    may_list: bool  # the device may decide which sequences are split
    least_steps: int  # in a piece of `attend_tiles`


def plan_portable(call: AttentionProblem, gpu: Gpu) -> Plan:
    d, dv, rope = call.query.shape[2], call.out.shape[2], 0 if call.q_rope is None else call.q_rope.shape[2]
    caches = [x for x in (call.key_cache, call.value_cache, call.rope_cache) if x is not None]
    key_width, value_width = _parts(d).width + _parts(rope).width, _parts(dv).width
    shape = Shape(
        group=max(call.query.shape[1] // call.key_cache.shape[2], 1),
        key_width=key_width,
        value_width=value_width,
        itemsize=call.query.itemsize,
        token_bytes=key_width * call.key_cache.itemsize + (0 if rope else value_width * call.value_cache.itemsize),
        one_query=call.cu_seqlens_q is None,
        window=call.window,
        streamed=all(is_aligned(x) and x.itemsize > 1 for x in caches),
        even_parts=len({part.width for size in (d, rope, dv) for part in _parts(size).each}) == 1,
        tree=call.tree_mask is not None,
    )
    settings = choose(shape, gpu, call.batch_invariant)
    if call.query.shape[1] == 0:
        return plan_schedule(call, gpu, ([], lambda n: Work(n, [])))
    while True:
        try:
            c = _constants(gpu, call, shape, settings, rope)
            schedule = _shares(gpu, c) if c.by_shares else _tiles(gpu, c, call.batch_invariant)
            return plan_schedule(call, gpu, schedule)._replace(in_slices=call.batch_invariant and c.one_query)
        except KernelTooLarge:
            if (smaller := settings.smaller()) is None:
                raise
            settings = smaller


def _constants(gpu: Gpu, call: AttentionProblem, shape: Shape, settings: Settings, rope: int) -> _Constants:
    short = call.window is not None and call.window <= _LEAST_PIECE
    return _Constants(
        **vars(Constants.of(call, gpu)),
        **vars(settings),
        key=_parts(call.query.shape[2]),
        rope=_parts(rope),
        value_parts=_parts(call.out.shape[2]),
        one_query=shape.one_query,
        aligned=not (shape.one_query and call.window is not None),
        folded=not lacking(call, PLAIN_SCORES) and settings.rows >= 64 and call.score_factor > LEAST_FACTOR,
        boost=15.0 * (call.value_cache.dtype != torch.bfloat16 and call.query.dtype != torch.float32),
        adds_apart=call.value_cache.itemsize == 1 and call.query.dtype == torch.bfloat16,
        never_split=not settings.by_shares and (short if shape.one_query else call.batch_invariant),
        may_list=not shape.one_query and not call.batch_invariant,
        late_sum=settings.rows < 64,
        least_steps=cdiv(_LEAST_PIECE, settings.keys),
    )


def _shares(gpu: Gpu, c: _Constants) -> Schedule:
    heads, units = c.kv_heads * c.group, c.kv_heads * cdiv(c.group, c.rows)

    def work(n: dict[str, int]) -> Work:
        batch = n["batch"]
        if batch * (cdiv(n["capacity"], c.keys) + 1 + c.seq_cost) >= (1 << 31) - (1 << 16):
            raise ValueError(
                f"block_table must cover fewer than 2^31 tiles of {c.keys} tokens, got {batch} rows of {n['capacity']}"
            )
        shares = share_count(units, batch, c, gpu)
        joined, pieces = min(batch, shares - 1) * heads, 2 * shares * heads
        lanes = join_lanes(joined, c.dv, gpu)
        n |= {"shares": shares, "pieces": pieces, "lanes": lanes, "streaming": 1}
        return Work(n, [shares * units if batch else 0, joined * lanes], pieces * (c.dv + 2) + shares * NOTE.value)

    join = Kernel(join_shares, c, warps=1, registers=JOIN_REGISTERS)
    return [Kernel(attend_shares, c, c.warps, may_stream=True), join], work


def _tiles(gpu: Gpu, c: _Constants, invariant: bool) -> Schedule:
    kernels = [Kernel(list_splits, c, warps=16)] if c.may_list else []
    kernels.append(Kernel(attend_tiles, c, c.warps, c.registers, may_stream=c.one_query))
    if not c.never_split:
        kernels.append(Kernel(join_tiles, c, warps=1, registers=JOIN_REGISTERS))

    def work(n: dict[str, int]) -> Work:
        batch, tokens, rows = n["batch"], n["tokens"], n["query_rows"]
        tiles = batch * cdiv(c.group, c.rows) if c.one_query else tokens and tokens * c.group // c.rows + batch + 1
        longest = min(n["capacity"], n["reach"] + (0 if c.one_query else c.rows + c.keys))
        pieces_of_longest = cdiv(longest, c.least_steps * c.keys)
        # One sequence has none to differ from, and short ones would gain less than the list's launches cost.
        listed = c.may_list and tokens > 0 and batch > 1 and pieces_of_longest > 2
        items = FINER.value * c.per_sm * gpu.sms // c.kv_heads if listed else 0
        if invariant:  # where a prefill tile's pieces end would depend on which queries share it
            splits = _INVARIANT_SPLITS if c.one_query else 1
        else:
            likely_tiles = max(cdiv(tokens * c.group, c.rows), min(batch, tokens))
            splits = 1 if items else split_count(likely_tiles * c.kv_heads, c, gpu)

        most_pieces = max(min(splits, pieces_of_longest), 1)
        # An idle program still holds an SM for a microsecond, so in a large batch each takes several pieces.
        workers = min(most_pieces, cdiv(64 * gpu.sms, max(tiles, 1) * c.kv_heads)) if c.one_query else most_pieces
        lanes, pieces, notes, joiners = join_lanes(rows, c.dv, gpu), 0, 0, 0
        if items:
            pieces, joiners = items * c.kv_heads * c.rows, min(rows * lanes, 16 * gpu.sms)
            notes = HEADER.value + batch * ENTRY.value + pieces // 2 * JOIN.value
        elif most_pieces > 1:
            pieces, notes, joiners = rows * most_pieces, rows, min(rows, 16 * gpu.sms) * lanes
        n |= {"splits": splits, "most_pieces": most_pieces, "workers": workers, "pieces": pieces}
        n |= {"tiles": tiles, "lanes": lanes, "most_items": items, "streaming": 1}
        programs = [min(items, 1)] * c.may_list + [(tiles * workers + items) * c.kv_heads, joiners]
        return Work(n, programs[: len(kernels)], pieces * (c.dv + 2) + notes)

    return kernels, work
