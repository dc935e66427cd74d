"""Plans the Hopper kernels."""

from dataclasses import fields
from typing import Any

from npu_paged_ops.ops.attention import AttentionProblem

from ...runtime.driver import Boxes
from ...runtime.gpu import Gpu
from ...runtime.plan import Kernel, Plan, Work
from ...settings import cdiv
from ..problem import Constants, Schedule, plan_schedule
from ..results import join_kernel, join_lanes, piece_floats
from . import work_list
from .few_heads import mla_few_heads
from .join import join_work
from .loaders import float8_box_width
from .mla import mla
from .mla_float8 import mla_float8
from .prefill import prefill
from .settings import HopperConstants, choose
from .tiles import LEG_KEYS

_SPLIT_WAVES = 4  # the scratch has room for this many full pieces an SM
_LEAST_SPLIT = 512  # keys; no shorter context repays the launch of a join
_MOST_LIST_SPLITS = 32
_NARROW_ROWS = 32


def _maps(call: AttentionProblem, c: HopperConstants) -> list[tuple[str, Boxes]]:
    """The tensors that TMA reads, and then the same again for their tails, or the keys' rope part."""
    if c.box == 1:
        return []
    names = ("key_cache", "rope_cache" if call.is_mla else "value_cache") if call.key is None else ("key", "value")
    rows = (1, c.box, 1) if call.key is None else (c.box, 1)
    widths = [float8_box_width(x.shape[-1]) if (x := getattr(call, name)).itemsize == 1 else 64 for name in names]
    if c.key_tail or c.value_tail:
        widths += [c.key_tail or 16, c.value_tail or 16]
    boxes = list(zip(names * 2, widths, strict=False))
    if call.key_rope is not None:
        boxes[2:3] = [("key_rope", widths[0])]
    return [(name, Boxes.of(getattr(call, name), (*rows, width))) for name, width in boxes]


def _kernel(call: AttentionProblem, c: HopperConstants) -> Any:
    float8 = call.key_cache.itemsize == 1 and not c.widened
    return prefill if not call.is_mla else mla_float8 if float8 else mla if c.rows == 64 else mla_few_heads


def plan_hopper(call: AttentionProblem, gpu: Gpu) -> Plan:
    common = Constants.of(call, gpu)
    c = choose(call, common)
    schedule = _schedule(call, c, gpu)
    if _kernel(call, c) is mla_float8 and not call.one_query and 2 * c.group <= _NARROW_ROWS:  # two queries fit
        schedule = _either(_schedule(call, choose(call, common, _NARROW_ROWS), gpu), schedule)
    return plan_schedule(call, gpu, schedule)


def _either(narrow: Schedule, wide: Schedule) -> Schedule:
    """`mla_float8`'s time follows its rows, and a speculative step of few heads leaves half of a wide tile empty."""

    def work(n: dict[str, int]) -> Work:
        is_narrow, idle = n["query_rows"] <= _NARROW_ROWS * n["batch"], [0] * len(narrow[0])
        made = (narrow if is_narrow else wide)[1](n)
        return made._replace(programs=[*made.programs, *idle] if is_narrow else [*idle, *made.programs])

    return narrow[0] + wide[0], work


def _schedule(call: AttentionProblem, c: HopperConstants, gpu: Gpu) -> Schedule:
    # L2 hints lengthen a gather, which would cost prefill and sparse `mla` up to 7%.
    may_stream = c.box > 1 or (call.is_mla and (call.indices is None or c.rows < 64))
    attend = Kernel(_kernel(call, c), c, warps=4, maps=_maps(call, c), may_stream=may_stream)
    kernels = [attend, join_kernel(join_work, c, warps=work_list.JOIN_ROWS.value)]
    is_mla = call.is_mla  # `checked_work` must not hold on to the call
    kernels, work = _dense(kernels, c, gpu, is_mla) if call.indices is None else _sparse(kernels, c, gpu)

    def checked_work(n: dict[str, int]) -> Work:
        if is_mla and c.box == 1 and (slots := (n["last_key_block"] + 1) * c.page) > 1 << 31:
            raise ValueError(f"latent_cache must hold at most 2^31 tokens, got {slots}")
        return work(n)

    return kernels, checked_work


def _scratch_floats(n: dict[str, int], most_keys: int, c: HopperConstants, gpu: Gpu) -> int:
    """The pieces, the work list, and the sums of each program's earlier legs."""
    has_legs = c.leg_steps and most_keys > LEG_KEYS.value
    legs = gpu.sms * c.rows * (c.value_width + c.value_tail + 2) if has_legs else 0
    return piece_floats(n["pieces"], c.dv) + work_list.ENTRIES.value + (n["batch"] + 1) * work_list.ENTRY.value + legs


def _sparse(kernels: list[Kernel], c: HopperConstants, gpu: Gpu) -> Schedule:
    join_cost = (c.rows + min(c.group, c.rows)) / 16  # in steps; half of it is the same for any heads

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


def _dense(kernels: list[Kernel], c: HopperConstants, gpu: Gpu, is_mla: bool) -> Schedule:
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
