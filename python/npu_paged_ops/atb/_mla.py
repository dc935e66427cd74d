"""Multi-head latent attention over a paged cache."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters import _joined, _layouts, _lengths
from npu_paged_ops._adapters._lengths import Batch
from npu_paged_ops._adapters._table import Entry, no_workspace
from npu_paged_ops.atb import _masks
from npu_paged_ops.ops import _checks
from npu_paged_ops.ops.attention import paged_prefill
from npu_paged_ops.ops.mla import mla_decode

_NAME = "npu_multi_head_latent_attention"
_INPUTS = (
    "Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope, Tensor block_tables, SymInt[] context_lens, "
    "int q_headnum, float qk_scale, int kv_headnum"
)
_MODES = (
    "Tensor? mask=None, SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, "
    "str? mask_type=None, str? calc_type=None, str? cache_mode=None"
)
_WITH_LSE = f"{_INPUTS}, bool return_lse, *, {_MODES}"
_NAMES = {
    "latent_cache": "ctkv", "rope_cache": "k_rope", "block_table": "block_tables", "scale": "qk_scale",
    "seq_len": "qseqlen", "num_kv_heads": "kv_headnum", "query": "q_nope", "out": "output",
}  # fmt: skip

_HEADS_THAT_IMPLY_CAUSALITY = 128  # the vendor has another kernel for this many, which reads no mask

_mla = functools.partial(Entry, "atb", module="torch_npu.atb", host_lengths=["context_lens", "qseqlen"], names=_NAMES)


def _output(q_nope: Tensor, q_rope: Tensor, **_: Any) -> Tensor:
    return q_rope.new_empty(q_nope.shape)


def _output_and_lse(q_nope: Tensor, q_rope: Tensor, return_lse: bool, **_: Any) -> tuple[Tensor, Tensor | None]:
    return _output(q_nope, q_rope), q_rope.new_empty((*q_nope.shape[:2], 1)) if return_lse else None


@_mla(f"{_NAME}({_INPUTS}, *, {_MODES}) -> Tensor", fake=_output)
@_mla(f"{_NAME}.out({_INPUTS}, *, {_MODES}, Tensor(a!) output) -> Tensor(a!)")
def attention(**call: Any) -> Tensor:
    return attention_with_lse(return_lse=False, **call)[0]


@_mla(f"{_NAME}.lse({_WITH_LSE}, Tensor? workspace=None) -> (Tensor, Tensor)", fake=_output_and_lse)
@_mla(
    f"{_NAME}.lse_out({_WITH_LSE}, Tensor? workspace=None, Tensor(a!) output, Tensor(b!) lse) "
    "-> (Tensor(a!), Tensor(b!))"
)
def attention_with_lse(
    q_nope: Tensor, q_rope: Tensor, ctkv: Tensor, k_rope: Tensor, block_tables: Tensor, context_lens: list[int],
    q_headnum: int, qk_scale: float, kv_headnum: int, return_lse: bool, mask: Tensor | None, qseqlen: list[int] | None,
    mask_type: str | None, calc_type: str | None, cache_mode: str | None, output: Tensor | None = None,
    lse: Tensor | None = None, **unused: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The LSE is [T, H, 1], in the output's dtype."""
    mask_type, calc_type = _modes(mask_type, calc_type, cache_mode, qseqlen)
    _layouts.refuse_int8("q_nope", q_nope)
    _checks.not_bytes(ctkv=ctkv, k_rope=k_rope)
    _checks.rank("q_nope", q_nope, "T, H, R")
    _layouts.by_head("q_nope", q_nope, "q_headnum", q_headnum)
    if kv_headnum != 1:
        raise ValueError(f"kv_headnum must be 1, got {kv_headnum}")
    ctkv = _layouts.attention_cache("ctkv", ctkv, 1, q_nope.shape[2])
    k_rope = _layouts.attention_cache("k_rope", k_rope, 1)
    batch = Batch(qseqlen if calc_type == "calc_type_spec" else None, context_lens, q_nope.device)
    block_tables = batch.table(block_tables, ctkv.shape[1])
    written = batch.rows_with_keys()

    if output is None:
        output, lse = _output_and_lse(q_nope, q_rope, return_lse)
        if written is not None or len(q_nope) != batch.tokens:
            output.zero_()
            if lse is not None:
                lse.fill_(-math.inf)
    elif lse is not None:
        _checks.same_device({"q_nope": q_nope, "lse": lse})
        _checks.same_dtype("lse", lse, "q_nope", q_nope, also=torch.float32)
        _checks.shape("lse", lse, (*q_nope.shape[:2], 1), "q_nope")
        _checks.writable("lse", lse)

    source = "qseqlen" if calc_type == "calc_type_spec" else "context_lens"
    q_nope = _layouts.first_rows("q_nope", _layouts.dense(q_nope), batch.tokens, source)
    q_rope = _layouts.first_rows("q_rope", _layouts.dense(q_rope), batch.tokens, source)
    with _layouts.writing("output", _layouts.first_rows("output", output, batch.tokens, source), written) as out:
        tensors = q_nope, q_rope, ctkv, k_rope
        options: dict[str, Any] = {"scale": qk_scale, "out": out, "return_lse": True}
        if calc_type == "calc_type_spec":
            _, new_lse = _speculative(tensors, block_tables, batch, mask_type, mask, options)
        else:
            _, new_lse = mla_decode(*tensors, block_tables, batch.context_lens(), **options)
    if lse is not None and (return_lse or calc_type == "calc_type_ring"):
        with _layouts.writing("lse", lse[: batch.tokens], written) as out:
            out.copy_(new_lse[..., None])
    return output, lse


