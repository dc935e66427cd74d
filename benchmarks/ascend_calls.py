"""The problems as calls of the vendor's kernels on an NPU: its `atb` operators, and its fused `npu_*` ones."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import npu_paged_ops
from benchmarks import atb_calls, npu_calls, problems
from benchmarks.problems import Call, Inputs, Unpaged
from benchmarks.rows import ROWS, Row
from npu_paged_ops._adapters import _register

MERGE = Row("j1", "two parts of 8192 tokens", "merge", (8192,))
SPARSE = replace(ROWS["m2"], name="sparse", work="64 x 2048 of 8192, 128 heads", lengths=(8192,) * 64, pages=(128,))
UNPAGED = replace(ROWS["o0"], name="unpaged", work="2 x 4096, unpaged", unpaged=True)


class Merge(problems.Problem):
    def __init__(self, row: Row, page: int, device: str) -> None:
        super().__init__(row, page, device)
        self.bytes_read = 2 * self.tokens * row.heads * row.d * 2

    def inputs(self) -> Inputs:
        shape = (2, self.tokens, self.row.heads)
        return Inputs(outs=self.random(*shape, self.row.d), lses=self.random(*shape).float())

    def expected(self, x: Inputs) -> tuple[Tensor, ...]:
        return ((x.lses.softmax(0)[..., None] * x.outs).sum(0),)

    def ours(self, x: Inputs) -> Any:
        return npu_paged_ops.merge_attention(x.outs[0], x.lses[0], x.outs[1], x.lses[1])[0]


class Sparse(problems.Attention):
    """Each query lists a quarter of its keys, in no order. Its sequences are equally long."""

    def __init__(self, row: Row, page: int, device: str) -> None:
        super().__init__(row, page, device)
        listed = row.lengths[0] // 4
        self.indices = torch.stack([torch.randperm(length)[:listed] for length in row.lengths]).int().to(device)
        self.bytes_read //= 4

    def expected(self, x: Inputs) -> tuple[Tensor, ...]:
        slots = self.slots.view(len(self.indices), -1).gather(1, self.indices.long())
        keys = x.k_cache.flatten(0, 2)[slots].float()
        return ((x.q.float() @ keys.mT * self.scale).softmax(2) @ keys[..., : self.row.dv],)

    def ours(self, x: Inputs) -> Any:
        cache = (x.v_cache, x.rope_cache, self.table, self.lengths)
        return npu_paged_ops.sparse_mla(x.q_nope, x.q_rope, *cache, self.indices, out=x.out, **self.options)


def problem(row: Row, page: int) -> problems.Problem:
    kinds = {MERGE.name: Merge, SPARSE.name: Sparse}
    return kinds.get(row.name, problems.build)(row, page, "npu")


def atb(p: Any) -> Call | None:
    """None where the vendor has no such operator."""
    if p.row.kind == "rope_and_store":
        rotate, store = atb_calls._rope(p, for_vendor=True), atb_calls._store(p, for_vendor=True)

        def both(x: Inputs) -> Any:
            query, key = rotate(x)
            store(Inputs(**vars(x) | {"k": key}))
            return query

        return both
    if isinstance(p, Unpaged):
        return _flash(p)
    return None if isinstance(p, Merge | Sparse) else atb_calls.build(p, for_vendor=True)


def fused(p: Any) -> Call | None:
    """The same."""
    if isinstance(p, Sparse):
        return _sparse(p)
    builder = {"decode": _attention, "prefill": _attention, "mla": _mla, "merge": _merge}.get(p.row.kind)
    return builder and builder(p)


def _flash(p: Unpaged) -> Call:
    operator, row = atb_calls._operator("_npu_flash_attention", for_vendor=True), p.row
    mask = torch.ones(max(row.lengths), max(row.lengths)).triu(1).to(row.dtype).to(p.device)  # 1 hides in bfloat16
    lengths = p.lengths.cpu()

    def call(x: Inputs) -> Any:
        operator(x.q, x.k, x.v, mask, lengths, p.scale, row.heads, row.kv_heads, x.out)
        return x.out

    return call


def _operator(name: str) -> Any:
    if name in _register.DEFINED_HERE:  # our own kernel would serve it
        raise RuntimeError(f"torch_npu lacks {name}")
    return getattr(torch.ops.npu, name)


def _attention(p: Any) -> Call:
    return npu_calls.attention(p, _operator("npu_fused_infer_attention_score"))


def _mla(p: Any) -> Call:
    operator, fixed = _operator("npu_fused_infer_attention_score"), npu_calls.paged(p) | {"input_layout": "BSND"}

    def call(x: Inputs) -> Any:
        q_nope, q_rope, latent, rope = atb_calls._dense(x, "q_nope", "q_rope", "v_cache", "rope_cache")
        latent, rope = latent.flatten(2), rope.flatten(2)
        return operator(q_nope[:, None], latent, latent, query_rope=q_rope[:, None], key_rope=rope, **fixed)[0]

    return call


def _sparse(p: Sparse) -> Call:
    operator = _operator("npu_sparse_flash_attention")
    fixed = {"layout_query": "TND", "layout_kv": "PA_BSND", "attention_mode": 2, "block_table": p.table}
    fixed |= {"actual_seq_lengths_query": p.cu_seqlens_q[1:].clone(), "actual_seq_lengths_kv": p.lengths}

    def call(x: Inputs) -> Any:
        q_nope, q_rope, latent, rope = atb_calls._dense(x, "q_nope", "q_rope", "v_cache", "rope_cache")
        lists = p.indices[:, None]
        return operator(q_nope, latent, latent, lists, p.scale, query_rope=q_rope, key_rope=rope, **fixed)[0]

    return call


def _merge(p: Any) -> Call:
    operator = _operator("npu_attention_update")
    return lambda x: operator(list(x.lses.flatten(1)), list(x.outs.flatten(1, 2)), 1)[0]
