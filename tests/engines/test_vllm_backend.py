"""vLLM's engine, in this process and with our attention, against transformers' eager attention in float32."""

import importlib
from unittest import mock

import pytest
import torch
import transformers

from npu_paged_ops.ops import _operator
from tests.models.tiny import SIZES, random_model, random_prompts

TOKENS = 6
CLOSE = {"atol": 2e-4, "rtol": 0}  # for log-probabilities
MLA = {"num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2, "num_nextn_predict_layers": 0}
MODELS = {
    "grouped": ("qwen3", {}),
    "window-and-cap": ("gemma2", {"sliding_window": 24, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32}),
    "alibi": ("bloom", {"head_dim": 16}),
    "mla": ("deepseek_v3", MLA),
}


@pytest.fixture
def start(vllm, tmp_path):
    """Starts an engine on a model of transformers'."""
    engines = []

    def start(model, **settings):
        model.save_pretrained(tmp_path)
        settings = {
            "attention_backend": "CUSTOM", "dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True,
            "max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 160, "block_size": 16,
            "kv_cache_memory_bytes": 1 << 24, "disable_log_stats": False, **settings,
        }  # fmt: skip
        engines.append(vllm.LLM(str(tmp_path), **settings))
        return engines[-1]

    yield start
    for engine in engines:
        engine.llm_engine.engine_core.shutdown()
    vllm.envs.disable_envs_cache()
    importlib.import_module("vllm.distributed").cleanup_dist_env_and_memory()


def model_of(kind, **changes):
    model_type, settings = MODELS[kind]
    return random_model(model_type, max_position_embeddings=512, **settings | changes)


def generate(vllm, engine, prompts, tokens=TOKENS):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, logprobs=5, detokenize=False)
    return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def assert_agrees(model, outputs, **options):
    """The likeliest tokens of every step have transformers' log-probabilities, and the first is its choice."""
    for output in outputs:
        tokens, steps = list(output.outputs[0].token_ids), output.outputs[0].logprobs
        logits = model(torch.tensor([output.prompt_token_ids + tokens[:-1]]), **options).logits[0, -len(tokens) :]
        assert len(tokens) >= TOKENS and tokens == logits.argmax(1).tolist()
        for step, expected in zip(steps, logits.log_softmax(1), strict=True):
            torch.testing.assert_close(torch.tensor([x.logprob for x in step.values()]), expected[list(step)], **CLOSE)


@pytest.mark.parametrize("kind", MODELS)
def test_chunked_prefill_and_cached_prefixes(vllm, start, kind):
    model = model_of(kind)
    engine, prompts = start(model), random_prompts(5, 450, 45)
    assert_agrees(model, generate(vllm, engine, prompts))
    outputs = generate(vllm, engine, [prompts[1] + tail for tail in random_prompts(50, 3)])
    assert [output.num_cached_tokens for output in outputs] == [448, 448]
    assert_agrees(model, outputs)


def test_a_model_in_transformers_own_code(vllm, start):
    """vLLM gives such a layer its scale only after building it, and Granite's is not the default."""
    model = random_model("granite", max_position_embeddings=512, attention_multiplier=0.05)
    outputs = generate(vllm, start(model, model_impl="transformers"), random_prompts(5, 45))
    model.model.do_not_compile = True  # vLLM has wrapped its class, which now asks
    assert_agrees(model, outputs)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("kind", ["grouped", "mla"])
def test_no_request_needs_a_new_kernel(vllm, start, kind, cache):
    """A GPU worker ends its start-up with a step that has caches but no metadata. Only a new family compiles."""

    def families():
        return sum(signatures._family_count for signatures in _operator._SIGNATURES)

    _operator.forget_signatures()
    engine = start(model_of(kind), kv_cache_dtype=cache)
    engine.collective_rpc(lambda worker: worker.model_runner._dummy_run(4) and None)
    warm = families()
    generate(vllm, engine, random_prompts(5, 450, 45))
    generate(vllm, engine, random_prompts(150))
    assert families() == warm > 0


def test_mla_expands_a_long_context_in_chunks(vllm, start):
    model = model_of("mla")
    builder = importlib.import_module("vllm.model_executor.layers.attention.mla_attention").MLACommonMetadataBuilder
    with mock.patch.object(builder, "determine_chunked_prefill_workspace_size", staticmethod(lambda config: 70)):
        engine = start(model, max_num_batched_tokens=512)
    first, second = random_prompts(100, 170)
    generate(vllm, engine, [first, second])
    outputs = generate(
        vllm, engine, [old + new for old, new in zip([first, [], second], random_prompts(140, 135, 150), strict=True)]
    )
    assert [output.num_cached_tokens for output in outputs] == [96, 0, 160]
    assert_agrees(model, outputs)


@pytest.mark.parametrize("kind", ["grouped", "mla"])
def test_speculative_steps(vllm, start, kind):
    model = model_of(kind)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    engine = start(model, speculative_config=drafts)
    assert_agrees(model, generate(vllm, engine, random_prompts(300, 7, 200), tokens=16))
    assert sum(x.value for x in engine.get_metrics() if x.name == "vllm:spec_decode_num_draft_tokens") > 16