_mla(f"_{_NAME}_get_workspace.lse({_WITH_LSE}) -> Tensor", sizes_workspace=True)(no_workspace)


def _modes(
    mask_type: str | None, calc_type: str | None, cache_mode: str | None, qseqlen: list[int] | None
) -> tuple[str, str]:
    cache_mode = _layouts.mode("cache_mode", cache_mode, ("krope_ctkv", "nzcache", "int8_nzcache"))
    if cache_mode != "krope_ctkv":
        missing = "NZ caches" if cache_mode == "nzcache" else "int8 attention and NZ caches"
        raise NotImplementedError(f"{missing} are not supported: cache_mode must be 'krope_ctkv', got {cache_mode!r}")
    calc_type = _layouts.mode("calc_type", calc_type, ("calc_type_undefined", "calc_type_spec", "calc_type_ring"))
    mask_type = _layouts.mode("mask_type", mask_type, ("undefined", "mask_type_spec", "mask_type_free"))
    if calc_type != "calc_type_spec" and mask_type != "undefined":
        raise ValueError(f"mask_type {mask_type!r} needs calc_type 'calc_type_spec', got {calc_type!r}")
    if calc_type == "calc_type_spec" and qseqlen is None:
        raise ValueError("qseqlen must be given with calc_type 'calc_type_spec', got None")
    return mask_type, calc_type


def _speculative(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor], table: Tensor, batch: Batch, mask_type: str, mask: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Several queries a sequence. "mask_type_free" is a fixed causal triangle."""
    q_nope = tensors[0]
    if q_nope.shape[1] != _HEADS_THAT_IMPLY_CAUSALITY and mask_type != "mask_type_free":
        if mask_type == "undefined":  # a query sees every key, as it does when it is a sequence by itself
            sequences, _ = _lengths.places(batch.query_lens)
            rows = batch.rows_of(table, sequences)
            return mla_decode(*tensors, rows, batch.upload(batch.key_lens[sequences]), **options)
        if mask is None:
            raise ValueError("mask must be a tensor with mask_type 'mask_type_spec', got None")
        bias = _masks.per_query(mask, q_nope, batch)
        if not _masks.is_causal(bias, batch):
            return _with_bias(*tensors, table, batch, bias, options)
    context_lens, cu_seqlens_q = batch.lengths()
    return mla_decode(*tensors, table, context_lens, cu_seqlens_q=cu_seqlens_q, **options)


def _with_bias(
    q_nope: Tensor, q_rope: Tensor, ctkv: Tensor, k_rope: Tensor, table: Tensor, batch: Batch, bias: Tensor,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Only `paged_prefill` takes a bias. It needs whole keys, so the pages in use are gathered side by side."""
    _checks.same_device({"q_nope": q_nope, "q_rope": q_rope, "ctkv": ctkv, "k_rope": k_rope})
    for name, x in (("q_rope", q_rope), ("ctkv", ctkv), ("k_rope", k_rope)):
        _checks.same_dtype(name, x, "q_nope", q_nope)
    latent = ctkv.shape[3]
    _checks.same_size("head size", "q_nope", q_nope.shape[2], "ctkv", latent)
    _checks.shape("k_rope", k_rope, (*ctkv.shape[:3], k_rope.shape[3]), "ctkv")
    _checks.shape("q_rope", q_rope, (*q_nope.shape[:2], k_rope.shape[3]), "q_nope and k_rope")

    cache, own_table = _joined.cache_and_table(ctkv, k_rope, table, batch)
    call = (torch.cat([q_nope, q_rope], dim=2), cache, cache[..., :latent], own_table, *batch.lengths())
    return paged_prefill(*call, causal=False, bias=bias, **options)
