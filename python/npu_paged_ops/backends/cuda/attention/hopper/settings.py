"""The Hopper kernels' settings, as pure functions of the model's shapes."""

import math
from dataclasses import dataclass, replace

import torch

from npu_paged_ops.ops.attention import AttentionProblem

from ...runtime.gluon import PTXAS_13
from ...runtime.plan import is_aligned
from ...settings import cdiv, power_of_2_above
from ..problem import Constants
from .tiles import LEG_KEYS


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
class HopperConstants(_Shape, Constants):
    rough_tanh: bool
    bfloat16: bool  # the dtype of the weights, and of V in its ring; or else float16
    recast: bool  # bfloat16 queries become float16: see `queries`
    widened: bool  # see `widen_half`
    holds_queries: bool  # see `hold_queries`; it gains 3 to 7%
    invariant: bool
    optimistic: bool  # clear KV tiles skip the search for a maximum, until a warp meets one that needed it
    early_keys: int  # of a KV tile, weighed while the previous KV tile's P V runs
    leg_steps: int  # the most in a tile; 0 for any number
    box: int  # keys in one copy
    value_width: int  # channels of V in an accumulator
    key_tail: int  # see `_tail`
    value_tail: int  # beside `value_width`
    passes: int  # over a tile's keys, each for `value_width` channels
    wide_stores: bool  # lanes exchange their results, through 2 KB of shared memory a consumer
    product_width: int  # channels of V in one wgmma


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


def _mla_shape(rows: int, plain_float8: bool) -> _Shape:
    """Only `mla_float8` has stages: as many as fit beside its queries."""
    return _Shape(1, rows, 64, {16: 5, 32: 4, 64: 3}[rows] if plain_float8 else 0, 0, 0, 3 * rows / 32)


def _tail(size: int) -> int:
    """A head that passes 64 channels by little keeps the rest in a narrow buffer, and product, of its own."""
    return 16 * cdiv(size % 64, 16) if 64 < size <= 96 else 0


def choose(call: AttentionProblem, c: Constants, most_mla_rows: int = 64) -> HopperConstants:
    """`most_mla_rows` may be lowered only for `mla_float8`: `mla_few_heads` holds one query in a tile."""
    is_mla, float8 = call.is_mla, call.key_cache.itemsize == 1
    if call.key_rope is not None:  # only the loaders know that a head's last channels lie apart
        c = replace(c, d=c.d + call.key_rope.shape[2])
    plain_float8 = float8 and call.scale_cache is None and (call.rope_cache is None or call.rope_cache.itemsize == 1)
    bfloat16 = call.query.dtype == torch.bfloat16 and not plain_float8
    value_width = c.dv if is_mla else min(max(c.dv_padded, 64), 256)
    mla_rows = min(max(power_of_2_above(c.group), 16), most_mla_rows) if call.one_query else most_mla_rows
    shape = _mla_shape(mla_rows, plain_float8) if is_mla else _prefill_shape(call, c.d, c.dv)
    # Small boxes keep the rows to clean few, which counts in MLA's KV tiles: they are a third of shared memory.
    box = (32 if float8 else 16) if is_mla else min(64, shape.keys)
    widened = float8 and not plain_float8
    if is_mla and (widened or call.indices is not None or call.rope_cache is None):
        box = 1
    elif call.key is None:
        box = (
            math.gcd(c.page, box)
            if c.page % 8 == 0 and is_aligned(call.key_cache) and is_aligned(call.value_cache)
            else 1
        )
    # With three consumers a second look at the scores would spill; with a wider V it saves nothing.
    optimistic = bfloat16 and value_width <= 128 and shape.consumers == 2 and not call.batch_invariant
    spares_registers = call.bias is call.tree_mask is call.key_ranges is None and not PTXAS_13.value
    key_tail, value_tail = (_tail(size) if box > 1 or float8 else 0 for size in (c.d, c.dv))
    passes, value_width = cdiv(c.dv, value_width), value_width // 2 if value_tail else value_width
    return HopperConstants(
        **vars(c),
        **vars(shape),
        rough_tanh=c.capped and bfloat16 and call.lse is None,
        bfloat16=bfloat16,
        recast=call.query.dtype == torch.bfloat16 and not bfloat16,
        widened=widened,
        holds_queries=float8 and 96 < c.d <= 128 and c.dv <= 128 and spares_registers,
        invariant=call.batch_invariant,
        optimistic=optimistic,
        early_keys=0 if shape.consumers == 3 else shape.keys * (3 if optimistic else 4) // 8,
        leg_steps=LEG_KEYS.value // shape.keys if plain_float8 else 0,
        box=box,
        value_width=value_width,
        key_tail=key_tail,
        value_tail=value_tail,
        passes=passes,
        wide_stores=not float8 and c.d <= 448,
        product_width=min(value_width, 128 if float8 else 256),  # ptxas refuses 256 in a program of 16 warps
    )
