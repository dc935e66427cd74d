"""Moving tokens out of and into a paged cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops import _arguments, _checks, _limits, _numbers, _values
from npu_paged_ops.ops._arguments import Scale
from npu_paged_ops.ops._operator import Operator
from npu_paged_ops.ops._signatures import Axes

CACHES = ["key_cache", "value_cache"]


def paged_cache_load(
    key_cache: Tensor,  # [N, P, Hk, D]
    value_cache: Tensor,  # [N, P, Hk, Dv]
    block_table: Tensor,  # [B, pages]
    context_lens: Tensor,  # [B], or [B + 1] with cumsum
    *,
    seq_starts: Tensor | None = None,  # [B]
    cumsum: bool = False,
    key: Tensor | None = None,  # [T, Hk, D]
    value: Tensor | None = None,  # [T, Hk, Dv]
    kv_layout: str = "NHD",
) -> tuple[Tensor, Tensor]:
    """Packs `context_lens[b]` tokens of each sequence into `(key, value)`, bit for bit.

    With `cumsum`, sequence b fills rows `context_lens[b]:context_lens[b + 1]`. Other rows of a given output are kept.
    With no output given, the lengths are read on the host to size new ones, which syncs.

    `seq_starts[b]` is the exact first token. `atb.npu_paged_cache_load` rounds it down to a block, as torch_npu does;
    the two agree on aligned starts.
    """
    _arguments.tensors(
        {"key_cache": key_cache, "value_cache": value_cache, "block_table": block_table, "context_lens": context_lens},
        {"seq_starts": seq_starts, "key": key, "value": value},
    )
    cumsum, kv_layout = _arguments.flag("cumsum", cumsum), _arguments.text("kv_layout", kv_layout)
    if key is None or value is None:
        kv_heads, d, dv = _check_source(key_cache, value_cache, block_table, context_lens, cumsum, kv_layout)
        given = value if key is None else key
        if given is None:
            rows, filled = _count_rows(key_cache, block_table, context_lens, cumsum, kv_layout)
        else:
            rows, filled = given.shape[0] if given.dim() else 0, False
        allocate = torch.empty if filled else torch.zeros
        if key is None:
            key = allocate((rows, kv_heads, d), dtype=key_cache.dtype, device=key_cache.device)
        if value is None:
            value = allocate((rows, kv_heads, dv), dtype=value_cache.dtype, device=key_cache.device)
    _LOAD(key_cache, value_cache, block_table, context_lens, seq_starts, key, value, cumsum, kv_layout)
    return key, value


def paged_cache_store(
    key: Tensor,  # [T, Hk, D]
    value: Tensor | None,  # [T, Hk, Dv]
    key_cache: Tensor,  # [N, P, Hk, D]
    value_cache: Tensor | None,  # [N, P, Hk, Dv]
    slot_mapping: Tensor,  # [T]
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    kv_layout: str = "NHD",
    scale_cache: Tensor | None = None,  # [N, P, Hk, G]
) -> None:
    """Writes token t at block `slot_mapping[t] // P`, row `slot_mapping[t] % P`. Negative slots are skipped.

    Data in the cache's dtype is stored bit for bit, unless there is a scale: a float, or a floating tensor of 1 or Hk
    values. Then `x / scale` is stored. A float8_e4m3fn cache takes any floating data, and saturates.
    `value` and `value_cache` may both be None. A slot that repeats holds unspecified values.

    With the float32 `scale_cache`, each of G equal groups of a key's channels is divided by a scale of its own,
    `2 ** ceil(log2(max(amax / 448, 1e-4)))`, which is stored there. `key_cache` is then float8.
    """
    if scale_cache is not None or not _arguments.all_fit(key, value, key_cache, value_cache, slot_mapping):
        _arguments.tensors(
            {"key": key, "key_cache": key_cache, "slot_mapping": slot_mapping},
            {"value": value, "value_cache": value_cache, "scale_cache": scale_cache},
        )
    k_tensor, k_number = _arguments.scale("k_scale", k_scale, key)
    v_tensor, v_number = _arguments.scale("v_scale", v_scale, key)
    (_TRACED_STORE if torch.compiler.is_compiling() else _EAGER_STORE)(
        key, value, key_cache, value_cache, slot_mapping, k_tensor, v_tensor, scale_cache, k_number, v_number,
        _arguments.text("kv_layout", kv_layout),
    )  # fmt: skip


class LoadCall(NamedTuple):
    key_cache: Tensor
    value_cache: Tensor
    block_table: Tensor
    context_lens: Tensor
    seq_starts: Tensor | None
    key: Tensor
    value: Tensor
    cumsum: bool
    kv_layout: str


class StoreCall(NamedTuple):
    key: Tensor
    value: Tensor | None
    key_cache: Tensor
    value_cache: Tensor | None
    slot_mapping: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None
    k_scale_number: float | None
    v_scale_number: float | None
    kv_layout: str
    scale_cache: Tensor | None = None


def _count_rows(
    key_cache: Tensor, block_table: Tensor, context_lens: Tensor, cumsum: bool, kv_layout: str
) -> tuple[Any, bool]:
    """The rows that a load needs, and whether it is known to fill them all."""
    if torch.compiler.is_compiling():
        rows = (context_lens[-1].long() if cumsum else context_lens.long().sum()).item()
        torch._check(rows >= 0)
        return rows, not cumsum
    counts = _values.on_host(context_lens)  # judged here, before they size an allocation
    lengths = _values.offsets("context_lens", counts, _limits.MAX_SIZE - 1, "row offsets") if cumsum else counts

    def check(layout: str) -> None:
        page = _checks.cache("key_cache", key_cache, layout)[1]
        _values.capacity("context_lens", lengths, "block_table", block_table, page)

    try:
        check(kv_layout)
    except ValueError as error:
        _checks.suspect_layout(error, kv_layout, check)
        raise
    kv_heads = _checks.cache("key_cache", key_cache, kv_layout)[2]
    first = int(counts[0]) if cumsum else 0
    rows = first + int(lengths.sum())
    if rows * kv_heads >= _limits.MAX_SIZE:
        raise ValueError(f"context_lens must ask for fewer than 2^30 tokens times heads, got {rows} x {kv_heads}")
    return rows, first == 0


def _check_source(
    key_cache: Tensor, value_cache: Tensor, block_table: Tensor, context_lens: Tensor, cumsum: bool, kv_layout: str
) -> tuple[int, int, int]:
    """Returns Hk, D and Dv."""
    _checks.not_bytes(key_cache=key_cache, value_cache=value_cache)
    _checks.dtype("key_cache", key_cache, _checks.STORED_DTYPES)
    _checks.dtype("value_cache", value_cache, _checks.STORED_DTYPES)
    _check_kv_dtypes("key_cache", key_cache, "value_cache", value_cache)
    kv_heads, d, dv = _checks.cache_pair(key_cache, value_cache, kv_layout)
    _checks.index("block_table", block_table, "B, pages")
    _checks.index("context_lens", context_lens, "B + 1" if cumsum else "B")
    source = "block_table, with cumsum=True" if cumsum else "block_table"
    _checks.shape("context_lens", context_lens, (block_table.shape[0] + int(cumsum),), source)
    return kv_heads, d, dv


def _check_kv_dtypes(key_name: str, key: Tensor, value_name: str, value: Tensor) -> None:
    if _checks.FLOAT8 not in (key.dtype, value.dtype):
        _checks.same_dtype(value_name, value, key_name, key)


def _check_load(call: LoadCall) -> None:
    kv_heads, d, dv = _check_source(*call[:4], call.cumsum, call.kv_layout)
    if call.seq_starts is not None:
        _checks.index("seq_starts", call.seq_starts, "B")
        _checks.same_size("batch size", "seq_starts", call.seq_starts.size(0), "block_table", call.block_table.size(0))
    for name, rows, cache, size in (("key", call.key, call.key_cache, d), ("value", call.value, call.value_cache, dv)):
        _checks.same_dtype(name, rows, f"{name}_cache", cache)
        _checks.data(name, rows, "T, Hk, D")
        _checks.shape(name, rows, (rows.shape[0], kv_heads, size), f"{name}_cache")
        _checks.writable(name, rows)
    _checks.same_size("row count", "value", call.value.shape[0], "key", call.key.shape[0])


def _check_load_values(call: LoadCall) -> None:
    table, page, rows = call.block_table, call.key_cache.shape[1], len(call.key)
    lengths = _values.on_host(call.context_lens)
    if call.cumsum:
        lengths = _values.offsets("context_lens", lengths, rows, f"key and value have {rows} rows")
    _values.capacity("context_lens", lengths, "block_table", table, page)
    if lengths.sum() > rows:
        raise ValueError(f"key and value must have the {int(lengths.sum())} rows of context_lens, got {rows}")
    starts = torch.zeros_like(lengths)
    if call.seq_starts is not None:
        starts = torch.where(lengths > 0, _values.on_host(call.seq_starts), 0)
        _values.capacity("seq_starts", starts, "block_table", table, page)
        _values.capacity("(seq_starts + context_lens)", starts + lengths, "block_table", table, page)
    _values.pages("block_table", table, zip(starts.tolist(), (starts + lengths).tolist(), strict=True), call.key_cache)


def check_store(call: StoreCall) -> None:
    _checks.not_bytes(key_cache=call.key_cache, value_cache=call.value_cache)
    _checks.index("slot_mapping", call.slot_mapping, "T")
    _check_stored(call, "key", call.key, call.key_cache, "k_scale", call.k_scale, call.k_scale_number)
    if call.value is not None and call.value_cache is not None:
        _check_kv_dtypes("key", call.key, "value", call.value)
        _checks.cache_pair(call.key_cache, call.value_cache, call.kv_layout)
        _check_stored(call, "value", call.value, call.value_cache, "v_scale", call.v_scale, call.v_scale_number)
    elif call.value is not None or call.value_cache is not None:
        given = "value" if call.value_cache is None else "value_cache"
        raise ValueError(f"value and value_cache must both be tensors or both be None, got only {given}")
    elif call.v_scale is not None or call.v_scale_number is not None:
        raise ValueError("v_scale must be None when value is None, got a scale")
    if call.scale_cache is not None:
        if any(x is not None for x in (call.k_scale, call.k_scale_number, call.v_scale, call.v_scale_number)):
            raise ValueError("scale_cache must not be given together with k_scale or v_scale")
        _checks.dtype("with scale_cache, key", call.key, _checks.DATA_DTYPES)
        _checks.scale_cache(call.scale_cache, "key_cache", call.key_cache)
        _checks.writable("scale_cache", call.scale_cache)


def _check_stored(
    call: StoreCall, name: str, rows: Tensor, cache: Tensor, scale_name: str, scale: Tensor | None, number: float | None
) -> None:
    cache_name = f"{name}_cache"
    _checks.dtype(name, rows, _checks.STORED_DTYPES)
    floating = rows.dtype in _checks.DATA_DTYPES
    _checks.same_dtype(cache_name, cache, name, rows, also=_checks.FLOAT8 if floating else None)
    _, _, kv_heads, size = _checks.cache(cache_name, cache, call.kv_layout)
    _checks.writable(cache_name, cache)
    _checks.data(name, rows, "T, Hk, D")
    _checks.shape(name, rows, (rows.shape[0], kv_heads, size), cache_name)
    _checks.same_size("token count", "slot_mapping", call.slot_mapping.shape[0], name, rows.shape[0])
    if scale is not None or number is not None:
        _checks.dtype(f"with {scale_name}, {name} for {cache_name}", rows, _checks.DATA_DTYPES)
        _checks.scale(scale_name, scale, number, kv_heads)
    if number is not None and abs(number) < _checks.FLOAT32.tiny:
        raise ValueError(f"{scale_name} divides {name}, so it must not be 0 in float32, got {number}")


_LOAD = Operator(
    "paged_cache_load(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, "
    "Tensor? seq_starts, Tensor(a!) key, Tensor(b!) value, bool cumsum, str kv_layout) -> ()",
    LoadCall,
    _check_load,
    _check_load_values,
    lambda call: Axes([["key", "value"], ["block_table", "context_lens", "seq_starts"], CACHES], ["block_table"]),
).overload

_STORE = Operator(
    "paged_cache_store(Tensor key, Tensor? value, Tensor(a!) key_cache, Tensor(b!)? value_cache, Tensor slot_mapping, "
    "Tensor? k_scale, Tensor? v_scale, Tensor(c!)? scale_cache, float? k_scale_number, float? v_scale_number, "
    "str kv_layout) -> ()",
    StoreCall,
    check_store,
    lambda call: _values.slots(call.slot_mapping, call.key_cache, call.value_cache),
    lambda call: Axes([["key", "value", "slot_mapping"], [*CACHES, "scale_cache"]]),
    alternating=CACHES,
).overload
_TRACED_STORE, _EAGER_STORE = _numbers.traced(_STORE), _STORE.op
