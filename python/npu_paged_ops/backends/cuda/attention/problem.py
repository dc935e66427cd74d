"""What every attention kernel is told of a problem."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from npu_paged_ops.ops._limits import MAX_SIZE
from npu_paged_ops.ops.attention import AttentionProblem

from ..common import Pointers, Strides, at, clamp
from ..runtime.gpu import Gpu
from ..runtime.plan import Kernel, Plan, Work, plan
from ..settings import power_of_2_above

DATA = ("query", "q_rope", "key_cache", "rope_cache", "value_cache", "key", "key_rope", "value", "out", "scale_cache")
LEAST_FACTOR = 2.0**-41  # of the scores, where it must be positive: below the product of any two moderate floats

Schedule = tuple[list[Kernel], Callable[[dict[str, int]], Work]]  # the function takes `_integers`


class Numbers(NamedTuple):
    """`common.Numbers`, with the names that attention kernels read in `n`."""

    batch: tl.tensor
    tokens: tl.tensor
    capacity: tl.tensor  # the longest context that the tables and the bias hold
    last_key_block: tl.tensor
    last_value_block: tl.tensor
    key_rows: tl.tensor  # of unpaged keys
    tree_size: tl.tensor  # the tree mask's columns
    list_size: tl.tensor  # the columns of `indices`
    window: tl.tensor
    score_factor: tl.tensor
    value_factor: tl.tensor
    softcap: tl.tensor
    float8_scale: tl.tensor
    pieces: tl.tensor  # that the scratch holds
    lanes: tl.tensor  # programs that divide the channels of a join
    shares: tl.tensor  # stream-K's programs for a KV head
    tiles: tl.tensor  # split-KV's, for a KV head
    splits: tl.tensor  # the most pieces that it aims to cut a tile into
    most_pieces: tl.tensor  # and that it can
    workers: tl.tensor  # its programs for a tile
    sms: tl.tensor
    most_items: tl.tensor  # in Hopper's work list, or in split-KV's


@dataclass(frozen=True)
class Constants:
    """What every attention kernel is compiled for. Each kind of kernel adds its own."""

    kv_heads: int
    group: int  # query heads a KV head
    page: int
    d: int
    dv: int
    dv_padded: int
    causal: bool
    windowed: bool  # a query may not see the first keys
    capped: bool
    dependent_launch: bool

    @staticmethod
    def of(call: AttentionProblem, gpu: Gpu) -> "Constants":
        (_, heads, d), (_, page, kv_heads, dv) = call.query.shape, call.value_cache.shape
        return Constants(
            kv_heads, max(heads // kv_heads, 1), page, d, dv, power_of_2_above(dv), causal=call.causal,
            windowed=call.window is not None or call.key_ranges is not None, capped=call.softcap is not None,
            dependent_launch=gpu.dependent_launch,
        )  # fmt: skip


def plan_schedule(call: AttentionProblem, gpu: Gpu, schedule: Schedule) -> Plan:
    (kernels, work), page = schedule, call.key_cache.shape[1]
    unread: dict[str, Any] = {}
    if call.is_mla:  # its kernels use the latent that they loaded as K for V too
        unread = {"value_cache": None}
    elif call.key is not None:  # a cache's strides are compiled in, and those of unpaged keys may hold a length
        unread = {"key_cache": None, "value_cache": None}
    return plan(call._replace(**unread), gpu, DATA, kernels, lambda call: work(_integers(call, page)), _floats)


def _integers(call: AttentionProblem, page: int) -> dict[str, int]:
    tokens, heads, _ = call.query.shape
    key_blocks = value_blocks = len(call.key_cache if call.key is None else call.key)
    batch, width = call.block_table.shape if call.cu_seqlens_k is None else (len(call.cu_seqlens_k) - 1, key_blocks)
    if call.value_block_table is not None:
        value_blocks = call.value_cache.shape[0]
        width = min(width, call.value_block_table.shape[1])
    capacity = width * page if call.bias is None else min(width * page, call.bias.shape[2])
    capacity *= bool(key_blocks and value_blocks)
    lo, hi = call.visible(capacity, capacity)
    integers = {
        "batch": batch,
        "tokens": tokens,
        "query_rows": tokens * heads,
        "capacity": capacity,
        "reach": min(hi - lo, capacity),
        "last_key_block": max(key_blocks - 1, 0),
        "last_value_block": max(value_blocks - 1, 0),
        "window": min(call.window or MAX_SIZE, MAX_SIZE),
    }
    if call.key is not None:
        integers["key_rows"] = key_blocks
    if call.tree_mask is not None:
        integers["tree_size"] = call.tree_mask.shape[1]
    if call.indices is not None:
        integers["list_size"] = call.indices.shape[1]
    return integers


def _floats(call: AttentionProblem) -> dict[str, float]:
    floats = {"score_factor": call.score_factor, "value_factor": call.value_factor, "softcap": call.softcap or 0.0}
    return floats if call.float8_scale_number is None else floats | {"float8_scale": call.float8_scale_number}


@triton.jit
def queries_of(t: Pointers, s: Strides, n: Numbers, seq: tl.tensor) -> tl.tuple:
    """The first token, and the count. A wild offset leaves its sequences out: clamped, it would claim others' rows."""
    start = tl.load(at(t.cu_seqlens_q, s.cu_seqlens_q, seq), seq <= n.batch, 0).to(tl.int64)
    stop = tl.load(at(t.cu_seqlens_q, s.cu_seqlens_q, seq + 1), seq < n.batch, 0).to(tl.int64)
    stop = tl.where(seq == n.batch, n.tokens, stop)
    sane = (start >= 0) & (start <= stop) & (stop <= n.tokens)
    return tl.where(sane, start, 0).to(tl.int32), tl.where(sane, stop - start, 0).to(tl.int32)


@triton.jit
def first_key_row(t: Pointers, s: Strides, n: Numbers, seq: tl.tensor) -> tl.tensor:
    """Of unpaged keys. It is 0 where `cu_seqlens_k` has ended."""
    return clamp(tl.load(at(t.cu_seqlens_k, s.cu_seqlens_k, seq), seq <= n.batch, 0), n.key_rows)


@triton.jit
def paged_length(t: Pointers, s: Strides, n: Numbers, seq: tl.tensor) -> tl.tensor:
    return clamp(tl.load(at(t.context_lens, s.context_lens, seq), seq < n.batch, 0), n.capacity)


@triton.jit
def context_length(t: Pointers, s: Strides, n: Numbers, seq: tl.tensor) -> tl.tensor:
    """Clamped to what a row of the block table holds, or to the unpaged keys; 0 past the batch."""
    if t.cu_seqlens_k is not None:
        length = clamp(first_key_row(t, s, n, seq + 1) - first_key_row(t, s, n, seq), n.capacity)
    else:
        length = paged_length(t, s, n, seq)
    return length
