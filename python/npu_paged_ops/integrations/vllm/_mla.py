"""MLA. vLLM puts sequences with few queries first, which attend in the latent. The others expand it into heads."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, MLAAttentionImpl
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from npu_paged_ops import merge_attention, mla_decode, paged_cache_load, paged_cache_store, varlen_attention
from npu_paged_ops.integrations.vllm import _batches, _shards
from npu_paged_ops.integrations.vllm._attention import FLOAT8

# With DeepSeek's sizes, expanding a key costs what attending to it in the latent adds for about 170 queries.
_MOST_LATENT_QUERIES = 128


class Decode(NamedTuple):
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None


class Chunk(NamedTuple):
    """Some of the cached tokens, packed. Each rank has a part."""

    rows: int  # of the longest part, or more
    cu_seqlens_k: Tensor  # [ranks, B + 1]
    seq_starts: Tensor  # [ranks, B]


class Prefill(NamedTuple):
    block_table: Tensor
    cu_seqlens_q: Tensor
    chunks: list[Chunk]


@dataclasses.dataclass
class Step:
    """vLLM's layer reads these by name."""

    num_actual_tokens: int
    query_start_loc: Tensor
    slot_mapping: Tensor
    num_decodes: int
    num_prefills: int
    num_decode_tokens: int
    decode: Decode | None
    prefill: Prefill | None


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._shards = _shards.Shards.of(vllm_config)
        self._init_reorder_batch_threshold(_MOST_LATENT_QUERIES, supports_spec_as_decode=True)  # 1 if sharded
        # vLLM leaves memory free for that many expanded tokens.
        self._chunk_rows = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(vllm_config)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        decodes, prefills, rows, _ = split_decodes_and_prefills(batch, decode_threshold=self.reorder_batch_threshold)
        return Step(
            batch.num_actual_tokens, batch.query_start_loc, batch.slot_mapping, decodes, prefills, rows,
            self._decode(batch, decodes, rows) if decodes else None,
            self._prefill(batch, decodes, rows) if prefills else None,
        )  # fmt: skip

    def _decode(self, batch: Any, size: int, rows: int) -> Decode:
        lengths = batch.dcp_local_seq_lens if self._shards.ranks > 1 else batch.seq_lens
        plain = rows == size and _batches.one_query_each(batch.query_start_loc_cpu[: size + 1])
        return Decode(
            batch.block_table_tensor[:size], lengths[:size], None if plain else batch.query_start_loc[: size + 1]
        )

    def _prefill(self, batch: Any, first: int, first_row: int) -> Prefill:
        """The host has only an upper bound of the lengths, so it decides nothing but the chunks' sizes."""
        sequences, bounds = slice(first, batch.num_reqs), slice(first, batch.num_reqs + 1)
        cu_seqlens_q = batch.query_start_loc[bounds] - first_row
        most = batch.seq_lens_cpu_upper_bound[sequences] - batch.query_start_loc_cpu[bounds].diff()
        rows, chunks = int(self._shards.held(most, 0).sum()), []  # no rank holds more than the first
        if rows:
            cached = batch.seq_lens[sequences] - cu_seqlens_q.diff()
            held = torch.stack([self._shards.held(cached, rank) for rank in range(self._shards.ranks)])
            offsets = torch.nn.functional.pad(held.cumsum(1, dtype=torch.int32), (1, 0))
            for start in range(0, rows, self._chunk_rows):
                size = min(self._chunk_rows, rows - start)
                starts = (start - offsets[:, :-1]).clamp(min=0).minimum(held)
                chunks.append(Chunk(size, (offsets - start).clamp(0, size), starts))
        return Prefill(batch.block_table_tensor[sequences], cu_seqlens_q, chunks)


