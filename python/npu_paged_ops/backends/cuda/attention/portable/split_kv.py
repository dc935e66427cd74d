"""Split-KV: attention for any number of queries a sequence, one tile of them to a program.

For each KV head, a sequence's queries are packed into rows ordered (token, head of the group), so any group size fills
the tensor cores. Rows that belong to no sequence form one more, with no keys.

A tile's keys are cut into at most `n.splits` pieces, by a rule that reads nothing but that tile's own range. With a
fixed `n.splits`, a sequence's bits therefore do not depend on its batch. After the pieces, the scratch holds each row's
count of them. Or, where `n.most_items` is not 0, each sequence has a limit of its own, which `splits.py` lists.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...common import Pointers, Strides, split_rows
from ..problem import Numbers, context_length, queries_of
from ..results import head_options, join_pieces, notes
from ..visibility import oldest_key, visible, visible_within
from .loaders import Source
from .results import join_row, write_pieces, write_rows
from .sequences import find_sequence
from .softmax import Keys, Rows, attend
from .splits import JOIN, join_note, read_entry, sequence_of_item
from .tree import load_tree


class Tile(NamedTuple):
    seq: tl.tensor
    first_token: tl.tensor  # the sequence's
    query_count: tl.tensor
    row: tl.tensor  # the tile's first, within the sequence


class Cut(NamedTuple):
    """How a tile's keys are divided."""

    worker: tl.tensor  # which of the tile's programs this is
    splits: tl.tensor  # the most pieces
    stride: tl.tensor  # packed row r has its pieces from r * stride + offset on
    offset: tl.tensor
    first_join: tl.tensor  # in a listed sequence, packed row r has the note r + first_join


