"""Rotary position embedding, alone or fused with the cache store."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops import _arguments, _checks, _limits, _numbers, _values
from npu_paged_ops.ops._arguments import Scale
from npu_paged_ops.ops._operator import Operator
from npu_paged_ops.ops._signatures import Axes
from npu_paged_ops.ops.cache import CACHES, StoreCall, check_store


def rope(
    x: Tensor,  # [T, H, D]
    positions: Tensor,  # [T], or [A, T] with `axes`
    cos: Tensor,  # [positions, R / 2]
    sin: Tensor,  # [positions, R / 2]
    *,
    style: str = "neox",
    out: Tensor | None = None,  # [T, H, D]
    axes: Tensor | None = None,  # [R / 2]
) -> Tensor:
    """Rotates the first R channels of every head by its token's row of `cos` and `sin`; the rest pass through.

    A pair (a, b) becomes (a cos - b sin, b cos + a sin). "neox" pairs channels (i, i + R/2), "gptj" (2i, 2i + 1).
    The tables are in the dtype of `x`, or float32. `out=x` works in place.

    With `axes` (M-RoPE), pair f of token t turns by row `positions[axes[f], t]` of the tables.
    """
    if axes is not None or not _arguments.all_fit(x, positions, cos, sin, x if out is None else out):
        _arguments.tensors({"x": x, "positions": positions, "cos": cos, "sin": sin}, {"out": out, "axes": axes})
    out = _limits.new_output("x", x, x.shape) if out is None else out
    style = _arguments.text("style", style)
    (_ROPE if torch.compiler.is_compiling() else _EAGER_ROPE)(x, positions, cos, sin, axes, out, style)
    return out


def rope_and_store(
    query: Tensor,  # [T, H, D]
    key: Tensor,  # [T, Hk, D]
    value: Tensor | None,  # [T, Hk, Dv]
    positions: Tensor,  # [T], or [A, T] with `axes`
    cos: Tensor,  # [positions, R / 2]
    sin: Tensor,  # [positions, R / 2]
    key_cache: Tensor,  # [N, P, Hk, D]
    value_cache: Tensor | None,  # [N, P, Hk, Dv]
    slot_mapping: Tensor,  # [T]
    *,
    style: str = "neox",
    k_scale: Scale = None,
    v_scale: Scale = None,
    kv_layout: str = "NHD",
    axes: Tensor | None = None,  # [R / 2]
) -> None:
    """In one launch: rotates `query` in place, and stores the rotated `key`, and `value`. `key` is unchanged.

    It means the same as `rope` on both, then `paged_cache_store`. A token with a negative slot still has its query
    rotated.
    """
    tensors = query, key, value, positions, cos, sin, key_cache, value_cache, slot_mapping
    if axes is not None or not _arguments.all_fit(*tensors):
        _arguments.tensors(
            {"query": query, "key": key, "positions": positions, "cos": cos, "sin": sin, "key_cache": key_cache,
             "slot_mapping": slot_mapping},
            {"value": value, "value_cache": value_cache, "axes": axes},
        )  # fmt: skip
    k_tensor, k_number = _arguments.scale("k_scale", k_scale, key)
    v_tensor, v_number = _arguments.scale("v_scale", v_scale, key)
    (_TRACED if torch.compiler.is_compiling() else _EAGER)(
        query, key, value, positions, cos, sin, axes, key_cache, value_cache, slot_mapping, k_tensor, v_tensor,
        k_number, v_number, _arguments.text("style", style), _arguments.text("kv_layout", kv_layout),
    )  # fmt: skip


class RopeCall(NamedTuple):
    x: Tensor
    positions: Tensor
    cos: Tensor
    sin: Tensor
    axes: Tensor | None
    out: Tensor  # may be x
    style: str


class RopeAndStoreCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor | None
    positions: Tensor
    cos: Tensor
    sin: Tensor
    axes: Tensor | None
    key_cache: Tensor
    value_cache: Tensor | None
    slot_mapping: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None
    k_scale_number: float | None
    v_scale_number: float | None
    style: str
    kv_layout: str

    @property
    def store(self) -> StoreCall:
        """The store, were the key not rotated."""
        return StoreCall(**{name: x for name, x in self._asdict().items() if name in StoreCall._fields})


def _check_rotation(name: str, x: Tensor, call: RopeCall | RopeAndStoreCall) -> None:
    _checks.choice("style", call.style, ("neox", "gptj"))
    _checks.dtype(name, x, _checks.DATA_DTYPES)
    _checks.data(name, x, "T, H, D")
    if call.axes is None and call.positions.dim() == 2:
        raise ValueError(f"positions must have shape [T], or come with axes, got {list(call.positions.shape)}")
    _checks.index("positions", call.positions, "T" if call.axes is None else "A, T")
    _checks.same_size("token count", "positions", call.positions.shape[-1], name, x.shape[0])
    _checks.same_dtype("cos", call.cos, name, x, also=torch.float32)
    _checks.same_dtype("sin", call.sin, "cos", call.cos)
    _checks.data("cos", call.cos, "positions, R / 2")
    _checks.shape("sin", call.sin, call.cos.shape, "cos")
    _checks.data("sin", call.sin, "positions, R / 2")
    if _checks.surely(2 * call.cos.shape[1] > x.shape[2]):
        raise ValueError(
            f"cos and sin must have at most {x.shape[2] // 2} columns, half the head size of {name}, "
            f"got {call.cos.shape[1]}"
        )
    if call.axes is not None:
        _checks.index("axes", call.axes, "R / 2")
        _checks.shape("axes", call.axes, call.cos.shape[1:], "the columns of cos")


def _check_rope(call: RopeCall) -> None:
    _check_rotation("x", call.x, call)
    _checks.same_dtype("out", call.out, "x", call.x)
    _checks.shape("out", call.out, call.x.shape, "x")
    _checks.data("out", call.out, "T, H, D")
    _checks.writable("out", call.out)


def _check_rope_and_store(call: RopeAndStoreCall) -> None:
    _check_rotation("query", call.query, call)
    _checks.writable("query", call.query)
    _checks.same_dtype("key", call.key, "query", call.query)
    if call.value is not None:
        _checks.same_dtype("value", call.value, "query", call.query)
    check_store(call.store)
    _checks.same_size("token count", "key", call.key.shape[0], "query", call.query.shape[0])
    _checks.same_size("head size", "key", call.key.shape[2], "query", call.query.shape[2])


def _check_positions(call: RopeCall | RopeAndStoreCall) -> None:
    rows = call.cos.shape[0]
    _values.within("positions", _values.on_host(call.positions), 0, rows - 1, f"cos has {rows} rows", IndexError)
    if call.axes is not None:
        count = len(call.positions)
        _values.within("axes", _values.on_host(call.axes), 0, count - 1, f"positions has {count} rows", IndexError)


def _check_positions_and_slots(call: RopeAndStoreCall) -> None:
    _check_positions(call)
    _values.slots(call.slot_mapping, call.key_cache, call.value_cache)


_ROPE = Operator(
    "rope(Tensor x, Tensor positions, Tensor cos, Tensor sin, Tensor? axes, Tensor(a!) out, str style) -> ()",
    RopeCall,
    _check_rope,
    _check_positions,
    lambda call: Axes([["x", "positions", "out"], ["cos", "sin"]], transposed=["positions"]),
    in_place={"out": ["x"]},
).overload

_ROPE_AND_STORE = Operator(
    "rope_and_store(Tensor(a!) query, Tensor key, Tensor? value, Tensor positions, Tensor cos, Tensor sin, "
    "Tensor? axes, Tensor(b!) key_cache, Tensor(c!)? value_cache, Tensor slot_mapping, Tensor? k_scale, "
    "Tensor? v_scale, float? k_scale_number, float? v_scale_number, str style, str kv_layout) -> ()",
    RopeAndStoreCall,
    _check_rope_and_store,
    _check_positions_and_slots,
    lambda call: Axes(
        [["query", "key", "value", "positions", "slot_mapping"], ["cos", "sin"], CACHES], transposed=["positions"]
    ),
    alternating=CACHES,
).overload
_TRACED, _EAGER, _EAGER_ROPE = _numbers.traced(_ROPE_AND_STORE), _ROPE_AND_STORE.op, _ROPE.op
