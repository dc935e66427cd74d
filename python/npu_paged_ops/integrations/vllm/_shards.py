"""Decode context parallelism, where ranks take turns to hold runs of a sequence's tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group


class Shards(NamedTuple):
    ranks: int
    run: int  # tokens in a turn

    @classmethod
    def of(cls, vllm_config: Any) -> "Shards":
        parallel = vllm_config.parallel_config
        if parallel.decode_context_parallel_size > 1 and vllm_config.speculative_config is not None:
            # vLLM may leave a draft model's cache whole on every rank.
            raise NotImplementedError("speculative_config is not supported with decode context parallelism")
        return cls(parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size)

    def held(self, lengths: Tensor, rank: int) -> Tensor:
        """How many of a sequence's first `lengths` tokens that rank holds."""
        lap = self.ranks * self.run
        return lengths // lap * self.run + (lengths % lap - rank * self.run).clamp(0, self.run)

    def key_ranges(self, context_lens: Tensor, cu_seqlens_q: Tensor, rows: int, causal: bool) -> Tensor:
        """[rows, 2]: which of this rank's keys each query sees."""
        tokens = torch.arange(rows, dtype=cu_seqlens_q.dtype, device=cu_seqlens_q.device)
        sequences = torch.searchsorted(cu_seqlens_q[1:-1], tokens, right=True)
        seen = context_lens[sequences]
        if causal:
            seen = seen - (cu_seqlens_q[sequences + 1] - 1 - tokens)
        return torch.stack([torch.zeros_like(seen), self.held(seen, get_dcp_group().rank_in_group)], 1)


def joined(out: Tensor, lse: Tensor) -> Tensor:
    """This rank's heads over all keys, from every rank's result for all heads over its own keys."""
    group = get_dcp_group()
    total = group.all_gather(lse[None], dim=0).logsumexp(0)
    weights = (lse - total).exp().nan_to_num(0.0)  # a row of padding has no keys on any rank
    return group.reduce_scatter(out * weights[..., None], dim=1)
