"""Plans the Hopper kernels."""

import math
from dataclasses import dataclass, fields, replace

import torch

from npu_paged_ops.ops.attention import AttentionProblem

from ...runtime.driver import SWIZZLE_BYTES, Boxes
from ...runtime.gpu import Gpu
from ...runtime.plan import Kernel, Plan, Work, is_aligned
from ...settings import cdiv, power_of_2_above
from ..problem import Constants, Schedule, plan_schedule
from ..results import join_kernel, join_lanes
from . import work_list
from .few_heads import mla_few_heads
from .join import join_work
from .mla import mla
from .prefill import prefill
from .tiles import LEG_KEYS

_SPLIT_WAVES = 4  # the scratch has room for this many full pieces an SM
_LEAST_SPLIT = 512  # keys; no shorter context repays the launch of a join
_MOST_LIST_SPLITS = 32


@dataclass(frozen=True)
class _Shape:
    consumers: int
    rows: int  # in a tile
    keys: int  # in a KV tile
    stages: int  # KV tiles of K, and of V, in shared memory
    query_stages: int
    float8_stages: int  # float8 ones, beside those
    piece_cost: float  # writing and reading a full piece, in steps


@dataclass(frozen=True)
class _Constants(_Shape, Constants):
    rough_tanh: bool
    bfloat16: bool  # the dtype of the weights, and of V in its ring; or else float16
    recast: bool  # bfloat16 queries become float16: see `queries`
    widened: bool  # see `widen_half`
    overlapping: bool  # see `column_start`
    invariant: bool
    optimistic: bool  # clear KV tiles skip the search for a maximum, until a warp meets one that needed it
    early_keys: int  # of a KV tile, weighed while the previous KV tile's P V runs
    leg_steps: int  # the most in one of prefill's tiles; 0 for any number
    box: int  # keys in one copy
    value_width: int  # channels of V in an accumulator
    key_tail: int  # see `_tail`
    value_tail: int  # beside `value_width`
    passes: int  # over a tile's keys, each for `value_width` channels
    wide_stores: bool  # lanes exchange their results, through 2 KB of shared memory a consumer
    product_width: int  # and in one wgmma


def _prefill_shape(call: AttentionProblem, d: int, dv: int) -> _Shape:
    """Shared memory holds 227 KB. From heads of 128 on, the rings take all but a few."""
    float8, widest = call.key_cache.itemsize == 1, max(d, dv)
    consumers = 3 if widest <= 64 and not float8 else 2  # the softmax outlasts such small products: three hide it
    if widest <= 96 and call.key is not None and not call.causal:
        # An encoder's texts and windows are often short. They gain up to 40% from this, and long ones lose 2 to 8%.
        keys, stages, query_stages = 64, 4, 2
    elif widest <= 128:
        keys, stages, query_stages = 128, consumers, 1 if float8 and widest > 96 else 2
    elif d <= 192 and dv <= 128:
        keys, stages, query_stages = (64, 3, 1) if float8 else (128, 2, 1)
    else:
        return _Shape(2, 128, 64 if d <= 256 else 32, 2, 1, int(float8), 4.0)
    return _Shape(consumers, 64 * consumers, keys, stages, query_stages, 2 * float8, 256 / keys)


def _mla_shape(call: AttentionProblem, heads: int) -> _Shape:
    """A tile of under 64 rows is `mla_few_heads`'s, and holds one query."""
    one_query = call.cu_seqlens_q is None or call.indices is not None
    rows = min(max(power_of_2_above(heads), 16), 64) if one_query else 64
    return _Shape(1, rows, 64, 0, 0, 0, rows / 16)


def _tail(size: int) -> int:
    """A head that passes 64 channels by little keeps the rest in a narrow buffer, and product, of its own."""
    return 16 * cdiv(size % 64, 16) if 64 < size <= 96 else 0


