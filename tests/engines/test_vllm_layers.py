"""What no engine on a CPU reaches: the backend's classes, called as vLLM calls them, and its registration."""

import importlib
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from npu_paged_ops.integrations import vllm as integration
from tests import oracle
from tests.atb.common import assert_succeeded, python
from tests.cases import ints, offsets

HEADS, KV_HEADS, D, PAGE, SCALE = 4, 2, 32, 16, 0.3
SPEC = SimpleNamespace(block_size=PAGE)
pytestmark = pytest.mark.usefixtures("vllm")


def module(name):
    return importlib.import_module(f"vllm.{name}")


def configuration(**model):
    return SimpleNamespace(
        model_config=SimpleNamespace(**{"rswa_window": None, "is_diffusion": False} | model),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1, cp_kv_cache_interleave_size=1),
    )


class Layer:
    """With a pool that is NaN wherever nothing was stored, and four sequences' tables."""

    kv_sharing_target_layer_name = None

    def __init__(self, backend, kv_cache_dtype="auto", **options):
        self.builder = backend.get_builder_cls()(SPEC, ["layer"], configuration(), torch.device("cpu"))
        self.impl = backend.get_impl_cls()(HEADS, D, SCALE, KV_HEADS, None, None, kv_cache_dtype, **options)
        dtype = torch.float32 if kv_cache_dtype == "auto" else torch.float8_e4m3fn
        pool = torch.full((12, PAGE, KV_HEADS, 2 * D), torch.nan).to(dtype)
        self.caches, self.table = pool.split(D, 3), torch.randperm(12).int().view(4, 3)
        self.pool = (pool if kv_cache_dtype == "auto" else pool.view(torch.uint8)).transpose(1, 2)

    def store(self, lengths):
        slots = torch.cat(
            [
                (row[:, None] * PAGE + torch.arange(PAGE)).flatten()[:n]
                for row, n in zip(self.table, lengths, strict=True)
            ]
        )
        key, value = torch.randn(2, len(slots) + 3, KV_HEADS, D)  # with a graph's padding
        self.impl.do_kv_cache_update(self, key, value, self.pool, slots)
        return key[:-3], value[:-3], slots

    def step(self, lengths, query_lens, rows, **more):
        batch = module("v1.attention.backend").CommonAttentionMetadata(
            query_start_loc=offsets(query_lens), query_start_loc_cpu=offsets(query_lens), seq_lens=ints(lengths),
            num_reqs=len(lengths), num_actual_tokens=rows, max_query_len=max(query_lens), max_seq_len=max(lengths),
            block_table_tensor=self.table, slot_mapping=None, **more,
        )  # fmt: skip
        return self.builder.build(0, batch)

    def check(self, step, lengths, query_lens, key=None, value=None, **expected):
        query, tokens = torch.randn(sum(query_lens) + 5, HEADS, D), sum(query_lens)
        out = self.impl.forward(self, query, key, value, self.pool, step, torch.full_like(query, torch.nan))
        call = query[:tokens], *self.caches, self.table, ints(lengths), offsets(query_lens)
        oracle.assert_attention(out[:tokens], oracle.paged_prefill(*call, **{"scale": SCALE} | expected))


@pytest.mark.parametrize("query_lens", [[1, 1, 1, 1], [1, 0, 1, 1], [1, 20, 0, 3]])
def test_sinks(query_lens):
    lengths, sinks = [17, 40, 5, 3], torch.nn.Parameter(torch.zeros(HEADS, dtype=torch.bfloat16), requires_grad=False)
    layer = Layer(integration.Backend, sinks=sinks)
    sinks.normal_(2)  # vLLM loads the weights afterwards
    layer.store(lengths)
    layer.check(layer.step(lengths, query_lens, sum(query_lens)), lengths, query_lens, sinks=sinks)


@pytest.mark.parametrize("query_lens", [[1, 1, 1, 1], [1, 20, 0, 3]])
def test_a_scale_that_is_set_later(query_lens):
    """As `vllm_attention_forward` does, for a model that runs in transformers' code."""
    layer, lengths = Layer(integration.Backend), [17, 40, 5, 3]
    layer.impl.scale = 0.7
    layer.store(lengths)
    layer.check(layer.step(lengths, query_lens, sum(query_lens)), lengths, query_lens, scale=0.7)


def test_a_float8_scale_for_each_head():
    layer, lengths, query_lens = Layer(integration.Backend, "fp8"), [17, 40, 5, 3], [1, 20, 5, 3]
    layer._k_scale, layer._v_scale = torch.tensor([[0.02, 0.5], [0.3, 0.04]])
    key, _, slots = layer.store(lengths)
    expected = (key / layer._k_scale[:, None]).to(torch.float8_e4m3fn)
    oracle.assert_same_bits(layer.caches[0].flatten(0, 1)[slots], expected)
    layer.check(
        layer.step(lengths, query_lens, 29), lengths, query_lens, k_scale=layer._k_scale, v_scale=layer._v_scale
    )


@pytest.mark.parametrize("queries", [1, 2])
def test_a_captured_step_follows_vllms_buffers(queries):
    """A replay keeps the step of a full batch, whose tensors vLLM then refills, with empty sequences as padding."""
    layer, lengths, query_lens = Layer(integration.Backend), [17, 40, 0, 0], [queries, queries, 0, 0]
    with mock.patch.object(layer.builder, "build", wraps=layer.builder.build) as build:
        step = layer.step([queries] * 4, [queries] * 4, 4 * queries)
    buffers = build.call_args.args[1]
    buffers.seq_lens.copy_(ints(lengths))
    buffers.query_start_loc.copy_(offsets(query_lens))
    layer.table.copy_(layer.table.flip(0))
    layer.store(lengths)
    layer.check(step, lengths, query_lens)


