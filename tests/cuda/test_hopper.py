"""The cases that only the structure of the Hopper kernels makes hard."""

import random

import pytest
import torch

import npu_paged_ops
from npu_paged_ops.testing import SupportedDevices
from tests import oracle
from tests.backend import BF16, F8, F16, Mirror, only
from tests.cases import (
    attend,
    attention_case,
    check_attention,
    expected_of,
    operator_of,
    randn,
    sparse_case,
    varlen_case,
    wide_mla_case,
)
from tests.npu import test_fused
from tests.npu.common import Case, causal
from tests.test_invariance import assert_same_rows
from tests.test_masks import chunks, random_tree

pytestmark = [only("cuda"), pytest.mark.usefixtures("served_by_hopper")]

SIZES = pytest.mark.parametrize(("d", "dtype"), [(64, F16), (128, BF16), (256, BF16)])


def with_needles(case, rise):
    """One key in 300 outscores the others by `rise`, for the first query head. It may differ by token."""
    query, keys = (case["query"], case["key_cache"]) if "query" in case else (case["q_rope"], case["rope_cache"])
    keys[..., -1] = 16 * (torch.rand(keys.shape[:-1]) < 1 / 300)
    query[:, 0, -1] = rise / 16 / case.get("scale", query.shape[2] ** -0.5)
    return case


@SIZES
@pytest.mark.parametrize("page", [8, 48, 256])
def test_ragged_batches_with_prefixes(backend, d, dtype, page):
    shape = {"heads": 14, "kv_heads": 2, "d": d, "dtype": dtype, "page": page}
    check_attention(
        backend, attention_case([700, 129, 0, 5, 1500, 128, 64], [700, 1, 3, 9, 90, 128, 0], padding=70, **shape)
    )
    check_attention(backend, attention_case([9000], [4], **shape))
    check_attention(backend, attention_case([9000, 300, 4100, 1], [3, 300, 40, 1], padding=1, **shape))


@SIZES
@pytest.mark.parametrize("page", [16, 128])
def test_windows_begin_and_end_anywhere_in_a_page(backend, d, dtype, page):
    options = {"sinks": torch.randn(6), "v_scale": torch.tensor([0.5, 2.0]), "kv_layout": "HND", "softcap": 30.0}
    shape = {"heads": 6, "d": d, "dtype": dtype, "page": page, "index_dtype": torch.int64, **options}
    for window in (1, 5, 128, 300, 3000):
        lengths = [1000, 37, 128, 261, 5003, 2]
        check_attention(backend, attention_case(lengths, [400, 2, 1, 3, 2, 5], window=window, padding=2, **shape))


def check_ragged_and_split(backend, build=attention_case, **settings):
    check_attention(backend, build([700, 129, 0, 5, 1500], [700, 1, 3, 9, 90], padding=3, **settings))
    check_attention(backend, build([9001, 40], [9, 2], **settings))


@pytest.mark.parametrize(
    ("d", "dv", "dtype"),
    [
        (8, 40, F16),
        (128, 64, BF16),
        (96, 96, BF16),
        (88, 72, F16),
        (72, 88, BF16),
        (80, 128, BF16),
        (192, 128, BF16),
        (128, 200, F16),
        (512, 512, BF16),
        (440, 576, F16),
    ],
)
def test_any_head_size(backend, d, dv, dtype):
    check_ragged_and_split(backend, d=d, dv=dv, dtype=dtype)


@pytest.mark.parametrize(
    ("page", "settings"),
    [
        (1, {"d": 128, "dtype": BF16}),
        (3, {"d": 40, "window": 300, "kv_layout": "HND"}),
        (4, {"d": 192, "dv": 512, "dtype": BF16, "index_dtype": torch.int64}),
        (1, {"d": 96, "dtype": BF16, "cache_dtype": F8}),
    ],
)
def test_pages_too_small_for_a_box(backend, page, settings):
    check_ragged_and_split(backend, page=page, **settings)


@pytest.mark.parametrize(("d", "dtype", "window"), [(128, BF16, None), (128, F16, 300), (112, BF16, None)])
def test_float8_with_queries_in_registers(backend, d, dtype, window):
    check_ragged_and_split(backend, d=d, dtype=dtype, cache_dtype=F8, window=window)


