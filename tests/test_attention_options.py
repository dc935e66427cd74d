"""The options of `paged_prefill` and `paged_decode`, alone and together, against the oracle."""

import math
import random

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F16, F32, never
from tests.cases import attend, attention_case, check_attention, expected_of, randn

BOTH = pytest.mark.parametrize("query_lens", [None, [5, 2, 23]], ids=["decode", "prefill"])
LENGTHS = [75, 0, 19]
SINKS = torch.tensor([-3.0, 0.5, 4.0, -math.inf])
SLOPES = torch.tensor([0.5, 0.0, 2.0**-8, 0.1])


def check(backend, query_lens, **settings):
    """A short batch and, where that is cheap, one whose contexts are split."""
    check_attention(backend, attention_case(LENGTHS, query_lens, padding=2 if query_lens else 0, **settings))
    if not backend.slow:
        check_attention(backend, attention_case([3000, 0, 700], query_lens, **settings))


@BOTH
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"scale": 0.5}, id="scale"),
        pytest.param({"scale": -0.3}, id="negative-scale"),
        pytest.param({"scale": 0.0}, id="zero-scale"),
        pytest.param({"sinks": SINKS}, id="sinks"),
        pytest.param({"sinks": torch.tensor([200.0, -200.0, 0.0, 20.0])}, id="far-sinks"),
        pytest.param({"alibi_slopes": SLOPES}, id="alibi"),
        pytest.param({"softcap": 1.5}, id="softcap"),
        pytest.param({"softcap": 50.0}, id="wide-softcap"),
        pytest.param({"softcap": 0.01, "scale": -40.0}, id="saturated-softcap"),
        pytest.param({"k_scale": 1.7, "v_scale": -0.3}, id="number-scales"),
        pytest.param({"k_scale": torch.tensor(1.7), "v_scale": torch.tensor([0.3])}, id="tensor-scales"),
        pytest.param({"k_scale": torch.tensor([-0.5, 2.0]), "v_scale": torch.tensor([3.0, 0.25])}, id="head-scales"),
        pytest.param({"batch_invariant": True}, id="batch-invariant"),
    ],
)
def test_option(backend, query_lens, options):
    check(backend, query_lens, **options)


@BOTH
@pytest.mark.parametrize("window", [1, 16, 40, 2**40])
def test_window(backend, query_lens, window):
    """Tokens and table entries left of every query's window are NaN and wild."""
    check(backend, query_lens, window=window)


@never("interpreter")
def test_windows_around_tile_edges(backend):
    for window in (2, 63, 64, 65, 129, 1000):
        check_attention(backend, attention_case([window, window + 1, 1300, 4097], window=window))
        check_attention(backend, attention_case([400, 1300, 4097], [400, 130, 2], window=window))


@pytest.mark.parametrize("window", [1, 16, 40, 2**40])
def test_window_without_causality(backend, window):
    """With more queries than keys, the first lie before key 0, and the window decides which of them see it."""
    check(backend, [5, 2, 23], window=window, causal=False)
    check_attention(backend, attention_case([3, 0, 20], [50, 2, 21], window=window, causal=False))


@never("interpreter")
def test_two_sided_windows_around_tile_edges(backend):
    for window in (2, 64, 65, 129, 1000):
        check_attention(backend, attention_case([400, 1300, 4097], [400, 1400, 2], window=window, causal=False))


def test_alibi_without_causality_is_symmetric(backend):
    check(backend, [5, 2, 23], alibi_slopes=SLOPES, causal=False)


@BOTH
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_all_options_together(backend, query_lens, dtype):
    """The result depends on the order: scales, soft cap, ALiBi, bias, mask."""
    rows = sum(query_lens) if query_lens else 3
    options = {"scale": 0.4, "softcap": 2.0, "sinks": SINKS, "alibi_slopes": SLOPES, "v_scale": 1.5}
    options.update(k_scale=torch.tensor([0.5, 2.0]), kv_layout="HND", dtype=dtype)
    check_attention(backend, attention_case(LENGTHS, query_lens, window=30, bias=torch.randn(rows, 4, 75), **options))
    if not backend.slow:
        bias = torch.randn(rows, 4, 3003)
        check_attention(backend, attention_case([3000, 0, 700], query_lens, window=2000, bias=bias, **options))


@pytest.mark.parametrize("query_lens", [None, [2]], ids=["decode", "prefill"])
def test_split_context_with_options(backend, query_lens):
    options = {"window": 700, "sinks": SINKS[1:3], "alibi_slopes": SLOPES[1:3], "softcap": 5.0, "v_scale": 2.0}
    check_attention(backend, attention_case([900], query_lens, heads=2, kv_heads=1, **options))


