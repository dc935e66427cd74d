"""A prefill and several decode steps through our operators, against transformers' eager attention layers.

The layer's own projections run in float32 on the CPU. RoPE, the cache and attention are ours, on the device.
"""

import pytest
import torch

import npu_paged_ops as ops
from tests.models.tiny import random_model, random_prompts

PROMPT_LENS, DECODE_STEPS, PAGE, PAGES = (45, 14), 5, 16, 4  # both sequences decode across the end of a page
WINDOW = 12
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2}  # of a token's error, relative to the length of its output

pytestmark = pytest.mark.parametrize("dtype", TOLERANCE, ids=["float32", "bfloat16"])


class PagedLayer:
    """The first attention layer of a model, on shuffled pages that start as NaN."""

    def __init__(self, model, device, dtype):
        self.model, self.layer, self.device, self.dtype = model, model.model.layers[0].self_attn, device, dtype
        self.table = torch.randperm(len(PROMPT_LENS) * PAGES).view(-1, PAGES)
        cos, sin = model.model.rotary_emb(torch.zeros(1), torch.arange(PAGES * PAGE)[None])
        half = len(model.model.rotary_emb.inv_freq)  # most models hold each angle twice
        self.angles = [x[0, :, :half].contiguous().to(device) for x in (cos, sin)]

    def new_cache(self, heads, size):
        return torch.full((self.table.numel(), PAGE, heads, size), torch.nan, dtype=self.dtype, device=self.device)

    def ours(self, x):
        return x.to(self.device, self.dtype).contiguous()

    def step(self, inputs, spans, prefill):
        """Tokens start..stop-1 of each sequence. Returns the layer's output for them, a tensor for each sequence."""
        positions = [torch.arange(*span) for span in spans]
        x = torch.cat([hidden[i] for hidden, i in zip(inputs, positions, strict=True)])
        slots = torch.cat([row[i // PAGE] * PAGE + i % PAGE for row, i in zip(self.table, positions, strict=True)])
        counts = [len(i) for i in positions]
        lengths = torch.tensor([stop for _, stop in spans])
        offsets = torch.tensor([0, *counts]).cumsum(0).to(self.device) if prefill else None
        indices = [index.to(self.device) for index in (torch.cat(positions), slots, self.table, lengths)]
        return self.layer.o_proj(self.attend(x, *indices, offsets).flatten(1)).split(counts)

    def error(self):
        """The largest relative error of any token."""
        inputs, expected = [], []

        def record(layer, args, kwargs, output):
            inputs.append(kwargs["hidden_states"][0])
            expected.append(output[0][0])

        with self.layer.register_forward_hook(record, with_kwargs=True):
            for ids in random_prompts(*(n + DECODE_STEPS for n in PROMPT_LENS)):
                self.model(torch.tensor([ids]), use_cache=False)

        steps = [self.step(inputs, [(0, n) for n in PROMPT_LENS], prefill=True)]
        for i in range(DECODE_STEPS):
            steps.append(self.step(inputs, [(n + i, n + i + 1) for n in PROMPT_LENS], prefill=False))
        actual = torch.cat([part for sequence in zip(*steps, strict=True) for part in sequence])
        wanted = torch.cat(expected)
        return ((actual - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()


class GroupedQuery(PagedLayer):
    def __init__(self, model, device, dtype, options):
        super().__init__(model, device, dtype)
        self.options = options
        self.caches = [self.new_cache(model.config.num_key_value_heads, self.layer.head_dim) for _ in "kv"]

    def attend(self, x, positions, slots, table, lengths, offsets):
        layer = self.layer
        projections = (layer.q_proj, layer.k_proj, layer.v_proj)
        q, k, v = (self.ours(project(x).view(len(x), -1, layer.head_dim)) for project in projections)
        ops.rope_and_store(q, k, v, positions, *self.angles, *self.caches, slots)
        if offsets is None:
            return ops.paged_decode(q, *self.caches, table, lengths, **self.options).float().cpu()
        return ops.paged_prefill(q, *self.caches, table, lengths, offsets, **self.options).float().cpu()


class AbsorbedLatent(PagedLayer):
    """Caches the latent alone: K's up-projection moves to the query, and V's to the output."""

    def __init__(self, model, device, dtype):
        super().__init__(model, device, dtype)
        self.caches = [self.new_cache(1, size) for size in (self.layer.kv_lora_rank, self.layer.qk_rope_head_dim)]

    def attend(self, x, positions, slots, table, lengths, offsets):
        layer, (latent_cache, rope_cache) = self.layer, self.caches
        heads, nope, rotary = layer.num_heads, layer.qk_nope_head_dim, layer.qk_rope_head_dim
        key_up, value_up = layer.kv_b_proj.weight.view(heads, -1, layer.kv_lora_rank).tensor_split([nope], dim=1)
        q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x))).view(len(x), heads, nope + rotary)
        q_nope, q_rope = self.ours(torch.einsum("thn,hnr->thr", q[..., :nope], key_up)), self.ours(q[..., nope:])
        latent, k_rope = layer.kv_a_proj_with_mqa(x)[:, None].tensor_split([layer.kv_lora_rank], dim=2)
        latent, k_rope = self.ours(layer.kv_a_layernorm(latent)), self.ours(k_rope)

        style = "gptj" if getattr(layer.config, "rope_interleave", True) else "neox"
        ops.rope_and_store(
            q_rope, k_rope, latent, positions, *self.angles, rope_cache, latent_cache, slots, style=style
        )
        batch = {"block_table": table, "context_lens": lengths, "cu_seqlens_q": offsets}
        out = self.mla(x, positions, slots, batch, q_nope, q_rope, *self.caches)
        return torch.einsum("thr,hvr->thv", out.float().cpu(), value_up)

    def mla(self, x, positions, slots, batch, *tensors):
        return ops.mla_decode(*tensors, **batch, scale=self.layer.scaling)


class SparseLatent(AbsorbedLatent):
    """The indexer stays in float32, since a pick that rounding changes would be no fault."""

    def __init__(self, model, device, dtype):
        super().__init__(model, device, dtype)
        self.index_cache = self.new_cache(1, self.layer.indexer.head_dim).float()

    def mla(self, x, positions, slots, batch, *tensors):
        layer, indexer = self.layer, self.layer.indexer
        q = indexer.wq_b(layer.q_a_layernorm(layer.q_a_proj(x))).view(len(x), indexer.n_heads, -1)
        k = indexer.k_norm(indexer.wk(x))[:, None]
        q, k, weights = (y.to(self.device) for y in (q, k, indexer.weights_proj(x)))
        ops.rope_and_store(q, k, None, positions, *self.angles, self.index_cache, None, slots)
        indices = ops.lightning_indexer(q, weights, self.index_cache, **batch, top_k=indexer.index_topk)
        return ops.sparse_mla(*tensors, **batch, indices=indices, scale=layer.scaling)


def assert_matches(model, device, dtype, **options):
    assert GroupedQuery(model, device, dtype, options).error() < TOLERANCE[dtype]
    if device.type == "cpu":  # the match proves an option only if leaving it out breaks the match
        for name in options:
            assert GroupedQuery(model, device, dtype, options | {name: None}).error() > 5 * TOLERANCE[dtype], name


def test_mistral_window(device, dtype):
    assert_matches(random_model("mistral", num_hidden_layers=1, sliding_window=WINDOW), device, dtype, window=WINDOW)


@pytest.mark.parametrize("layer_type", ["sliding_attention", "full_attention"])
def test_gpt_oss_sinks_and_window(device, dtype, layer_type):
    model = random_model(
        "gpt_oss", num_hidden_layers=1, layer_types=[layer_type], sliding_window=WINDOW, num_local_experts=2,
        num_experts_per_tok=1, max_position_embeddings=131072, experts_implementation="eager",
    )  # fmt: skip
    sinks = model.model.layers[0].self_attn.sinks.add_(1.5)
    window = {"window": WINDOW} if layer_type == "sliding_attention" else {}
    assert_matches(model, device, dtype, sinks=sinks.to(device), **window)


def test_gemma2_soft_cap(device, dtype):
    model = random_model(
        "gemma2", num_hidden_layers=1, layer_types=["sliding_attention"], sliding_window=WINDOW,
        attn_logit_softcapping=3.0, query_pre_attn_scalar=256,
    )  # fmt: skip
    assert_matches(model, device, dtype, softcap=3.0, scale=256**-0.5, window=WINDOW)


@pytest.mark.parametrize("interleave", [True, False])
def test_deepseek_v3_absorbed_mla(device, dtype, interleave):
    yarn = {
        "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64, "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }  # fmt: skip
    model = random_model(
        "deepseek_v3", num_hidden_layers=1, first_k_dense_replace=1, num_key_value_heads=4, q_lora_rank=48,
        kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=96, rope_interleave=interleave,
        rope_parameters=yarn,
    )  # fmt: skip
    assert AbsorbedLatent(model, device, dtype).error() < TOLERANCE[dtype]


def test_deepseek_v32_indexer_and_sparse_mla(device, dtype):
    model = random_model(
        "deepseek_v32", num_hidden_layers=1, first_k_dense_replace=1, num_key_value_heads=4, q_lora_rank=48,
        kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=96, index_n_heads=32,
        index_head_dim=128, index_topk=16,
    )  # fmt: skip
    assert SparseLatent(model, device, dtype).error() < TOLERANCE[dtype]
    assert AbsorbedLatent(model, "cpu", dtype).error() > 5 * TOLERANCE[dtype]
