"""Attention over a paged cache: `paged_prefill` and `paged_decode`, which share one operator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops import _arguments, _checks, _limits, _values
from npu_paged_ops.ops._arguments import Real, Scale
from npu_paged_ops.ops._checks import surely
from npu_paged_ops.ops._operator import Operator
from npu_paged_ops.ops._signatures import Axes


def paged_prefill(
    query: Tensor,  # [T, H, D]
    key_cache: Tensor,  # [N, P, Hk, D]
    value_cache: Tensor,  # [N, P, Hk, Dv]
    block_table: Tensor,  # [B, pages]
    context_lens: Tensor,  # [B]
    cu_seqlens_q: Tensor,  # [B + 1]
    *,
    causal: bool = True,
    scale: Real | None = None,
    window: int | Tensor | None = None,
    sinks: Tensor | None = None,  # [H]
    alibi_slopes: Tensor | None = None,  # [H]
    softcap: Real | None = None,
    bias: Tensor | None = None,  # [T, H or 1, >= longest context]
    k_scale: Scale = None,
    v_scale: Scale = None,
    value_block_table: Tensor | None = None,  # [B, pages]
    kv_layout: str = "NHD",
    out: Tensor | None = None,  # [T, H, Dv]
    return_lse: bool = False,
    batch_invariant: bool = False,
    key_ranges: Tensor | None = None,  # [T, 2]
    tree_mask: Tensor | None = None,  # [T, M]
) -> Any:
    """Attention of each sequence's last tokens over its cached ones. Returns `out`, or `(out, lse)`.

    Rows `cu_seqlens_q[b]:cu_seqlens_q[b + 1]` of `query` are the last tokens of the `context_lens[b]` that sequence b
    has in the cache, so causality is aligned bottom-right. For query position i and key position j:

        s = scale * k_scale * q.k                    scale defaults to D ** -0.5
        s = softcap * tanh(s / softcap)
        s = s - alibi_slopes[h] * |i - j| + bias[t, h, j]
        s = -inf unless |i - j| < window, and j <= i where `causal`
        s = -inf unless key_ranges[t, 0] <= j < key_ranges[t, 1]
        lse = log(sum_j exp(s) + exp(sinks[h]))      float32 [T, H]
        out = v_scale * sum_j exp(s - lse) * v

    A row that sees no key, or belongs to no sequence, gets 0 and an LSE of -inf, or of its sink. `k_scale` and
    `v_scale` are floats, or floating tensors of 1 or Hk values. `value_block_table` gives V its own pages. "HND" caches
    are [N, Hk, P, D]. With `batch_invariant`, a sequence's bits do not depend on the rest of the batch.

    In a sequence of n <= M queries, the bool `tree_mask[t, c]` says whether query t may see the c-th of the last n
    keys. It hides no older key, and a longer sequence ignores it. M is at most 128.
    """
    _arguments.tensor("cu_seqlens_q", cu_seqlens_q)
    return _attend(query, key_cache, value_cache, block_table, context_lens, out, return_lse, {
        "scale": scale, "window": window, "sinks": sinks, "alibi_slopes": alibi_slopes, "softcap": softcap,
        "bias": bias, "k_scale": k_scale, "v_scale": v_scale, "value_block_table": value_block_table,
        "kv_layout": kv_layout, "batch_invariant": batch_invariant, "cu_seqlens_q": cu_seqlens_q, "causal": causal,
        "key_ranges": key_ranges, "tree_mask": tree_mask,
    })  # fmt: skip


def paged_decode(
    query: Tensor,  # [B, H, D]
    key_cache: Tensor,  # [N, P, Hk, D]
    value_cache: Tensor,  # [N, P, Hk, Dv]
    block_table: Tensor,  # [B, pages]
    context_lens: Tensor,  # [B]
    *,
    scale: Real | None = None,
    window: int | Tensor | None = None,
    sinks: Tensor | None = None,  # [H]
    alibi_slopes: Tensor | None = None,  # [H]
    softcap: Real | None = None,
    bias: Tensor | None = None,  # [B, H or 1, >= longest context]
    k_scale: Scale = None,
    v_scale: Scale = None,
    value_block_table: Tensor | None = None,  # [B, pages]
    kv_layout: str = "NHD",
    out: Tensor | None = None,  # [B, H, Dv]
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Attention of each sequence's last token over all `context_lens[b]` cached ones, itself included.

    It means the same as `paged_prefill` with one query a sequence, and takes the options described there.
    """
    if (
        window is None and sinks is None and alibi_slopes is None and softcap is None and bias is None
        and k_scale is None and v_scale is None and value_block_table is None and kv_layout == "NHD"
        and return_lse is False and batch_invariant is False and (scale is None or type(scale) is float)
        and _arguments.all_fit(query, key_cache, value_cache, block_table, context_lens, query if out is None else out)
    ):  # fmt: skip
        out = _new_output(query, value_cache) if out is None else out
        _PLAIN_DECODE(query, key_cache, value_cache, block_table, context_lens, out, scale)
        return out
    return _attend(query, key_cache, value_cache, block_table, context_lens, out, return_lse, {
        "scale": scale, "window": window, "sinks": sinks, "alibi_slopes": alibi_slopes, "softcap": softcap,
        "bias": bias, "k_scale": k_scale, "v_scale": v_scale, "value_block_table": value_block_table,
        "kv_layout": kv_layout, "batch_invariant": batch_invariant,
    })  # fmt: skip


