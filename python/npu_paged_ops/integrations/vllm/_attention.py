"""Decoder, encoder and cross attention. A layer's step is one store and one attention call."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder, AttentionType

from npu_paged_ops import paged_cache_store, paged_decode, paged_prefill, varlen_attention
from npu_paged_ops.integrations.vllm import _batches, _shards

FLOAT8 = ("fp8", "fp8_e4m3")  # vLLM's names for float8_e4m3fn
_VIEWS = "_npu_paged_ops_caches"


@dataclasses.dataclass
class Step:
    """vLLM reads and sets some of these by name. The tensors are views of its buffers, so a graph sees new values."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    decodes: bool  # whether paged_decode serves it
    key_ranges: Tensor | None = None  # under context parallelism


class Builder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # vLLM does not ask a backend about these.
        if vllm_config.model_config.rswa_window is not None:
            raise NotImplementedError("rswa_window is not supported: choose another --attention-backend")
        if vllm_config.model_config.is_diffusion:
            raise NotImplementedError("diffusion models are not supported: choose another --attention-backend")
        self._shards = _shards.Shards.of(vllm_config)
        self._may_decode = not envs.VLLM_BATCH_INVARIANT  # paged_decode's bits are not paged_prefill's

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        if _shards.Shards.of(vllm_config).ranks > 1:  # each step makes new tensors
            return AttentionCGSupport.NEVER
        # A graph keeps the operator that it was captured with, so a mixed step must not replay a decode's.
        return AttentionCGSupport.ALWAYS if envs.VLLM_BATCH_INVARIANT else AttentionCGSupport.UNIFORM_BATCH

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        size, rows, sharded = batch.num_reqs, batch.num_actual_tokens, self._shards.ranks > 1
        decodes = self._may_decode and _batches.one_query_each(batch.query_start_loc_cpu[: size + 1])
        if decodes:
            size = rows = min(size, rows)
        offsets, lengths = batch.query_start_loc[: size + 1], batch.seq_lens[:size]
        step = Step(rows, offsets, lengths, batch.block_table_tensor[:size], batch.slot_mapping, batch.causal, decodes)
        if sharded:
            step.seq_lens = self._shards.held(lengths, get_dcp_group().rank_in_group)
            if not decodes:
                step.key_ranges, step.causal = self._shards.key_ranges(lengths, offsets, rows, batch.causal), False
        return step


class Impl(AttentionImpl):
    can_return_lse_for_decode = supports_dcp = True

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, alibi_slopes: list[float] | None,
        sliding_window: int | None, kv_cache_dtype: str, logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER, kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:  # fmt: skip
        self.num_heads, self.head_size, self.num_kv_heads, self.scale = num_heads, head_size, num_kv_heads, float(scale)
        self.kv_cache_dtype, self.attn_type, self.sinks = kv_cache_dtype, attn_type, sinks
        self._cached = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._options: dict[str, Any] = {  # not the scale, which vLLM sets again for a model in transformers' code
            "window": sliding_window,
            "softcap": logits_soft_cap or None,
            "alibi_slopes": None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
            "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        }
        self._is_warm = False
        if self.dcp_world_size > 1:
            kind = None if attn_type == AttentionType.DECODER else attn_type
            given = {"attn_type": kind, "sliding_window": sliding_window, "alibi_slopes": alibi_slopes, "sinks": sinks}
            for name, x in given.items():
                if x is not None:
                    raise NotImplementedError(f"this layer's {name} is not supported with decode context parallelism")

    def _caches(self, pool: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's pool is [N, Hk, P, K and V], and holds float8 as bytes.

        Its views are kept to spare the host, and on the pool itself, so that they go when vLLM drops that.
        """
        kept = vars(pool)
        if _VIEWS not in kept:
            data = pool.view(torch.float8_e4m3fn) if self.kv_cache_dtype in FLOAT8 else pool
            kept[_VIEWS] = data.transpose(1, 2).split(self.head_size, dim=3)
        return kept[_VIEWS]

    def _scales(self, layer: Any) -> dict[str, Any]:
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if self.kv_cache_dtype in FLOAT8 else {}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._cached and kv_cache.numel():
            rows = slot_mapping.shape[0]  # a graph's keys are padded beyond the slots
            paged_cache_store(key[:rows], value[:rows], *self._caches(kv_cache), slot_mapping, **self._scales(layer))

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor, attn_metadata: Step | None,
        output: Tensor, output_scale: Tensor | None = None, output_block_scale: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale and output_block_scale are not supported: they must be None")
        if not self._is_warm and (kv_cache.numel() or not self._cached):
            self._warm_up(layer, query, key, value, kv_cache, output)
        if attn_metadata is None:  # vLLM is measuring its memory, or capturing what lies between attention layers
            return output.zero_()
        self._serve(layer, query, key, value, kv_cache, attn_metadata, output)
        return output

    def _warm_up(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, pool: Tensor, output: Tensor) -> None:
        """Compiles each operator, on an empty sequence. vLLM's start-up may have no step that needs it."""
        zeros = functools.partial(query.new_zeros, dtype=torch.int32)
        step = Step(1, zeros(2), zeros(1), zeros(1, 1), zeros(1), self.attn_type == AttentionType.DECODER, False)
        if self.dcp_world_size > 1:
            step.key_ranges, step.causal = zeros(1, 2), False
        self._serve(layer, query, key, value, pool, step, output)
        if not envs.VLLM_BATCH_INVARIANT:
            self._serve(layer, query, key, value, pool, dataclasses.replace(step, decodes=True), output)
        self._is_warm = True

    def _serve(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, pool: Tensor, step: Step, output: Tensor
    ) -> None:
        rows = step.num_actual_tokens
        query, out = query[:rows], output[:rows]
        if not self._cached:
            options = {"causal": False, "scale": self.scale, "sinks": self.sinks, **self._options}
            varlen_attention(query, key[:rows], value[:rows], step.query_start_loc, out=out, **options)
        elif self.dcp_world_size > 1:
            query = get_dcp_group().all_gather(query.contiguous(), dim=1)
            out.copy_(_shards.joined(*self._attend(layer, query, pool, step, return_lse=True)))
        else:
            self._attend(layer, query, pool, step, out=out)

    def _attend(self, layer: Any, query: Tensor, pool: Tensor, step: Step, **options: Any) -> Any:
        tensors = query, *self._caches(pool), step.block_table, step.seq_lens
        options.update(self._options, scale=self.scale, sinks=self.sinks, **self._scales(layer))
        if step.decodes:
            return paged_decode(*tensors, **options)
        return paged_prefill(*tensors, step.query_start_loc, causal=step.causal, key_ranges=step.key_ranges, **options)
