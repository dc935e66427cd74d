"""float8_e4m3fn caches. Copies of float8 bits are tested with the other dtypes, in test_cache.py."""

import math

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F8, F16, F32, only
from tests.cases import attention_case, check_attention, ints, randn

pytestmark = only("reference", "cuda")

BOTH = pytest.mark.parametrize("query_lens", [None, [5, 2, 70]], ids=["decode", "prefill"])
DTYPES = pytest.mark.parametrize("dtype", [F32, F16, BF16])
FINITE = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8).view(F8)


def store(backend, key, **scale):
    cache = torch.zeros(1, *key.shape, dtype=F8)
    backend.paged_cache_store(key, None, cache, None, torch.arange(len(key)), **scale)
    return cache[0]


@DTYPES
@pytest.mark.parametrize("scale", [None, 0.011, torch.tensor([0.002, 30.0])], ids=["unscaled", "number", "per-head"])
def test_store_rounds_to_nearest(backend, dtype, scale):
    key = randn(40, 2, 64, dtype=dtype)
    expected = oracle.stored(key, torch.zeros(1, *key.shape, dtype=F8), torch.arange(40), scale=scale)
    oracle.assert_rounded(store(backend, key, k_scale=scale), expected[0])


@DTYPES
def test_store_saturates_and_keeps_nan(backend, dtype):
    key = torch.tensor([448, 470, 6e4, math.inf, -500, -math.inf, math.nan, 1e-4]).to(dtype).view(1, 1, 8)
    expected = torch.tensor([448, 448, 448, 448, -448, -448, math.nan, 0]).double().view(1, 1, 8)
    oracle.assert_within(store(backend, key), expected, 0)


@DTYPES
def test_every_finite_value_survives_store_and_attention(backend, dtype):
    cache = store(backend, FINITE.to(dtype).view(1, 1, -1))[None]
    oracle.assert_same_bits(cache.flatten(), FINITE)
    query = torch.zeros(1, 1, len(FINITE), dtype=dtype)
    assert torch.equal(backend.paged_decode(query, cache, cache, ints([[0]]), ints([1])).flatten(), FINITE.to(dtype))


@BOTH
@DTYPES
def test_attention(backend, query_lens, dtype):
    settings = {"heads": 8, "d": 128, "dtype": dtype, "cache_dtype": F8}
    settings.update(k_scale=torch.tensor([0.5, 1.5]), v_scale=torch.tensor([2.0, 0.1]))
    check_attention(backend, attention_case([37, 0, 70], query_lens, **settings))
    check_attention(backend, attention_case([5000, 1, 900], query_lens, **settings))


@BOTH
def test_attention_with_odd_sizes_and_options(backend, query_lens):
    options = {"window": 50, "sinks": torch.randn(6), "softcap": 20.0, "k_scale": 0.8, "kv_layout": "HND"}
    check_attention(
        backend, attention_case([137, 0, 70], query_lens, heads=6, d=20, dv=40, page=3, cache_dtype=F8, **options)
    )


@only("cuda")
@pytest.mark.parametrize(("d", "dv"), [(16, 16), (32, 32), (64, 64), (256, 256), (32, 16), (80, 80), (192, 128)])
def test_prefill_at_every_operand_width(backend, d, dv):
    """Widened keys and values share a buffer, and one assembler went wrong where their widths differed."""
    check_attention(backend, attention_case([337, 0, 70], [150, 2, 70], d=d, dv=dv, dtype=BF16, cache_dtype=F8))


@pytest.mark.parametrize("name", ["key_cache", "value_cache"])
def test_one_cache_alone_may_be_float8(backend, name):
    case = attention_case([37, 0, 70], dtype=BF16)
    check_attention(backend, case | {name: case[name].to(F8)})


def test_attention_over_the_whole_range(backend):
    """As in practice: the scales put the largest values at 448."""
    case = attention_case([300, 17], dtype=BF16, k_scale=0.01, v_scale=0.01)
    for name in ("key_cache", "value_cache"):
        case[name] = (case[name].float() * 100).clamp(-448, 448).to(F8)
    check_attention(backend, case)
