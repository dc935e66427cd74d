"""The attention that all of the `npu_*` names come down to: one call of ours for a batch, whatever its layout."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_paged_ops._adapters import _joined, _layouts
from npu_paged_ops._adapters._lengths import Batch
from npu_paged_ops._adapters._rules import Rule
from npu_paged_ops.npu import _axes, _sequences
from npu_paged_ops.npu._axes import Layout
from npu_paged_ops.npu._masks import Masks, Rows
from npu_paged_ops.npu._sequences import Counts
from npu_paged_ops.ops import _checks, attention, varlen

# What this module's errors, and those of our operators, call the arguments of fused attention.
NAMES = {
    "key_cache": "key", "value_cache": "value", "latent_cache": "key", "rope_cache": "key_rope", "q_nope": "query",
    "q_rope": "query_rope", "sinks": "learnable_sink", "num_kv_heads": "num_key_value_heads",
    "seq_len": "actual_seq_lengths", "context_lens": "actual_seq_lengths_kv",
}  # fmt: skip


def renaming(**names: str) -> dict[str, str]:
    """`NAMES`, for an operator that has other names than fused attention's."""
    return {ours: names.get(name, name) for ours, name in NAMES.items()} | names


def new_output(
    query: Tensor, value: Tensor, layout: Layout, heads: int, kv_heads: int, block_table: Tensor | None
) -> Tensor:
    batch, tokens, _, _ = _axes.as_bsnd("query", query, layout.query, "num_heads", heads).shape
    value = _keys("value", value, layout, kv_heads or heads, block_table is not None)
    return query.new_empty(_axes.shape(layout.out, batch, tokens, heads, value.shape[3]))


def lse_shape(query: Tensor, layout: Layout, heads: int, repeats: int = 1) -> list[int]:
    batch, tokens, _, _ = _axes.as_bsnd("query", query, layout.query, "num_heads", heads).shape
    return _axes.shape("TND" if layout.packed else "BNSD", batch, tokens, heads, repeats)


def _keys(name: str, x: Tensor, layout: Layout, kv_heads: int, paged: bool) -> Tensor:
    """[N, P, Hk, D] or [B, Skv, Hk, D]. A cache's rank tells its order."""
    if x.dtype in (torch.int8, torch.int32):  # the second holds int4
        raise NotImplementedError(f"int8 and int4 attention are not supported: {name} must be floating")
    if paged and x.dim() == 5:
        raise NotImplementedError(f"NZ attention is not supported: {name} must be [N, P, Hk * D] or [N, Hk, P, D]")
    order = layout.query if not paged else "BSH" if x.dim() == 3 else "BNSD"
    return _axes.as_bsnd(name, x, order, "num_key_value_heads", kv_heads)