@pytest.mark.parametrize(
    ("d", "dv", "settings"),
    [
        (80, 80, {"dtype": BF16, "window": 300}),
        (96, 80, {"page": 8, "kv_layout": "HND"}),
        (64, 64, {"dtype": BF16, "page": 64}),
        (48, 96, {}),
        (192, 128, {"dtype": BF16}),
        (128, 176, {"window": 300}),
    ],
)
def test_float8_heads_that_are_no_multiple_of_128(backend, d, dv, settings):
    check_ragged_and_split(backend, d=d, dv=dv, cache_dtype=F8, **settings)


def test_float8_heads_with_a_tail(backend):
    settings = {"d": 80, "dv": 88, "dtype": BF16, "cache_dtype": F8}
    check_ragged_and_split(backend, **settings)
    check_attention(backend, attention_case([17000], [2], batch_invariant=True, **settings))


@pytest.mark.parametrize(("d", "dv", "dtype", "window"), [(72, 72, BF16, 200), (64, 64, F16, None)])
def test_unpaged_keys(backend, d, dv, dtype, window):
    check_ragged_and_split(backend, varlen_case, d=d, dv=dv, dtype=dtype, window=window, causal=False)
    case = varlen_case([300, 77], [5, 77], d=d, dv=dv, dtype=dtype, window=window, causal=False)
    for shared in (lambda x: x[:, :1]), (lambda x: x[:1]):
        check_attention(backend, case | {name: shared(case[name]).expand_as(case[name]) for name in ("key", "value")})


@pytest.mark.parametrize("shared", [False, True])
def test_unpaged_rope_parts(backend, shared):
    case = Case([700, 1, 0, 90, 3], [700, 129, 5, 1500, 9000], kv_heads=4, d=128, rope=64, dtype=BF16)
    if shared:
        for k in case.k:
            k[:, 1:, 128:] = k[:, :1, 128:]
        case.arguments["key_rope"] = case.arguments["key_rope"][:, :1].expand(-1, 4, -1)
    test_fused.check(backend, case, causal, **test_fused.CAUSAL)


@pytest.mark.parametrize("settings", [{"d": 128, "dtype": BF16}, {"d": 256, "window": 17000}], ids=["128", "256"])
def test_float8_contexts_of_several_legs(backend, settings):
    """Invariant calls are never split, so all of a tile's legs fall to one program."""
    case = attention_case([50000, 16384, 16390], [5, 3, 70], cache_dtype=F8, batch_invariant=True, **settings)
    whole = check_attention(backend, case)
    case["cu_seqlens_q"][3], case["context_lens"][2] = 18, 16330
    assert_same_rows([x[:18] for x in attend(backend, case)], whole, slice(18))


@pytest.mark.parametrize(
    "options", [{}, {"softcap": 20.0, "alibi_slopes": torch.rand(8) / 8}], ids=["plain", "options"]
)
def test_a_tensor_scale_of_any_sign(backend, options):
    k_scale = torch.tensor([-0.7, 0.0, 2.0, -1e-38])
    check_ragged_and_split(backend, heads=8, kv_heads=4, d=128, dtype=BF16, k_scale=k_scale, **options)


@pytest.mark.parametrize(("d", "dtype"), [(64, F16), (128, BF16)])
def test_a_bias_that_hides_as_transformers_does(backend, d, dtype):
    """With the dtype's lowest value."""
    bias = randn(350, 1, 900, dtype=dtype).masked_fill(torch.rand(350, 1, 900) < 0.3, torch.finfo(dtype).min)
    bias[7, :, 200:] = bias[8, :, : 900 if dtype == BF16 else 500] = torch.finfo(dtype).min
    bias[9] = -torch.inf
    check_attention(backend, attention_case([900, 333], [300, 50], d=d, dtype=dtype, bias=bias))


