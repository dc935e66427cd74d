"""`attn_implementation="npu_paged_ops"` against eager attention, in whole models."""

import importlib

import pytest
import torch

from npu_paged_ops.ops._operator import forget_signatures
from tests.backend import only
from tests.models.tiny import SIZES, VOCABULARY, random_model, transformers

importlib.import_module("npu_paged_ops.integrations.transformers")

WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
DECODERS = {
    "llama": {},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 3.0},
    "gpt_oss": WINDOWED | {
        "num_local_experts": 2, "num_experts_per_tok": 1, "max_position_embeddings": 131072,
        "experts_implementation": "eager",
    },
    "llama4_text": {"attention_chunk_size": 5, "moe_layers": [], "intermediate_size_mlp": 96},
}  # fmt: skip


def ours(model):
    model.set_attn_implementation("npu_paged_ops")
    assert model.config._attn_implementation == "npu_paged_ops"
    return model


def assert_as_eager(model, run):
    """`run` takes the model, and returns what is compared."""
    with torch.no_grad():
        expected = run(model)
        torch.testing.assert_close(run(ours(model)), expected, rtol=1e-4, atol=1e-4)


def batch(padding, device="cpu"):
    """`generate` reads the row of the last pad on the right, so that one must see a key in every layer."""
    mask = (torch.arange(13) < torch.tensor([13, {"none": 13, "left": 8, "right": 11}[padding]])[:, None]).long()
    mask = mask.flip(1) if padding == "left" else mask
    return {"input_ids": torch.randint(VOCABULARY, (2, 13)).to(device), "attention_mask": mask.to(device)}


def generated_logits(model, inputs, steps=5, **settings):
    settings |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    return torch.stack(model.generate(**inputs, max_new_tokens=steps, disable_compile=True, **settings).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", DECODERS)
def test_generate(device, name, padding, cache):
    model, inputs = random_model(name, **DECODERS[name]).to(device), batch(padding, device)
    assert_as_eager(model, lambda model: generated_logits(model, inputs, cache_implementation=cache))


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize(("name", "settings"), [("bert", {}), ("modernbert", {"local_attention": 6, "head_dim": 16})])
def test_encoders(device, name, settings, padding):
    config = transformers.AutoConfig.for_model(name, **SIZES | settings, initializer_range=0.2)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval().to(device)
    inputs = batch(padding, device)
    assert_as_eager(model, lambda model: model(**inputs).last_hidden_state[inputs["attention_mask"].bool()])


@pytest.mark.parametrize("padding", ["none", "right"])
def test_cross_attention_and_a_position_bias(device, padding):
    config = transformers.T5Config(vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4)
    build = transformers.AutoModelForSeq2SeqLM.from_config
    models = [build(type(config)(**config.to_dict()), attn_implementation=name) for name in ("eager", "npu_paged_ops")]
    models[1].load_state_dict(models[0].state_dict())
    assert models[1].decoder.config._attn_implementation == "npu_paged_ops"
    inputs = batch(padding, device)
    expected, actual = (generated_logits(x.eval().to(device), inputs, decoder_start_token_id=0) for x in models)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


SEQ2SEQ = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4,
}  # fmt: skip
WITHOUT_SDPA = {
    "splinter": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4},
    "pegasus_x": SEQ2SEQ | {"block_size": 4, "num_global_tokens": 2},
    "bigbird_pegasus": SEQ2SEQ | {"attention_type": "original_full"},
    "deepseek_v4": {
        "hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4,
        "head_dim": 64, "q_lora_rank": 16, "n_routed_experts": 2, "num_experts_per_tok": 1, "o_groups": 2,
        "o_lora_rank": 8, "index_n_heads": 2, "sliding_window": 6, "layer_types": ["compressed_sparse_attention"],
        "experts_implementation": "eager",
    },
}  # fmt: skip


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("name", WITHOUT_SDPA)
def test_models_that_would_misread_sdpas_masks(device, name, padding):
    """Splinter and the decoders of Pegasus misstate `is_causal`. BigBird's encoder adds the mask to its own scores, and
    DeepSeek-V4 extends it with -inf."""
    config = transformers.AutoConfig.for_model(name, vocab_size=VOCABULARY, **WITHOUT_SDPA[name])
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval().to(device)
    inputs = batch(padding, device)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    assert_as_eager(model, lambda model: model(**inputs).last_hidden_state[inputs["attention_mask"].bool()])


