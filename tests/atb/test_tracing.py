"""Fake kernels, `torch.compile` and CUDA graphs."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_paged_ops import atb
from tests import oracle
from tests.atb import test_cache, test_mla, test_prefill, test_unpaged
from tests.atb.common import SCALE, assert_rows, hiding, paged_call, triangle
from tests.backend import F16, only
from tests.cases import LATENT, D, attention_case, ints, randn, rope_tables


def without(arguments, *names):
    return {name: x for name, x in arguments.items() if name not in names}


def sample(overload):
    """Arguments, by name, that the overload accepts."""
    decode = paged_call([37, 1, 16])[1]
    prefill_case, prefill = paged_call(test_prefill.KEYS, test_prefill.QUERIES)
    prefill |= {"mask": hiding(triangle(128), F16)}
    load, store, mla = test_cache.source()[2], test_cache.stores(), test_mla.mla_call()[1]
    ring, encoder = test_unpaged.ring_call([5, 2], [33, 9])[0], test_prefill.encoder_call(prefill_case)
    cos, sin = rope_tables(10, 32)
    positions, mla_name = ints([9, 0, 3]), "npu_multi_head_latent_attention"
    return {
        "npu_paged_cache_load": load,
        "npu_paged_cache_load.out": load | {"key": randn(59, 2, 32), "value": randn(59, 2, 8)},
        "_npu_reshape_and_cache": store,
        "_npu_reshape_and_cache_siso": without(store, "value", "value_cache"),
        "_npu_rotary_embedding": {
            "positions": positions, "query": randn(3, 128), "key": randn(3, 64), "head_size": 32,
            "cos_sin_cache": randn(10, 32), "is_neox_style": True,
        },
        "_npu_paged_attention": decode,
        "_npu_paged_attention_get_workspace": decode,
        "_npu_paged_attention_mla": without(decode, "value_cache") | {"mla_vheadsize": D},
        "_npu_paged_attention_v2.out": decode | {"context_lens": [37, 1, 16]},
        "_npu_paged_attention_v2_get_workspace": decode | {"context_lens": [37, 1, 16]},
        "_npu_paged_attention_splitfuse": prefill | {"mask": randn(50, 261)},
        "_npu_paged_attention_splitfuse_v2": prefill,
        "_npu_flash_attention_qlens": prefill,
        "_npu_flash_attention_prefix_v2.out": prefill | {"seq_len": [40, 1, 9], "context_lens": [150, 20, 261]},
        "npu_self_attention_prefix_encoder": encoder,
        "npu_self_attention_prefix_encoder.out": encoder | {"output": prefill["out"]},
        "_npu_flash_attention": test_unpaged.flash_call([9], [9]) | {"mask": randn(9, 9), "seq_len": ints([9])},
        "_npu_flash_attention_unpad": test_unpaged.flash_call([9], [9]) | {"seq_len": ints([9])},
        "_npu_matmul_add_fp32": {"x": randn(2, 4), "weight": randn(2, 3), "C": torch.ones(4, 3)},
        "npu_ring_mla": ring,
        "npu_ring_mla.out": ring | {"output": randn(7, 4, 32), "softmax_lse": torch.zeros(4, 7)},
        mla_name: mla,
        f"{mla_name}.out": mla | {"output": randn(3, 4, LATENT)},
        f"{mla_name}.lse": mla | {"return_lse": True},
        f"{mla_name}.lse_out": mla | {"return_lse": True, "output": randn(3, 4, LATENT), "lse": randn(3, 4, 1)},
        f"_{mla_name}_get_workspace.lse": mla | {"return_lse": True},
        "npu_paged_decode": attention_case([37, 1, 16]) | {"out": decode["out"], "lse": torch.zeros(3, 4)},
        "npu_paged_prefill": prefill_case | {"out": prefill["out"]},
        "npu_rope": {"x": randn(3, 4, 32), "positions": positions, "cos": cos, "sin": sin, "out": randn(3, 4, 32)},
    }[overload]  # fmt: skip


def operator_of(overload):
    name, _, suffix = overload.partition(".")
    return getattr(getattr(torch.ops.atb, name), suffix or "default")


WORKING = [entry.overload for entry in atb._ADAPTERS if entry.overload != "_npu_paged_attention_quant"]
# PyTorch cannot compile an operator that returns an alias.
COMPILABLE = [name for name in WORKING if not any(x.alias_info for x in operator_of(name)._schema.returns)]


@pytest.mark.parametrize("overload", WORKING)
def test_the_fake_kernel_describes_the_real_result(overload):
    arguments = sample(overload)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fakes = operator_of(overload)(**tree_map_only(torch.Tensor, mode.from_tensor, arguments))
    for fake, real in zip(tree_leaves(fakes), tree_leaves(operator_of(overload)(**arguments)), strict=True):
        if real is None:
            assert fake is None
            continue
        assert (fake.dtype, fake.shape[1:], fake.stride()) == (real.dtype, real.shape[1:], real.stride())
        assert overload == "npu_paged_cache_load" or fake.shape == real.shape


@pytest.mark.parametrize("overload", COMPILABLE)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=torch.__version__ < "2.10")  # later, fullgraph implies it
def test_a_compiled_call_equals_an_eager_one(overload):
    operator, eager = operator_of(overload), sample(overload)
    traced = tree_map_only(torch.Tensor, torch.clone, eager)
    torch.compiler.reset()
    compiled = torch.compile(lambda arguments: operator(**arguments), backend="aot_eager", fullgraph=True)
    results = [compiled(traced), traced], [operator(**eager), eager]
    for pair in zip(*map(tree_leaves, results), strict=True):
        torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)


def layer(qkv, pool, positions, table, slots, block_table, lengths, out):
    query, key, value = qkv.unbind(1)
    key_cache, value_cache = pool.unbind(1)
    atb._npu_rotary_embedding(positions, query, key, 32, table, True)
    atb._npu_reshape_and_cache(key, value, key_cache, value_cache, slots)
    atb._npu_paged_attention(query, key_cache, value_cache, 4, 4, SCALE, block_table, lengths, out)
    return atb.npu_paged_decode(query, key_cache, value_cache, block_table, lengths, scale=SCALE)


def test_a_compiled_layer_writes_views_where_they_lie():
    """Inductor loses the offset of a written view whose sizes are symbolic."""
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for batch, blocks in ((5, 7), (6, 9)):
        rows = torch.arange(batch)
        eager = [randn(batch, 3, 4, 32), randn(blocks, 2, 16, 4, 32), rows, randn(10, 32), rows * 17]
        eager += [rows[:, None].clone(), rows + 1, randn(batch, 4, 32)]
        traced = [x.clone() for x in eager]
        torch.testing.assert_close([compiled(*traced), *traced], [layer(*eager), *eager], rtol=0, atol=0)


def captured(function):
    """The call is made once with syncs forbidden, and once under capture, which forbids them too."""
    function()
    torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def on_gpu(arguments):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments)


@only("cuda")
def test_decode_replays_with_new_device_lengths(backend):
    case, vendor = paged_call([37, 5, 16])
    vendor = on_gpu(vendor)
    graph = captured(lambda: atb._npu_paged_attention(**vendor))
    case["context_lens"] = ints([20, 5, 0])
    vendor["context_lens"].copy_(case["context_lens"])
    vendor["out"].fill_(7)
    graph.replay()
    assert_rows(vendor["out"].cpu(), oracle.paged_decode(**case), unwritten=[2])


@only("cuda")
def test_load_replays_with_new_lengths_and_starts(backend):
    key, _, arguments = test_cache.source()
    arguments = on_gpu(arguments | {"seq_starts": ints([0, 0, 0]), "key": randn(59, 2, 32), "value": randn(59, 2, 8)})
    graph = captured(lambda: atb.npu_paged_cache_load(**arguments))
    arguments["context_lens"].copy_(ints([4, 0, 3]))
    arguments["seq_starts"].copy_(ints([35, 0, 17]))
    graph.replay()
    oracle.assert_same_bits(arguments["key"][:7].cpu(), key[[32, 33, 34, 35, 56, 57, 58]])


@only("cuda")
def test_rope_and_store_replay_with_new_positions_and_slots(backend):
    host, (cos, sin) = test_cache.stores(), rope_tables(10, 32, F16)
    store, query, table = on_gpu(host), randn(4, 128).cuda(), torch.cat([cos, sin], 1).cuda()
    positions = torch.arange(4, device="cuda")

    def step():
        atb._npu_rotary_embedding(positions, query, store["key"], 32, table, True)
        atb._npu_reshape_and_cache(**store)

    graph = captured(step)
    store["key"].copy_(host["key"])
    positions.add_(5)
    store["slot_indices"].copy_(ints([3, 4, 5, 6]))
    graph.replay()
    oracle.assert_rounded(store["key_cache"][0, 3:7].cpu(), oracle.rope(host["key"], positions.cpu(), cos, sin))
    oracle.assert_same_bits(store["value_cache"][0, 3:7].cpu(), host["value"])


@only("cuda")
def test_host_lengths_are_refused_under_capture(backend):
    vendor = on_gpu(paged_call([37, 5, 16])[1]) | {"context_lens": ints([37, 5, 16])}
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        vendor["out"].zero_()  # an empty graph draws a warning
        with pytest.raises(NotImplementedError, match=r"capture .* context_lens"):
            atb._npu_paged_attention(**vendor)