@pytest.mark.parametrize(("d", "dtype"), [(64, F16), (128, BF16)])
def test_masks_over_many_tiles(backend, d, dtype):
    case = attention_case([3000, 1000, 200, 129], [700, 100, 128, 3], heads=6, d=d, dtype=dtype)
    positions = torch.cat(
        [torch.arange(2300, 3000), torch.arange(900, 1000), torch.arange(72, 200), torch.arange(126, 129)]
    )
    tree = torch.cat([torch.zeros(700, 128).bool(), *(random_tree(count, 128) for count in (100, 128, 3))])
    for size in (50, 950):
        check_attention(backend, case | {"key_ranges": chunks(positions, size), "tree_mask": tree})


@SIZES
def test_not_causal_and_split(backend, d, dtype):
    check_attention(backend, attention_case([6001, 3, 0], [5, 70, 2], d=d, dtype=dtype, causal=False))


@SIZES
def test_a_window_on_both_sides(backend, d, dtype):
    for window in (1, 5, 128, 300, 3000):
        for lengths, query_lens in ([1000, 37, 0, 261, 2], [900, 2, 1, 700, 5]), ([9000], [40]):
            check_attention(backend, attention_case(lengths, query_lens, d=d, dtype=dtype, window=window, causal=False))


@pytest.mark.parametrize("batch", [31, 32, 127, 128, 300])
def test_the_work_list_at_its_group_sizes(backend, batch):
    generator = random.Random(batch)
    lengths = [generator.choice([0, 1, 200, 700]) for _ in range(batch - 2)] + [20000, 9000]
    generator.shuffle(lengths)
    query_lens = [generator.choice([0, 1, 1, 3, 40]) for _ in lengths]
    check_attention(backend, attention_case(lengths, query_lens, heads=4, kv_heads=1, d=64, padding=3))


@pytest.mark.parametrize("decodes", [40, 200])
def test_prompts_among_many_decodes(backend, decodes):
    lengths, query_lens = [1500] * decodes + [900, 1300], [1] * decodes + [900, 500]
    check_attention(backend, attention_case(lengths[::-1], query_lens[::-1], heads=16, kv_heads=4, d=128, padding=5))


@pytest.mark.parametrize(("batch", "window"), [(9, 640), (7, 1024), (6, 1280)])
def test_a_window_that_spans_one_block_more_than_its_length(backend, batch, window):
    """Split block by block, such tiles make the most items that the work list must hold."""
    check_attention(backend, attention_case([2049] * batch, [3] * batch, d=128, window=window, padding=5))


@pytest.mark.parametrize("window", [None, 700])
def test_random_batches(backend, window):
    generator = random.Random(0)
    for _ in range(25):
        batch, longest = generator.choice([1, 3, 9, 20]), generator.choice([600, 2100, 6000])
        lengths = [generator.choice([longest, generator.randrange(longest)]) for _ in range(batch)]
        query_lens = [generator.choice([0, 1, 3, 3, 70]) for _ in lengths]
        check_attention(backend, attention_case(lengths, query_lens, d=128, window=window, padding=batch % 4))


def test_more_sequences_want_a_split_than_can_have_one(backend):
    check_attention(backend, attention_case([4000] * 140, [1] * 140, heads=4, kv_heads=1, d=64))


@SIZES
def test_scores_that_keep_growing_or_falling(backend, d, dtype):
    """The accumulator is rescaled only when the maximum has grown enough."""
    case = attention_case([2000], [150], d=d, dtype=dtype)
    check_attention(backend, case | {"scale": 20 * d**-0.5})


@pytest.mark.parametrize(
    ("d", "dtype", "window"),
    [(64, BF16, None), (64, F16, None), (128, BF16, None), (128, BF16, 700), (256, BF16, None)],
)
def test_old_keys_that_outscore_the_newest(backend, d, dtype, window):
    """Weights are at first taken relative to the newest keys. They grow large, then too large, then infinite."""
    shape = {"heads": 14, "d": d, "dtype": dtype, "page": 48, "window": window}
    for rise in (20, 30, 42, 52, 70, 300):
        for lengths, query_lens in ([1500, 129, 0, 1029], [300, 1, 2, 260]), ([9000], [4]), ([400] * 400, [1] * 400):
            check_attention(backend, with_needles(attention_case(lengths, query_lens, **shape), rise))