def _new_output(query: Tensor, value_cache: Tensor) -> Tensor:
    return _limits.new_output("query", query, (*query.shape[:2], *value_cache.shape[3:]))


def _attend(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_table: Tensor, context_lens: Tensor,
    out: Tensor | None, return_lse: bool, options: dict[str, Any],
) -> Any:  # fmt: skip
    tensors = query, key_cache, value_cache, block_table, context_lens
    if not _arguments.all_fit(*tensors):
        _arguments.tensors(dict(zip(AttentionProblem._fields, tensors, strict=False)), {})
    if options["k_scale"] is not None or options["v_scale"] is not None:
        options["k_scale"], options["k_scale_number"] = _arguments.scale("k_scale", options["k_scale"], query)
        options["v_scale"], options["v_scale_number"] = _arguments.scale("v_scale", options["v_scale"], query)
    out = options["out"] = _new_output(query, value_cache) if out is None else out
    if return_lse is not False and _arguments.flag("return_lse", return_lse):
        options["lse"] = _limits.new_output("query", query, query.shape[:2], torch.float32)
    attend(tensors, options)
    return (out, options["lse"]) if "lse" in options else out


class AttentionProblem(NamedTuple):
    """What every dense attention call asks of a backend. A field that has a default is a feature: see `_backend`."""

    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    block_table: Tensor
    context_lens: Tensor
    out: Tensor
    cu_seqlens_q: Tensor | None = None  # None: one query a sequence
    value_block_table: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    bias: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    lse: Tensor | None = None
    k_scale_number: float | None = None
    v_scale_number: float | None = None
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    causal: bool = True
    batch_invariant: bool = False
    kv_layout: str = "NHD"
    q_rope: Tensor | None = None  # MLA's, which adds q_rope.rope to the score. Its two caches are both the latent
    rope_cache: Tensor | None = None
    key_ranges: Tensor | None = None
    tree_mask: Tensor | None = None
    key: Tensor | None = None  # unpaged. The caches are then these as pages of one token, with no table or lengths
    value: Tensor | None = None
    key_rope: Tensor | None = None  # what `q_rope` meets, in place of a `rope_cache`
    cu_seqlens_k: Tensor | None = None
    float8_scale: Tensor | None = None  # MLA's `k_scale`: it multiplies the scores of whichever cache is float8
    float8_scale_number: float | None = None
    scale_cache: Tensor | None = None
    indices: Tensor | None = None  # sparse MLA's lists, which take the place of `visible`

    @property
    def is_mla(self) -> bool:
        return self.rope_cache is not None or self.indices is not None

    @property
    def one_query(self) -> bool:
        """Whether no two queries share their keys."""
        return self.cu_seqlens_q is None or self.indices is not None

    def visible(self, position: Any, length: Any) -> tuple[Any, Any]:
        """The query at `position` sees those of `length` keys with lo <= j < hi. It takes ints or tensors.

        Neither bound falls as the position grows, and either may lie outside the keys.
        """
        lo, hi = (0, length) if self.window is None else (position - self.window + 1, position + self.window)
        return lo, position + 1 if self.causal else hi

    def visible_within(self, key_ranges: Tensor, position: Tensor, length: Any) -> tuple[Tensor, Tensor]:
        """`visible`, cut to the keys and to the queries' int64 ranges. Both bounds may fall, and lo may pass hi."""
        lo, hi = self.visible(position, length)
        return key_ranges[:, 0].clamp(min=lo).clamp(min=0), key_ranges[:, 1].clamp(max=hi).clamp(max=length)

    @property
    def score_factor(self) -> float:
        """All that multiplies q.k, apart from a tensor `k_scale`."""
        scale = self.query.shape[2] ** -0.5 if self.scale is None else self.scale
        return scale * (1.0 if self.k_scale_number is None else self.k_scale_number)

    @property
    def value_factor(self) -> float:
        """All that multiplies the result, apart from a tensor `v_scale`."""
        return 1.0 if self.v_scale_number is None else self.v_scale_number