def _constants(call: AttentionProblem, c: Constants) -> _Constants:
    is_mla, float8 = call.is_mla, call.key_cache.itemsize == 1
    if call.key_rope is not None:  # only the loaders know that a head's last channels lie apart
        c = replace(c, d=c.d + call.key_rope.shape[2])
    plain_float8 = float8 and call.scale_cache is None and (call.rope_cache is None or call.rope_cache.itemsize == 1)
    bfloat16 = call.query.dtype == torch.bfloat16 and not plain_float8
    value_width = c.dv if is_mla else min(max(c.dv_padded, 64), 256)
    shape = _mla_shape(call, c.group) if is_mla else _prefill_shape(call, c.d, c.dv)
    # Small boxes keep the rows to clean few, which counts in MLA's KV tiles: they are a third of shared memory.
    box = min(16 if is_mla else 64, shape.keys)
    if is_mla and (float8 or call.indices is not None or call.rope_cache is None):
        box = 1
    elif call.key is None:
        box = (
            math.gcd(c.page, box)
            if c.page % 8 == 0 and is_aligned(call.key_cache) and is_aligned(call.value_cache)
            else 1
        )
    # With three consumers a second look at the scores would spill; with a wider V it saves nothing.
    optimistic = bfloat16 and value_width <= 128 and shape.consumers == 2 and not call.batch_invariant
    key_tail, value_tail = (_tail(size) if box > 1 or float8 else 0 for size in (c.d, c.dv))
    passes, value_width = cdiv(c.dv, value_width), value_width // 2 if value_tail else value_width
    return _Constants(
        **vars(c),
        **vars(shape),
        rough_tanh=c.capped and bfloat16 and call.lse is None,
        bfloat16=bfloat16,
        recast=call.query.dtype == torch.bfloat16 and not bfloat16,
        widened=float8 and is_mla,
        overlapping=box > 1 and not float8,
        invariant=call.batch_invariant,
        optimistic=optimistic,
        early_keys=0 if shape.consumers == 3 else shape.keys * (3 if optimistic else 4) // 8,
        leg_steps=LEG_KEYS.value // shape.keys if float8 and not is_mla else 0,
        box=box,
        value_width=value_width,
        key_tail=key_tail,
        value_tail=value_tail,
        passes=passes,
        wide_stores=not float8 and c.d <= 448,
        product_width=min(value_width, 128 if float8 else 256),  # ptxas refuses 256 in a program of 16 warps
    )


