"""The problems as calls of the `atb` operators: to time our adapters, or on an NPU the vendor's kernels."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.problems import Call, Inputs
from npu_paged_ops._adapters import _register

_MASK_SIDE = 128  # of the vendor's compressed causal mask


def build(p: Any, *, for_vendor: bool = False) -> Call:
    """Our adapters get the problem's tensors as they are, with lengths on the device.

    The vendor's attention reads its lengths on the host, and its RoPE takes int32 positions and a table in the data's
    dtype. It copies strided inputs on every call, so it is given dense ones, made once.
    """
    builders = {"decode": _decode, "prefill": _prefill, "mla": _mla, "load": _load, "store": _store, "rope": _rope}
    return builders[p.row.kind](p, for_vendor)


def _operator(name: str, for_vendor: bool) -> Any:
    from npu_paged_ops import atb  # not at the top: it registers operators, and imports torch_npu

    if for_vendor and name in _register.DEFINED_HERE:  # our own kernel would serve it
        raise RuntimeError(f"torch_npu lacks {name}; is NNAL installed?")
    return getattr(atb, name)


def _dense(x: Inputs, *names: str) -> list[Tensor]:
    if not hasattr(x, "dense"):
        x.dense = [getattr(x, name).contiguous() for name in names]
    return x.dense


def _decode(p: Any, for_vendor: bool) -> Call:
    operator, lengths = _operator("_npu_paged_attention", for_vendor), p.lengths.cpu() if for_vendor else p.lengths

    def call(x: Inputs) -> Any:
        operator(x.q, x.k_cache, x.v_cache, p.row.kv_heads, p.row.heads, p.scale, p.table, lengths, x.out)
        return x.out

    return call


def _prefill(p: Any, for_vendor: bool) -> Call:
    """The faster kernel needs every cached prefix to be whole pages. The other one reads a full mask."""
    row, pairs = p.row, list(zip(p.row.lengths, p.query_lens, strict=True))
    if all((keys - queries) % p.page == 0 for keys, queries in pairs):
        operator = _operator("_npu_flash_attention_qlens", for_vendor)
        mask = torch.ones(_MASK_SIDE, _MASK_SIDE).triu(1)  # 1 hides in bfloat16
    else:
        operator = _operator("_npu_paged_attention_splitfuse", for_vendor)
        positions = torch.cat([torch.arange(keys - queries, keys) for keys, queries in pairs])
        mask = (torch.arange(max(row.lengths)) > positions[:, None]) * -10000.0
    fixed = {
        "block_table": p.table, "mask": mask.to(row.dtype).to(p.device), "context_lens": p.lengths.cpu(),
        "seq_len": torch.tensor(p.query_lens, dtype=torch.int32), "num_kv_heads": row.kv_heads, "num_heads": row.heads,
        "scale_value": p.scale,
    }  # fmt: skip

    def call(x: Inputs) -> Any:
        operator(query=x.q, key_cache=x.k_cache, value_cache=x.v_cache, out=x.out, **fixed)
        return x.out

    return call


def _mla(p: Any, for_vendor: bool) -> Call:
    operator = _operator("npu_multi_head_latent_attention", for_vendor)
    rest = p.table, list(p.row.lengths), p.row.heads, p.scale, 1
    return lambda x: operator(*_dense(x, "q_nope", "q_rope", "v_cache", "rope_cache"), *rest)


def _load(p: Any, for_vendor: bool) -> Call:
    operator, starts = _operator("npu_paged_cache_load", for_vendor), torch.zeros_like(p.lengths)
    return lambda x: operator(x.k_cache, x.v_cache, p.table, p.lengths, seq_starts=starts, key=x.k, value=x.v)


def _store(p: Any, for_vendor: bool) -> Call:
    operator, slots = _operator("_npu_reshape_and_cache", for_vendor), p.slots.int()
    return lambda x: operator(x.k, x.v, x.k_cache, x.v_cache, slots)


def _rope(p: Any, for_vendor: bool) -> Call:
    operator = _operator("_npu_rotary_embedding", for_vendor)
    positions, table = (p.positions.int(), p.cos_sin.to(p.row.dtype)) if for_vendor else (p.positions, p.cos_sin)

    def call(x: Inputs) -> Any:
        q, k = _dense(x, "q", "k") if for_vendor else (x.q, x.k)
        operator(positions, q.flatten(1), k.flatten(1), p.row.d, table, True)
        return q, k

    return call