def _check(call: AttentionProblem) -> None:
    query = call.query
    _checks.dtype("query", query, _checks.DATA_DTYPES)
    _checks.data("query", query, "B, H, D" if call.cu_seqlens_q is None else "T, H, D")
    _checks.not_bytes(key_cache=call.key_cache, value_cache=call.value_cache)
    _checks.same_dtype("key_cache", call.key_cache, "query", query, also=_checks.FLOAT8)
    _checks.same_dtype("value_cache", call.value_cache, "query", query, also=_checks.FLOAT8)
    one_table = call.value_block_table is None
    kv_heads, d, dv = _checks.cache_pair(call.key_cache, call.value_cache, call.kv_layout, one_table=one_table)
    check_heads(query, kv_heads, "key_cache", d, "value_cache", dv)

    _checks.sequences("query", query, call.block_table, call.context_lens, call.cu_seqlens_q)
    if call.value_block_table is not None:
        _checks.index("value_block_table", call.value_block_table, "B, pages")
        batch = call.block_table.shape[0]
        _checks.same_size("batch size", "value_block_table", call.value_block_table.shape[0], "block_table", batch)
    check_options(call)
    _checks.scale("k_scale", call.k_scale, call.k_scale_number, kv_heads)
    _checks.scale("v_scale", call.v_scale, call.v_scale_number, kv_heads)
    _checks.attention_outputs(call.out, call.lse, "query", query, "value_cache", dv)


def check_heads(query: Tensor, kv_heads: int, key_name: str, d: int, value_name: str, dv: int) -> None:
    _checks.same_size("head size", "query", query.shape[2], key_name, d)
    for name, size in ((key_name, d), (value_name, dv)):
        if surely(size > _checks.MAX_HEAD_SIZE):
            raise ValueError(f"{name} must have a head size of at most {_checks.MAX_HEAD_SIZE}, got {size}")
    if surely(query.shape[1] % kv_heads != 0):
        raise ValueError(f"query must have a multiple of {key_name}'s {kv_heads} heads, got {query.shape[1]}")


def check_options(call: AttentionProblem) -> None:
    tokens, heads, _ = call.query.shape
    _checks.finite("scale", call.scale)
    _checks.finite("softcap", call.softcap)
    if call.softcap is not None and call.softcap < _checks.FLOAT32.tiny:
        raise ValueError(f"softcap must be positive, or None for no cap, got {call.softcap}")
    if call.window is not None and surely(call.window < 1):
        raise ValueError(f"window must be at least 1, or None for no window, got {call.window}")
    _checks.per_head("sinks", call.sinks, "query", call.query)
    _checks.per_head("alibi_slopes", call.alibi_slopes, "query", call.query)
    if call.bias is not None:
        _checks.same_dtype("bias", call.bias, "query", call.query, also=torch.float32)
        _checks.data("bias", call.bias, "T, H or 1, keys")
        _checks.same_size("row count", "bias", call.bias.shape[0], "query", tokens)
        if surely(call.bias.shape[1] != 1):
            _checks.same_size("head count (or 1)", "bias", call.bias.shape[1], "query", heads)
    if call.key_ranges is not None:
        _checks.index("key_ranges", call.key_ranges, "T, 2")
        _checks.shape("key_ranges", call.key_ranges, (tokens, 2), "query")
    if call.tree_mask is not None:
        _checks.dtype("tree_mask", call.tree_mask, (torch.bool,))
        _checks.rank("tree_mask", call.tree_mask, "T, M")
        _checks.same_size("row count", "tree_mask", call.tree_mask.shape[0], "query", tokens)
        if surely((columns := call.tree_mask.shape[1]) > _checks.MAX_TREE_SIZE):
            raise ValueError(f"tree_mask must have at most {_checks.MAX_TREE_SIZE} columns, got {columns}")


