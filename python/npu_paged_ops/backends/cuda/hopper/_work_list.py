"""Lists a batch's work on the device. Plain Triton.

For each KV head, a sequence's queries are packed into rows ordered (token, head of the group) and cut into tiles of
`C.rows`. A tile's keys are cut into blocks of `C.keys`, and those may be split into pieces. A work item is one piece
of one tile. Rows that belong to no sequence form one more, with no keys.

Items wait in two queues: those of thin sequences, such as decodes, which are bound by memory, and the others, which are
bound by the tensor cores. Some programs start on each, so that both limits are met at once.

The list follows the pieces in the scratch, as int32:

    header    each queue's count of claimed items; the programs that start on thin ones; the batches of rows to join
    joins     GROUP x (stop batch, first token, first piece, splits, rows), for the sequences that are split
    entries   (batch + 1) x ENTRY, the dearest items first within each GROUP of sequences
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from npu_paged_ops.backends.cuda._common import at
from npu_paged_ops.backends.cuda._results import peaks
from npu_paged_ops.backends.cuda._softmax import context_length

GROUP = tl.constexpr(128)  # sequences sorted together; also the most that are split, and the most pieces of a tile
ENTRY, JOIN = tl.constexpr(9), tl.constexpr(5)  # fields
CLAIMED, THIN_PROGRAMS, JOINED, JOINS, ENTRIES = (tl.constexpr(i) for i in (0, 2, 3, 8, 8 + JOIN.value * GROUP.value))
JOIN_ROWS = tl.constexpr(8)  # in a program; few programs make a join with nothing to do cheap
_COST_OF_JOINING = tl.constexpr(2.0)  # of having anything to join, in blocks like every cost here


class Entry(NamedTuple):
    stop_item: tl.tensor  # of the wide queue, as far as this entry
    stop_thin_item: tl.tensor
    first_item: tl.tensor  # in its own queue
    seq: tl.tensor
    q_start: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor
    first_piece: tl.tensor
    splits: tl.tensor


class _Sequences(NamedTuple):
    q_start: tl.tensor
    q_len: tl.tensor
    kv_len: tl.tensor
    tiles: tl.tensor  # over all KV heads
    lightest: tl.tensor  # blocks of the first tile
    heaviest: tl.tensor  # and of the last; 0 without queries


@triton.jit
def work_list(t: tl.tuple, n: tl.tuple, C: tl.constexpr) -> tl.tensor:
    return (peaks(t, n, C) + n.pieces + n.pieces).to(tl.pointer_type(tl.int32))


@triton.jit
def block_range(n: tl.tuple, row: tl.tensor, q_len: tl.tensor, kv_len: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The first block, and the count of blocks, that the tile at `row` sees."""
    stop, first = kv_len, kv_len * 0
    if C.causal:
        stop = kv_len - q_len + tl.minimum((row + C.rows - 1) // C.group + 1, q_len)
    if C.windowed:
        first = tl.maximum(kv_len - q_len + row // C.group + 1 - n.window, 0) // C.keys
    return first, tl.maximum((stop + C.keys - 1) // C.keys - first, 1)


@triton.jit
def _read(t: tl.tuple, s: tl.tuple, n: tl.tuple, seqs: tl.tensor, C: tl.constexpr) -> _Sequences:
    """A wild offset leaves its sequences out."""
    if t.cu_seqlens_q is None:
        q_start, q_len = seqs, (seqs < n.batch).to(tl.int32)
    else:
        start = tl.load(at(t.cu_seqlens_q, s.cu_seqlens_q, seqs), seqs <= n.batch, 0).to(tl.int64)
        stop = tl.load(at(t.cu_seqlens_q, s.cu_seqlens_q, seqs + 1), seqs < n.batch, 0).to(tl.int64)
        stop = tl.where(seqs == n.batch, n.tokens, stop)
        sane = (start >= 0) & (start <= stop) & (stop <= n.tokens)
        q_start, q_len = start.to(tl.int32), tl.where(sane, stop - start, 0).to(tl.int32)
    kv_len = context_length(t, s, n, seqs)
    row_tiles = tl.cdiv(q_len * C.group, C.rows)
    lightest = block_range(n, 0, q_len, kv_len, C)[1]
    heaviest = tl.maximum(block_range(n, (row_tiles - 1) * C.rows, q_len, kv_len, C)[1], lightest)
    return _Sequences(q_start, q_len, kv_len, row_tiles * C.kv_heads, lightest, tl.where(q_len > 0, heaviest, 0))


@triton.jit
def _is_thin(x: _Sequences, C: tl.constexpr) -> tl.tensor:
    return x.q_len * C.group <= C.thin_rows


@triton.jit
def _add5(
    a0: tl.tensor, a1: tl.tensor, a2: tl.tensor, a3: tl.tensor, a4: tl.tensor,
    b0: tl.tensor, b1: tl.tensor, b2: tl.tensor, b3: tl.tensor, b4: tl.tensor,
) -> tl.tuple:  # fmt: skip
    return a0 + b0, a1 + b1, a2 + b2, a3 + b3, a4 + b4


@triton.jit
def _add2(a0: tl.tensor, a1: tl.tensor, b0: tl.tensor, b1: tl.tensor) -> tl.tuple:
    return a0 + b0, a1 + b1


@triton.jit
def _extremes(high_a: tl.tensor, low_a: tl.tensor, high_b: tl.tensor, low_b: tl.tensor) -> tl.tuple:
    return tl.maximum(high_a, high_b), tl.minimum(low_a, low_b)


@triton.jit
def _divide(t: tl.tuple, s: tl.tuple, n: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The most blocks in a piece, and the programs that start on thin items: 0 for a single queue.

    Every count of pieces for the heaviest tile is tried against three bounds on the finishing time: all work spread
    evenly; the whole waves that the big tiles take; and the heaviest piece alone.
    """
    lanes = tl.arange(0, GROUP)
    tops = lanes * 0
    for base in range(0, n.batch, GROUP):
        tops = tl.maximum(tops, _read(t, s, n, base + lanes, C).heaviest)
    top = tl.maximum(tl.max(tops), 1)

    zero = lanes * 0.0
    work, thin_work, big_tiles, big_work, big_rows = zero, zero, zero, zero, zero
    for base in range(0, n.batch, GROUP):
        x = _read(t, s, n, base + lanes, C)
        big = (2 * x.heaviest > top).to(tl.float32)
        cost = x.tiles * ((x.lightest + x.heaviest) * 0.5 + 1)
        work, thin_work = work + cost, thin_work + tl.where(_is_thin(x, C), cost, 0.0)
        big_tiles += big * x.tiles
        big_work += big * x.tiles * x.lightest
        big_rows += big * x.q_len * (C.kv_heads * C.group)
    all_work, thin, tiles, tile_work, rows = tl.reduce((work, thin_work, big_tiles, big_work, big_rows), 0, _add5)
    tiles = tl.maximum(tiles, 1.0)

    splits = (lanes + 1).to(tl.float32)
    extra = tl.where(lanes > 0, 1 + C.piece_cost * rows / (tiles * C.rows), 0.0)  # of a piece: to start, write and read
    even = (all_work + tiles * splits * extra) / n.sms
    waves = tl.ceil((tiles * splits - 0.5) / n.sms) * (tile_work / (tiles * splits) + extra)
    alone = tl.ceil((top - 0.5) / splits) + extra
    time = tl.maximum(tl.maximum(even, waves), alone) + tl.where(lanes > 0, _COST_OF_JOINING, 0.0)
    fits = (lanes == 0) | (rows * splits <= n.pieces)
    # Positive floats order like their bits, whose lowest make room for the candidate.
    best = tl.min(tl.where(fits, time.to(tl.int32, bitcast=True) & -GROUP | lanes, 0x7FFFFFFF)) % GROUP

    # Half of the programs saturate memory. Those that the wide items do not need to end with the thin ones join them.
    wide_programs = tl.minimum((all_work - thin) / tl.maximum(thin, 1.0), 1.0) * n.sms / 2
    mixed = (thin >= 8 * n.sms) & (all_work - thin >= 2 * n.sms)
    return tl.cdiv(top, best + 1), tl.where(mixed & (n.most_items >= n.sms), n.sms - wide_programs.to(tl.int32), 0)


@triton.jit
def list_work(t: tl.tuple, s: tl.tuple, n: tl.tuple, C: tl.constexpr) -> None:
    """One program."""
    gdc_launch_dependents()
    gdc_wait()
    header, lanes = work_list(t, n, C), tl.arange(0, GROUP)
    limit, thin_programs = _divide(t, s, n, C)
    zero = tl.cast(0, tl.int32)
    wide_before, thin_before, pieces_before, joined, joins = zero, zero, zero, zero, zero

    for base in range(0, n.batch + 1, GROUP):
        seqs = base + lanes
        heaviest = _read(t, s, n, seqs, C).heaviest
        top, bottom = tl.reduce((heaviest, tl.where(heaviest > 0, heaviest, 1 << 30)), 0, _extremes)
        if top > bottom:
            cost = tl.minimum(tl.cdiv(heaviest, tl.maximum(tl.cdiv(heaviest, limit), 1)), (1 << 23) - 1)
            seqs = base + (tl.sort(lanes - cost * GROUP) & (GROUP - 1))
        x = _read(t, s, n, seqs, C)
        splits, first_piece = lanes * 0 + 1, lanes * 0
        if top > limit:
            splits = tl.maximum(tl.cdiv(x.heaviest, limit), 1)
            rows = tl.where(splits > 1, x.q_len * (C.kv_heads * C.group), 0)
            wanted = tl.minimum(rows, n.pieces + 1) * splits
            stop_piece, join = pieces_before + tl.cumsum(wanted, 0), joins + tl.cumsum((splits > 1).to(tl.int32), 0)
            granted = (splits > 1) & (stop_piece <= n.pieces) & (join <= GROUP)
            splits, first_piece, rows = tl.where(granted, splits, 1), stop_piece - wanted, tl.where(granted, rows, 0)
            stop_batch = joined + tl.cumsum(tl.cdiv(rows, JOIN_ROWS), 0)
            fields = stop_batch, x.q_start, first_piece, splits, rows
            for i in tl.static_range(JOIN):
                tl.store(header + JOINS + (join - 1) * JOIN + i, fields[i], granted)
            # A refusal is final, so the granted joins have no gaps between them.
            pieces_before = tl.minimum(tl.max(stop_piece), n.pieces + 1)
            joins, joined = tl.max(join), tl.max(stop_batch)

        items = tl.where(x.tiles <= n.most_items, x.tiles * splits, 0)
        thin = _is_thin(x, C) & (thin_programs > 0)
        thin_items = tl.where(thin, items, 0).to(tl.int64)
        wide_stop, thin_stop = tl.associative_scan((items - thin_items, thin_items), 0, _add2)
        wide_stop, thin_stop = wide_before + wide_stop, thin_before + thin_stop
        first_item = (tl.where(thin, thin_stop, wide_stop) - items).to(tl.int32)
        # Only overlapping offsets can pass `n.most_items`. Their items are dropped, so that no count overflows.
        stops = tl.minimum(wide_stop, n.most_items).to(tl.int32), tl.minimum(thin_stop, n.most_items).to(tl.int32)
        entry = Entry(stops[0], stops[1], first_item, seqs, x.q_start, x.q_len, x.kv_len, first_piece, splits)
        for i in tl.static_range(ENTRY):
            tl.store(header + ENTRIES + (base + lanes) * ENTRY + i, entry[i], base + lanes <= n.batch)
        if base + GROUP <= n.batch:
            wide_before, thin_before = tl.max(stops[0]), tl.max(stops[1])

    tl.store(header + CLAIMED + lanes, 0, lanes < 2)
    tl.store(header + THIN_PROGRAMS, thin_programs)
    tl.store(header + JOINED, joined)