def _maps(call: AttentionProblem, c: _Constants) -> list[tuple[str, Boxes]]:
    """The tensors that TMA reads, and then the same again for their tails, or the keys' rope part."""
    if c.box == 1:
        return []
    names = ("key_cache", "rope_cache" if call.is_mla else "value_cache") if call.key is None else ("key", "value")
    rows = (1, c.box, 1) if call.key is None else (c.box, 1)
    widths = [SWIZZLE_BYTES // call.key_cache.itemsize] * 2
    if (c.key_tail or c.value_tail) and not c.float8_stages:
        widths += [c.key_tail or 16, c.value_tail or 16]
    boxes = list(zip(names * 2, widths, strict=False))
    if call.key_rope is not None:
        boxes[2:3] = [("key_rope", widths[0])]
    return [(name, Boxes.of(getattr(call, name), (*rows, width))) for name, width in boxes]


def plan_hopper(call: AttentionProblem, gpu: Gpu) -> Plan:
    c = _constants(call, Constants.of(call, gpu))
    kernel = prefill if not call.is_mla else mla if c.rows == 64 else mla_few_heads
    attend = Kernel(kernel, c, warps=4, maps=_maps(call, c), may_stream=c.box > 1 or call.is_mla)
    kernels = [attend, join_kernel(join_work, c, warps=work_list.JOIN_ROWS.value)]
    is_mla = call.is_mla  # `checked_work` must not hold on to the call
    kernels, work = _dense(kernels, c, gpu, is_mla) if call.indices is None else _sparse(kernels, c, gpu)

    def checked_work(n: dict[str, int]) -> Work:
        if is_mla and c.box == 1 and (slots := (n["last_key_block"] + 1) * c.page) > 1 << 31:
            raise ValueError(f"latent_cache must hold at most 2^31 tokens, got {slots}")
        return work(n)

    return plan_schedule(call, gpu, (kernels, checked_work))


def _scratch_floats(n: dict[str, int], most_keys: int, c: _Constants, gpu: Gpu) -> int:
    """The pieces, the work list, and the sums of each program's earlier legs."""
    has_legs = (c.leg_steps or c.recast) and most_keys > LEG_KEYS.value
    legs = gpu.sms * c.rows * (c.value_width + c.value_tail + 2) if has_legs else 0
    return n["pieces"] * (c.dv + 2) + work_list.ENTRIES.value + (n["batch"] + 1) * work_list.ENTRY.value + legs


def _sparse(kernels: list[Kernel], c: _Constants, gpu: Gpu) -> Schedule:
    join_cost = c.piece_cost * (1 + min(c.group, c.rows) / c.rows)  # half of it is the same for any rows

    def work(n: dict[str, int]) -> Work:
        rows, tiles, steps = n["query_rows"], n["tokens"] * cdiv(c.group, c.rows), cdiv(n["list_size"], c.keys)

        def time(splits: int) -> float:
            return cdiv(tiles * splits, gpu.sms) * (cdiv(steps, splits) + 1 + (splits > 1) * join_cost)

        most_splits = min(steps, _SPLIT_WAVES * gpu.sms // max(tiles, 1), _MOST_LIST_SPLITS)
        splits = min(range(1, most_splits + 1), key=time, default=1)
        pieces, lanes = rows * splits * (splits > 1), join_lanes(rows, c.dv, gpu)
        n |= {"splits": splits, "most_items": tiles * splits, "pieces": pieces, "lanes": lanes}
        n["streaming"] = int(tiles <= n["batch"])  # or else a sequence's other tiles list many of the same keys
        joiners = min(cdiv(rows, work_list.JOIN_ROWS.value), pieces, 2 * gpu.sms // lanes) * lanes
        return Work(n, [min(tiles * splits, gpu.sms), joiners], _scratch_floats(n, n["list_size"], c, gpu))

    return kernels, work


def _dense(kernels: list[Kernel], c: _Constants, gpu: Gpu, is_mla: bool) -> Schedule:
    sms, join_rows = gpu.sms, work_list.JOIN_ROWS.value
    listing = work_list.Constants(*(getattr(c, field.name) for field in fields(work_list.Constants)))
    lister = Kernel(work_list.list_work, listing, warps=4, tensors=("context_lens", "cu_seqlens_q", "cu_seqlens_k"))

    def work(n: dict[str, int]) -> Work:
        batch, tokens, rows = n["batch"], n["tokens"], n["query_rows"]
        span = min(n["capacity"], n["reach"] + c.rows)
        steps = cdiv(span, c.keys) + c.windowed  # the most in a tile; a window may begin within a KV tile
        least_tiles = rows // c.rows
        may_split = span > _LEAST_SPLIT and steps * sms > least_tiles  # or no tile can outweigh an SM's share
        most_splits = min(steps, work_list.MOST_SPLITS.value) if may_split and not c.invariant else 1
        pieces = min(rows * most_splits, _SPLIT_WAVES * sms * c.rows) if most_splits > 1 else 0
        tiles = (tokens * c.group // c.rows + min(batch + 1, tokens)) * c.kv_heads
        most_items = min(tiles * most_splits, tiles + pieces)
        lanes = join_lanes(rows, c.dv, gpu)
        # A sequence's few tiles run side by side. With many, L2 must keep its keys for those that come later.
        streaming = int(tokens * c.group <= batch * c.rows * (8 if is_mla else 1) and c.passes == 1)
        n |= {"sms": sms, "pieces": pieces, "most_items": most_items, "lanes": lanes, "streaming": streaming}
        joiners = min(rows // join_rows + batch, pieces, 2 * sms // lanes) * lanes
        programs = [min(tokens, 1), min(most_items * c.passes, sms), joiners]
        return Work(n, programs, _scratch_floats(n, n["capacity"], c, gpu))

    return [lister, *kernels], work
