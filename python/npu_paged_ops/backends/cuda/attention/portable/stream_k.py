"""Stream-K: attention for one query a sequence, balanced over the GPU whatever the lengths are.

The visible keys of all sequences are cut into steps and laid end to end. For each KV head, `n.shares` programs take an
equal share of that line. Each finds its share from a prefix sum of the lengths, so there is no plan step, and a
captured graph stays right when they change.

A sequence inside one share is written straight to the output. One that crosses shares leaves a piece in each, which
`join_shares` joins. So the scratch does not grow with the batch. After the pieces it holds a note for each candidate
of the join: the sequences or the shares, whichever are fewer. A share's note is about the last sequence to begin in it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from ...common import SCAN, Pointers, Strides, begin
from ..problem import Numbers, context_length
from ..results import head_options, join_pieces, notes
from ..visibility import oldest_key, visible
from .loaders import Source
from .results import join_row, write_pieces, write_rows
from .softmax import Keys, Rows, attend

NOTE = tl.constexpr(3)  # its fields: the count of pieces, the sequence, and that one's first share


@triton.jit
def _step_count(n: Numbers, length: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """An empty sequence counts as one step, so that some program writes its zeros."""
    keys = visible(n, length - 1, length, C)[1] - oldest_key(n, length - 1, length, C)
    return tl.maximum(tl.cdiv(keys, C.keys), 1) + C.seq_cost


@triton.jit
def _share_size(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> tl.tensor:
    total = tl.zeros([SCAN], tl.int32)
    for base in range(0, n.batch, SCAN):
        seqs = base + tl.arange(0, SCAN)
        total += tl.where(seqs < n.batch, _step_count(n, context_length(t, s, n, seqs), C), 0)
    return tl.cdiv(tl.sum(total), n.shares)


@triton.jit
def _seek(t: Pointers, s: Strides, n: Numbers, step: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The sequence that holds `step`, and its first step."""
    seq, first, base = tl.cast(0, tl.int32), tl.cast(0, tl.int32), 0
    while (seq == base) & (base < n.batch):
        seqs = base + tl.arange(0, SCAN)
        steps = _step_count(n, context_length(t, s, n, seqs), C)
        passed = (first + tl.cumsum(steps, 0) <= step) & (seqs < n.batch)
        sums = tl.sum(tl.where(passed, (steps.to(tl.int64) << 32) + 1, 0))  # two sums for one meeting of the warps
        seq += sums.to(tl.int32)
        first += (sums >> 32).to(tl.int32)
        base += SCAN
    return seq, first


@triton.jit
def _first_piece(n: Numbers, head: tl.tensor, first_share: tl.tensor) -> tl.tensor:
    """Only one split sequence begins in a share, and k pieces take k - 1 boundaries, so 2 slots a share are enough."""
    return (head * n.shares + first_share) * 2


@triton.jit
def attend_shares(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    begin(C)
    BANDS: tl.constexpr = (C.group + C.rows - 1) // C.rows  # a KV head's queries may fill several tiles
    unit, share = tl.program_id(0) % (C.kv_heads * BANDS), tl.program_id(0) // (C.kv_heads * BANDS)
    kv_head, members = unit // BANDS, unit % BANDS * C.rows + tl.arange(0, C.rows)
    heads, exists = kv_head * C.group + members, members < C.group
    options = head_options(t, s, n, heads, exists, C)

    size = _share_size(t, s, n, C)
    share_start, share_stop = share * size, (share + 1) * size
    seq, first = _seek(t, s, n, share_start, C)
    by_seq = n.batch < n.shares
    tl.store(notes(t, n, C) + share * NOTE, 0, (unit == 0) & ~by_seq)
    while (first < share_stop) & (seq < n.batch):
        length = context_length(t, s, n, seq)
        steps, oldest = _step_count(n, length, C), oldest_key(n, length - 1, length, C)
        start = oldest + tl.maximum(share_start - first, 0) * C.keys
        stop = tl.minimum(oldest + tl.minimum(share_stop - first, steps) * C.keys, visible(n, length - 1, length, C)[1])
        if (unit == 0) & (first >= share_start):
            fields = (first + steps - 1) // size - share + 1, seq, share
            for i in tl.static_range(NOTE):
                tl.store(notes(t, n, C) + tl.where(by_seq, seq, share) * NOTE + i, fields[i])

        zeros = tl.zeros([C.rows], tl.int32)
        source = Source(seq, kv_head, seq, length - 1)
        rows = Rows(source, seq + zeros, heads, length - 1 + zeros, exists, oldest + zeros, length + zeros, length)
        partial = attend(t, s, n, rows, Keys(start, start, stop, start, stop), C)
        if (first >= share_start) & (first + steps <= share_stop):
            write_rows(t, s, rows, options, partial, C)
        else:
            first_share = first // size
            write_pieces(t, n, _first_piece(n, heads, first_share) + share - first_share, exists, partial, C)
        first += steps
        seq += 1


@triton.jit
def join_shares(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    """One program for each candidate, head and lane.

    It lets no kernel launch early: a grid launched while these programs hold registers lands unevenly on the SMs.
    """
    if C.dependent_launch:
        gdc_wait()
    HEADS: tl.constexpr = C.kv_heads * C.group
    head, candidate = tl.program_id(0) // n.lanes % HEADS, tl.program_id(0) // n.lanes // HEADS
    note = notes(t, n, C) + candidate * NOTE
    count, seq, first_share = tl.load(note), tl.load(note + 1), tl.load(note + 2)
    if count > 1:
        join_pieces(t, s, n, (seq, head, _first_piece(n, head, first_share), n.lanes), count, join_row, C)
