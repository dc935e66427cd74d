"""Shapes that reach each way in which attention is tiled on an NPU."""

import math

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F16, F32
from tests.cases import attend, attention_case, check_attention, mla_case, sparse_case

pytestmark = pytest.mark.ascend

WIDE = {"width": 2048}  # a table that leaves each core a share, even with KV heads taken together


@pytest.mark.parametrize("query_lens", [None, [1, 40, 1, 0, 1]])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "d", "dv", "dtype"),
    [(8, 2, 128, 128, BF16), (4, 4, 64, 64, F16), (15, 3, 32, 80, F16), (12, 6, 64, 16, F32), (16, 2, 96, 128, BF16)],
)
def test_kv_heads_that_share_a_tile(npu, heads, kv_heads, d, dv, dtype, query_lens):
    shape = {"heads": heads, "kv_heads": kv_heads, "d": d, "dv": dv, "dtype": dtype}
    check_attention(npu, attention_case([1700, 45, 1, 0, 530], query_lens, **shape, **WIDE))


def test_they_keep_their_own_options(npu):
    options = {"sinks": torch.randn(8), "alibi_slopes": torch.rand(8) / 50, "bias": torch.randn(2, 8, 900)}
    check_attention(npu, attention_case([900, 77], heads=8, kv_heads=4, window=700, **options, **WIDE))
    for name in ("k_scale", "v_scale"):
        check_attention(npu, attention_case([900, 77], heads=8, kv_heads=4, **{name: torch.rand(4) + 0.5}, **WIDE))


def test_one_kv_heads_nans_do_not_reach_its_neighbour(npu):
    case = attention_case([700, 30], **WIDE)
    clean = attend(npu, case)[0]
    case["key_cache"][:, :, 0] = case["value_cache"][:, :, 0] = case["query"][:, :2] = math.nan
    oracle.assert_same_bits(attend(npu, case)[0][:, 2:], clean[:, 2:], "the second KV head's result")


def test_sharing_a_tile_changes_no_bit(npu):
    case = attention_case([600] + [3] * 99, heads=8, kv_heads=4, batch_invariant=True)
    alone = case | {name: case[name][:1] for name in ("query", "block_table", "context_lens")}
    oracle.assert_same_bits(attend(npu, case)[0][:1], attend(npu, alone)[0], "the first sequence's result")


@pytest.mark.parametrize(
    ("heads", "latent", "rope", "dtype", "query_lens"),
    [
        (128, 512, 64, BF16, None), (128, 512, 64, F16, [2, 1, 0, 3]), (100, 500, 50, F16, None),
        (65, 512, 64, BF16, None), (64, 512, 64, BF16, [2, 1, 0, 3]), (21, 512, 64, F16, [6, 1, 0, 5]),
        (1, 330, 6, BF16, None), (128, 256, 32, BF16, None), (128, 512, 64, F32, None),
    ],
)  # fmt: skip
def test_a_latent_that_is_held_or_loaded_twice(npu, heads, latent, rope, dtype, query_lens):
    shape = {"heads": heads, "latent": latent, "rope": rope, "dtype": dtype, "page": 24}
    check_attention(npu, mla_case([1200, 70, 0, 513], query_lens, **shape))
    check_attention(npu, mla_case([1200, 70, 0, 513], query_lens, **shape, batch_invariant=True))


@pytest.mark.parametrize(("heads", "dtype", "rope"), [(16, F16, 64), (128, BF16, 64), (130, BF16, 0), (8, F32, 64)])
def test_listed_keys_in_runs_with_gaps_and_cut_between_cores(npu, heads, dtype, rope):
    """Sorted lists have runs that cross pages. The second's keys all fall to a few of the cores that share it."""
    case = sparse_case([2000, 900, 40], heads=heads, latent=512, rope=rope, dtype=dtype, page=24, top_k=1500)
    case["indices"][0] = torch.randperm(2000)[:1500].sort().values
    case["indices"][1] = torch.arange(1500) - 1000
    check_attention(npu, case | {"sinks": torch.randn(heads)})


@pytest.mark.parametrize("batch", [15, 16, 17, 33, 200])
def test_cores_find_their_stretch_from_bookmarks(npu, batch):
    query_lens = [(0, 1, 1, 20, 1, 0, 0)[i % 7] for i in range(batch)]
    check_attention(npu, attention_case([20 + i * 37 % 300 for i in range(batch)], query_lens, padding=2))
