"""Plans the portable kernels."""

from dataclasses import dataclass

import torch

from npu_paged_ops.ops._backend import lacking
from npu_paged_ops.ops.attention import AttentionProblem

from ...runtime.compiler import KernelTooLarge
from ...runtime.gpu import INTERPRETING, Gpu
from ...runtime.plan import Kernel, Plan, Work, alignment, is_aligned
from ...settings import cdiv
from ..problem import LEAST_FACTOR, Constants, Schedule, plan_schedule
from ..results import join_kernel, join_lanes, piece_floats
from . import PLAIN_SCORES
from .parts import Parts, narrow_parts, paired_parts, parts_of
from .settings import Settings, Shape, choose, share_count, split_count
from .sparse import attend_lists
from .split_kv import attend_tiles, join_tiles
from .splits import ENTRY, FINER, HEADER, JOIN, list_splits
from .stream_k import NOTE, attend_shares, join_shares

_INVARIANT_SPLITS = 32  # enough to fill a GPU with one long sequence of 8 KV heads
_LEAST_PIECE = 512  # keys; writing and joining a shorter piece costs more than it saves
_LEAST_LISTED = 256  # of a list. Lists are short, so longer pieces would leave most SMs idle in a small batch


@dataclass(frozen=True, kw_only=True)
class _Constants(Settings, Constants):
    key: Parts
    rope: Parts
    value_parts: Parts
    paired: bool  # see `paired_parts`
    scale_group: int  # channels that share a scale of the `scale_cache`
    two_factors: bool  # MLA's two products have a factor each, for a cache that is still float8 when it meets Q
    float8_number: bool  # there is an `n.float8_scale`
    one_query: bool
    aligned: bool  # KV tiles start at multiples of their size
    folded: bool  # the scores need only a positive factor, which the exponential's own multiply-add applies
    boost: float  # weights are 2^boost times too large, so that float16 does not flush small ones to 0
    adds_apart: bool  # tensor cores truncate small terms of a large sum, by 0.3% of it over 128k keys
    late_sum: bool
    never_split: bool
    may_list: bool  # the device may decide which sequences are split
    least_steps: int  # in a piece of `attend_tiles`


def _is_gathered(call: AttentionProblem) -> bool:
    """Whether it is MLA whose latent is listed token by token, or is widened on its way."""
    return call.indices is not None or (call.is_mla and call.key_cache.itemsize == 1)


def _is_paired(call: AttentionProblem) -> bool:
    """Whether it is a decode of float8 on tensor cores."""
    pairs = all(x.itemsize == 1 and alignment(x) > 1 for x in (call.key_cache, call.value_cache))
    return pairs and call.cu_seqlens_q is None and not call.is_mla and call.query.itemsize == 2 and not INTERPRETING


def _scale_group(call: AttentionProblem) -> int:
    return call.query.shape[2] // (1 if call.scale_cache is None else call.scale_cache.shape[3])


def _parts(call: AttentionProblem) -> tuple[Parts, Parts, Parts]:
    """Of K, of MLA's rope, and of V."""
    d, rope = call.query.shape[2], parts_of(0 if call.q_rope is None else call.q_rope.shape[2])
    # Given a product that is no wider than a decode's 16 rows, Triton has every warp repeat all of a step's work.
    least = 32 if call.cu_seqlens_q is None and call.query.itemsize == 2 else 16
    if _is_paired(call):
        return paired_parts(d), rope, paired_parts(call.out.shape[2], least)
    key = narrow_parts(d, call.key_cache.itemsize, _scale_group(call)) if _is_gathered(call) else parts_of(d)
    return key, rope, key if call.is_mla else parts_of(call.out.shape[2], least)