@triton.jit
def _first_tile(seq: tl.tensor, first_token: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Leaves every sequence one spare tile, so that it needs no prefix sum."""
    return first_token * C.group // C.rows + seq


@triton.jit
def _locate(n: Numbers, place: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A tile's index, and its cut if it is not listed. Late tiles go first: under a causal mask they cost most."""
    worker = tl.cast(0, tl.int32)
    if not C.never_split:
        worker, place = place // n.tiles, place % n.tiles
    return n.tiles - 1 - place, Cut(worker, n.splits, n.most_pieces, worker * 0, worker * 0)


@triton.jit
def _find_tile(t: Pointers, s: Strides, n: Numbers, place: tl.tensor, C: tl.constexpr) -> tl.tuple:
    index, cut = _locate(n, place, C)
    if C.one_query:
        BANDS: tl.constexpr = (C.group + C.rows - 1) // C.rows
        tile = Tile(index // BANDS, index // BANDS, tl.cast(1, tl.int32), index % BANDS * C.rows)
    else:
        seq = find_sequence(t, s, n, index, _first_tile, C)
        first_token, count = queries_of(t, s, n, seq)
        tile = Tile(seq, first_token, count, (index - _first_tile(seq, first_token, C)) * C.rows)
    return tile, cut


@triton.jit
def _find_item_or_tile(t: Pointers, s: Strides, n: Numbers, place: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The listed items go first, then the other sequences' tiles. So the programs that are left over come last."""
    HEADS: tl.constexpr = C.kv_heads * C.group
    items = tl.load(notes(t, n, C), n.most_items > 0, 0)
    index, cut = _locate(n, place - items, C)
    seq = sequence_of_item(t, n, place, C) if place < items else find_sequence(t, s, n, index, _first_tile, C)
    first_token, count = queries_of(t, s, n, seq)
    stop_item, stop_row, splits = read_entry(t, n, seq, (items > 0) & (seq < n.batch), C)
    tile = tl.where(splits > 0, -1, index - _first_tile(seq, first_token, C))
    if place < items:
        tile, worker = (stop_item - 1 - place) // splits, (stop_item - 1 - place) % splits
        first_piece = (stop_item - tl.cdiv(count * C.group, C.rows) * splits) * (C.kv_heads * C.rows)
        offset = first_piece - first_token * HEADS * splits  # it may wrap, and then its sums wrap back
        cut = Cut(worker, splits, splits, offset, stop_row - (first_token + count) * HEADS)
    return Tile(seq, first_token, count, tile * C.rows), cut


@triton.jit
def _visible_keys(n: Numbers, first: tl.tensor, last: tl.tensor, length: tl.tensor, C: tl.constexpr) -> Keys:
    """For queries at the positions first..last."""
    oldest, clear_stop = oldest_key(n, first, length, C), visible(n, first, length, C)[1]
    clear_start, stop = visible(n, last, length, C)
    stop = tl.maximum(stop, 0)
    return Keys(oldest // C.keys * C.keys if C.aligned else oldest, oldest, stop, clear_start, clear_stop)


@triton.jit
def _keys_in_ranges(rows: Rows, C: tl.constexpr) -> Keys:
    """Ranges come in any order, so every row has a say. One that sees nothing does not widen the span."""
    sees = rows.exists & (rows.lo < rows.hi)
    stop = tl.max(tl.where(sees, rows.hi, 0))
    oldest = tl.min(tl.where(sees, rows.lo, stop))
    clear_start, clear_stop = tl.max(tl.where(rows.exists, rows.lo, 0)), tl.min(tl.where(rows.exists, rows.hi, stop))
    return Keys(oldest // C.keys * C.keys, oldest, stop, clear_start, clear_stop)


@triton.jit
def note_pieces(t: Pointers, n: Numbers, rows: Rows, cut: Cut, count: tl.tensor, C: tl.constexpr) -> None:
    packed = rows.token * (C.kv_heads * C.group) + rows.head
    if n.most_pieces > 1:
        tl.store(notes(t, n, C) + packed, count, rows.exists)
    elif C.may_list and (n.most_items > 0) & (cut.splits > 1):
        fields = count, packed * cut.stride + cut.offset, packed
        for i in tl.static_range(JOIN):
            tl.store(join_note(t, n, packed + cut.first_join, C) + i, fields[i], rows.exists)


@triton.jit
def attend_piece(
    t: Pointers, s: Strides, n: Numbers, rows: Rows, span: Keys, cut: Cut, piece: tl.tensor, size: tl.tensor,
    count: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    start = span.start + piece * size
    keys = Keys(start, span.oldest, tl.minimum(start + size, span.stop), span.clear_start, span.clear_stop)
    options = head_options(t, s, n, rows.head, rows.exists, C)
    stride, offset = tl.where(count == 1, 0, cut.stride), cut.offset + piece  # all that must outlive the loop
    partial = attend(t, s, n, rows, keys, C)
    if stride == 0:
        write_rows(t, s, rows, options, partial, C)
    else:
        packed = rows.token * (C.kv_heads * C.group) + rows.head
        write_pieces(t, n, packed * stride + offset, rows.exists, partial, C)


@triton.jit
def attend_tiles(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    """`n.workers` programs divide a tile's pieces."""
    if C.dependent_launch:
        gdc_wait()
        if not C.never_split:  # only the join may come early: a large grid would land unevenly beside this one
            gdc_launch_dependents()
    kv_head, place = tl.program_id(0) % C.kv_heads, tl.program_id(0) // C.kv_heads
    if C.may_list:
        tile, cut = _find_item_or_tile(t, s, n, place, C)
    else:
        tile, cut = _find_tile(t, s, n, place, C)
    seq, first_token, query_count, row = tile
    if (row < 0) | (row >= query_count * C.group):
        return

    length = context_length(t, s, n, seq)
    shift = length - query_count
    tokens, members = split_rows(row + tl.arange(0, C.rows), C.group)
    token, head = first_token + tokens, kv_head * C.group + members
    position, exists = shift + tokens, tokens < query_count
    lo, hi = visible_within(t, s, n, token, exists, position, length, C)
    tree = length if t.tree_mask is None else load_tree(t, s, n, token, exists, query_count, length)
    rows = Rows(Source(seq, kv_head, first_token, shift), token, head, position, exists, lo, hi, tree)
    if t.key_ranges is not None:
        span = _keys_in_ranges(rows, C)
    else:
        last_token = tl.minimum((row + C.rows - 1) // C.group, query_count - 1)
        span = _visible_keys(n, shift + row // C.group, shift + last_token, length, C)
    if t.tree_mask is not None:
        span = Keys(span.start, span.oldest, span.stop, span.clear_start, tl.minimum(span.clear_stop, tree.root))

    size = tl.maximum(tl.cdiv(span.stop - span.start, cut.splits * C.keys), C.least_steps) * C.keys
    count = tl.maximum(tl.cdiv(span.stop - span.start, size), 1)
    if not C.never_split and cut.worker == 0:
        note_pieces(t, n, rows, cut, count, C)
    if C.never_split:
        options = head_options(t, s, n, rows.head, rows.exists, C)
        write_rows(t, s, rows, options, attend(t, s, n, rows, span, C), C)
    elif C.one_query:
        for piece in range(cut.worker, count, n.workers):
            attend_piece(t, s, n, rows, span, cut, tl.cast(piece, tl.int32), size, count, C)
    elif cut.worker < count:  # as many workers as pieces: a loop here would cost wide tiles their registers
        attend_piece(t, s, n, rows, span, cut, cut.worker, size, count, C)


@triton.jit
def _read_note(t: Pointers, n: Numbers, row: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The count of a row's pieces, the first of them, and its place among the packed rows."""
    listed = n.most_items > 0 if C.may_list else False
    if listed:
        note = join_note(t, n, row, C)
        count, first, packed = tl.load(note), tl.load(note + 1), tl.load(note + 2)
    else:
        count, first, packed = tl.load(notes(t, n, C) + row), row * n.most_pieces, row
        count = tl.where(count <= n.most_pieces, count, 0)  # bad offsets can leave it unwritten
    return count, first, packed


@triton.jit
def join_tiles(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    if C.dependent_launch:
        gdc_wait()
    HEADS: tl.constexpr = C.kv_heads * C.group
    rows, lanes = n.tokens * HEADS, n.lanes
    if C.may_list and n.most_items > 0:
        rows = tl.load(notes(t, n, C) + 1)
        lanes = tl.maximum(tl.minimum(tl.num_programs(0) // tl.maximum(rows, 1), C.dv // 32), 1)
    for step in range(tl.program_id(0) // lanes, rows, tl.num_programs(0) // lanes):
        count, first, packed = _read_note(t, n, tl.cast(step, tl.int32), C)
        if count > 1:
            join_pieces(t, s, n, (packed // HEADS, packed % HEADS, first, lanes), count, join_row, C)
