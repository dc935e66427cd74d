"""The problems as calls of `npu_fused_infer_attention_score`: our adapter or, on an NPU, the vendor's kernel."""

import itertools
from typing import Any

import torch

from benchmarks.problems import Call, Unpaged

_MASK_SIDE = 2048  # of its compressed causal mask


def paged(p: Any) -> dict[str, Any]:
    row = p.row
    sizes = {"num_heads": row.heads, "num_key_value_heads": row.kv_heads, "scale": p.scale, "block_size": p.page}
    return sizes | {"block_table": p.table, "actual_seq_lengths_kv": list(row.lengths)}


def attention(p: Any, operator: Any) -> Call:
    """As vllm-ascend calls it: packed queries, and the causal mask aligned bottom-right."""
    mask = torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8).triu(1).to(p.device)
    fixed = paged(p) | {"input_layout": "TND", "sparse_mode": 3, "atten_mask": mask}
    fixed["actual_seq_lengths"] = list(itertools.accumulate(p.query_lens))
    if isinstance(p, Unpaged):
        fixed |= {"block_table": None, "block_size": 0, "actual_seq_lengths_kv": fixed["actual_seq_lengths"]}
        if (size := p.row.dv) < p.row.d:  # MLA's prefill, whose rope parts come apart
            return lambda x: operator(
                x.q[..., :size], x.k[..., :size], x.v, query_rope=x.q[..., size:], key_rope=x.k[..., size:], **fixed
            )[0]
        return lambda x: operator(x.q, x.k, x.v, **fixed)[0]
    return lambda x: operator(x.q, x.k_cache.flatten(2), x.v_cache.flatten(2), **fixed)[0]
