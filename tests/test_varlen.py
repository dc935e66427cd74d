"""`varlen_attention` against the oracle. test_masks.py has its `key_ranges`."""

import math

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F16, F32, never
from tests.calls import valid_call
from tests.cases import attend, check_attention, expected_of, ints, nans, offsets, randn, strided, varlen_case
from tests.test_bad_values import assert_refused, attend_guarded


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "d", "dv", "dtype"),
    [(4, 2, 32, 32, F16), (2, 2, 72, 72, F16), (3, 1, 7, 20, F32), (4, 4, 192, 128, BF16), (16, 16, 80, 80, BF16)],
)
def test_varlen(backend, causal, heads, kv_heads, d, dv, dtype):
    shape = {"heads": heads, "kv_heads": kv_heads, "d": d, "dv": dv, "dtype": dtype, "causal": causal}
    check_attention(backend, varlen_case([135, 0, 3, 9], [20, 2, 5, 0], padding=2, **shape))
    if not backend.slow:
        check_attention(backend, varlen_case([700, 1, 257], [700, 1, 100], **shape))


def test_the_keys_take_the_offsets_of_the_queries_by_default(backend):
    query, key, value = randn(50, 3, 2, 32).unbind(1)
    case = {"query": query, "key": key, "value": value, "cu_seqlens_q": offsets([33, 0, 15])}
    oracle.assert_attention(
        backend.varlen_attention(**case), expected_of(case | {"cu_seqlens_k": ints([0, 33, 33, 48])})
    )


@pytest.mark.parametrize("causal", [True, False])
def test_every_option(backend, causal):
    options = {"scale": -0.3, "window": 20, "softcap": 3.0, "sinks": torch.randn(4), "alibi_slopes": torch.rand(4) / 8}
    options |= {"bias": randn(14, 4, 70), "batch_invariant": True, "causal": causal}
    check_attention(backend, varlen_case([70, 30], [9, 4], padding=1, index_dtype=torch.uint32, **options))


def test_a_split_context(backend):
    check_attention(backend, varlen_case([9, 1100 if backend.slow else 20000], [1, 2], heads=1, kv_heads=1))


def test_rows_that_no_sequence_owns_may_hold_nan(backend):
    case = varlen_case([20, 7], [3, 7])
    case |= {name: strided(torch.cat([nans(5, *x.shape[1:]), x])) for name in ("key", "value") for x in [case[name]]}
    assert check_attention(backend, case | {"cu_seqlens_k": case["cu_seqlens_k"] + 5})[0].isfinite().all()


def test_keys_by_head_as_they_grow(backend):
    """The stride between heads then holds the length."""
    for length in (24, 25, 40):
        key, value = randn(2, 2, length, 32).transpose(1, 2)
        check_attention(backend, varlen_case([length], [2], d=32) | {"key": key, "value": value})


def test_empty_calls(backend):
    check_attention(backend, varlen_case([], []))
    check_attention(backend, varlen_case([], [], padding=2))
    case = varlen_case([0, 0], [2, 1])
    lse = check_attention(backend, case | {"key": case["key"][:0], "value": case["value"][:0]})[1]
    assert (lse == -math.inf).all()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"cu_seqlens_k": ints([-1, 37, 40, 59])}, "cu_seqlens_k[0]"),
        ({"cu_seqlens_k": ints([0, 37, 36, 59])}, "cu_seqlens_k[2]"),
        ({"cu_seqlens_k": ints([0, 37, 40, 193])}, "cu_seqlens_k[3]"),
        ({"cu_seqlens_q": ints([0, 1, 4, 13])}, "cu_seqlens_q[3]"),
        ({"bias": torch.zeros(12, 1, 36)}, "bias covers 36"),
    ],
)
def test_checks_raise_before_writing(backend, monkeypatch, change, name):
    monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "1")
    assert_refused(backend, "varlen_attention", valid_call("varlen_attention") | change, ValueError, name)


@never("reference")
@pytest.mark.parametrize(
    ("entry", "value", "dtype"),
    [(0, -(2**31), torch.int32), (1, 2**31 - 1, torch.int32), (1, -1, torch.int64), (0, 2**32 - 1, torch.uint32)],
)
def test_a_bad_key_offset_spoils_only_the_sequences_beside_it(backend, entry, value, dtype):
    case = valid_call("varlen_attention")
    del case["out"]
    expected, bounds = expected_of(case), case["cu_seqlens_k"].tolist()
    bounds[entry] = value
    out, _ = attend_guarded(backend, case | {"cu_seqlens_k": ints(bounds, dtype)})
    first = case["cu_seqlens_q"][entry + 1]
    oracle.assert_attention(out[first:], oracle.Attention(*[x[first:] for x in expected]))
    assert not out.isnan().any()


def test_invariant_bits_do_not_depend_on_the_batch(backend):
    case = varlen_case([13, 150], [5, 6], batch_invariant=True)
    alone = {"query": case["query"][5:], "cu_seqlens_q": ints([0, 6]), "cu_seqlens_k": ints([0, 150])}
    alone |= {name: case[name][13:] for name in ("key", "value")}
    for a, b in zip(attend(backend, case), attend(backend, case | alone), strict=True):
        oracle.assert_same_bits(a[5:], b)


def test_a_bias_of_one_key_does_not_excuse_the_stride_of_longer_ones(backend):
    def call(keys):
        return varlen_case([keys], [2]) | {"bias": randn(2, keys, 4).transpose(1, 2)}

    check_attention(backend, call(1))
    assert_refused(backend, "varlen_attention", call(5), ValueError, "bias")