@pytest.mark.parametrize("by", ["position_ids", "offsets"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_a_packed_batch_is_its_sequences_alone(device, name, by):
    model, ids = random_model(name, **DECODERS[name]).to(device), torch.randint(VOCABULARY, (1, 16), device=device)
    expected = torch.cat([model(part).logits for part in ids.split([9, 7], 1)], 1)
    packing = {"position_ids": torch.cat([torch.arange(9), torch.arange(7)])[None].to(device), "use_cache": False}
    if by == "offsets":  # with a cache, transformers' masks know nothing of the packing
        offsets = torch.tensor([0, 9, 16], device=device)
        packing |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": True}
    torch.testing.assert_close(ours(model)(ids, **packing).logits, expected, rtol=1e-4, atol=1e-4)


def test_a_callers_own_additive_mask_for_each_head(device):
    hidden = (torch.rand(2, 4, 13, 13) < 0.6) & ~torch.eye(13, dtype=torch.bool)
    mask = torch.randn(hidden.shape).masked_fill(hidden, torch.finfo(torch.float32).min)
    inputs = batch("none", device) | {"attention_mask": mask.to(device)}
    assert_as_eager(random_model("llama").to(device), lambda model: model(**inputs).logits)


@torch.no_grad()
def test_autocast():
    model, inputs = random_model("llama"), batch("right")
    exact = model(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16):
        eager, actual = model(**inputs).logits, ours(model)(**inputs).logits
    assert (actual - exact).norm() < 1.5 * (eager - exact).norm()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_a_padded_batch_compiles_to_one_graph(name):
    torch.compiler.reset()
    model, inputs = random_model(name, num_hidden_layers=1), batch("right") | {"use_cache": False}
    expected = model(**inputs).logits
    actual = torch.compile(ours(model), backend="aot_eager", fullgraph=True)(**inputs).logits
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@only("interpreter", "cuda")
@pytest.mark.parametrize("padding", ["none", "left"])
def test_a_growing_cache_needs_one_set_of_kernels(backend, monkeypatch, padding):
    from npu_paged_ops.backends.cuda.runtime.launch import Launcher

    kinds, start = set(), Launcher.__init__

    def noted(self, plan, *args):
        kinds.add((plan.pointers, *[kernel.constants for kernel in plan.kernels]))
        start(self, plan, *args)

    monkeypatch.setattr(Launcher, "__init__", noted)
    forget_signatures()
    model, inputs = random_model("llama", num_hidden_layers=1).to(backend.device), batch(padding, backend.device)
    with backend.active():
        assert_as_eager(model, lambda model: generated_logits(model, inputs, steps=3))
    assert len(kinds) == 1


def test_a_model_with_its_own_attention_is_refused():
    """Bloom would add a bool mask to its scores, and take None for no mask."""
    config = transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=32, n_layer=1, n_head=2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="npu_paged_ops").eval()
    with pytest.raises(NotImplementedError, match=r'bloom.*attn_implementation="eager"'):
        model(**batch("none"))


def test_dropout_and_gradients_are_refused_with_advice():
    model, inputs = ours(random_model("llama", attention_dropout=0.1)), batch("none")
    with pytest.raises(NotImplementedError, match=r"dropout.*model\.eval\(\)"):
        model.train()(**inputs)
    with pytest.raises(RuntimeError, match=r"no backward pass.*torch\.no_grad\(\)"):
        model.eval().requires_grad_()(**inputs)


@pytest.mark.parametrize(
    "change",
    [
        {"attention_mask": torch.ones(1, 1, 13, 13, dtype=torch.int64)},
        {"output_attentions": True},
        {"indices": torch.zeros(2, 13, 4)},
    ],
    ids=min,
)
def test_what_it_cannot_serve_is_refused_with_advice(change):
    with pytest.raises(NotImplementedError, match=f'{min(change)}.*attn_implementation="eager"'):
        ours(random_model("llama"))(**batch("none") | change)


def test_offsets_beside_a_padded_batch_are_refused():
    """They might count the pads, or not."""
    offsets = torch.tensor([0, 13, 21])
    with pytest.raises(NotImplementedError, match=r"cu_seq_lens_q.*one row"):
        ours(random_model("llama"))(**batch("left"), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
