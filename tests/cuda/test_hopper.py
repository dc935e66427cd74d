"""The cases that only the structure of the Hopper kernels makes hard."""

import random

import pytest
import torch

import npu_paged_ops
from npu_paged_ops.testing import SupportedDevices
from tests import oracle
from tests.backend import BF16, F16, Mirror, only
from tests.cases import attention_case, check_attention, expected_of, mla_case, operator_of

pytestmark = only("cuda")

SIZES = pytest.mark.parametrize(("d", "dtype"), [(64, F16), (128, BF16), (256, BF16)])


@pytest.fixture(autouse=True)
def _served_by_hopper(launched, expects_hopper):
    yield
    if expects_hopper:
        assert launched & {"prefill", "mla"} and launched <= {"list_work", "prefill", "mla", "join_work"}


def wide_mla_case(*args, **settings):
    return mla_case(*args, **{"latent": 512, "rope": 64, "dtype": BF16, **settings})


def with_needles(case, rise):
    """One key in 300 outscores the others by `rise`, for the first query head."""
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


@pytest.mark.parametrize(("d", "dv", "dtype"), [(128, 64, BF16), (128, 256, F16)])
def test_keys_and_values_of_different_widths(backend, monkeypatch, d, dv, dtype):
    """The kernels take them, though no call is sent there until its settings are tuned."""
    monkeypatch.setattr("npu_paged_ops.backends.cuda.attention.hopper.HEAD_SIZES", [(d, dv)])
    check_attention(backend, attention_case([700, 129, 0, 9000], [700, 1, 3, 9], d=d, dv=dv, dtype=dtype))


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


def test_old_keys_that_outscore_the_newest_in_mla(backend):
    for rise in (30, 70, 300):
        for lengths, query_lens in ([700, 65, 5003], None), ([700, 65, 5003], [2, 9, 3]), ([130] * 300, None):
            check_attention(backend, with_needles(wide_mla_case(lengths, query_lens, heads=128, page=64), rise))


@pytest.mark.parametrize("softcap", [5.0, 100.0])
def test_soft_cap_without_an_lse(backend, softcap):
    """It takes the hardware's tanh, whose error is largest where a score is about the cap."""
    for scale in (0.1, 1.0, 5.0):
        case = attention_case([2, 5, 700], [2, 5, 200], d=128, dtype=BF16, softcap=softcap, scale=scale)
        oracle.assert_attention(backend.paged_prefill(**case), expected_of(case))


@pytest.mark.parametrize(("heads", "page"), [(40, 8), (128, 64)])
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
    ],
    ids=["prefill-128", "prefill-64", "mla", "old-keys-lead"],
)
def test_a_long_run_keeps_its_bits(build):
    """Which program takes which tile changes from run to run, so a slot that was freed too early would show."""
    case = Mirror("cuda")(build())
    run = getattr(npu_paged_ops, operator_of(case))
    first = run(**case)
    assert first.isfinite().all()
    differences = sum((oracle.bits(run(**case)) != oracle.bits(first)).sum() for _ in range(1000))
    assert differences == 0
