"""Fills a KV tile from pages, from unpaged rows or from a query's list. The softmax loop does not know which.

What a tile's addresses depend on is loaded a step early, and carried as `ahead`. Loaded in its own step, it would take
half of the pipeline's stages. It must be carried just as it was loaded, or Triton gives up pipelining the whole loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common import Pointers, Strides, at, at2, at3
from ...runtime.gpu import INTERPRETING
from ..problem import Numbers, first_key_row
from .parts import load_pairs, load_parts, part_channels

_COMPILED = tl.constexpr(not INTERPRETING)


class Source(NamedTuple):
    """Whose keys are read."""

    seq: tl.tensor
    kv_head: tl.tensor
    token: tl.tensor  # with `indices`, the one query's, and its position; otherwise anything
    position: tl.tensor


@triton.jit
def _pinned(x: tl.tensor) -> tl.tensor:
    """The same values. Triton cannot see through this, so it computes them once, and not again for each layout."""
    if _COMPILED and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x


@triton.jit
def page_places(start: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """For the KV tile at `start`: its column or columns of the block table, and each key's row in its page."""
    start, within = start.to(tl.uint32), tl.arange(0, C.keys).to(tl.uint32)
    if C.aligned and C.page % C.keys == 0:
        columns, page_rows = start // C.page, start % C.page + within
    elif C.aligned and C.keys % C.page == 0:
        columns, page_rows = start // C.page + within // C.page, within % C.page
    else:
        columns, page_rows = (start + within) // C.page, (start + within) % C.page
    return columns, page_rows


@triton.jit
def _ids_at(table: tl.tensor, strides: tl.tuple, seq: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers to their low words, so that an int64 id needs no narrowing."""
    return (at(table, strides, seq) + columns.to(tl.int64) * strides[1]).to(tl.pointer_type(tl.uint32))


@triton.jit
def block_ids(
    table: tl.tensor, strides: tl.tuple, seq: tl.tensor, start: tl.tensor, stop: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    columns, _ = page_places(start, C)
    return tl.load(_ids_at(table, strides, seq, columns), columns * C.page < stop.to(tl.uint32), 0)


@triton.jit
def _entries(t: Pointers, s: Strides, of: Source, start: tl.tensor, stop: tl.tensor, C: tl.constexpr) -> tl.tensor:
    places = start + tl.arange(0, C.keys)
    return tl.load(at2(t.indices, s.indices, of.token, places), places < stop, 0)


@triton.jit
def _follow(
    t: Pointers, s: Strides, of: Source, entries: tl.tensor, start: tl.tensor, stop: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """For a list's entries from `start`: their blocks, their keys or -1 where skipped, and the next tile's entries."""
    wide = entries.to(tl.int64 if entries.dtype == tl.int64 else tl.int32)
    listed = (start + tl.arange(0, C.keys) < stop) & (wide >= 0) & (wide <= of.position)
    keys = tl.where(listed, wide.to(tl.int32), -1)
    ids = tl.load(_ids_at(t.block_table, s.block_table, of.seq, keys.to(tl.uint32) // C.page), listed, 0)
    return ids, keys, _entries(t, s, of, start + C.keys, stop, C)


@triton.jit
def look_ahead(
    t: Pointers, s: Strides, n: Numbers, of: Source, start: tl.tensor, stop: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The `ahead` of the KV tile at `start`."""
    if t.key is not None:
        ahead: tl.tuple = (first_key_row(t, s, n, of.seq),)
    elif t.indices is not None:
        ahead = _follow(t, s, of, _entries(t, s, of, start, stop, C), start, stop, C)
    else:
        ahead = (block_ids(t.block_table, s.block_table, of.seq, start, stop, C),)
        if t.value_block_table is not None:
            ahead += (block_ids(t.value_block_table, s.value_block_table, of.seq, start, stop, C),)
    return ahead


@triton.jit
def _rescaled(t: Pointers, latent: tl.tuple, scales: tl.tensor, owned: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Float8 times its group's scale, in the queries' dtype. That rounds nothing if the scale is a power of two."""
    parts: tl.tuple = ()
    for i in tl.static_range(C.key.count):
        if C.scale_group % C.key.each[i].width == 0:
            scale = tl.load(scales + C.key.each[i].start // C.scale_group, owned, 0.0)[:, None]
        else:
            channels, exists = part_channels(tl.zeros([C.keys], tl.int32), owned, C.key.each[i])
            scale = tl.load(scales[:, None] + channels // C.scale_group, exists, 0.0)
        parts += (_pinned((latent[i].to(tl.float32) * scale).to(t.query.dtype.element_ty)),)
    return parts


@triton.jit
def _widened(t: Pointers, latent: tl.tuple) -> tl.tuple:
    """Once for both products. Left to each of them, a float8 latent would not be copied ahead."""
    parts: tl.tuple = ()
    for i in tl.static_range(len(latent)):
        parts += (_pinned(latent[i].to(tl.float32 if t.query.dtype.element_ty == tl.float32 else tl.float16)),)
    return parts


@triton.jit
def _load_pages(
    t: Pointers, s: Strides, k_blocks: tl.tensor, v_blocks: tl.tensor, page_rows: tl.tensor, kv_head: tl.tensor,
    owned: tl.tensor, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    load: tl.constexpr = load_pairs if C.paired else load_parts
    k = load(at3(t.key_cache, s.key_cache, k_blocks, page_rows, kv_head), owned, C.key)
    if t.scale_cache is not None:
        k = _rescaled(t, k, at3(t.scale_cache, s.scale_cache, k_blocks, page_rows, kv_head), owned, C)
    elif t.value_cache is None and k[0].dtype == tl.float8e4nv:
        k = _widened(t, k)
    if t.value_cache is None:
        v = k
    else:
        v = load(at3(t.value_cache, s.value_cache, v_blocks, page_rows, kv_head), owned, C.value_parts)
    if t.rope_cache is not None:
        k += load_parts(at3(t.rope_cache, s.rope_cache, k_blocks, page_rows, kv_head), owned, C.rope)
    return k, v


@triton.jit
def load_tile(
    t: Pointers, s: Strides, n: Numbers, of: Source, ahead: tl.tuple, start: tl.tensor, stop: tl.tensor,
    owned: tl.tensor, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The parts of K and of V, which keys were read, and the next tile's `ahead`. The other keys are zeros."""
    if t.key is not None:
        key_rows = ahead[0] + (start + tl.arange(0, C.keys))
        k = load_parts(at2(t.key, s.key, key_rows, of.kv_head), owned, C.key)
        if t.key_rope is not None:
            k += load_parts(at2(t.key_rope, s.key_rope, key_rows, of.kv_head), owned, C.rope)
        v = load_parts(at2(t.value, s.value, key_rows, of.kv_head), owned, C.value_parts)
    else:
        k_blocks = tl.minimum(ahead[0], n.last_key_block.to(tl.uint32))
        v_blocks = k_blocks
        if t.value_block_table is not None:
            v_blocks = tl.minimum(ahead[1], n.last_value_block.to(tl.uint32))
        if t.indices is not None:
            owned, page_rows = ahead[1] >= 0, ahead[1].to(tl.uint32) % C.page
            ahead = _follow(t, s, of, ahead[2], start + C.keys, stop, C)
        else:
            ahead = look_ahead(t, s, n, of, start + C.keys, stop, C)
            page_rows = page_places(start, C)[1]
        k, v = _load_pages(t, s, k_blocks, v_blocks, page_rows, of.kv_head, owned, C)
    return k, v, owned, ahead
