"""`paged_prefill` and `paged_decode` against the oracle: shapes, batches and layouts."""

import random

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F16, F32, never, only
from tests.cases import (
    D,
    assert_only_view_changed,
    attend,
    attention_case,
    check_attention,
    expected_of,
    nans,
    spaced,
    strided,
    whole_storage,
)

LARGE = only("reference", "cuda", "ascend")
BOTH = pytest.mark.parametrize("query_lens", [None, [5, 0, 19]], ids=["decode", "prefill"])
LENGTHS = [37, 3, 19]


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_decode(backend, dtype):
    check_attention(backend, attention_case([1, 16, 0, 17, 70], dtype=dtype))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_prefill_of_a_mixed_batch(backend, dtype, causal):
    """Whole, chunked, one-token, without queries, without keys, with more queries than keys; then padding."""
    case = attention_case([70, 90, 33, 20, 0, 3], [70, 9, 1, 0, 2, 7], padding=3, dtype=dtype, causal=causal)
    check_attention(backend, case)


@BOTH
def test_output_is_allocated(backend, query_lens):
    case = attention_case(LENGTHS, query_lens, dv=16)
    out = (backend.paged_prefill if query_lens else backend.paged_decode)(**case)
    assert out.dtype == F16
    oracle.assert_attention(out, expected_of(case))


@BOTH
@pytest.mark.parametrize(
    ("heads", "kv_heads", "d", "dv", "page", "dtype"),
    [
        (1, 1, 8, 8, 1, F16),
        (3, 3, 20, 20, 5, F32),
        (2, 1, 1, 3, 2, F16),
        (6, 2, 80, 80, 48, BF16),
        (2, 2, 192, 128, 64, F16),
        (24, 1, 64, 64, 16, F16),
        (2, 1, 576, 512, 16, F16),
        pytest.param(5, 1, 33, 17, 7, BF16, marks=never("interpreter")),
        pytest.param(4, 2, 256, 256, 32, BF16, marks=never("interpreter")),
        pytest.param(4, 2, 256, 256, 32, F32, marks=LARGE),
        pytest.param(4, 4, 64, 128, 256, F16, marks=LARGE),
        pytest.param(71, 1, 64, 64, 16, BF16, marks=LARGE),
        pytest.param(160, 1, 128, 128, 16, F16, marks=LARGE),
        pytest.param(32, 8, 128, 128, 16, BF16, marks=LARGE),
    ],
)
def test_head_and_page_sizes(backend, query_lens, heads, kv_heads, d, dv, page, dtype):
    shape = {"heads": heads, "kv_heads": kv_heads, "d": d, "dv": dv, "page": page, "dtype": dtype}
    check_attention(backend, attention_case(LENGTHS, query_lens, **shape))
    if not backend.slow:
        check_attention(backend, attention_case([1500, 0, 300], query_lens and [3, 1, 300], **shape))


@BOTH
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.uint32])
def test_index_dtypes(backend, query_lens, index_dtype):
    check_attention(backend, attention_case(LENGTHS, query_lens, index_dtype=index_dtype))


def test_index_dtypes_may_differ(backend):
    case = attention_case(LENGTHS, [5, 0, 19])
    case.update(block_table=case["block_table"].long(), cu_seqlens_q=case["cu_seqlens_q"].to(torch.uint32))
    check_attention(backend, case)


@BOTH
def test_hnd_layout(backend, query_lens):
    check_attention(backend, attention_case(LENGTHS, query_lens, kv_layout="HND"))


@BOTH
def test_every_argument_may_be_a_view(backend, query_lens):
    case = attention_case(LENGTHS, query_lens)
    case.update(sinks=torch.randn(4), alibi_slopes=torch.rand(4), k_scale=torch.rand(2), v_scale=torch.rand(2))
    case.update(bias=torch.randn(len(case["query"]), 4, 37), value_block_table=case["block_table"])
    expected = expected_of(case)
    views = {name: strided(x) if x.dim() > 2 else spaced(x) for name, x in case.items()}
    out = strided(nans(*expected.out.shape))
    before = whole_storage(out).clone()
    oracle.assert_attention(attend(backend, views, out=out), expected)
    assert_only_view_changed(out, before)
    for name, x in case.items():
        oracle.assert_same_bits(views[name], x, name)


@BOTH
def test_value_pages_of_their_own(backend, query_lens):
    """V has another block count, table width and index dtype than K."""
    case = attention_case(LENGTHS, query_lens)
    table, blocks = case["block_table"].long(), len(case["value_cache"])
    case["value_cache"] = torch.cat([nans(3, 16, 2, D), case["value_cache"].flip(0)])
    moved = torch.where((table >= 0) & (table < blocks), blocks + 2 - table, 2**40)
    case["value_block_table"] = torch.cat([moved, torch.full((3, 2), -1)], 1)
    check_attention(backend, case)


