"""Which keys a query sees. Every mask, skipped KV tile and cost estimate of the kernels derives from `visible`."""

import triton
import triton.language as tl

from ..common import Pointers, Strides, at, at2, clamp
from .problem import Numbers


@triton.jit
def visible(n: Numbers, position: tl.tensor, length: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The query at `position` sees those of `length` keys with lo <= j < hi.

    Neither bound falls as the position grows. Either may be negative, but while position < length, hi <= length.
    All may be counted from a KV tile's first key. Without `C.windowed`, callers need not look at lo.
    """
    lo, hi = position * 0, position * 0 + length
    if C.windowed:
        lo, hi = position + 1 - n.window, tl.minimum(position + n.window, length)
    return lo, position + 1 if C.causal else hi


@triton.jit
def visible_within(
    t: Pointers, s: Strides, n: Numbers, token: tl.tensor, exists: tl.tensor, position: tl.tensor, length: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`visible`, cut to the tokens' `key_ranges` if there are any. Then both bounds may fall, and lo may pass hi."""
    lo, hi = visible(n, position, length, C)
    if t.key_ranges is not None:
        ranges = at(t.key_ranges, s.key_ranges, token)
        lo = tl.maximum(lo, clamp(tl.load(ranges, exists, 0), length))
        hi = tl.minimum(hi, clamp(tl.load(ranges + s.key_ranges[1], exists, 0), length))
    return lo, hi


@triton.jit
def tree_root(t: Pointers, n: Numbers, query_count: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The key that column 0 of the tree mask is for. Where no mask applies, it is the one after the last."""
    root = length
    if t.tree_mask is not None:
        root = tl.where(query_count <= n.tree_size, length - query_count, length)
    return root


@triton.jit
def shown_by_tree(
    t: Pointers, s: Strides, n: Numbers, token: tl.tensor, exists: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """`columns` are keys, counted from the tree's root."""
    inside = exists & (columns >= 0) & (columns < n.tree_size)
    return tl.load(at2(t.tree_mask, s.tree_mask, token, columns), inside, 1) != 0


@triton.jit
def oldest_key(n: Numbers, position: tl.tensor, length: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The first that the queries from `position` on see."""
    return tl.maximum(visible(n, position, length, C)[0], 0)
