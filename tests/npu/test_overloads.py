"""What holds for every overload: fake kernels, compilation, and no ignored argument."""

import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_paged_ops import npu
from tests import oracle
from tests.atb.common import assert_succeeded, python
from tests.atb.test_messages import OUR_NAMES, messages
from tests.cases import ints, randn
from tests.npu import test_cache, test_sparse
from tests.npu.common import Case, as_fusion, as_v2, renamed
from tests.npu.test_fused import V1

FUSED = "npu_fused_infer_attention_score"
ENTRIES = {entry.overload: entry for entry in npu._ADAPTERS}
each_overload = pytest.mark.parametrize("overload", ENTRIES)


def sample(overload):
    """Arguments, by name, that the overload accepts."""
    case = Case([3, 2], [19, 33], "BNSD_NBSD", cache=3)
    fused, x, table = case.arguments | {"softmax_lse_flag": True}, randn(2, 3, 4, 16), randn(2, 3, 1, 16)
    samples = {}
    for name, arguments in ((FUSED, fused), (f"{FUSED}_v2", as_v2(fused))):
        shapes = {k: v for k, v in arguments.items() if k in ENTRIES[f"_{name}_infer_output"].parameters}
        samples |= {name: arguments, f"{name}.out": arguments | {"out": case.outputs()}}
        samples |= {f"_{name}_get_max_workspace": arguments, f"_{name}_infer_output": shapes}
    older = renamed(
        Case([1], [9], "BSH").arguments, scale="scale_value", actual_seq_lengths=None, actual_seq_lengths_kv=None
    )
    gather = {
        "key_cache": randn(2, 16, 1, 8), "value_cache": randn(2, 16, 1, 8), "block_tables": ints([[1]]),
        "seq_lens": ints([3]), "key": randn(3, 1, 8), "value": randn(3, 1, 8),
    }  # fmt: skip
    samples |= {
        "npu_fusion_attention": as_fusion(Case([2, 3], [2, 3]).arguments),
        "npu_prompt_flash_attention": older,
        "npu_incre_flash_attention": older,
        "npu_sparse_flash_attention": test_sparse.Case("TND", "TND").arguments | {"return_softmax_lse": True},
        "npu_lightning_indexer": test_sparse.indexer_call("TND", "PA_BSND")[0],
        "npu_attention_update": {"lse": list(torch.randn(2, 3)), "local_out": list(randn(2, 3, 8)), "update_type": 1},
        "npu_scatter_pa_kv_cache": test_cache.scatter_call() | {"cache_mode": "Norm"},
        "npu_gather_pa_kv_cache": gather,
        "npu_kv_rmsnorm_rope_cache": test_cache.mla_store_call() | {"cache_mode": "PA"},
        "npu_rotary_mul": {"input": x, "r1": table, "r2": table},
        "npu_interleave_rope": {"x": x, "cos": table, "sin": table},
        "npu_apply_rotary_pos_emb": {"query": x, "key": x.clone(), "cos": table, "sin": table},
        "npu_mrope": {
            "positions": ints([4, 1]), "query": randn(2, 32), "key": randn(2, 16), "cos_sin_cache": randn(5, 16),
            "head_size": 16,
        },
        "npu_rms_norm": {"input": x, "gamma": randn(16)},
        "npu_add_rms_norm": {"x1": x, "x2": x, "gamma": randn(16)},
        "npu_swiglu": {"input": x},
        "npu_transpose_batchmatmul": {"input": x[0], "weight": randn(3, 16, 5)},
        "npu_top_k_top_p": {"logits": randn(2, 9), "k": ints([2, 3]), "p": torch.rand(2)},
        "npu_format_cast": {"input": x, "acl_format": 29},
    }  # fmt: skip
    return samples[overload.removesuffix("_functional")]


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


@each_overload
def test_the_fake_kernel_describes_the_results(overload):
    operator, arguments = ENTRIES[overload].operator(), sample(overload)
    assert getattr(npu, ENTRIES[overload].name) is operator.overloadpacket
    with FakeTensorMode() as mode:
        fakes = operator(**tree_map_only(torch.Tensor, mode.from_tensor, arguments))
    described = [
        [(x.shape, x.dtype, x.stride()) for x in tensors(results)] for results in (fakes, operator(**arguments))
    ]
    assert described[0] == described[1]


