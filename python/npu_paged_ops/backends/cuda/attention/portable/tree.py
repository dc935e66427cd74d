"""A tile's rows of the tree mask, held as bits. Loaded inside the softmax loop, the mask would spill its registers."""

from typing import NamedTuple

import triton
import triton.language as tl

from npu_paged_ops.ops._checks import MAX_TREE_SIZE

from ...common import Pointers, Strides, at2
from ..problem import Numbers

WORDS = tl.constexpr(MAX_TREE_SIZE // 32)


class Tree(NamedTuple):
    root: tl.tensor  # the key of column 0. In a sequence that ignores the mask, it is the one after the last
    words: tl.tuple  # of uint32 [rows]: bit b of word w is set if column 32 w + b hides its key


@triton.jit
def load_tree(
    t: Pointers, s: Strides, n: Numbers, token: tl.tensor, exists: tl.tensor, query_count: tl.tensor, length: tl.tensor
) -> Tree:
    """Column by column: words summed from a block of the mask would keep that block's layout in the loop, and spill."""
    size = tl.where(query_count <= n.tree_size, query_count, 0)
    words: tl.tuple = ()
    for w in tl.static_range(WORDS):
        word = tl.zeros(token.shape, tl.uint32)
        for step in range(32 * w, tl.minimum(32 * w + 32, size), 8):
            for i in tl.static_range(8):  # loads that wait together
                column = tl.cast(step, tl.int32) + i
                inside = tl.broadcast_to(column, token.shape) < size  # the interpreter would spread a flag as integers
                shown = tl.load(at2(t.tree_mask, s.tree_mask, token, column), exists & inside, 1)
                word |= (shown == 0).to(tl.uint32) << (column & 31).to(tl.uint32)
        words += (word,)
    return Tree(length - size, words)


@triton.jit
def _word_at(tree: Tree, key: tl.tensor) -> tl.tensor:
    """The bits of the 32 keys from `key` on."""
    word = tl.zeros_like(tree.words[0])
    for w in tl.static_range(WORDS):
        ahead = key - tree.root - 32 * w
        shift = (tl.abs(ahead) & 31).to(tl.uint32)
        word |= tl.where(tl.abs(ahead) < 32, tl.where(ahead < 0, tree.words[w] << shift, tree.words[w] >> shift), 0)
    return word


@triton.jit
def shown_by(tree: Tree, start: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """[rows, KEYS], for the KV tile at `start`."""
    within = tl.arange(0, KEYS)[None, :]
    word = _word_at(tree, start)[:, None]
    for first in tl.static_range(32, KEYS, 32):
        word = tl.where(within < first, word, _word_at(tree, start + first)[:, None])
    return (word >> (within & 31).to(tl.uint32)) & 1 == 0