def plan_portable(call: AttentionProblem, gpu: Gpu) -> Plan:
    key, rope, value = _parts(call)
    caches = [x for x in (call.key_cache, call.value_cache, call.rope_cache, call.key_rope) if x is not None]
    second_bytes = (rope.width + (0 if call.is_mla else value.width)) * caches[-1].itemsize
    shape = Shape(
        group=max(call.query.shape[1] // call.key_cache.shape[2], 1),
        key_width=key.width + rope.width,
        value_width=value.width,
        itemsize=call.query.itemsize,
        token_bytes=key.width * call.key_cache.itemsize + second_bytes,
        one_query=call.one_query,
        window=call.window,
        copied=all(is_aligned(x) and x.itemsize > 1 for x in caches),
        even_parts=len({part.width for parts in (key, rope, value) for part in parts.each}) == 1,
        tree=call.tree_mask is not None,
        gathered=_is_gathered(call),
        widened_bytes=key.width * call.query.itemsize if call.is_mla and call.key_cache.itemsize == 1 else 0,
    )
    settings = choose(shape, gpu, call.batch_invariant)
    if call.query.shape[1] == 0:
        return plan_schedule(call, gpu, ([], lambda n: Work(n, [])))
    while True:
        try:
            c = _constants(gpu, call, shape, settings)
            if call.indices is not None:
                schedule = _lists(gpu, c)
            else:
                schedule = _shares(gpu, c) if c.by_shares else _tiles(gpu, c, call.batch_invariant)
            return plan_schedule(call, gpu, schedule)._replace(in_slices=call.batch_invariant and c.one_query)
        except KernelTooLarge:
            if (smaller := settings.smaller()) is None:
                raise
            settings = smaller


def _constants(gpu: Gpu, call: AttentionProblem, shape: Shape, settings: Settings) -> _Constants:
    short = call.window is not None and call.window <= _LEAST_PIECE
    key, rope, value = _parts(call)
    rescaled = call.scale_cache is not None
    float8_values = call.value_cache.itemsize == 1 and not rescaled
    float8_rope = call.rope_cache is not None and call.rope_cache.itemsize == 1
    return _Constants(
        **vars(Constants.of(call, gpu)),
        **vars(settings),
        key=key,
        rope=rope,
        value_parts=value,
        paired=_is_paired(call),
        scale_group=_scale_group(call),
        two_factors=call.is_mla and (float8_values or float8_rope),
        float8_number=call.float8_scale_number is not None,
        one_query=shape.one_query,
        aligned=not (shape.one_query and call.window is not None),
        folded=not lacking(call, PLAIN_SCORES) and settings.rows >= 64 and call.score_factor > LEAST_FACTOR,
        boost=15.0 * (call.value_cache.dtype != torch.bfloat16 and call.query.dtype != torch.float32),
        adds_apart=float8_values and call.query.dtype == torch.bfloat16,
        never_split=not settings.by_shares and (short if shape.one_query else call.batch_invariant),
        may_list=not shape.one_query and not call.batch_invariant,
        late_sum=settings.rows < 64,
        least_steps=cdiv(_LEAST_PIECE if call.indices is None else _LEAST_LISTED, settings.keys),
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
        programs = [shares * units if batch else 0, joined * lanes]
        return Work(n, programs, piece_floats(pieces, c.dv) + shares * NOTE.value)

    join = join_kernel(join_shares, c, warps=1)
    return [Kernel(attend_shares, c, c.warps, may_stream=True), join], work


def _tiles(gpu: Gpu, c: _Constants, invariant: bool) -> Schedule:
    kernels = [Kernel(list_splits, c, warps=16)] if c.may_list else []
    kernels.append(Kernel(attend_tiles, c, c.warps, c.registers, may_stream=c.one_query))
    if not c.never_split:
        kernels.append(join_kernel(join_tiles, c, warps=1, may_list=c.may_list))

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
        return Work(n, programs[: len(kernels)], piece_floats(pieces, c.dv) + notes)

    return kernels, work


def _lists(gpu: Gpu, c: _Constants) -> Schedule:
    def work(n: dict[str, int]) -> Work:
        tiles, rows = n["tokens"] * cdiv(c.group, c.rows), n["query_rows"]
        most_pieces = max(min(split_count(tiles, c, gpu), cdiv(n["list_size"], c.least_steps * c.keys)), 1)
        split = most_pieces > 1
        lanes, pieces = join_lanes(rows, c.dv, gpu), rows * most_pieces * split
        n |= {"tiles": tiles, "most_pieces": most_pieces, "pieces": pieces, "lanes": lanes}
        programs = [tiles * most_pieces, min(rows, 16 * gpu.sms) * lanes * split]
        return Work(n, programs, (piece_floats(pieces, c.dv) + rows) * split)

    return [Kernel(attend_lists, c, c.warps), join_kernel(join_tiles, c, warps=1)], work