@dataclasses.dataclass
class Attention:
    """A call, under fused attention's names."""

    query: Tensor
    key: Tensor
    value: Tensor
    layout: Layout
    num_heads: int
    num_key_value_heads: int
    scale: float
    masks: Masks
    actual_seq_lengths: Counts = None
    actual_seq_lengths_kv: Counts = None
    block_table: Tensor | None = None
    block_size: int = 0
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    kv_padding_size: Tensor | None = None
    learnable_sink: Tensor | None = None
    has_decode_kernel: bool = True  # whether the vendor reads the masks in its own way when S is 1

    def __post_init__(self) -> None:
        """Views the tensors as [B, S, heads, D], each rope part after the part that it extends."""
        if (self.query_rope is None) != (self.key_rope is None):
            raise ValueError("query_rope and key_rope must both be tensors or both be None")
        _layouts.refuse_int8("query", self.query)
        self._paged, self._kv_heads = self.block_table is not None, self.num_key_value_heads or self.num_heads
        queries = {"query": self.query} | ({} if self.query_rope is None else {"query_rope": self.query_rope})
        keys = {"key": self.key} | ({} if self.key_rope is None else {"key_rope": self.key_rope})
        self._queries = [_axes.as_bsnd(*x, self.layout.query, "num_heads", self.num_heads) for x in queries.items()]
        *self._keys, self._value = (
            _keys(*x, self.layout, self._kv_heads, self._paged) for x in (*keys.items(), ("value", self.value))
        )
        self._check(queries | keys | {"value": self.value})

        size, count = self._queries[0].shape[:2]
        lists, rows = (
            (self.actual_seq_lengths, self.actual_seq_lengths_kv),
            None if self._paged else self._value.shape[1],
        )
        if self.layout.packed:
            self._stride, self.batch = None, _sequences.packed(*lists, count, rows, self.query.device)
        else:
            self._stride, self.batch = count, _sequences.padded(*lists, size, count, rows, self.query.device)

    def _check(self, tensors: dict[str, Tensor]) -> None:
        _checks.same_device(tensors)
        for name, x in tensors.items():
            _layouts.refuse_nz(name, x)
            _checks.same_dtype(name, x, "query", self.query)
        query, value = self._queries[0], self._value
        for suffix, q, k in zip(("", "_rope"), self._queries, self._keys, strict=False):
            _checks.same_size("head size", f"key{suffix}", k.shape[3], f"query{suffix}", q.shape[3])
            for name, x, like, other in ((f"query{suffix}", q, "query", query), (f"key{suffix}", k, "value", value)):
                if x.shape[:2] != other.shape[:2]:
                    raise ValueError(f"{name} must have the tokens of {like}, got shape {list(tensors[name].shape)}")
        if not self._paged:
            _checks.same_size("batch size", "key", len(value), "query", len(query))
        elif self.block_size:
            _checks.same_size("page size", "key", value.shape[1], "block_size", self.block_size)
        if max(sum(x.shape[3] for x in self._queries), value.shape[3]) > _checks.MAX_HEAD_SIZE:
            raise NotImplementedError(f"query and value must have head sizes of at most {_checks.MAX_HEAD_SIZE}")

    def new_output(self) -> Tensor:
        return self.query.new_empty(self._output_shape())

    def _output_shape(self) -> list[int]:
        batch, tokens, heads, _ = self._queries[0].shape
        return _axes.shape(self.layout.out, batch, tokens, heads, self._value.shape[3])

    def output(self) -> Tensor:
        out = self.new_output()
        self.run(out)
        return out

    def run(self, out: Tensor, lse: Tensor | None = None) -> bool:
        """Fills `out`, and our LSE as [B, S, H, 1], with B = 1 if packed. True means that this has no -inf."""
        _checks.same_device({"query": self.query, "out": out})
        _checks.same_dtype("out", out, "query", self.query)
        _checks.shape("out", out, self._output_shape(), "query, value and input_layout")
        queries = [_layouts.dense(x.flatten(0, 1)) for x in self._queries]
        masks, first_keys = self.masks, self._first_keys()
        if self.has_decode_kernel and self._stride == 1:
            masks = masks.for_one_query(has_rope=self.query_rope is not None)
        if first_keys is not None and masks.sparse_mode == 0:  # the vendor then applies no band
            masks = Masks(masks.atten_mask, pse_shift=masks.pse_shift)
        rows = Rows(queries[0], self.batch, self._stride, first_keys, paged=self._paged)
        rule = masks.rule(rows)

        out = _axes.as_bsnd("out", out, self.layout.out, "num_heads", self.num_heads)
        with _as_rows(out) as out_rows, contextlib.nullcontext() if lse is None else _as_rows(lse) as lse_rows:
            options = {"scale": self.scale, "out": out_rows, "lse": None if lse_rows is None else lse_rows[..., 0]}
            if self._is_mla(rule):
                self._mla(queries, rule, options)
            elif self._paged:
                self._over_pages(_side_by_side(queries), rule, options)
            else:
                self._unpaged(queries, rule, rows, options)
        return lse is not None and self._shows_each_a_key(rule, len(queries[0]))

    def _shows_each_a_key(self, rule: Rule, rows: int) -> bool:
        batch, bounded = self.batch, rule.causal or rule.window is not None
        fewest = batch.query_lens if bounded else batch.query_lens > 0
        return rule.has_only("causal", "window") and batch.tokens == rows and bool((batch.key_lens >= fewest).all())

    def _first_keys(self) -> np.ndarray | None:
        """Where each sequence's keys start, if they are padded on the left. That takes their lengths."""
        if self.kv_padding_size is None or not self.actual_seq_lengths_kv:
            return None
        if self._paged or self.layout.packed:
            raise NotImplementedError("kv_padding_size is not supported with a block_table or a packed input_layout")
        _checks.index("kv_padding_size", padding := self.kv_padding_size.flatten(), "1")
        _checks.same_size("size", "kv_padding_size", len(padding), "a number", 1)
        first_keys = self._value.shape[1] - max(int(padding), 0) - self.batch.key_lens
        if first_keys.min(initial=0) < 0:
            raise ValueError(f"kv_padding_size leaves no room for actual_seq_lengths_kv in key, got {int(padding)}")
        return first_keys

    def _is_mla(self, rule: Rule) -> bool:
        plain = rule.has_only("causal") and self.learnable_sink is None
        key, value = self._keys[0], self._value
        shared = (key.data_ptr(), key.shape, key.stride()) == (value.data_ptr(), value.shape, value.stride())
        return self.key_rope is not None and self._paged and self._kv_heads == 1 and shared and plain

    def _table(self) -> Tensor:
        assert self.block_table is not None
        return self.batch.table(self.block_table, self._value.shape[1])

    def _mla(self, queries: list[Tensor], rule: Rule, options: dict[str, Any]) -> None:
        batch, sources = _sequences.cut(self.batch, self._stride, alone=not rule.causal)
        table = self._table() if sources is None else batch.rows_of(self._table(), sources)
        torch.ops.npu_paged_ops.mla_decode(
            *queries, *self._keys, table, *_upload(batch, len(queries[0])), k_scale=None, scale_cache=None,
            k_scale_number=None, batch_invariant=False, **options,
        )  # fmt: skip

    def _over_pages(self, query: Tensor, rule: Rule, options: dict[str, Any]) -> None:
        keys, tables = self._keys[0], [self._table()]
        if self.key_rope is not None:
            keys, table = _joined.cache_and_table(keys, self._keys[1], tables[0], self.batch)
            tables.insert(0, table)
        batch, sources = _sequences.cut(self.batch, self._stride, alone=False)
        table, *value_table = tables if sources is None else [batch.rows_of(x, sources) for x in tables]
        context_lens, cu_seqlens_q = _upload(batch, len(query)) if rule.key_ranges is None else batch.lengths()
        options |= rule.options(batch, len(query)) | {"sinks": self.learnable_sink, "cu_seqlens_q": cu_seqlens_q}
        options["causal"] |= cu_seqlens_q is None  # as `paged_decode` is
        options["value_block_table"] = value_table[0] if value_table else None
        attention.attend((query, keys, self._value, table, context_lens), options)

    def _unpaged(self, queries: list[Tensor], rule: Rule, rows: Rows, options: dict[str, Any]) -> None:
        """A padded sequence keeps all its rows, and the rule hides its padding."""
        *parts, value = (_layouts.dense(x.flatten(0, 1)) for x in (*self._keys, self._value))
        batch, keys = self.batch, self._value.shape[1]
        if self._stride is not None and (batch.tokens, batch.key_lens.sum()) != (len(queries[0]), len(value)):
            batch = Batch([self._stride] * batch.size, [keys] * batch.size, batch.device)
            rule = rows.among(keys, rule)
        options |= rule.options(batch, len(queries[0])) | {"sinks": self.learnable_sink}
        # Hopper's kernel reads the vendor's own sizes where they lie. Ascend's takes only whole heads.
        if [x.shape[2] for x in parts] == [128, 64] and (value.is_cpu or value.is_cuda):
            options |= {"q_rope": queries.pop(), "key_rope": parts.pop()}
        varlen.attend((_side_by_side(queries), _side_by_side(parts), value, *batch.offsets()), options)


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


def _upload(batch: Batch, rows: int) -> tuple[Tensor, Tensor | None]:
    """`context_lens`, and `cu_seqlens_q` unless each row is a sequence."""
    return (batch.context_lens(), None) if rows == batch.size and (batch.query_lens == 1).all() else batch.lengths()


@contextlib.contextmanager
def _as_rows(out: Tensor) -> Iterator[Tensor]:
    """[B * S, H, Dv] for our operators to fill: a view of [B, S, H, Dv] where the strides allow one."""
    batch, tokens, heads, size = out.shape
    if (size == 1 or out.stride(3) == 1) and (batch == 1 or tokens == 1 or out.stride(0) == tokens * out.stride(1)):
        yield out.flatten(0, 1)
        return
    _checks.writable("out", out)
    rows = out.new_empty((batch * tokens, heads, size))
    yield rows
    out.copy_(rows.view(out.shape))
