"""The example engine on small random models. In float32 its tokens are those of transformers' `generate`."""

import random

import pytest
import torch

from examples.engine import DecodeGraph, Engine
from examples.model import Model, linear
from npu_paged_ops.testing import SupportedDevices
from tests.models.tiny import VOCABULARY, greedy, random_model, random_prompts

CPU = torch.device("cpu")
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}  # the second layer slides
FAMILIES = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3-tied": ("llama", {
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
    }),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "qwen2-sliding": ("qwen2", SLIDING),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen3-tied-sliding": ("qwen3", {"tie_word_embeddings": True, **SLIDING}),
}  # fmt: skip


@pytest.fixture(scope="module")
def llama():
    return random_model("llama")


def outputs(sequences):
    return [sequence.output_ids for sequence in sequences]


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_equal_transformers(device, family):
    model_type, settings = FAMILIES[family]
    source = random_model(model_type, **settings)
    prompts = random_prompts(50, 1, 16, 33)
    prompts.append(prompts[0][:40] + prompts[2])
    engine = Engine(Model(source, device), max_len=80, max_batch=3, step_tokens=24)
    assert outputs(engine.generate(prompts, 12)) == greedy(source, prompts, 12)


@pytest.mark.parametrize("threads", [1, 2, 5, 8])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_product_is_the_same_in_any_number_of_bands(monkeypatch, threads, rows):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    x, weight, bias = torch.randn(rows, 16), torch.randn(12, 16), torch.randn(12)
    expected = x.double() @ weight.double().T
    torch.testing.assert_close(linear(x, weight), expected.float())
    torch.testing.assert_close(linear(x, weight, bias), (expected + bias).float())
    assert linear(x, weight).is_contiguous()


def test_chunked_prefill_shares_steps_with_decode(device, llama):
    prompts = random_prompts(5, 40)
    engine = Engine(Model(llama, device), max_len=80, max_batch=2, step_tokens=16)
    early = engine.add(prompts[0], 8)
    engine.step()
    late = engine.add(prompts[1], 8)
    assert [engine.step() for _ in range(4)] == [
        [(early, 5, 6), (late, 0, 15)],
        [(early, 6, 7), (late, 15, 30)],
        [(early, 7, 8), (late, 30, 40)],
        [(early, 8, 9), (late, 40, 41)],
    ]
    engine.drain()
    assert outputs([early, late]) == greedy(llama, prompts, 8)


def test_a_waiting_request_takes_the_first_free_place(llama):
    engine = Engine(Model(llama, CPU), max_len=32, max_batch=2)
    long, short, waiting = (engine.add(prompt, n) for prompt, n in zip(random_prompts(4, 4, 4), (9, 2, 9), strict=True))
    batches = [[chunk.sequence for chunk in engine.step()] for _ in range(3)]
    assert batches == [[long, short], [long, short], [long, waiting]]


def test_a_prefix_is_computed_once_and_its_pages_are_shared(device, llama):
    prefix, *tails = random_prompts(37, 6, 9, 3)
    prompts = [prefix + tail for tail in tails]
    engine = Engine(Model(llama, device), max_len=80, max_batch=2)
    first, second = engine.add(prompts[0], 6), engine.add(prompts[1], 6)
    assert engine.step() == [(first, 0, 43), (second, 32, 46)]
    assert set(first.blocks) & set(second.blocks) == set(first.blocks[:2]) == set(second.blocks[:2])
    engine.drain()

    (later,) = engine.generate(prompts[2:], 6)  # the pages outlive their users
    assert (later.reused, later.blocks[:2]) == (32, first.blocks[:2])
    assert outputs([first, second, later]) == greedy(llama, prompts, 6)


def test_equal_pages_after_different_ones_are_not_shared(llama):
    a, b, c, d = random_prompts(16, 16, 16, 16)
    prompts = [a + b + [1], c + d + [1], a + d + [1], a + b]  # the last one must still compute a token
    sequences = Engine(Model(llama, CPU), max_len=40).generate(prompts, 4)
    assert [sequence.reused for sequence in sequences] == [0, 0, 16, 16]
    assert outputs(sequences) == greedy(llama, prompts, 4)