@pytest.mark.parametrize(
    ("kind", "heads", "sharding"),
    [
        ("grouped", 1, {"decode_context_parallel_size": 2, "cp_kv_cache_interleave_size": 4}),
        ("mla", 4, {"decode_context_parallel_size": 2}),
    ],
    ids=["context", "mla-context"],
)
def test_two_workers_that_share_out_the_context(vllm, start, kind, heads, sharding):
    model = model_of(kind, num_key_value_heads=heads)
    engine = start(model, tensor_parallel_size=2, **sharding)
    assert_agrees(model, generate(vllm, engine, random_prompts(1, 333, 45)))


@pytest.mark.parametrize("kind", ["grouped", "mla"])
def test_two_workers_agree_with_one(vllm, start, kind):
    """vLLM spawns them, so each finds the backend by the entry point."""
    model, prompts = model_of(kind), random_prompts(1, 333, 45)
    two, one = (generate(vllm, start(model, tensor_parallel_size=size), prompts) for size in (2, 1))
    assert_agrees(model, two)
    for shared, whole in zip((x.outputs[0] for x in two), (x.outputs[0] for x in one), strict=True):
        assert len(whole.token_ids) == TOKENS and list(shared.token_ids) == list(whole.token_ids)
        steps = [[{token: x.logprob for token, x in step.items()} for step in run.logprobs] for run in (shared, whole)]
        torch.testing.assert_close(*steps, **CLOSE)


def test_a_float8_cache_with_scales(vllm, start):
    """One layer, so that both sides round the same keys and values."""
    model, scales = random_model("llama", num_hidden_layers=1, max_position_embeddings=512), (0.05, 0.3)

    class Rounding(transformers.DynamicCache):
        def update(self, key, value, *rest, **more):
            return [(x / s).to(torch.float8_e4m3fn).float() * s for x, s in zip((key, value), scales, strict=True)]

    def set_scales(served):
        layer = served.model.layers[0].self_attn.attn
        layer._k_scale.fill_(scales[0])
        layer._v_scale.fill_(scales[1])

    engine = start(model, kv_cache_dtype="fp8")
    engine.apply_model(set_scales)
    for output in generate(vllm, engine, random_prompts(5, 180)):
        assert_agrees(model, [output], past_key_values=Rounding())


def test_a_float8_mla_cache(vllm, start):
    """A step that expands its own tokens reads only the earlier ones from the cache. The others read all from it."""
    model, scale = model_of("mla", num_hidden_layers=1), 0.07
    engine = start(model, kv_cache_dtype="fp8")
    engine.apply_model(lambda served: served.model.layers[0].self_attn.mla_attn.mla_attn._k_scale.fill_(scale).item())

    def rounded(x, cached):
        return torch.cat([(x[..., :cached, :] / scale).to(torch.float8_e4m3fn).float() * scale, x[..., cached:, :]], -2)

    def assert_agrees_if_cached(output, cached, steps):
        class Rounding(transformers.DynamicCache):
            def update(self, key, value, *rest, **more):
                nope, rope = key.tensor_split([model.config.qk_nope_head_dim], -1)
                return torch.cat([nope, rounded(rope, cached)], -1), value

        tokens, logprobs = list(output.outputs[0].token_ids), output.outputs[0].logprobs
        norm = model.model.layers[0].self_attn.kv_a_layernorm
        with norm.register_forward_hook(lambda module, inputs, latent: rounded(latent, cached)):
            logits = model(torch.tensor([output.prompt_token_ids + tokens]), past_key_values=Rounding()).logits
        for i in steps:
            expected = logits[0, i - len(tokens) - 1].log_softmax(0)[list(logprobs[i])]
            torch.testing.assert_close(torch.tensor([x.logprob for x in logprobs[i].values()]), expected, **CLOSE)

    (output,) = generate(vllm, engine, random_prompts(300))  # in steps of 160 and 140
    assert_agrees_if_cached(output, 160, [0])
    assert_agrees_if_cached(output, 512, range(1, TOKENS))


@pytest.mark.parametrize(("model_type", "settings"), [("bert", {}), ("modernbert", {"local_attention": 16})])
def test_encoders(vllm, start, tmp_path, model_type, settings):
    sizes = {name: x for name, x in SIZES.items() if name not in ("head_dim", "num_key_value_heads")}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **settings, initializer_range=0.2)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    transformers.BertTokenizer().save_pretrained(tmp_path)  # unused, but vLLM's pooling needs one
    pooler = vllm.config.PoolerConfig(task="token_embed")
    engine = start(model, runner="pooling", pooler_config=pooler, max_model_len=128, skip_tokenizer_init=False)
    prompts = random_prompts(1, 90, 33)
    outputs = engine.encode(
        [{"prompt_token_ids": x} for x in prompts], vllm.PoolingParams(use_activation=False), pooling_task="token_embed"
    )
    for prompt, output in zip(prompts, outputs, strict=True):
        torch.testing.assert_close(output.outputs.data, model(torch.tensor([prompt])).last_hidden_state[0], **CLOSE)


@pytest.mark.parametrize(("kind", "cache"), [("grouped", "fp8_e5m2"), ("mla", "fp8_ds_mla")])
def test_a_cache_that_we_lack_is_refused_at_start_up(start, kind, cache):
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        start(model_of(kind), kv_cache_dtype=cache)