@pytest.mark.parametrize(("heads", "cache_dtype"), [(128, None), (128, F8), (16, F8)])
def test_old_keys_that_outscore_the_newest_in_mla(backend, heads, cache_dtype):
    for rise in (3, 30, 70, 300):
        for lengths, query_lens in ([700, 65, 5003], None), ([700, 65, 5003], [2, 9, 3]), ([130] * 300, None):
            case = wide_mla_case(lengths, query_lens, heads=heads, page=64, cache_dtype=cache_dtype)
            check_attention(backend, with_needles(case, rise))


@pytest.mark.parametrize("softcap", [5.0, 100.0])
def test_soft_cap_without_an_lse(backend, softcap):
    """It takes the hardware's tanh, whose error is largest where a score is about the cap."""
    for scale in (0.1, 1.0, 5.0):
        case = attention_case([2, 5, 700], [2, 5, 200], d=128, dtype=BF16, softcap=softcap, scale=scale)
        oracle.assert_attention(backend.paged_prefill(**case), expected_of(case))


@pytest.mark.parametrize(("heads", "page"), [(40, 8), (128, 64), (7, 16), (20, 64)])
def test_mla(backend, heads, page):
    shape = {"heads": heads, "page": page}
    check_attention(backend, wide_mla_case([1, 64, 0, 65, 700, 5003], **shape))
    check_attention(backend, wide_mla_case([random.Random(i).randrange(300) for i in range(150)], **shape))
    check_attention(backend, wide_mla_case([1, 64, 0, 65, 700, 5003], [2, 2, 1, 0, 9, 3], padding=2, **shape))


@pytest.mark.cuda
@SupportedDevices(["CUDA"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: attention_case([3000, 1001, 9000] * 4, [700, 1001, 3] * 4, heads=16, kv_heads=4, d=128, dtype=BF16),
        lambda: attention_case([3000, 1001, 9000] * 4, [700, 1001, 3] * 4, heads=16, kv_heads=4, d=64),
        lambda: wide_mla_case([3000, 1001, 9000] * 16, heads=128, page=64),
        lambda: with_needles(attention_case([900] * 60, [90] * 60, heads=16, kv_heads=4, d=128, dtype=BF16), 70),
        lambda: with_needles(
            attention_case([900] * 60, [90] * 60, heads=16, kv_heads=4, d=128, dtype=BF16),
            torch.where(torch.arange(5400) % 1500 < 90, 70, 35),
        ),
        lambda: attention_case([3000, 1001, 9000] * 4, [700, 1001, 3] * 4, d=128, dtype=BF16, cache_dtype=F8),
        lambda: attention_case([3000, 1001, 9000] * 4, [700, 1001, 3] * 4, d=128, dtype=BF16, page=1),
        lambda: sparse_case([3000, 1001, 9000] * 50, top_k=700, latent=512, rope=64, heads=128, dtype=BF16),
        lambda: wide_mla_case([3000, 1001, 9000] * 16, heads=128, cache_dtype=F8),
        lambda: sparse_case([3000, 1001, 9000] * 100, top_k=700, latent=512, rope=64, heads=32, dtype=BF16),
        lambda: wide_mla_case([3000, 1001, 9000] * 16, heads=16, cache_dtype=F8),
        lambda: wide_mla_case([3000, 1001, 9000] * 16, heads=16, page=64),
        lambda: varlen_case([700, 64, 1001] * 8, [700, 64, 1001] * 8, d=72, dtype=BF16, causal=False),
    ],
    ids=[
        "prefill-128",
        "prefill-64",
        "mla",
        "old-keys-lead",
        "by-more-or-less",
        "float8",
        "pages-of-1",
        "sparse",
        "mla-8",
        "sparse-few-heads",
        "mla-8-few-heads",
        "mla-few-heads",
        "encoder",
    ],
)
def test_a_long_run_keeps_its_bits(build):
    """Which program takes which tile changes from run to run, so a slot that was freed too early would show."""
    case = Mirror("cuda")(build())
    run = getattr(npu_paged_ops, operator_of(case))
    first = run(**case)
    assert first.isfinite().all()
    differences = sum((oracle.bits(run(**case)) != oracle.bits(first)).sum() for _ in range(1000))
    assert differences == 0