def check_values(call: AttentionProblem) -> None:
    tables = {"block_table": (call.block_table, call.key_cache)}
    if call.value_block_table is not None:
        tables["value_block_table"] = (call.value_block_table, call.value_cache)
    lengths = _values.on_host(call.context_lens)
    for name, (table, cache) in tables.items():
        _values.capacity("context_lens", lengths, name, table, cache.shape[1])
    if call.bias is not None:
        _values.within("context_lens", lengths, 0, call.bias.shape[2], f"bias covers {call.bias.shape[2]} keys")
    spans = _keys_in_use(call, lengths, _values.query_lens(call.cu_seqlens_q, call.query.shape[0]))
    for name, (table, cache) in tables.items():
        _values.pages(name, table, spans, cache)


def _keys_in_use(call: AttentionProblem, lengths: Tensor, query_lens: list[int]) -> list[tuple[int, int]]:
    """For each sequence, the first key that a query sees, and the one after the last."""
    if call.key_ranges is None:
        return [
            (max(call.visible(length - queries, length)[0], 0), length if queries else 0)
            for length, queries in zip(lengths.tolist(), query_lens, strict=True)
        ]
    sequence, position = _values.query_places(lengths, query_lens)
    lo, hi = call.visible_within(_values.on_host(call.key_ranges[: len(sequence)]), position, lengths[sequence])
    sees = lo < hi
    starts = lengths.scatter_reduce(0, sequence[sees], lo[sees], "amin")
    stops = torch.zeros_like(lengths).scatter_reduce(0, sequence[sees], hi[sees], "amax")
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


def _axes(call: AttentionProblem) -> Axes:
    tokens, tables = ["query", "out", "lse", "bias", "key_ranges", "tree_mask"], ["block_table", "value_block_table"]
    sequences = [*tables, "context_lens", "cu_seqlens_q"]
    rows = [tokens + sequences] if call.cu_seqlens_q is None else [tokens, sequences]
    caches = [["key_cache", "value_cache"]] if call.value_block_table is None else [["key_cache"], ["value_cache"]]
    return Axes(rows + caches, [*tables, "bias"])


_PARAMETERS = (
    "(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, "
    "Tensor? cu_seqlens_q, Tensor? value_block_table, Tensor? sinks, Tensor? alibi_slopes, Tensor? bias, "
    "Tensor? key_ranges, Tensor? tree_mask, Tensor? k_scale, Tensor? v_scale, Tensor(a!) out, Tensor(b!)? lse, "
    "float? k_scale_number, float? v_scale_number, float? scale, SymInt? window, float? softcap, bool causal, "
    "bool batch_invariant, str kv_layout) -> ()"
)
_OPERATOR = Operator(f"paged_attention{_PARAMETERS}", AttentionProblem, _check, check_values, _axes).overload
# The dispatcher charges for every argument, None too, so the usual calls have shorter overloads.
_COMMON = Operator(
    "paged_attention.common(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
    "Tensor context_lens, Tensor? cu_seqlens_q, Tensor? sinks, Tensor? k_scale, Tensor? v_scale, Tensor(a!) out, "
    "Tensor(b!)? lse, float? scale, SymInt? window, float? softcap, bool causal) -> ()",
    AttentionProblem,
    _check,
    check_values,
    _axes,
).overload
attend = _arguments.by_name(_OPERATOR, AttentionProblem._field_defaults, _COMMON)

# For an adapter that writes to the cache first, and so must know that its attention will not be refused.
_REHEARSAL = Operator(
    f"rehearse_attention{_PARAMETERS}", AttentionProblem, _check, check_values, _axes, rehearses="paged_attention"
).overload
rehearse = _arguments.by_name(_REHEARSAL, AttentionProblem._field_defaults)

# Most decode calls have no option at all.
_PLAIN_DECODE = Operator(
    "paged_attention.plain(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
    "Tensor context_lens, Tensor(a!) out, float? scale) -> ()",
    AttentionProblem,
    _check,
    check_values,
    _axes,
).overload
