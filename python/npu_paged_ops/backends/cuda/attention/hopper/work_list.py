"""Lists a batch's work on the device. Plain Triton.

For each KV head, a sequence's queries are packed into rows ordered (token, head of the group) and cut into tiles of
`C.rows`. A tile's keys are cut into KV tiles of `C.keys`, and those may be split into pieces. A work item is one piece
of one tile. Rows that belong to no sequence form one more, with no keys.

The list follows the pieces in the scratch, as int32:

    header    the count of claimed items, and of batches of JOIN_ROWS rows to join
    joins     MOST_JOINS x (stop batch, first token, first piece, splits, rows), for the sequences that are split
    entries   (batch + 1) x ENTRY, the dearest items first within each SCAN of sequences
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...common import SCAN, Pointers, Strides
from ..problem import Numbers, context_length, queries_of
from ..results import notes
from ..visibility import oldest_key, visible

MOST_SPLITS = SCAN  # pieces of a tile: each lane of a scan tries one count
MOST_JOINS = tl.constexpr(128)  # sequences that are split
ENTRY, JOIN = tl.constexpr(8), tl.constexpr(5)  # fields
CLAIMED, JOINED, JOINS, ENTRIES = (tl.constexpr(i) for i in (0, 1, 8, 8 + JOIN.value * MOST_JOINS.value))
JOIN_ROWS = tl.constexpr(8)  # in a program; few programs make a join with nothing to do cheap
_COST_OF_JOINING = tl.constexpr(2.0)  # of having anything to join, in steps like every cost here


@dataclass(frozen=True)
class Constants:
    kv_heads: int
    group: int
    dv: int
    rows: int
    keys: int
    piece_cost: float
    causal: bool
    windowed: bool
    dependent_launch: bool


class Entry(NamedTuple):
    stop_item: tl.tensor
    first_item: tl.tensor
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
    lightest: tl.tensor  # steps of the first tile
    heaviest: tl.tensor  # and of the longest; 0 without queries


@triton.jit
def kv_tiles(n: Numbers, row: tl.tensor, q_len: tl.tensor, kv_len: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The first KV tile, and the count of them, that the tile at `row` sees."""
    first = oldest_key(n, kv_len - q_len + row // C.group, kv_len, C) // C.keys
    stop = visible(n, kv_len - q_len + tl.minimum((row + C.rows - 1) // C.group + 1, q_len) - 1, kv_len, C)[1]
    return first, tl.maximum((stop + C.keys - 1) // C.keys - first, 1)


@triton.jit
def _read(t: Pointers, s: Strides, n: Numbers, seqs: tl.tensor, C: tl.constexpr) -> _Sequences:
    if t.cu_seqlens_q is None:
        q_start, q_len = seqs, (seqs < n.batch).to(tl.int32)
    else:
        q_start, q_len = queries_of(t, s, n, seqs)
    kv_len = context_length(t, s, n, seqs)
    row_tiles = tl.cdiv(q_len * C.group, C.rows)
    lightest = kv_tiles(n, 0, q_len, kv_len, C)[1]
    heaviest = tl.maximum(kv_tiles(n, (row_tiles - 1) * C.rows, q_len, kv_len, C)[1], lightest)
    if C.windowed and not C.causal:  # the ends of a sequence cut the window short
        heaviest = tl.maximum(kv_tiles(n, row_tiles // 2 * C.rows, q_len, kv_len, C)[1], heaviest)
    return _Sequences(q_start, q_len, kv_len, row_tiles * C.kv_heads, lightest, tl.where(q_len > 0, heaviest, 0))


@triton.jit
def _add6(
    a0: tl.tensor, a1: tl.tensor, a2: tl.tensor, a3: tl.tensor, a4: tl.tensor, a5: tl.tensor,
    b0: tl.tensor, b1: tl.tensor, b2: tl.tensor, b3: tl.tensor, b4: tl.tensor, b5: tl.tensor,
) -> tl.tuple:  # fmt: skip
    return a0 + b0, a1 + b1, a2 + b2, a3 + b3, a4 + b4, a5 + b5


@triton.jit
def _extremes(high_a: tl.tensor, low_a: tl.tensor, high_b: tl.tensor, low_b: tl.tensor) -> tl.tuple:
    return tl.maximum(high_a, high_b), tl.minimum(low_a, low_b)


@triton.jit
def _waves(n: Numbers, items: tl.tensor, steps: tl.tensor, extra: tl.tensor) -> tl.tensor:
    """The time of equal items with these steps in all."""
    return tl.ceil((items - 0.5) / n.sms) * (steps / items + extra)


@triton.jit
def _piece_limit(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> tl.tensor:
    """The most steps in a piece.

    Every count of pieces for the heaviest tile is tried against three bounds on the finishing time: all work spread
    evenly; the whole waves that the heavy items take; and the heaviest piece alone.
    """
    lanes = tl.arange(0, SCAN)
    mosts = lanes * 0
    for base in range(0, n.batch, SCAN):
        mosts = tl.maximum(mosts, _read(t, s, n, base + lanes, C).heaviest)
    most = tl.maximum(tl.max(mosts), 1)

    zero = lanes * 0.0
    tiles, steps, remnants, big_tiles, big_steps, big_rows = zero, zero, zero, zero, zero, zero
    for base in range(0, n.batch, SCAN):
        x = _read(t, s, n, base + lanes, C)
        big = (2 * x.heaviest > most).to(tl.float32)  # lighter tiles only fill the gaps between these
        tiles += x.tiles
        steps += x.tiles * (x.lightest + x.heaviest).to(tl.float32) / 2
        remnants += x.tiles * tl.minimum(2 - 2 * x.heaviest / most, 0.5)  # what rounding up adds to their pieces
        big_tiles += big * x.tiles
        big_steps += big * x.tiles * x.lightest
        big_rows += big * x.q_len * (C.kv_heads * C.group)
    sums = tl.reduce((tiles, steps, remnants, big_tiles, big_steps, big_rows), 0, _add6)
    all_tiles, all_steps, big_count = tl.maximum(sums[0], 1.0), sums[1], tl.maximum(sums[3], 1.0)

    splits, whole = (lanes + 1).to(tl.float32), lanes == 0
    extra = tl.where(whole, 0.0, 1 + C.piece_cost * sums[5] / (big_count * C.rows))  # to start, write and read a piece
    pieces = tl.maximum(tl.minimum(all_steps * splits / most + sums[2], all_tiles * splits), all_tiles)
    big_remnants = big_count * tl.minimum(2 - 2 * sums[4] / (big_count * most), 0.5)
    big_pieces = tl.maximum(tl.minimum(sums[4] * splits / most + big_remnants, big_count * splits), big_count)
    even = (all_steps + all_tiles + big_count * splits * extra) / n.sms
    alike = ~whole & (2 * all_steps * splits > most * pieces)  # or most items are far lighter than a full piece
    waves = tl.maximum(_waves(n, big_pieces, sums[4], extra), tl.where(alike, _waves(n, pieces, all_steps, extra), 0.0))
    alone = tl.ceil((most - 0.5) / splits) + extra
    time = tl.maximum(tl.maximum(even, waves), alone) + tl.where(whole, 0.0, _COST_OF_JOINING)
    fits = whole | (sums[5] * splits <= n.pieces)
    # Positive floats order like their bits, whose lowest make room for the candidate.
    best = tl.min(tl.where(fits, time.to(tl.int32, bitcast=True) & -SCAN | lanes, 0x7FFFFFFF)) % SCAN
    return tl.cdiv(most, best + 1)


@triton.jit
def list_work(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    """One program."""
    if C.dependent_launch:
        gdc_launch_dependents()
        gdc_wait()
    header, lanes = notes(t, n, C), tl.arange(0, SCAN)
    limit = _piece_limit(t, s, n, C)
    zero = tl.cast(0, tl.int32)
    items_before, pieces_before, joined, joins = zero, zero, zero, zero

    for base in range(0, n.batch + 1, SCAN):
        seqs = base + lanes
        heaviest = _read(t, s, n, seqs, C).heaviest
        most, least = tl.reduce((heaviest, tl.where(heaviest > 0, heaviest, 1 << 30)), 0, _extremes)
        if most > least:
            cost = tl.minimum(tl.cdiv(heaviest, tl.maximum(tl.cdiv(heaviest, limit), 1)), (1 << 23) - 1)
            seqs = base + (tl.sort(lanes - cost * SCAN) & (SCAN - 1))
        x = _read(t, s, n, seqs, C)
        splits, first_piece = lanes * 0 + 1, lanes * 0
        if most > limit:
            splits = tl.maximum(tl.cdiv(x.heaviest, limit), 1)
            rows = tl.where(splits > 1, x.q_len * (C.kv_heads * C.group), 0)
            wanted = tl.minimum(rows, n.pieces + 1) * splits
            stop_piece, join = pieces_before + tl.cumsum(wanted, 0), joins + tl.cumsum((splits > 1).to(tl.int32), 0)
            granted = (splits > 1) & (stop_piece <= n.pieces) & (join <= MOST_JOINS)
            splits, first_piece, rows = tl.where(granted, splits, 1), stop_piece - wanted, tl.where(granted, rows, 0)
            stop_batch = joined + tl.cumsum(tl.cdiv(rows, JOIN_ROWS), 0)
            fields = stop_batch, x.q_start, first_piece, splits, rows
            for i in tl.static_range(JOIN):
                tl.store(header + JOINS + (join - 1) * JOIN + i, fields[i], granted)
            # A refusal is final, so the granted joins have no gaps between them.
            pieces_before = tl.minimum(tl.max(stop_piece), n.pieces + 1)
            joins, joined = tl.max(join), tl.max(stop_batch)

        items = tl.where(x.tiles <= n.most_items, x.tiles * splits, 0)
        # Only overlapping offsets can pass `n.most_items`. Their items are dropped, so that no count overflows.
        stops = items_before + tl.cumsum(items.to(tl.int64), 0)
        stop_item, first_item = tl.minimum(stops, n.most_items).to(tl.int32), (stops - items).to(tl.int32)
        entry = Entry(stop_item, first_item, seqs, x.q_start, x.q_len, x.kv_len, first_piece, splits)
        for i in tl.static_range(ENTRY):
            tl.store(header + ENTRIES + (base + lanes) * ENTRY + i, entry[i], base + lanes <= n.batch)
        if base + SCAN <= n.batch:
            items_before = tl.max(stop_item)

    tl.store(header + CLAIMED, 0)
    tl.store(header + JOINED, joined)