def test_a_pool_that_vllm_drops_is_freed():
    """It measures its graphs' memory on a small pool, and counts on that pool's room for the real one."""
    layer, lengths = Layer(integration.Backend), [17, 40, 5, 3]
    layer.store(lengths)
    layer.check(layer.step(lengths, [1] * 4, 4), lengths, [1] * 4)
    memory = weakref.ref(layer.pool.untyped_storage())
    assert memory() is not None
    del layer.pool, layer.caches
    assert memory() is None


def test_cross_attention():
    backend = module("model_executor.layers.attention.cross_attention").create_cross_attention_backend
    layer, encoded = Layer(backend(integration.Backend), attn_type="encoder_decoder"), ints([17, 40, 5, 3])
    key, value = torch.randn(2, 65, KV_HEADS, D)
    for lengths, query_lens, new in (([4, 1, 9, 2], [4, 1, 9, 2], (key, value)), ([5, 2, 10, 3], [1] * 4, ())):
        more = {"encoder_seq_lens": encoded, "encoder_seq_lens_cpu": encoded.numpy()}
        step = layer.step(lengths, query_lens, sum(query_lens), seq_lens_cpu_upper_bound=ints(lengths), **more)
        layer.check(step, encoded.tolist(), query_lens, *new, causal=False)
    oracle.assert_same_bits(oracle.paged_cache_load(*layer.caches, layer.table, encoded)[1], value)


@pytest.mark.parametrize("invariant", [False, True])
def test_batch_invariance_keeps_decodes_on_paged_prefill(monkeypatch, invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    layer, lengths = Layer(integration.Backend), [17, 40, 5, 3]
    layer.store(lengths)
    layer.check(layer.step(lengths, [1] * 4, 4), lengths, [1] * 4)  # the first call warms every operator up
    attention = importlib.import_module(type(layer.impl).__module__)
    with mock.patch.object(attention, "paged_prefill", wraps=attention.paged_prefill) as prefill:
        layer.check(layer.step(lengths, [1] * 4, 4), lengths, [1] * 4)
    assert [call.kwargs["batch_invariant"] for call in prefill.call_args_list] == [True] * invariant


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"head_size": 640}, "head_size"),
        ({"kv_cache_dtype": "float16"}, "must be the model's dtype"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_sparse": True}, "sparse"),
        ({"use_pcp": True}, "PCP"),
        ({"capability": (7, 5)}, "compute capability"),
        ({"capability": (8, 6), "kv_cache_dtype": "fp8"}, "float8 cache needs compute capability 8.9"),
    ],
)
def test_a_layer_that_we_cannot_serve_has_a_reason(change, reason):
    layer = module("v1.attention.selector").AttentionSelectorConfig(128, torch.bfloat16, "auto", None)._asdict()

    def reasons(capability=(8, 0), **changes):
        capability = module("platforms.interface").DeviceCapability(*capability)
        return integration.Backend.validate_configuration(device_capability=capability, **layer | changes)

    assert reasons() == []
    assert [reason in text for text in reasons(**change)] == [True]


@pytest.mark.parametrize(("name", "value"), [("rswa_window", 128), ("is_diffusion", True)])
def test_masks_that_vllm_does_not_ask_about_are_refused(name, value):
    with pytest.raises(NotImplementedError, match=name.removeprefix("is_")):
        integration.Backend.get_builder_cls()(SPEC, ["layer"], configuration(**{name: value}), torch.device("cpu"))


def test_what_context_parallelism_lacks_is_refused():
    sharded = configuration()
    sharded.parallel_config.decode_context_parallel_size, sharded.speculative_config = 2, SimpleNamespace()
    with pytest.raises(NotImplementedError, match="speculative_config is not supported"):
        integration.Backend.get_builder_cls()(SPEC, ["layer"], sharded, torch.device("cpu"))
    impl = Layer(integration.Backend).impl
    impl.dcp_world_size = 2  # as vLLM sets it, before __init__
    plain = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"}
    impl.__init__(HEADS, D, SCALE, KV_HEADS, **plain)
    lacking = {"alibi_slopes": [1.0] * HEADS, "sliding_window": 8, "sinks": torch.ones(HEADS), "attn_type": "encoder"}
    for name, value in lacking.items():
        with pytest.raises(NotImplementedError, match=f"{name} is not supported"):
            impl.__init__(HEADS, D, SCALE, KV_HEADS, **plain | {name: value})


def test_another_plugin_keeps_the_slot():
    registry = module("v1.attention.backends.registry")
    with mock.patch.dict(registry._ATTN_OVERRIDES, clear=True):
        registry.register_backend(registry.AttentionBackendEnum.CUSTOM, "another.Backend")
        integration.register()
        assert registry.AttentionBackendEnum.CUSTOM.get_path() == "another.Backend"


def test_other_releases(vllm):
    with mock.patch.multiple(vllm, __version__="0.25.1", __version_tuple__=(0, 25, 1)):
        integration.register()
        with pytest.raises(RuntimeError, match=r"is for vLLM 0\.26 to .*, got 0\.25\.1"):
            integration.Backend.get_name()
    with mock.patch.multiple(vllm, __version__="9.0", __version_tuple__=(9, 0)), pytest.warns(match=r"got 9\.0"):
        integration.Backend.get_name()


def test_nothing_is_loaded_until_it_is_asked_for():
    script = """
import sys
from npu_paged_ops.integrations.vllm import register
assert "vllm" not in sys.modules
register()
assert not [name for name in sys.modules if name.startswith("npu_paged_ops.integrations.vllm.")]
"""
    assert_succeeded(python("-c", script))
