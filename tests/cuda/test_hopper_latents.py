"""The Hopper MLA kernels on listed keys, small pages and float8."""

import math

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F8, F16, only
from tests.cases import attend, check_attention, expected_of, ints, mla_case, offsets, sparse_case

pytestmark = [only("cuda"), pytest.mark.usefixtures("served_by_hopper")]

WIDE = {"latent": 512, "rope": 64, "dtype": BF16, "heads": 40}
BATCHES = ([1, 64, 0, 65, 700], None), ([1, 64, 0, 300], [2, 3, 1, 2]), ([1500], None)


each_kernel = pytest.mark.parametrize("heads", [40, 20, 5])


def listed(lengths, query_lens, **settings):
    return sparse_case(lengths, query_lens, top_k=200 if len(lengths) > 1 else 1100, **settings)


def cases(build, **settings):
    for lengths, query_lens in BATCHES:
        yield build(lengths, query_lens, padding=2 if query_lens else 0, **WIDE | settings)


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (listed, {"heads": 128, "page": 64}),
        (listed, {"rope": 0, "dtype": F16, "index_dtype": torch.int64, "sinks": torch.randn(40)}),
        (listed, {"heads": 16, "page": 64}),
        (listed, {"heads": 32, "rope": 0, "dtype": F16, "index_dtype": torch.int64, "sinks": torch.randn(32)}),
        (mla_case, {"page": 3}),
        (mla_case, {"page": 1, "heads": 16}),
    ],
)
def test_16_bits(backend, build, settings):
    for case in cases(build, **settings):
        check_attention(backend, case)


@each_kernel
@pytest.mark.parametrize("build", [mla_case, listed])
def test_a_scale_for_each_group(backend, build, heads):
    for case in cases(build, heads=heads):
        latent, scales = case["latent_cache"].to(F8), torch.randint(-3, 2, (*case["latent_cache"].shape[:3], 4)).exp2()
        scales[case["latent_cache"][..., 0].isnan()] = math.nan
        expected = expected_of(case | {"latent_cache": latent.double() * scales.repeat_interleave(128, 3)})
        oracle.assert_attention(attend(backend, case | {"latent_cache": latent, "scale_cache": scales}), expected)


@each_kernel
@pytest.mark.parametrize(
    ("build", "dtype", "k_scale"),
    [(mla_case, BF16, torch.tensor(-0.3)), (mla_case, BF16, torch.tensor(0.0)), (listed, F16, 0.3)],
)
def test_one_scale(backend, build, dtype, k_scale, heads):
    for case in cases(build, dtype=dtype, heads=heads):
        narrow = {name: case[name].to(F8) for name in ("latent_cache", "rope_cache")}
        expected = expected_of(case | {name: x.double() * k_scale for name, x in narrow.items()})
        oracle.assert_attention(attend(backend, case | narrow | {"k_scale": k_scale}), expected)


@pytest.mark.parametrize(
    ("build", "settings"), [(mla_case, {"page": 3}), (mla_case, {"page": 8, "heads": 16}), (listed, {"rope": 0})]
)
def test_float8_on_small_pages_or_without_a_rope_part(backend, build, settings):
    for case in cases(build, cache_dtype=F8, **settings):
        check_attention(backend, case)


@pytest.mark.parametrize(("heads", "page"), [(16, 16), (5, 3)])
def test_float8_steps_of_few_heads_and_any_count_of_queries(backend, heads, page):
    """The batches' sizes choose between tiles of 32 rows and of 64. A sequence may fill several of either."""
    for query_lens in [2, 2, 2, 2], [7, 0, 0, 1], [0, 0, 0, 19], [2, 40, 1, 3]:
        shape = WIDE | {"heads": heads, "page": page, "cache_dtype": F8}
        check_attention(backend, mla_case([1500, 64, 2, 131], query_lens, **shape))


@each_kernel
def test_float8_beside_queries_of_any_size(backend, heads):
    """They become float16. No head may lose by another's size, nor by its NaN."""
    case = mla_case([700, 65], **WIDE | {"heads": heads, "cache_dtype": F8})
    for name in ("q_nope", "q_rope"):
        case[name][:, 0] *= 2.0**40
        case[name][:, 1] *= 2.0**-40
        case[name][:, 2] = 0
    expected = expected_of(case)
    case["q_nope"][:, -1, 7] = math.nan
    out, lse = attend(backend, case)
    assert out[:, -1].isnan().all()
    oracle.assert_attention((out[:, :-1], lse[:, :-1]), oracle.Attention(*(x[:, :-1] for x in expected)))


@each_kernel
def test_lists_that_are_mostly_skipped(backend, heads):
    indices = torch.full((4, 1100), -1)
    indices[0, -1], indices[1, 0], indices[2, 600] = 3, 4, 5
    indices[3, :6] = ints([2**32 + 1, 1 - 2**32, 2**63 - 1, -(2**63), 20, 19], torch.int64)
    check_attention(backend, mla_case([20] * 4, **WIDE | {"heads": heads}) | {"indices": indices})


@each_kernel
def test_many_sequences_and_empty_lists(backend, heads):
    shape = WIDE | {"heads": heads}
    check_attention(backend, sparse_case([9] * 70, [b % 9 == 0 for b in range(69)] + [2], padding=1, **shape))
    check_attention(backend, sparse_case([9, 0], top_k=0, **shape))


def test_a_dense_call_leaves_no_kernel_that_a_sparse_one_mistakes_for_its_own(backend):
    """Their joins get numbers of the same types, under other names."""
    check_attention(backend, mla_case([1500], **WIDE))
    check_attention(backend, listed([1500], None, **WIDE))


@pytest.mark.parametrize("heads", [4, 33])
@pytest.mark.parametrize("sparse", [False, True])
def test_float8_contexts_of_several_legs(backend, sparse, heads):
    """So many queries are not split. The largest scores are in the keys that are visited last."""
    case = mla_case([33000], **WIDE | {"heads": heads, "cache_dtype": F8})
    rope = case["rope_cache"].float()
    rope[case["block_table"][0, 100:200]] *= 12
    case["rope_cache"] = rope.to(F8)
    expected = expected_of(case)
    if sparse:
        case["indices"] = torch.arange(33000).int()[None]
    rows = case.keys() & {"q_nope", "q_rope", "block_table", "context_lens", "indices"}
    out, lse = attend(backend, case | {name: case[name].repeat_interleave(528, 0) for name in rows})
    for row in (0, 527):
        oracle.assert_attention((out[row, None], lse[row, None]), expected)


def test_float8_speculative_steps_of_several_legs(backend):
    case = mla_case([33000], [2], **WIDE | {"heads": 16, "cache_dtype": F8})
    many = {name: torch.cat([case[name]] * 528) for name in ("q_nope", "q_rope", "block_table", "context_lens")}
    out, lse = attend(backend, case | many | {"cu_seqlens_q": offsets([2] * 528, torch.int32)})
    for rows in slice(0, 2), slice(1054, None):
        oracle.assert_attention((out[rows], lse[rows]), expected_of(case))
