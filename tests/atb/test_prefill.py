import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from npu_paged_ops import atb
from tests import oracle
from tests.atb.common import SCALE, assert_rows, call, cpu_and_cuda, hiding, lengths_anywhere, paged_call, triangle
from tests.backend import BF16, F16, only
from tests.cases import randn

pytestmark = cpu_and_cuda

KEYS, QUERIES = [150, 20, 261], [40, 1, 9]  # prefixes that no tile or page divides
POSITIONS = torch.cat([torch.arange(keys - queries, keys) for keys, queries in zip(KEYS, QUERIES, strict=True)])
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
HOST = ("seq_len", "context_lens")

both_dtypes = pytest.mark.parametrize("dtype", [F16, pytest.param(BF16, marks=only("reference"))])


@lengths_anywhere
@both_dtypes
def test_splitfuse_adds_its_mask_and_assumes_no_causality(backend, where, dtype):
    case, vendor = paged_call(KEYS, QUERIES, dtype=dtype)
    mask = randn(50, 261, dtype=dtype).masked_fill(torch.rand(50, 261) < 0.3, -10000)
    call(backend, atb._npu_paged_attention_splitfuse, vendor | {"mask": mask}, HOST * (where == "host"))
    assert_rows(vendor["out"], oracle.paged_prefill(**case, causal=False, bias=mask[:, None]))


def test_splitfuse_v2_is_causal(backend):
    case, vendor = paged_call(KEYS, QUERIES)
    vendor["mask"] = hiding(triangle(2048), F16)
    with pytest.raises(ValueError, match="mask_type"):
        call(backend, atb._npu_paged_attention_splitfuse_v2, vendor | {"mask_type": 1}, HOST)
    call(backend, atb._npu_paged_attention_splitfuse_v2, vendor, HOST)
    assert_rows(vendor["out"], oracle.paged_prefill(**case))


@lengths_anywhere
@both_dtypes
def test_qlens_leaves_padding_and_sequences_without_keys_unwritten(backend, where, dtype):
    case, vendor = paged_call([150, 0, 20], [40, 2, 1], dtype=dtype, padding=1)
    vendor["mask"] = hiding(triangle(128), dtype)
    call(backend, atb._npu_flash_attention_qlens, vendor, HOST * (where == "host"))
    assert_rows(vendor["out"], oracle.paged_prefill(**case), unwritten=[40, 41, 43])


@pytest.mark.parametrize(
    ("dtype", "hidden_by"),
    [(F16, -math.inf), *(pytest.param(BF16, x, marks=only("reference")) for x in (1, -10000, -math.inf))],
)
def test_qlens_reads_its_mask_on_diagonal_tiles_only(backend, dtype, hidden_by):
    case, vendor = paged_call(KEYS, QUERIES, dtype=dtype)
    hidden = (triangle(128) | (torch.rand(128, 128) < 0.5)).fill_diagonal_(False)
    bias = torch.zeros(50, 1, 384)
    for row, position in enumerate(POSITIONS.tolist()):
        tile, index = divmod(position, 128)
        bias[row, 0, 128 * tile : 128 * tile + 128][hidden[index]] = -math.inf
    vendor["mask"] = torch.zeros(128, 128, dtype=dtype).masked_fill(hidden, hidden_by)
    call(backend, atb._npu_flash_attention_qlens, vendor, HOST)
    assert_rows(vendor["out"], oracle.paged_prefill(**case, bias=bias))


def distances():
    index = torch.arange(256)
    return (index[:, None] - index).to(F16).masked_fill(triangle(256), math.inf)


def alibi_by_head():
    """[H, S, 128]. Slopes that are powers of two keep it exact."""
    distance = torch.arange(261)[:, None] - torch.arange(128)
    return (-SLOPES[:, None, None] * distance).masked_fill(distance < 0, -math.inf).to(F16)


MASKS = {
    "triangle": (3, "mask_type_norm_compress", hiding(triangle(128), F16), None),
    "distances": (4, "mask_type_alibi_compress", distances(), SLOPES),
    "by head": (4, "mask_type_alibi_compress", alibi_by_head(), SLOPES),
}