def test_sequences_may_share_pages(backend):
    case = attention_case([40, 40], [8, 3])
    case["block_table"][1, :2] = case["block_table"][0, :2]
    check_attention(backend, case)


@pytest.mark.parametrize(
    ("context_lens", "query_lens", "padding"),
    [([], None, 0), ([], [], 0), ([], [], 3), ([0, 0], None, 0), ([0, 0], [2, 1], 0), ([5, 9], [0, 0], 0)],
    ids=["no-batch", "no-batch-prefill", "only-padding", "no-keys", "no-keys-prefill", "no-queries"],
)
def test_nothing_to_attend_to(backend, context_lens, query_lens, padding):
    check_attention(backend, attention_case(context_lens, query_lens, padding=padding))


def test_no_blocks_and_no_table_entries(backend):
    case = attention_case([0, 0], width=0)
    check_attention(backend, case | {"key_cache": nans(0, 16, 2, D), "value_cache": nans(0, 16, 2, D)})


@pytest.mark.parametrize("query_lens", [None, [3, 1, 2]], ids=["decode", "prefill"])
def test_skewed_contexts(backend, query_lens):
    """Kernels divide the long one among cores, and the short ones leave most parts empty."""
    longest = 700 if backend.slow else 20000
    check_attention(backend, attention_case([longest, 0, 5], query_lens, heads=2, kv_heads=1))


@pytest.mark.parametrize("query_lens", [None, [4]], ids=["decode", "prefill"])
def test_short_context_in_a_wide_table(backend, query_lens):
    check_attention(backend, attention_case([21], query_lens, heads=2, kv_heads=1, width=4096))


@LARGE
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_lengths_around_every_tile_edge(backend, dtype):
    edges = [2**k + step for k in range(4, 12) for step in (-1, 0, 1)]
    check_attention(backend, attention_case(edges, dtype=dtype))
    check_attention(backend, attention_case(edges[:18], edges[:18], dtype=dtype))
    check_attention(backend, attention_case(edges[9:], edges[:15], dtype=dtype))
    for length in edges:
        check_attention(backend, attention_case([length], dtype=dtype))


@LARGE
@pytest.mark.parametrize("prefill", [False, True], ids=["decode", "prefill"])
def test_batch_sizes(backend, prefill):
    rng = random.Random(0)
    for batch in (2, 33, 128, 129, 300, 1025, 2100)[: 7 if backend.name == "cuda" else 4]:
        lengths = [rng.choice([0, 1, rng.randrange(80)]) for _ in range(batch)]
        lengths[rng.randrange(batch)] = 5000
        query_lens = [rng.choice([0, 1, 1, 4, 40]) for _ in range(batch)] if prefill else None
        check_attention(backend, attention_case(lengths, query_lens))


@LARGE
@pytest.mark.parametrize(("d", "dtype"), [(128, BF16), (64, F16)])
def test_serving_shapes(backend, d, dtype):
    """A long prompt; a chunk on a long prefix among decodes; speculative drafts."""
    unit = 512 if backend.name == "cuda" else 128
    shape = {"heads": 8, "kv_heads": 2, "d": d, "dtype": dtype}
    check_attention(backend, attention_case([2 * unit + 1], [2 * unit + 1], **shape))
    check_attention(backend, attention_case([900, 4 * unit, 31, 2000], [1, unit - 3, 1, 1], padding=9, **shape))
    check_attention(backend, attention_case([16 * unit, 3 * unit], [4, 4], **shape))
    check_attention(backend, attention_case([unit + 7, 50], [unit - 9, 200], causal=False, **shape))


def test_float32_is_not_rounded_to_tf32(backend):
    """Both products hinge on bits beyond TF32's ten, whatever PyTorch is allowed to do."""
    case = attention_case([20], [20], dtype=F32)
    for name in ("query", "key_cache", "value_cache"):
        case[name] = case[name].half().float() * (1 + 2.0**-12)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        check_attention(backend, case)
    finally:
        torch.set_float32_matmul_precision(before)


@only("reference", "cuda", "ascend")
def test_autocast_changes_nothing(backend):
    case = attention_case(LENGTHS, [5, 0, 19], dtype=F32)
    with torch.autocast(backend.device, dtype=F16):
        result = attend(backend, case)
    assert result[0].dtype == F32
    oracle.assert_attention(result, expected_of(case))
