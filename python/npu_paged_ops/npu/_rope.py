"""Rotary position embedding: by positions, with our `rope`, and on tables that the caller has gathered."""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters import _layouts
from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.npu import _options
from npu_paged_ops.ops import _checks
from npu_paged_ops.ops.rope import rope

_plain = functools.partial(Entry, "npu", plain=True)


def turned(name: str, x: Tensor, tables: dict[str, Tensor], rotary_mode: str = "half") -> Tensor:
    """x * cos + turn(x) * sin, in float32. The two entries of a pair may differ, so `rope` cannot serve."""
    _checks.choice("rotary_mode", rotary_mode, ("half", "interleave"))
    _checks.same_device({name: x, **tables})
    _checks.dtype(name, x, _checks.DATA_DTYPES)
    if x.dim() == 0 or x.shape[-1] % 2 != 0:
        raise ValueError(f"{name} must have a last axis of even size, got shape {list(x.shape)}")
    for table_name, table in tables.items():
        _checks.dtype(table_name, table, _checks.DATA_DTYPES)
        sizes = zip(reversed(table.shape), reversed(x.shape), strict=False)
        clashes = any(_checks.surely(a != b) and _checks.surely(a != 1) for a, b in sizes)
        if table.dim() > x.dim() or table.shape[-1:] != x.shape[-1:] or clashes:
            raise ValueError(f"{table_name} must broadcast to {name}, {list(x.shape)}, got {list(table.shape)}")
    cos, sin = tables.values()
    axis = -2 if rotary_mode == "half" else -1
    a, b = x.float().unflatten(-1, (2, x.shape[-1] // 2) if axis == -2 else (x.shape[-1] // 2, 2)).unbind(axis)
    return x.float() * cos.float() + torch.stack([-b, a], axis).flatten(-2) * sin.float()


def evens_first(x: Tensor) -> Tensor:
    return torch.cat([x[..., ::2], x[..., 1::2]], -1)


@_plain('npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode="half", Tensor? rotate=None) -> Tensor')
def rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, rotate: Tensor | None) -> Tensor:
    _options.refuse(rotate=rotate)
    return turned("input", input, {"r1": r1, "r2": r2}, rotary_mode).to(input.dtype).contiguous()


@_plain("npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor")
def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Adjacent channels pair up, and the result stays in the order [evens | odds]."""
    _checks.rank("x", x, "B, H, S, D")
    return turned("x", evens_first(x), {"cos": cos, "sin": sin}).to(x.dtype).contiguous()


@_plain(
    'npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, str layout="BSND", '
    'str rotary_mode="half") -> (Tensor, Tensor)',
    unmarked=["query", "key"],
    fake=lambda query, key, **_: (query, key),
)
def apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, rotary_mode: str) -> Any:
    """In place. The tables have a head axis of 1, so every layout broadcasts alike. "BSH" is an old name of "BSND"."""
    _checks.choice("layout", layout, ("BSND", "BSH", "SBND", "BNSD", "TND"))
    tensors, results = {"query": query, "key": key}, []
    for name, x in tensors.items():
        _checks.rank(name, x, ", ".join(layout.replace("H", "ND")))
        _checks.writable(name, x)
        results.append(turned(name, x, {"cos": cos, "sin": sin}, rotary_mode))
    query.copy_(results[0])
    key.copy_(results[1])
    return query, key


@Entry(
    "npu",
    "npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int head_size, *, "
    'int[]? mrope_section=None, str? rotary_mode="half", str? cache_mode="default") -> (Tensor, Tensor)',
    names={"x": "query", "cos": "cos_sin_cache", "sin": "cos_sin_cache"},
    fake=lambda query, key, **_: (query.new_empty(query.shape), key.new_empty(key.shape)),
)
def mrope(
    positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor, head_size: int,
    mrope_section: list[int] | None, rotary_mode: str | None, cache_mode: str | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    style = (
        "neox" if _layouts.mode("rotary_mode", rotary_mode, ("half", "interleave", "interleaved")) == "half" else "gptj"
    )
    interleaved = _layouts.mode("cache_mode", cache_mode, ("default", "interleave")) == "interleave"
    _checks.same_device({"query": query, "key": key, "positions": positions, "cos_sin_cache": cos_sin_cache})
    _checks.same_dtype("key", key, "query", query)
    for name, x in (("query", query), ("key", key)):
        if x.dim() != 2 or len(x) != len(query) or head_size < 1 or x.shape[1] % head_size != 0:
            raise ValueError(f"{name} must have shape [T, heads * head_size], got {list(x.shape)} and {head_size}")
    cos, sin = _layouts.cos_and_sin(cos_sin_cache)
    if (width := cos_sin_cache.shape[1]) > head_size:
        raise ValueError(f"cos_sin_cache must have at most head_size columns, {head_size}, got {width}")
    axes = _axes(positions, cos.shape[1], mrope_section, interleaved) if mrope_section and any(mrope_section) else None
    if axes is None and positions.dim() != 1:
        raise ValueError(f"positions must have shape [T], or come with mrope_section, got {list(positions.shape)}")
    heads = (_layouts.dense(x).unflatten(1, (x.shape[1] // head_size, head_size)) for x in (query, key))
    return tuple(rope(x, positions, cos, sin, style=style, axes=axes).flatten(1) for x in heads)


def _axes(positions: Tensor, pairs: int, sections: list[int], interleaved: bool) -> Tensor:
    """The row of `positions` for each frequency. It is made on the device, so that a graph can capture the call."""
    _checks.index("positions", positions, "sections, T")
    _checks.same_size("section count", "positions", len(positions), "mrope_section", len(sections))
    if min(sections) < 0 or sum(sections) != pairs or (interleaved and len(sections) != 3):
        raise ValueError(f"mrope_section must share out {pairs} frequencies, three ways if interleaved, got {sections}")
    axes = torch.zeros(pairs, dtype=torch.int32, device=positions.device)
    for axis in range(1, len(sections)):
        start = sum(sections[:axis])
        axes[slice(axis, 3 * sections[axis], 3) if interleaved else slice(start, start + sections[axis])].fill_(axis)
    return axes
