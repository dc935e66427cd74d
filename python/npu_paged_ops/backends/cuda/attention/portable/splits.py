"""Decides on the device which sequences of a batch split-KV cuts, since the host does not know their lengths.

Each sequence gets the GPU's programs in proportion to its steps, so the pieces of all together are bounded. One that
gets more than its tiles is listed. An item is one piece of one of its tiles, for every KV head; there are at most
`n.most_items`. The list follows the pieces in the scratch, as int32:

    header    the count of items, and of rows to join
    entries   batch x (stop item, stop row, splits). A sequence that is not listed has 0 splits
    joins     for each of those rows: the count of its pieces, the first of them, and its place among the packed rows
"""

import triton
import triton.language as tl

from ...common import SCAN, Pointers, Strides, begin
from ..problem import Numbers, context_length, queries_of
from ..results import notes
from ..visibility import oldest_key, visible

HEADER, ENTRY, JOIN = tl.constexpr(2), tl.constexpr(3), tl.constexpr(3)  # fields
# A context well above the mean shares the GPU with shorter ones, so its pieces are this much finer, and go first.
FINER = tl.constexpr(2)
_LANES = tl.constexpr(512)  # sequences in a step: every tile waits for this one program


@triton.jit
def _entry(t: Pointers, n: Numbers, seq: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return notes(t, n, C) + HEADER + seq.to(tl.int64) * ENTRY


@triton.jit
def join_note(t: Pointers, n: Numbers, row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return _entry(t, n, n.batch, C) + row * JOIN


@triton.jit
def read_entry(t: Pointers, n: Numbers, seq: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tuple:
    fields = _entry(t, n, seq, C)
    return tl.load(fields, exists, 0), tl.load(fields + 1, exists, 0), tl.load(fields + 2, exists, 0)


@triton.jit
def _steps_at(n: Numbers, position: tl.tensor, length: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(visible(n, position, length, C)[1] - oldest_key(n, position, length, C), C.keys), 1)


@triton.jit
def _weigh(t: Pointers, s: Strides, n: Numbers, seqs: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The sequences' queries and tiles, the steps of a middle tile, and the most pieces that are worth cutting."""
    queries = tl.where(seqs < n.batch, queries_of(t, s, n, seqs)[1], 0)
    length = context_length(t, s, n, seqs)
    middle, last = _steps_at(n, length - 1 - queries // 2, length, C), _steps_at(n, length - 1, length, C)
    return queries, tl.cdiv(queries * C.group, C.rows), middle, tl.cdiv(tl.maximum(middle, last), C.least_steps)


@triton.jit
def list_splits(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    """One program."""
    begin(C)
    lanes = tl.arange(0, _LANES)
    tile_sums, step_sums = tl.zeros([_LANES], tl.float32), tl.zeros([_LANES], tl.float32)
    for base in range(0, n.batch, _LANES):
        tiles, steps = _weigh(t, s, n, base + lanes, C)[1:3]
        tile_sums += tiles
        step_sums += tiles.to(tl.float32) * steps
    all_tiles, all_steps = tl.sum(tile_sums), tl.maximum(tl.sum(step_sums), 1.0)

    items_before, rows_before = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for base in range(0, n.batch, _LANES):
        seqs = base + lanes
        queries, tiles, steps, most = _weigh(t, s, n, seqs, C)
        long = steps * all_tiles > 1.25 * all_steps
        earned = steps / all_steps * n.most_items / tl.where(long, 1, FINER)
        splits = tl.minimum((earned + 1e-3).to(tl.int32), most)  # rounding must not cost equal sequences one
        splits = tl.where((tiles > 0) & (most > 1) & (long | (splits > 1)), splits, 0)
        if tl.max(splits) > 0:
            # Only rounding can pass `n.most_items`. The sequences from there on stay whole.
            splits = tl.where(items_before + tl.cumsum(tiles * splits, 0) <= n.most_items, splits, 0)
            items, rows = tiles * splits, tl.where(splits > 1, queries * (C.kv_heads * C.group), 0)
            stop_item, stop_row = items_before + tl.cumsum(items, 0), rows_before + tl.cumsum(rows, 0)
            items_before, rows_before = tl.max(stop_item), tl.max(stop_row)
        else:
            stop_item, stop_row = items_before + splits, rows_before + splits
        fields = stop_item, stop_row, splits
        for i in tl.static_range(ENTRY):
            tl.store(_entry(t, n, seqs, C) + i, fields[i], seqs < n.batch)
    tl.store(notes(t, n, C), items_before)
    tl.store(notes(t, n, C) + 1, rows_before)


@triton.jit
def sequence_of_item(t: Pointers, n: Numbers, item: tl.tensor, C: tl.constexpr) -> tl.tensor:
    passed = tl.zeros([SCAN], tl.int32)
    for base in range(0, n.batch, SCAN):
        seqs = base + tl.arange(0, SCAN)
        passed += (tl.load(_entry(t, n, seqs, C), seqs < n.batch, n.most_items) <= item).to(tl.int32)
    return tl.sum(passed)