class Impl(MLAAttentionImpl):
    can_return_lse_for_decode = supports_dcp = True
    supports_pcp = supports_quant_query_input = False

    def __init__(
        self, *, num_heads: int, head_size: int, scale: float, num_kv_heads: int, kv_cache_dtype: str,
        kv_lora_rank: int, qk_nope_head_dim: int, qk_rope_head_dim: int, v_head_dim: int, kv_b_proj: Any,
        q_lora_rank: int | None, qk_head_dim: int, attn_type: str, kv_sharing_target_layer_name: str | None,
        **others: Any,
    ) -> None:  # fmt: skip
        for name, x in others.items():
            if x is not None:
                raise NotImplementedError(f"{name} is not supported with MLA: choose another --attention-backend")
        self.num_heads, self.head_size, self.num_kv_heads, self.scale = num_heads, head_size, num_kv_heads, float(scale)
        self.kv_cache_dtype, self.kv_b_proj = kv_cache_dtype, kv_b_proj
        self._is_float8 = kv_cache_dtype in FLOAT8
        self._cached_sizes, self._expanded_sizes = [kv_lora_rank, qk_rope_head_dim], [qk_nope_head_dim, v_head_dim]
        self._qk_head_dim, self._is_warm = qk_head_dim, False

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def _caches(self, pool: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's pool is [N, P, latent and rope], and may hold float8 as bytes."""
        data = pool.view(torch.float8_e4m3fn) if self._is_float8 else pool
        latent, rope = data[:, :, None].split(self._cached_sizes, dim=3)
        return latent, rope

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, kv_cache_dtype: str,
        k_scale: Tensor, *hints: Any,
    ) -> None:  # fmt: skip
        if kv_cache.numel():
            slots, scale = slot_mapping.flatten(), k_scale if self._is_float8 else None
            rows = kv_c_normed[: len(slots), None], k_pe[: len(slots)]
            paged_cache_store(*rows, *self._caches(kv_cache), slots, k_scale=scale, v_scale=scale)
            if not self._is_warm:  # here, as vLLM skips attention in most of its start-up
                self._warm_up(kv_c_normed[:1], k_pe[:1], kv_cache, k_scale)

    def _warm_up(self, latent: Tensor, rope: Tensor, pool: Tensor, k_scale: Tensor) -> None:
        """Compiles each operator, on an empty sequence. Else the first long prompt would stall every request."""
        zeros, ranks = functools.partial(latent.new_zeros, dtype=torch.int32), self.dcp_world_size
        table, lengths, offsets = zeros(1, 1), zeros(1), zeros(2)
        q = latent.new_zeros(1, self.num_heads * ranks, self.head_size)
        for cu_seqlens_q in (None, offsets):
            self._decode(q, pool, Decode(table, lengths, cu_seqlens_q), k_scale)
        step = Prefill(table, offsets, [Chunk(1, zeros(ranks, 2), zeros(ranks, 1))])
        q, out = (latent.new_zeros(1, self.num_heads, size) for size in (self._qk_head_dim, self._expanded_sizes[1]))
        self._prefill(q, latent, rope, pool, step, k_scale, out)
        self._is_warm = True

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Step, layer: Any) -> Any:
        """Under context parallelism vLLM joins the ranks' results, by their LSEs."""
        assert attn_metadata.decode is not None
        return self._decode(q, kv_c_and_k_pe_cache, attn_metadata.decode, layer._k_scale)

    def _decode(self, q: Any, pool: Tensor, step: Decode, k_scale: Tensor) -> Any:
        q_nope, q_rope = q if isinstance(q, tuple) else q.split(self._cached_sizes, dim=2)
        result = mla_decode(
            q_nope, q_rope, *self._caches(pool), step.block_table, step.seq_lens, scale=self.scale,
            cu_seqlens_q=step.cu_seqlens_q, return_lse=self.need_to_return_lse_for_decode,
            k_scale=k_scale if self._is_float8 else None,
        )  # fmt: skip
        return result if self.need_to_return_lse_for_decode else (result, None)

    def forward_mha(
        self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, kv_c_and_k_pe_cache: Tensor, attn_metadata: Step,
        k_scale: Tensor, output: Tensor, output_scale: Tensor | None = None,
    ) -> None:  # fmt: skip
        if output_scale is not None:
            raise NotImplementedError("output_scale is not supported: it must be None")
        assert attn_metadata.prefill is not None
        out = output.unflatten(1, (self.num_heads, -1))
        self._prefill(q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata.prefill, k_scale, out)

    def _prefill(
        self, q: Tensor, new_latent: Tensor, new_rope: Tensor, pool: Tensor, step: Prefill, k_scale: Tensor, out: Tensor
    ) -> None:
        offsets = step.cu_seqlens_q
        result: Any = varlen_attention(  # always with the LSE, which saves compiling a second kernel
            q, *self._expanded(new_latent, new_rope), offsets, scale=self.scale, out=out, return_lse=True
        )
        for latent, rope, cu_seqlens_k in self._cached(pool, step, k_scale, q.dtype):
            part: Any = varlen_attention(
                q, *self._expanded(latent, rope), offsets, cu_seqlens_k, causal=False, scale=self.scale, return_lse=True
            )
            result = merge_attention(*result, *part)
        if step.chunks:
            out.copy_(result[0])

    def _expanded(self, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's keys and values, from [T, R] and [T, 1, E]."""
        nope, value = self.kv_b_proj(latent)[0].unflatten(1, (self.num_heads, -1)).split(self._expanded_sizes, dim=2)
        return torch.cat([nope, rope.expand(-1, self.num_heads, -1)], dim=2), value

    def _cached(
        self, pool: Tensor, step: Prefill, k_scale: Tensor, dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Every rank's part of every chunk, with its offsets. All queries see all of them, so their order is free."""
        caches = self._caches(pool)
        for chunk in step.chunks:
            # Zeros, as a quantized projection may take its scale from unfilled rows too.
            parts = caches[0].new_zeros((1, chunk.rows, 1, self.head_size))
            latent, rope = parts[0].split(self._cached_sizes, dim=2)
            paged_cache_load(
                *caches, step.block_table, chunk.cu_seqlens_k[self.dcp_rank], cumsum=True,
                seq_starts=chunk.seq_starts[self.dcp_rank], key=latent, value=rope,
            )  # fmt: skip
            if self._is_float8:
                parts = parts.float().mul_(k_scale).to(dtype)
            if self.dcp_world_size > 1:
                parts = get_dcp_group().all_gather(parts, dim=0)
            for part, cu_seqlens_k in zip(parts, chunk.cu_seqlens_k, strict=True):
                latent, rope = part.split(self._cached_sizes, dim=2)
                yield latent[:, 0].contiguous(), rope, cu_seqlens_k
