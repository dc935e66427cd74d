"""Plans the Hopper kernels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from npu_paged_ops.ops.attention import AttentionProblem

from ...runtime.driver import SWIZZLE_BYTES, Boxes
from ...runtime.gpu import Gpu
from ...runtime.plan import Kernel, Plan, Work
from ...settings import cdiv
from ..problem import Constants, plan_schedule
from ..results import JOIN_REGISTERS, join_lanes
from . import work_list
from .join import join_work
from .mla import mla
from .prefill import prefill

_SPLIT_WAVES = 4  # the scratch has room for this many full pieces an SM
_LEAST_SPLIT = 512  # keys; no shorter context repays the launch of a join


@dataclass(frozen=True)
class _Constants(Constants):
    rough_tanh: bool
    bfloat16: bool
    optimistic: bool  # clear KV tiles skip the search for a maximum, until a warp meets one that needed it
    rows: int  # in a tile
    keys: int  # in a KV tile
    early_keys: int  # of a KV tile, weighed while the previous KV tile's P V runs
    box: int  # keys in one copy
    consumers: int
    stages: int  # KV tiles of K, and of V, in shared memory
    query_stages: int
    piece_cost: float  # writing and reading a full piece, in steps


def _constants(call: AttentionProblem, c: Constants, is_mla: bool) -> _Constants:
    width = max(c.d, c.dv)
    if is_mla:  # small boxes keep the rows to clean few, in KV tiles that are a third of shared memory
        consumers, keys, stages, query_stages, box, piece_cost = 1, 64, 0, 0, 16, 3.0
    elif width == 64:  # the softmax outlasts the products, and it takes a third consumer to keep the tensor cores fed
        consumers, keys, stages, query_stages, box, piece_cost = 3, 128, 3, 2, 64, 2.0
    elif width == 128:
        consumers, keys, stages, query_stages, box, piece_cost = 2, 128, 2, 2, 64, 2.0
    else:  # the accumulator takes half of the registers, and one tile of queries a third of shared memory
        consumers, keys, stages, query_stages, box, piece_cost = 2, 64, 2, 1, 64, 4.0
    bfloat16 = call.query.dtype == torch.bfloat16
    optimistic = bfloat16 and width == 128  # at 64 a second look at the scores would spill; at 256 it saves nothing
    return _Constants(
        **vars(c),
        rough_tanh=c.capped and bfloat16 and call.lse is None,
        bfloat16=bfloat16,
        optimistic=optimistic,
        rows=64 * consumers,
        keys=keys,
        early_keys=0 if consumers == 3 else keys * (3 if optimistic else 4) // 8,
        box=math.gcd(c.page, box),
        consumers=consumers,
        stages=stages,
        query_stages=query_stages,
        piece_cost=piece_cost,
    )


def _boxes(cache: Tensor, box: int) -> Boxes:
    strides = [cache.itemsize * cache.stride(axis) if axis == 0 or cache.shape[axis] > 1 else 16 for axis in range(3)]
    return Boxes(tuple(cache.shape[1:]), tuple(strides), (1, box, 1, SWIZZLE_BYTES // cache.itemsize), cache.itemsize)


def plan_hopper(call: AttentionProblem, gpu: Gpu) -> Plan:
    rope_cache = call.rope_cache
    is_mla = rope_cache is not None
    c, sms, join_rows = _constants(call, Constants.of(call, gpu), is_mla), gpu.sms, work_list.JOIN_ROWS.value
    second = ("value_cache", call.value_cache) if rope_cache is None else ("rope_cache", rope_cache)
    maps = [(name, _boxes(cache, c.box)) for name, cache in (("key_cache", call.key_cache), second)]
    kernels = [
        Kernel(work_list.list_work, c, warps=4),
        Kernel(mla if is_mla else prefill, c, warps=4, maps=maps, may_stream=True),
        Kernel(join_work, c, warps=join_rows, registers=JOIN_REGISTERS),
    ]

    def work(n: dict[str, int]) -> Work:
        batch, tokens, rows = n["batch"], n["tokens"], n["query_rows"]
        span = min(n["capacity"], n["reach"] + c.rows)
        steps = cdiv(span, c.keys) + c.windowed  # the most in a tile; a window may begin within a KV tile
        least_tiles = rows // c.rows
        may_split = span > _LEAST_SPLIT and steps * sms > least_tiles  # or no tile can outweigh an SM's share
        most_splits = min(steps, work_list.MOST_SPLITS.value) if may_split else 1
        pieces = min(rows * most_splits, _SPLIT_WAVES * sms * c.rows) if most_splits > 1 else 0
        tiles = (tokens * c.group // c.rows + min(batch + 1, tokens)) * c.kv_heads
        most_items = min(tiles * most_splits, tiles + pieces)
        lanes = join_lanes(rows, c.dv, gpu)
        # A sequence's few tiles run side by side. With many, L2 must keep its keys for those that come later.
        streaming = int(tokens * c.group <= batch * c.rows * (8 if is_mla else 1))
        n |= {"sms": sms, "pieces": pieces, "most_items": most_items, "lanes": lanes, "streaming": streaming}
        joiners = min(rows // join_rows + batch, pieces, 2 * sms // lanes) * lanes
        list_size = work_list.ENTRIES.value + (batch + 1) * work_list.ENTRY.value
        return Work(n, [min(tokens, 1), min(most_items, sms), joiners], pieces * (c.dv + 2) + list_size)

    return plan_schedule(call, gpu, (kernels, work))