@pytest.mark.parametrize("kind", MASKS)
def test_prefix_v2_takes_merged_head_axes_and_negative_slopes(backend, kind):
    mask_type, _, mask, slopes = MASKS[kind]
    case, vendor = paged_call(KEYS, QUERIES)
    out = vendor["out"]
    vendor |= {name: vendor[name].flatten(-2) for name in ("query", "key_cache", "value_cache", "out")}
    vendor |= {"mask": mask, "mask_type": mask_type, "slopes": None if slopes is None else -slopes}
    assert call(backend, atb._npu_flash_attention_prefix_v2, vendor, HOST) is vendor["out"]
    assert_rows(out, oracle.paged_prefill(**case, alibi_slopes=slopes))


def encoder_call(case):
    return {
        "query": case["query"], "key": case["key_cache"], "value": case["value_cache"],
        "block_tables": case["block_table"], "seqlen": QUERIES, "kv_seqlen": KEYS, "q_headnum": 4, "qk_scale": SCALE,
        "kv_headnum": 2,
    }  # fmt: skip


@pytest.mark.parametrize("kind", MASKS)
def test_prefix_encoder_names_its_masks(backend, kind):
    _, mask_type, mask, slopes = MASKS[kind]
    case, vendor = paged_call(KEYS, QUERIES)
    options = {"mask": mask, "mask_type": mask_type, "slopes": None if slopes is None else -slopes}
    out = call(backend, atb.npu_self_attention_prefix_encoder, encoder_call(case) | options | {"output": vendor["out"]})
    assert out is vendor["out"]
    assert_rows(out, oracle.paged_prefill(**case, alibi_slopes=slopes))


@pytest.mark.parametrize("axes", [2, 3])
def test_prefix_encoder_is_causal_by_default_and_allocates_like_its_query(backend, axes):
    case, _ = paged_call(KEYS, QUERIES, padding=2)
    query = case["query"].flatten(axes - 1)
    out = call(backend, atb.npu_self_attention_prefix_encoder, encoder_call(case) | {"query": query})
    assert out.shape == query.shape
    oracle.assert_attention(out.view(52, 4, -1), oracle.paged_prefill(**case))


@pytest.mark.parametrize(("cache_axes", "kv_headnum"), [(3, 2), (4, 2), (4, 1)])
def test_prefix_encoder_traces_with_the_head_size_of_its_cache(cache_axes, kv_headnum):
    """op-plugin's own test traces a call whose `kv_headnum` is not that of its caches."""
    arguments = encoder_call(paged_call(KEYS, QUERIES)[0]) | {"kv_headnum": kv_headnum}
    caches = {name: arguments[name].flatten(cache_axes - 1) for name in ("key", "value")}
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert atb.npu_self_attention_prefix_encoder(**arguments | caches).shape == arguments["query"].shape


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"mask_type": "mask_type_alibi_compress_sort"}, NotImplementedError, "square-root ALiBi"),
        ({"mask_type": "causal"}, ValueError, "mask_type"),
        ({"mask_type": "mask_type_norm_compress"}, ValueError, "mask"),
        ({"mask_type": "mask_type_norm_compress", "mask": distances()}, ValueError, r"mask .* \[128, 128\]"),
        ({"mask_type": "mask_type_alibi_compress", "mask": distances()}, ValueError, "slopes"),
        ({"mask_type": "mask_type_alibi_compress", "mask": distances(), "slopes": SLOPES[:2]}, ValueError, "^slopes"),
        ({"seqlen": [40, 1]}, ValueError, "^seqlen .* kv_seqlen"),
        ({"seqlen": [40, 1, 10]}, ValueError, "query .* seqlen"),
        ({"kv_seqlen": [150, 20, 999]}, ValueError, "kv_seqlen .* block_tables"),
        ({"kv_headnum": 1}, ValueError, "key .* kv_headnum"),
    ],
)
def test_errors_use_the_schemas_names_and_nothing_is_written(backend, change, error, words):
    case, vendor = paged_call(KEYS, QUERIES)
    with pytest.raises(error, match=words):
        call(backend, atb.npu_self_attention_prefix_encoder, encoder_call(case) | {"output": vendor["out"]} | change)
    assert (vendor["out"] == 7).all()


def test_prefix_v2_names_square_root_alibi(backend):
    _, vendor = paged_call(KEYS, QUERIES)
    with pytest.raises(NotImplementedError, match="square-root ALiBi"):
        call(backend, atb._npu_flash_attention_prefix_v2, vendor | {"mask": distances(), "mask_type": 5}, HOST)
