"""`npu_fusion_attention`, the older pair, and the merge."""

import math

import pytest
import torch

from npu_paged_ops import npu
from tests import oracle
from tests.atb.common import cpu_and_cuda
from tests.backend import F16, F32
from tests.cases import nans, randn
from tests.npu.common import TRIANGLE, Case, as_fusion, everything, renamed
from tests.npu.test_fused import each_rule

pytestmark = cpu_and_cuda


@each_rule
@pytest.mark.parametrize(("layout", "queries", "keys"), [("TND", [5, 1, 7], [37, 20, 3]), ("BSND", [5, 5], [9, 9])])
def test_fusion_modes(backend, layout, queries, keys, options, sees):
    case, options = Case(queries, keys, layout), renamed(options, pre_tokens="pre_tockens", next_tokens="next_tockens")
    oracle.assert_attention(
        backend.call(npu.npu_fusion_attention, **as_fusion(case.arguments), **options)[0], case.expected(sees)
    )


@pytest.mark.parametrize("layout", ["BSH", "SBH", "BNSD"])
def test_fusion_without_a_mask_sees_all_and_its_statistics_give_the_lse(backend, layout):
    case = Case([5, 5], [9, 9], layout)
    out, peak, total, *_ = backend.call(npu.npu_fusion_attention, **as_fusion(case.arguments), sparse_mode=3)
    expected = case.expected()
    oracle.assert_attention((out, peak + total.log()), expected._replace(lse=expected.lse.expand(-1, -1, -1, 8)))


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_fusion_totals_may_end_in_zeros_and_statistics_are_head_major(backend, softmax_layout):
    case = Case([2, 3], [2, 3])
    arguments = as_fusion(case.arguments) | {"actual_seq_qlen": [2, 5, 0], "actual_seq_kvlen": (2, 5, 0)}
    for name in ("query", "key", "value"):
        arguments[name] = torch.cat([arguments[name], nans(1, *arguments[name].shape[1:])])
    out, peak, total, *_ = backend.call(npu.npu_fusion_attention, **arguments, softmax_layout=softmax_layout)
    expected = case.expected()
    lse = (
        expected.lse if softmax_layout else torch.cat([x.transpose(0, 1).flatten() for x in expected.lse.split([2, 3])])
    )
    oracle.assert_attention(
        (out[:5], (peak + total.log())[:5]), expected._replace(lse=lse.view(5, 4, 1).expand(-1, -1, 8))
    )
    assert not out[5].any()


def test_dropout_is_refused(backend):
    with pytest.raises(NotImplementedError, match="keep_prob"):
        backend.call(npu.npu_fusion_attention, **as_fusion(Case([2], [2]).arguments), keep_prob=0.9)


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH"])
def test_prompt_is_causal_only_with_a_mask(backend, layout):
    case, shift = Case([9, 4], [9, 7], layout), randn(2, 4, 9, 9)
    arguments = renamed(case.arguments, scale="scale_value")
    for options, expected in (
        ({}, case.expected(everything)),
        ({"pse_shift": shift}, case.expected(added=shift)),
        ({"atten_mask": TRIANGLE[:9, :9]}, case.expected(lambda b, i, j, n, m: j <= i)),
    ):
        oracle.assert_attention(backend.call(npu.npu_prompt_flash_attention, **arguments, **options), expected)


@pytest.mark.parametrize("cache", [None, 3])
def test_incremental_lengths_count_keys(backend, cache):
    case = Case([1, 1], [9, 37], "BSH", cache=cache)
    names = {"scale": "scale_value", "actual_seq_lengths": None, "actual_seq_lengths_kv": "actual_seq_lengths"}
    arguments = renamed(case.arguments, **names)
    oracle.assert_attention(backend.call(npu.npu_incre_flash_attention, **arguments), case.expected())
    with pytest.raises(ValueError, match="query must have one token"):
        backend.call(npu.npu_incre_flash_attention, **arguments | {"query": arguments["query"].repeat(1, 2, 1)})


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("count", [1, 2, 16])
def test_update_takes_either_infinity_for_no_keys(backend, count, dtype):
    lses, outs = torch.randn(count, 6) * 3, randn(count, 6, 32, dtype=dtype)
    lses[0, 0], lses[-1, 1], lses[:, 2] = math.inf, -math.inf, math.inf
    empty = lses.isinf()
    scores, values = lses.double().masked_fill(empty, -math.inf), outs.double().masked_fill(empty[..., None], 0)
    outs[empty] = math.nan
    out, lse = backend.call(npu.npu_attention_update, list(lses), list(outs), 1)
    oracle.assert_rounded(out, (scores.softmax(0).nan_to_num()[..., None] * values).sum(0))
    oracle.assert_rounded(lse, scores.logsumexp(0))
    assert out.dtype == dtype and backend.call(npu.npu_attention_update, list(lses), list(outs), 0)[1] is None
    with pytest.raises(ValueError, match=r"lse\[0\] must have shape"):
        backend.call(npu.npu_attention_update, list(lses[:, :5]), list(outs), 0)
