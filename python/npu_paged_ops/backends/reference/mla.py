"""MLA is attention on one KV head whose key is the latent followed by the rope part, and whose value is the latent."""

import torch
from torch import Tensor

from npu_paged_ops.ops.mla import MlaCall

from .attention import attend, gather


def mla_decode(call: MlaCall) -> None:
    def read(seq: int, start: int, stop: int, kv_heads: slice) -> tuple[Tensor, Tensor]:
        latent = gather(call.latent_cache, call.block_table[seq], start, stop, kv_heads)
        rope = gather(call.rope_cache, call.block_table[seq], start, stop, kv_heads)
        return torch.cat([latent, rope], -1), latent

    attend(call.problem._replace(query=torch.cat([call.q_nope, call.q_rope], -1)), read)
