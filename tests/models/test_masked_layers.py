"""Unpaged attention, key ranges and M-RoPE against transformers' layers, which build their own masks and angles."""

import importlib

import pytest
import torch

import npu_paged_ops as ops
from npu_paged_ops.testing import hostile_cache
from tests.cases import offsets
from tests.models.tiny import SIZES, VOCABULARY, random_model, transformers

TOLERANCE = 2e-5  # of a token's error in float32, relative to the length of its output


def modeling(name):
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


@pytest.fixture
def watch(monkeypatch):
    """Runs a model. Returns its eager attention's Q, K, V and output, each packed over all calls, and the scale."""

    def run(name, forward):
        calls, eager = [], modeling(name).eager_attention_forward

        def recorded(module, query, key, value, *args, **kwargs):
            result = eager(module, query, key, value, *args, **kwargs)
            calls.append(([x[0].transpose(0, 1) for x in (query, key, value)] + [result[0][0]], kwargs["scaling"]))
            return result

        monkeypatch.setattr(modeling(name), "eager_attention_forward", recorded)
        with torch.no_grad():
            forward()
        return *map(torch.cat, zip(*[tensors for tensors, _ in calls], strict=True)), calls[0][1]

    return run


def error(actual, expected):
    return ((actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max().item()


def token_ids(length):
    return torch.randint(VOCABULARY, (1, length))


def test_modernbert_local_attention(backend, watch):
    settings = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "local_attention": 12}
    config = transformers.AutoConfig.for_model("modernbert", **SIZES | settings | {"head_dim": 16})
    model, lengths = transformers.AutoModel.from_config(config, attn_implementation="eager").eval(), [30, 9]
    q, k, v, expected, _ = watch("modernbert", lambda: [model(token_ids(n)) for n in lengths])
    for window in (6, 7):  # the model sees 6 tokens on each side
        out = backend.varlen_attention(q, k, v, offsets(lengths), causal=False, window=window)
        assert error(out, expected) < TOLERANCE if window == 7 else error(out, expected) > 0.01


@pytest.mark.parametrize("layer_type", ["full_attention", "sliding_attention"])
def test_gemma3_image_spans(backend, watch, layer_type):
    text = SIZES | {"num_hidden_layers": 1, "layer_types": [layer_type], "sliding_window": 10}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    is_image, ranges = torch.zeros(1, 40).long(), torch.stack([torch.zeros(40), torch.arange(1, 41)], 1).long()
    for start, stop in (4, 12), (25, 33):
        is_image[0, start:stop], ranges[start:stop, 1] = 1, stop
    q, k, v, expected, scale = watch("gemma3", lambda: model(token_ids(40), token_type_ids=is_image, use_cache=False))
    options = {"scale": scale, "window": 10 if layer_type == "sliding_attention" else None}
    arguments = q, *hostile_cache(k, v, [40]), offsets([40])
    assert error(backend.paged_prefill(*arguments, causal=False, key_ranges=ranges, **options), expected) < TOLERANCE
    assert error(ops.paged_prefill(*arguments, **options), expected) > 0.01


def test_llama4_chunks(backend, watch):
    model = random_model(
        "llama4_text", num_hidden_layers=1, layer_types=["chunked_attention"], attention_chunk_size=12, moe_layers=[],
        intermediate_size_mlp=96,
    )  # fmt: skip
    q, k, v, expected, scale = watch("llama4", lambda: model(token_ids(40), use_cache=False))
    first = torch.arange(15, 40) // 12 * 12  # the prompt's second part, which begins inside a chunk
    ranges, arguments = (
        torch.stack([first, first + 12], 1),
        (*hostile_cache(k, v, [40], first_tokens=[12]), offsets([25])),
    )
    assert error(backend.paged_prefill(q[15:], *arguments, scale=scale, key_ranges=ranges), expected[15:]) < TOLERANCE
    assert error(ops.varlen_attention(q, k, v, offsets([40]), scale=scale), expected) > 0.01


def test_qwen_vl_vision_block(backend, watch):
    config = transformers.AutoConfig.for_model("qwen2_5_vl", vision_config={"hidden_size": 160, "num_heads": 2})
    config.vision_config._attn_implementation = "eager"
    block, bounds = modeling("qwen2_5_vl").Qwen2_5_VLVisionBlock(config.vision_config).eval(), offsets([16, 24, 4])
    angles = torch.rand(44, 40).repeat(1, 2) * 6
    inputs = {"cu_seqlens": bounds, "position_embeddings": (angles.cos(), angles.sin())}
    q, k, v, expected, _ = watch("qwen2_5_vl", lambda: block(torch.randn(44, 160), **inputs))
    assert error(backend.varlen_attention(q, k, v, bounds, causal=False), expected) < TOLERANCE


def in_blocks(sections):
    return torch.repeat_interleave(torch.tensor(sections))


def interleaved(sections):
    pairs = torch.arange(sum(sections))
    return torch.where(pairs < 3 * torch.tensor(sections)[pairs % 3], pairs % 3, 0)


@pytest.mark.parametrize(
    ("name", "embedding", "sections", "order", "other"),
    [
        ("qwen2_5_vl", "Qwen2_5_VLRotaryEmbedding", [16, 24, 24], in_blocks, interleaved),
        ("qwen3_vl", "Qwen3VLTextRotaryEmbedding", [24, 20, 20], interleaved, in_blocks),
    ],
)
def test_mrope_orders(backend, name, embedding, sections, order, other):
    parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    text = {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 128, "rope_parameters": parameters}
    rotary = getattr(modeling(name), embedding)(transformers.AutoConfig.for_model(name, text_config=text).text_config)
    x, positions = torch.randn(11, 2, 128), torch.randint(30, (3, 11))
    by_head = x.transpose(0, 1)[None]
    expected = (
        modeling(name).apply_rotary_pos_emb(by_head, by_head, *rotary(x, positions[:, None]))[0][0].transpose(0, 1)
    )
    angles = torch.arange(30)[:, None] * rotary.inv_freq
    assert error(backend.rope(x, positions, angles.cos(), angles.sin(), axes=order(sections)), expected) < TOLERANCE
    assert error(ops.rope(x, positions, angles.cos(), angles.sin(), axes=other(sections)), expected) > 0.01