@pytest.mark.parametrize("step_tokens", [1, 7, 64])
def test_random_arrivals_in_a_cache_too_small_for_them(llama, step_tokens):
    rng = random.Random(step_tokens)
    stems = random_prompts(20, 20, 20)
    prompts = [rng.choice(stems)[: rng.randint(1, 20)] + random_prompts(rng.randint(0, 4))[0] for _ in range(24)]
    engine = Engine(Model(llama, CPU), max_len=30, max_batch=4, step_tokens=step_tokens, page_size=4, blocks=12)
    engine.cache.fill_(torch.nan)
    sequences = []
    for prompt in prompts:
        sequences.append(engine.add(prompt, 6))
        for _ in range(rng.randint(0, 6)):
            assert sum(stop - start for _, start, stop in engine.step()) <= step_tokens
    engine.drain()
    assert outputs(sequences) == greedy(llama, prompts, 6)
    assert any(sequence.reused for sequence in sequences)
    assert sorted(engine.scheduler.allocator.free) == list(range(12))


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "tolerance"),
    [(torch.bfloat16, None, 0.15), (torch.bfloat16, torch.float8_e4m3fn, 0.5)],
    ids=["bfloat16", "fp8"],
)
def test_low_precision_picks_tokens_that_float32_rates_near_the_top(device, llama, dtype, kv_dtype, tolerance):
    if kv_dtype and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("a float8 cache needs sm_89 or later")
    model = Model(random_model("llama").to(dtype), device)
    engine = Engine(model, max_len=80, max_batch=2, step_tokens=24, kv_dtype=kv_dtype)
    assert engine.cache.dtype == (kv_dtype or dtype)
    for sequence in engine.generate(random_prompts(40, 7), 16):
        logits = llama(torch.tensor([sequence.token_ids])).logits[0, sequence.prompt_len - 1 : -1]
        shortfall = logits.amax(1) - logits[range(16), sequence.output_ids]
        assert shortfall.max() < tolerance * logits.std()  # a random token falls short by about 3 deviations


@pytest.mark.cuda
@SupportedDevices(["CUDA"])
def test_decode_steps_replay_graphs_as_the_batch_shrinks(llama, monkeypatch):
    replayed, replay = [], DecodeGraph.replay

    def counting(graph, batch):
        replayed.append(batch.context_lens.tolist())
        return replay(graph, batch)

    monkeypatch.setattr(DecodeGraph, "replay", counting)
    prompts, counts = random_prompts(15, 30, 2), (5, 3, 2)
    engine = Engine(Model(llama, torch.device("cuda")), max_len=80, max_batch=4)
    sequences = [engine.add(prompt, n) for prompt, n in zip(prompts, counts, strict=True)]
    engine.drain()
    assert replayed == [[16, 31, 3, 0], [17, 32], [18], [19]]
    assert outputs(sequences) == [ids[:n] for ids, n in zip(greedy(llama, prompts, 5), counts, strict=True)]


def test_padding_rows_change_neither_the_cache_nor_other_rows(llama):
    engine = Engine(Model(llama, CPU), max_len=40)
    engine.cache.zero_()
    engine.add(random_prompts(20)[0], 4)
    engine.step()
    chunks = engine.scheduler.schedule()
    padded_cache = engine.cache.clone()
    padded = engine.model(engine._pack(chunks, rows=4), padded_cache)
    torch.testing.assert_close(padded[:1], engine.model(engine._pack(chunks), engine.cache))
    torch.testing.assert_close(padded_cache, engine.cache)


@pytest.mark.parametrize(
    ("settings", "prompt", "max_new_tokens", "message"),
    [
        ({}, [], 1, "at least one token"),
        ({}, [VOCABULARY], 1, "ids in 0..259"),
        ({}, [-1], 1, "ids in 0..259"),
        ({}, [1], 0, "max_new_tokens must be"),
        ({}, [1, 2], 31, "the 30 that max_len leaves"),
        ({"blocks": 1}, [1], 1, "blocks must be at least 2"),
        ({"step_tokens": 0}, [1], 1, "step_tokens must be at least 1"),
        ({"max_len": 257}, [1], 1, "the model has 256"),
    ],
)
def test_what_could_never_finish_is_refused(llama, settings, prompt, max_new_tokens, message):
    with pytest.raises(ValueError, match=message):
        Engine(Model(llama, CPU), **{"max_len": 32} | settings).add(prompt, max_new_tokens)
