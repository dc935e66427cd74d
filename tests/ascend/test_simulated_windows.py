"""Windows with and without `causal`: what they show, and that the keys they hide cost nothing."""

import math

import npu_sim_counts
import pytest
import torch

from tests import oracle
from tests.backend import BF16, F16, F32
from tests.cases import attend, attention_case, expected_of

pytestmark = pytest.mark.ascend


def check_without_causal(npu, context_lens, query_lens, window, **settings):
    """The oracle gets the window as a bias, and zeros for the hostile cache's freed tokens."""
    case = attention_case(context_lens, query_lens, window=window, causal=False, **settings)
    i = torch.cat([torch.arange(n - count, n) for n, count in zip(context_lens, query_lens, strict=True)])
    shown = (i[:, None, None] - torch.arange(max(context_lens))).abs() < window
    plain = {name: case[name].nan_to_num(0, 0, 0) for name in ("key_cache", "value_cache")}
    plain["block_table"] = case["block_table"].clamp(0, len(case["key_cache"]) - 1)
    plain |= {"window": None, "bias": torch.where(shown, 0.0, -math.inf)}
    oracle.assert_attention(attend(npu, case), expected_of(case | plain))


@pytest.mark.parametrize("window", [1, 2, 8, 63, 64, 65, 129, 513])
def test_both_edges_cross_query_tiles_and_key_tiles(npu, window):
    check_without_causal(npu, [700, 1300, 0, 40], [600, 70, 3, 1], window)


@pytest.mark.parametrize("window", [1, 15, 16, 17, 100, 199, 200, 2**31 - 1, 2**31, 2**40])
def test_a_window_wider_than_the_table_hides_keys_from_queries_before_the_first(npu, window):
    check_without_causal(npu, [16, 5], [200, 9], window, width=1)


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_with_split_kv_and_score_options(npu, dtype, batch_invariant):
    options = {"sinks": torch.randn(4), "alibi_slopes": torch.rand(4) / 100, "softcap": 5.0}
    check_without_causal(npu, [3000], [300], 200, dtype=dtype, batch_invariant=batch_invariant, **options)
    check_without_causal(npu, [3000], [9], 2000, dtype=dtype, batch_invariant=batch_invariant, **options)


@pytest.mark.parametrize("causal", [True, False])
def test_keys_outside_a_tiles_windows_are_not_multiplied(npu, causal):
    queries, window, tile = 1024, 100, 64  # tokens of a query tile, at two heads on a KV head
    with npu_sim_counts.record() as launches:
        attend(npu, attention_case([3000], [queries], d=32, window=window, causal=causal))
    keys = sum(core.multiply_adds for core in launches[0].cores) / (queries * 4 * (32 + 32))
    seen = window if causal else 2 * window - 1
    assert seen <= keys < seen + tile