@BOTH
@pytest.mark.parametrize(("heads", "bias_dtype"), [(4, F16), (1, F32), (1, BF16)])
def test_bias(backend, query_lens, heads, bias_dtype):
    """Its columns past a sequence's length, and its padding rows, are NaN."""
    dtype = F16 if bias_dtype == F32 else bias_dtype
    case = attention_case(LENGTHS, query_lens, dtype=dtype, padding=2 if query_lens else 0)
    bias = randn(len(case["query"]), heads, 83, dtype=bias_dtype)
    bias.masked_fill_(torch.rand(bias.shape) < 0.3, -math.inf)
    row_lengths = torch.tensor([*LENGTHS, 0]).repeat_interleave(
        torch.tensor([*query_lens, 2] if query_lens else [1, 1, 1, 0])
    )
    bias.masked_fill_(torch.arange(83) >= row_lengths[:, None, None], math.nan)
    check_attention(backend, case | {"bias": bias})


def test_bias_broadcast_over_rows(backend):
    check_attention(backend, attention_case([40, 9], [6, 9], bias=torch.randn(1, 4, 40).expand(15, -1, -1)))


@pytest.mark.parametrize("sinks", [None, SINKS[:2]], ids=["no-sinks", "sinks"])
def test_bias_hides_whole_rows_and_tiles(backend, sinks):
    length = 600 if backend.slow else 4000
    bias = torch.zeros(4, 2, length)
    bias[0], bias[1, :, :-20], bias[2, :, 10:], bias[3, 1] = -math.inf, -math.inf, -math.inf, -math.inf
    check_attention(backend, attention_case([length], [4], heads=2, kv_heads=1, bias=bias, sinks=sinks))


@pytest.mark.parametrize("bias_dtype", [F32, F16, BF16])
def test_bias_of_the_lowest_finite_value(backend, bias_dtype):
    """That is how many models write a mask. Each row shows some keys, after or before whole hidden tiles."""
    length = 600 if backend.slow else 3000
    bias = torch.full((3, 1, length), torch.finfo(bias_dtype).min, dtype=bias_dtype)
    bias[0, :, -9:], bias[1, :, :5], bias[2, :, ::7] = 0, 0, 0
    dtype = F16 if bias_dtype == F32 else bias_dtype
    check_attention(backend, attention_case([length], [3], heads=2, kv_heads=1, bias=bias, dtype=dtype))


def test_row_of_only_the_lowest_finite_bias_is_the_mean(backend):
    """The bias is finite, so no key is hidden, and it swallows every score."""
    case = attention_case([20], bias=torch.full((1, 1, 20), torch.finfo(F32).min))
    out, lse = attend(backend, case)
    oracle.assert_attention(out, expected_of(case | {"bias": None, "scale": 0.0}))
    assert (lse < -1e38).all()


def test_tree_mask_equals_decoding_each_path(backend):
    parents, prefix = [-1, 0, 0, 1, 2, 2, 5], 30
    paths = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else range(prefix)), prefix + node])
    case = attention_case([prefix + 7], [7], page=1, bias=torch.full((7, 1, prefix + 7), -math.inf))
    path_tables = torch.full((7, prefix + 7), -1)
    for node, path in enumerate(paths):
        case["bias"][node, 0, path] = 0
        path_tables[node, : len(path)] = case["block_table"][0, path]
    lengths = torch.tensor([len(path) for path in paths])
    expected = oracle.paged_decode(case["query"], case["key_cache"], case["value_cache"], path_tables, lengths)
    oracle.assert_attention(attend(backend, case), expected)


def test_changed_numbers_take_effect(backend):
    """Calls that differ only in an option's value must not share a plan."""
    case = attention_case([40])
    for step in (1, 2):
        numbers = {"scale": 0.1 * step, "window": 9 * step, "softcap": 0.7 * step, "v_scale": float(step)}
        check_attention(backend, case | numbers)


@never("interpreter")
@pytest.mark.parametrize("seed", range(10))
def test_random_combination(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, prefill = rng.choice([1, 2, 3]), seed % 2
    heads = kv_heads * rng.choice([1, 2, 5, 8, 20])
    choices = {"window": rng.randint(1, 300), "softcap": 10.0, "sinks": torch.randn(heads), "kv_layout": "HND"}
    choices.update(alibi_slopes=torch.rand(heads) / 8, k_scale=torch.rand(kv_heads), batch_invariant=True)
    settings = {name: value for name, value in choices.items() if rng.random() < 0.4}
    if prefill:
        settings["causal"] = rng.random() < 0.6
    settings.update(heads=heads, kv_heads=kv_heads, d=rng.choice([16, 40, 64, 96]), dv=rng.choice([None, 24, 128]))
    settings.update(page=rng.choice([1, 3, 16, 64, 100]), dtype=rng.choice([F32, F16, BF16]))
    for _ in range(4):
        lengths = [rng.randrange(rng.choice([3, 100, 1500])) for _ in range(rng.randint(1, 6))]
        query_lens = [rng.randrange(rng.choice([2, 6, 90])) for _ in lengths] if prefill else None
        check_attention(backend, attention_case(lengths, query_lens, **settings))
