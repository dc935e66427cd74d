"""Finds the sequences in packed queries. Rows that belong to no sequence form one more, numbered `n.batch`."""

import triton
import triton.language as tl

from ...common import Pointers, Strides, at
from ..problem import Numbers, paged_length, queries_of

PROBES = tl.constexpr(128)


@triton.jit
def _probe(
    t: Pointers, s: Strides, n: Numbers, seqs: tl.tensor, place: tl.tensor, FIRST: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """Which of `seqs` start at or before `place`, and which after it. One with a wild offset does neither."""
    tokens = tl.load(at(t.cu_seqlens_q, s.cu_seqlens_q, seqs), seqs <= n.batch, 0).to(tl.int64)
    sane = (seqs <= n.batch) & (tokens >= 0) & (tokens <= n.tokens)
    started = FIRST(seqs, tokens.to(tl.int32), C) <= place
    return sane & started, sane & ~started


@triton.jit
def find_sequence(
    t: Pointers, s: Strides, n: Numbers, place: tl.tensor, FIRST: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """The last of 0..batch that starts at or before `place`, where a sequence starts at FIRST(seq, its first token, C).

    Each step divides the range by PROBES, and what is left is scanned: one step more, unless wild offsets have stalled
    the search.
    """
    low, high, searched = tl.cast(0, tl.int32), n.batch + 1, n.batch + 2
    while (high - low > PROBES) & (high - low < searched):
        searched = high - low
        seqs = low + tl.arange(0, PROBES) * tl.cdiv(searched, PROBES)
        before, after = _probe(t, s, n, seqs, place, FIRST, C)
        low = tl.max(tl.where(before, seqs, low))
        high = tl.min(tl.where(after & (seqs > low), tl.minimum(seqs, high), high))
    seq = low
    for base in range(low, high, PROBES):
        seqs = base + tl.arange(0, PROBES)
        seq = tl.max(tl.where(_probe(t, s, n, seqs, place, FIRST, C)[0], seqs, seq))
    return seq


@triton.jit
def _first_token(seq: tl.tensor, first_token: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return first_token


@triton.jit
def find_query(t: Pointers, s: Strides, n: Numbers, token: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Its sequence, its position, and the token after that sequence's. One that no sequence claims is at -1."""
    if t.cu_seqlens_q is None:
        seq, first, count = token, token, 1
    else:
        seq = find_sequence(t, s, n, token, _first_token, C)
        first, count = queries_of(t, s, n, seq)
    stop, length = first + count, paged_length(t, s, n, seq)
    claimed = (token >= first) & (token < stop)
    return seq, tl.where(claimed, length - (stop - token), -1), tl.where(claimed, stop, token + 1)