@each_overload
@pytest.mark.parametrize("uses_results", [True, False])
def test_a_compiled_call_gives_and_writes_the_same(overload, uses_results):
    """Three schemas do not say what they write, so a compiler would drop a call whose results go unused."""
    operator, arguments = ENTRIES[overload].operator(), sample(overload)
    copies = tree_map_only(torch.Tensor, torch.clone, arguments)

    def call(arguments):
        results = operator(**arguments)
        return tensors(results) if uses_results else []

    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)(copies)
    for actual, expected in zip(tensors((compiled, copies)), tensors((call(arguments), arguments)), strict=True):
        if expected.numel() and not ("infer_output" in overload and actual.dim() == 4):  # whose results are empty
            oracle.assert_same_bits(actual, expected)


def test_the_mla_store_compiles_with_nz_caches():
    arguments = sample("npu_kv_rmsnorm_rope_cache") | {"cache_mode": "PA_NZ"}
    copies = tree_map_only(torch.Tensor, torch.clone, arguments)
    torch.compile(lambda x: npu.npu_kv_rmsnorm_rope_cache(**x), backend="aot_eager", fullgraph=True)(copies)
    npu.npu_kv_rmsnorm_rope_cache(**arguments)
    for name in ("k_cache", "ckv_cache"):
        oracle.assert_same_bits(copies[name], arguments[name])


@pytest.mark.parametrize(
    ("overload", "batched"),
    [
        ("npu_rotary_mul", ["input", "r1", "r2"]),
        ("npu_apply_rotary_pos_emb", ["query", "key", "cos", "sin"]),
        ("npu_kv_rmsnorm_rope_cache", ["kv", "cos", "sin", "index"]),
        ("npu_scatter_pa_kv_cache", ["key", "value", "slot_mapping"]),
        (FUSED, ["query", "block_table"]),
    ],
)
def test_an_unbacked_batch_size(overload, batched):
    operator, arguments = ENTRIES[overload].operator(), sample(overload)
    copies = tree_map_only(torch.Tensor, torch.clone, arguments)
    for name in batched:
        torch._dynamo.decorators.mark_unbacked(copies[name], 0)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: operator(**x), backend="aot_eager", fullgraph=True)(copies)
    for actual, expected in zip(tensors((compiled, copies)), tensors((operator(**arguments), arguments)), strict=True):
        oracle.assert_same_bits(actual, expected)


# The vendor reads these only for accuracy, for dropout, or to save work.
IDLE = {"inner_precise", "workspace", "gen_mask_parallel", "sync", "seed", "offset", "is_output_kv"}
SERVED = {
    "pse_shift", "atten_mask", "block_table", "block_size", "kv_padding_size", "query_rope", "key_rope",
    "learnable_sink", "sparse_mode", "seq_offset", "is_seq_lens_cumsum", "actual_seq_lengths", "actual_seq_lengths_kv",
    "next_tokens", "mrope_section", "perm_x1", "perm_x2", "perm_y", "sinks",
}  # fmt: skip


@pytest.mark.parametrize("overload", [x for x in ENTRIES if not ENTRIES[x].sizes_workspace])
def test_an_option_that_we_lack_is_named(overload):
    operator, arguments = ENTRIES[overload].operator(), sample(overload)
    for x in operator._schema.arguments:
        if x.has_default_value() and x.default_value in (None, 0) and x.name not in {*IDLE, *SERVED, *arguments}:
            value = torch.ones(1) if "Tensor" in str(x.type) else [1] if "List" in str(x.type) else 1
            with pytest.raises(NotImplementedError, match=f"^{x.name} is not supported"):
                operator(**arguments, **{x.name: value})


@pytest.mark.parametrize("overload", [x for x in ENTRIES if ENTRIES[x].written])
def test_a_write_counts_as_an_in_place_change(overload):
    arguments = sample(overload)
    written = tensors(arguments[ENTRIES[overload].written[0]])[0]
    loss = (torch.ones_like(written, requires_grad=True) * written).sum()
    ENTRIES[overload].operator()(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "overload", [name for name, entry in ENTRIES.items() if entry.names and not entry.sizes_workspace]
)
def test_an_error_names_none_of_our_own_arguments(overload):
    entry = ENTRIES[overload]
    found = list(messages(entry, sample(overload)))
    assert len(found) >= 10
    for message in found:
        assert not {word for word in re.findall(r"\w+", message) if "_" in word} & OUR_NAMES - {*entry.parameters}, (
            message
        )


def test_the_defaults_are_the_vendors():
    """A scale of 1, as many KV heads as heads, BSH, and no causality."""
    query, key, value = torch.randn(3, 1, 5, 8)
    expected = (query.double() @ key.double().mT).softmax(2) @ value.double()
    torch.testing.assert_close(V1(query, key, value)[0], expected.float())


def test_importing_the_package_or_atb_defines_none():
    script = "import torch, npu_paged_ops.atb; assert not hasattr(torch.ops.npu, 'npu_mrope')"
    assert_succeeded(python("-c", script))
