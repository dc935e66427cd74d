"""Llama, Qwen2 and Qwen3 on a paged cache. transformers supplies the weights and the RoPE frequencies, nothing else."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import npu_paged_ops as ops

MODEL_TYPES = ("llama", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")  # "dynamic" is static within the model's context


class Batch(NamedTuple):
    """One step's input: T new tokens of B sequences, packed."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    slot_mapping: Tensor  # [T]
    block_table: Tensor  # [B, pages]
    context_lens: Tensor  # [B]
    cu_seqlens_q: Tensor | None = None  # [B + 1], or None where every sequence has one new token


def check_supported(config: Any) -> None:
    for what, value, supported in (
        ("model type", config.model_type, MODEL_TYPES),
        ("activation", getattr(config, "hidden_act", None), ("silu",)),
        ("RoPE type", (getattr(config, "rope_parameters", None) or {}).get("rope_type"), ROPE_TYPES),
    ):
        if value not in supported:
            raise ValueError(f"unsupported {what} {value!r}: this engine runs {', '.join(supported)}")
    if getattr(config, "quantization_config", None):
        raise ValueError("unsupported quantized weights: this engine runs float32, float16 and bfloat16 ones")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, on all of a CPU's cores.

    MKL may leave a float32 product with few rows to one thread, which cannot read the weights as fast as memory gives
    them. It does share out a batch of products, so each thread gets a band of the weight's rows.
    """
    bands = math.gcd(weight.shape[0], torch.get_num_threads())
    if not x.is_cpu or x.dtype != torch.float32 or bands == 1:
        return F.linear(x, weight, bias)
    out = torch.bmm(weight.view(bands, -1, x.shape[1]), x.T.expand(bands, -1, -1)).flatten(0, 1).T.contiguous()
    return out if bias is None else out + bias


class Linear:
    """Projections of one input, stacked so that they take one matrix product."""

    def __init__(self, device: torch.device, *parts: Any) -> None:
        self.weight = torch.cat([part.weight.detach().to(device) for part in parts])
        self.bias = None if parts[0].bias is None else torch.cat([part.bias.detach().to(device) for part in parts])

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class RmsNorm:
    def __init__(self, device: torch.device, source: Any) -> None:
        self.weight, self.eps = source.weight.detach().to(device), source.variance_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class Layer:
    def __init__(self, device: torch.device, source: Any, config: Any) -> None:
        attention, mlp = source.self_attn, source.mlp
        self.heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        self.window = getattr(attention, "sliding_window", None)
        self.attention_norm = RmsNorm(device, source.input_layernorm)
        self.qkv = Linear(device, attention.q_proj, attention.k_proj, attention.v_proj)
        self.q_norm = RmsNorm(device, attention.q_norm) if hasattr(attention, "q_norm") else None
        self.k_norm = RmsNorm(device, attention.k_norm) if hasattr(attention, "k_norm") else None
        self.output = Linear(device, attention.o_proj)
        self.mlp_norm = RmsNorm(device, source.post_attention_layernorm)
        self.gate_up = Linear(device, mlp.gate_proj, mlp.up_proj)
        self.down = Linear(device, mlp.down_proj)

    def __call__(self, x: Tensor, batch: Batch, cos: Tensor, sin: Tensor, cache: Tensor) -> Tensor:
        x = x + self.attend(self.attention_norm(x), batch, cos, sin, cache)
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=1)
        return x + self.down(F.silu(gate) * up)

    def attend(self, x: Tensor, batch: Batch, cos: Tensor, sin: Tensor, cache: Tensor) -> Tensor:
        q, k, v = self.qkv(x).view(len(x), sum(self.heads), -1).split(self.heads, dim=1)  # views, used in place
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)

        key_cache, value_cache = cache
        scale = 1.0 if cache.dtype == torch.float8_e4m3fn else None  # these checkpoints carry no calibrated scales
        ops.rope_and_store(
            q, k, v, batch.positions, cos, sin, key_cache, value_cache, batch.slot_mapping, k_scale=scale, v_scale=scale
        )
        paged = (key_cache, value_cache, batch.block_table, batch.context_lens)
        if batch.cu_seqlens_q is None:
            out = ops.paged_decode(q, *paged, window=self.window, k_scale=scale, v_scale=scale)
        else:
            out = ops.paged_prefill(q, *paged, batch.cu_seqlens_q, window=self.window, k_scale=scale, v_scale=scale)
        return self.output(out.flatten(1))


class Model:
    """Takes its weights from `source`, a transformers causal language model on any device, which it leaves as it is."""

    def __init__(self, source: Any, device: torch.device) -> None:
        config, body = source.config, source.model
        check_supported(config)
        self.device, self.max_positions = device, config.max_position_embeddings
        self.kv_heads, self.head_size = config.num_key_value_heads, body.layers[0].self_attn.head_dim
        self.embedding = body.embed_tokens.weight.detach().to(device)
        self.layers = [Layer(device, layer, config) for layer in body.layers]
        self.norm = RmsNorm(device, body.norm)
        tied = source.lm_head.weight is body.embed_tokens.weight
        self.head = self.embedding if tied else source.lm_head.weight.detach().to(device)

        rotary = type(body.rotary_emb)(config)  # a new one: the model's own may have been cast to 16 bits
        angles = torch.arange(self.max_positions)[:, None] * rotary.inv_freq  # float32 [positions, D / 2]
        self.cos, self.sin = ((x * rotary.attention_scaling).to(device) for x in (angles.cos(), angles.sin()))

    def new_cache(self, blocks: int, page_size: int, dtype: torch.dtype | None) -> Tensor:
        """[layers, K and V, N, P, Hk, D]. It needs no clearing, as rows that were never stored reach no result."""
        shape = (len(self.layers), 2, blocks, page_size, self.kv_heads, self.head_size)
        return self.embedding.new_empty(shape, dtype=dtype)

    def __call__(self, batch: Batch, cache: Tensor) -> Tensor:
        """Adds the batch's tokens to the cache. Returns the logits after each sequence's last, [B, vocabulary]."""
        x = F.embedding(batch.token_ids, self.embedding)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = layer(x, batch, self.cos, self.sin, layer_cache)
        if batch.cu_seqlens_q is not None:
            x = x[batch.cu_seqlens_q[1:] - 1]
        return linear(self.norm(x), self.head)
