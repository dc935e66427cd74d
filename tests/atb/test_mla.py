import math

import pytest
import torch

from npu_paged_ops import atb
from tests import oracle
from tests.atb.common import assert_rows, call, cpu_and_cuda
from tests.backend import F16, only
from tests.cases import LATENT, mla_case, randn

pytestmark = cpu_and_cuda

KEYS, QUERIES = [37, 3, 16], [2, 3, 1]
LATER = torch.arange(37) > torch.tensor([35, 36, 0, 1, 2, 15])[:, None]  # for each query, the keys after it


def mla_call(keys=KEYS, queries=None, heads=4):
    case = mla_case(keys, queries, heads=heads)
    vendor = {
        "q_nope": case["q_nope"], "q_rope": case["q_rope"], "ctkv": case["latent_cache"].contiguous(),
        "k_rope": case["rope_cache"].contiguous(), "block_tables": case["block_table"], "context_lens": keys,
        "q_headnum": heads, "qk_scale": case["scale"], "kv_headnum": 1,
    }  # fmt: skip
    return case, vendor | ({} if queries is None else {"qseqlen": queries, "calc_type": "calc_type_spec"})


def attend(backend, arguments):
    return call(backend, atb.npu_multi_head_latent_attention, arguments)


def test_decode_allocates_its_output(backend):
    case, vendor = mla_call([37, 0, 16])
    oracle.assert_attention(attend(backend, vendor), oracle.mla_decode(**case))


def test_decode_leaves_a_row_without_keys_unwritten(backend):
    case, vendor = mla_call([37, 0, 16])
    output = torch.full((3, 4, LATENT), 7, dtype=F16)
    assert attend(backend, vendor | {"output": output}) is output
    assert_rows(output, oracle.mla_decode(**case), unwritten=[1])


@pytest.mark.parametrize("given", [False, True])
def test_the_lse_has_a_last_axis_of_1_and_the_outputs_dtype(backend, given):
    case, vendor = mla_call()
    vendor |= {"return_lse": True, "calc_type": "calc_type_ring"}
    vendor["workspace"] = call(backend, atb._npu_multi_head_latent_attention_get_workspace, vendor)
    outputs = {"output": randn(3, 4, LATENT), "lse": randn(3, 4, 1)} if given else {}
    out, lse = attend(backend, vendor | outputs)
    assert lse.dtype == F16 and (not given or (out is outputs["output"] and lse is outputs["lse"]))
    expected = oracle.mla_decode(**case)
    oracle.assert_attention(out, expected)
    oracle.assert_within(lse, expected.lse[..., None], oracle.ROUNDOFF[F16] * expected.lse[..., None].abs() + 1e-4)


def test_no_lse_is_returned_unless_asked_for(backend):
    case, vendor = mla_call()
    out, lse = attend(backend, vendor | {"return_lse": False})
    assert lse is None
    oracle.assert_attention(out, oracle.mla_decode(**case))


@pytest.mark.parametrize("kind", ["causal", "tree", "open", "soft"])
def test_speculation_adds_its_mask(backend, kind):
    case, vendor = mla_call(queries=QUERIES)
    mask = randn(6, 37) if kind == "soft" else torch.zeros(6, 37, dtype=F16).masked_fill(LATER, -10000)
    if kind == "tree":
        mask[4, 1] = -math.inf
    if kind == "open":
        mask[2, 2] = 0
    out = attend(backend, vendor | {"mask": mask, "mask_type": "mask_type_spec"})
    oracle.assert_attention(out, oracle.mla_decode(**case, causal=False, bias=mask[:, None]))


def test_speculation_without_a_mask_sees_every_key(backend):
    case, vendor = mla_call(queries=QUERIES)
    oracle.assert_attention(attend(backend, vendor), oracle.mla_decode(**case, causal=False))


def test_the_free_mask_is_causal(backend):
    case, vendor = mla_call(queries=[2, 2, 2])
    vendor |= {"mask": torch.full((129, 128), -10000, dtype=F16).triu(), "mask_type": "mask_type_free"}
    oracle.assert_attention(attend(backend, vendor), oracle.mla_decode(**case))


@only("reference")
def test_128_heads_imply_causality(backend):
    case, vendor = mla_call(queries=QUERIES, heads=128)
    for masking in ({}, {"mask": randn(6, 37), "mask_type": "mask_type_spec"}):
        oracle.assert_attention(attend(backend, vendor | masking), oracle.mla_decode(**case))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"cache_mode": "nzcache"}, NotImplementedError, "NZ"),
        ({"cache_mode": "int8_nzcache"}, NotImplementedError, "int8"),
        ({"mask_type": "mask_type_spec"}, ValueError, "calc_type_spec"),
        ({"calc_type": "calc_type_spec"}, ValueError, "qseqlen"),
        ({"kv_headnum": 2}, ValueError, "kv_headnum"),
        ({"q_headnum": 8}, ValueError, "q_nope .* q_headnum"),
        ({"q_rope": randn(3, 4, 8)}, ValueError, "q_rope .* k_rope"),
        ({"lse": randn(3, 4)}, ValueError, r"lse .* \[3, 4, 1\]"),
        ({"context_lens": [37, 3, 1024]}, ValueError, "context_lens .* block_tables"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(backend, change, error, words):
    _, vendor = mla_call()
    output = torch.full((3, 4, 64), 7, dtype=F16)
    with pytest.raises(error, match=words):
        attend(backend, vendor | {"return_lse": True, "output": output, "lse": randn(3, 4, 1)} | change)
    assert (output == 7).all()
