"""Split-KV: attention for any number of queries a sequence, one tile of them to a program.

For each KV head, a sequence's queries are packed into rows ordered (token, head of the group), so any group size fills
the tensor cores. Rows that belong to no sequence form one more, with no keys.

A tile's keys are cut into at most `n.splits` pieces, by a rule that reads nothing but that tile's own range. With a
fixed `n.splits`, a sequence's bits therefore do not depend on its batch. After the pieces, the scratch holds each row's
count of them.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...common import Pointers, Strides, at, clamp, split_rows
from ..problem import Numbers, context_length
from ..results import head_options, join_pieces, notes
from ..visibility import oldest_key, tree_root, visible, visible_within
from .results import join_row, write_pieces, write_rows
from .softmax import Keys, Rows, attend

PROBES = tl.constexpr(128)


@triton.jit
def _first_tile(seq: tl.tensor, first_token: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Leaves every sequence one spare tile, so that it needs no prefix sum."""
    return first_token * C.group // C.rows + seq


@triton.jit
def _probe(t: Pointers, s: Strides, n: Numbers, seqs: tl.tensor, tile: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Which of `seqs` start at or before `tile`, and which after it. One with a wild offset does neither."""
    tokens = tl.load(at(t.cu_seqlens_q, s.cu_seqlens_q, seqs), seqs <= n.batch, 0).to(tl.int64)
    sane = (seqs <= n.batch) & (tokens >= 0) & (tokens <= n.tokens)
    started = _first_tile(seqs, tokens.to(tl.int32), C) <= tile
    return sane & started, sane & ~started


@triton.jit
def _find_sequence(t: Pointers, s: Strides, n: Numbers, tile: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The last of 0..batch that starts at or before `tile`. Each step divides the range by PROBES, and what is left
    is scanned: one step more, unless wild offsets have stalled the search."""
    low, high, searched = tl.cast(0, tl.int32), n.batch + 1, n.batch + 2
    while (high - low > PROBES) & (high - low < searched):
        searched = high - low
        seqs = low + tl.arange(0, PROBES) * tl.cdiv(searched, PROBES)
        before, after = _probe(t, s, n, seqs, tile, C)
        low = tl.max(tl.where(before, seqs, low))
        high = tl.min(tl.where(after & (seqs > low), tl.minimum(seqs, high), high))
    seq = low
    for base in range(low, high, PROBES):
        seqs = base + tl.arange(0, PROBES)
        seq = tl.max(tl.where(_probe(t, s, n, seqs, tile, C)[0], seqs, seq))
    return seq


@triton.jit
def _find_queries(t: Pointers, s: Strides, n: Numbers, tile: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The tile's sequence, that sequence's first token and query count, and the tile's first row within it."""
    if C.one_query:
        BANDS: tl.constexpr = (C.group + C.rows - 1) // C.rows
        seq, first_token, count, row = tile // BANDS, tile // BANDS, tl.cast(1, tl.int32), tile % BANDS * C.rows
    else:
        seq = _find_sequence(t, s, n, tile, C)
        first_token = clamp(tl.load(at(t.cu_seqlens_q, s.cu_seqlens_q, seq)), n.tokens)
        stop_token = tl.load(at(t.cu_seqlens_q, s.cu_seqlens_q, seq + 1), seq < n.batch, 0).to(tl.int64)
        stop_token = tl.where(seq < n.batch, stop_token, n.tokens)
        # A wild offset leaves its sequence out: clamped, it would claim the rows of the sequences after it.
        count = tl.where((stop_token >= 0) & (stop_token <= n.tokens), stop_token.to(tl.int32) - first_token, 0)
        row = (tile - _first_tile(seq, first_token, C)) * C.rows
    return seq, first_token, count, row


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
def _attend_piece(
    t: Pointers, s: Strides, n: Numbers, rows: Rows, span: Keys, piece: tl.tensor, size: tl.tensor, count: tl.tensor,
    C: tl.constexpr,
) -> None:  # fmt: skip
    start = span.start + piece * size
    keys = Keys(start, span.oldest, tl.minimum(start + size, span.stop), span.clear_start, span.clear_stop)
    options = head_options(t, s, n, rows.head, rows.exists, C)
    partial = attend(t, s, n, rows, keys, C)
    packed = rows.token * (C.kv_heads * C.group) + rows.head
    if count == 1:
        write_rows(t, s, rows, options, partial, C)
    else:
        write_pieces(t, n, packed * n.most_pieces + piece, rows.exists, partial, C)
    if (n.most_pieces > 1) & (piece == 0):
        tl.store(notes(t, n, C) + packed, count, rows.exists)


@triton.jit
def attend_tiles(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    """`n.workers` programs divide a tile's pieces. Late tiles go first, since under a causal mask they cost most."""
    if C.dependent_launch:
        gdc_wait()
        if not C.never_split:  # only the join may come early: a large grid would land unevenly beside this one
            gdc_launch_dependents()
    program = tl.program_id(0)
    kv_head, worker, place = program % C.kv_heads, 0, program // C.kv_heads
    if not C.never_split:
        worker, place = place // n.tiles, place % n.tiles
    seq, first_token, query_count, row = _find_queries(t, s, n, n.tiles - 1 - place, C)
    if (row < 0) | (row >= query_count * C.group):
        return

    length = context_length(t, s, n, seq)
    shift = length - query_count
    tokens, members = split_rows(row + tl.arange(0, C.rows), C.group)
    token, head = first_token + tokens, kv_head * C.group + members
    position, exists = shift + tokens, tokens < query_count
    lo, hi = visible_within(t, s, n, token, exists, position, length, C)
    rows = Rows(seq, kv_head, token, head, position, exists, lo, hi, tree_root(t, n, query_count, length))
    if t.key_ranges is not None:
        span = _keys_in_ranges(rows, C)
    else:
        last_token = tl.minimum((row + C.rows - 1) // C.group, query_count - 1)
        span = _visible_keys(n, shift + row // C.group, shift + last_token, length, C)
    if t.tree_mask is not None:
        span = Keys(span.start, span.oldest, span.stop, span.clear_start, tl.minimum(span.clear_stop, rows.tree_root))

    size = tl.maximum(tl.cdiv(span.stop - span.start, n.splits * C.keys), C.least_steps) * C.keys
    count = tl.maximum(tl.cdiv(span.stop - span.start, size), 1)
    if C.never_split:
        options = head_options(t, s, n, rows.head, rows.exists, C)
        write_rows(t, s, rows, options, attend(t, s, n, rows, span, C), C)
    elif C.one_query:
        for piece in range(worker, count, n.workers):
            _attend_piece(t, s, n, rows, span, tl.cast(piece, tl.int32), size, count, C)
    elif worker < count:  # as many workers as pieces: a loop here would cost wide tiles their registers
        _attend_piece(t, s, n, rows, span, worker, size, count, C)


@triton.jit
def join_tiles(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    if C.dependent_launch:
        gdc_wait()
    HEADS: tl.constexpr = C.kv_heads * C.group
    for step in range(tl.program_id(0) // n.lanes, n.tokens * HEADS, tl.num_programs(0) // n.lanes):
        packed = tl.cast(step, tl.int32)
        count = tl.load(notes(t, n, C) + packed)
        if (count > 1) & (count <= n.most_pieces):  # bad offsets can leave a row's count unwritten
            join_pieces(t, s, n, (packed // HEADS, packed % HEADS, packed * n.most_pieces), count, join_row, C)
