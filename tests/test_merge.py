"""`merge_attention` against the oracle."""

import math

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F16, F32, never
from tests.cases import attend, attention_case, expected_of, ints, randn, spaced, strided


def parts(tokens=5, heads=3, dv=32, dtype=F16):
    return [x for _ in "ab" for x in (randn(tokens, heads, dv, dtype=dtype), 3 * torch.randn(tokens, heads))]


def check(backend, case):
    out, lse = backend.merge_attention(*case)
    assert out.dtype == case[0].dtype
    oracle.assert_attention((out, lse), oracle.merge_attention(*case))
    return out, lse


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("dv", [1, 20, 128, 576])
def test_merge(backend, dtype, dv):
    check(backend, parts(dv=dv, dtype=dtype))


def test_empty_part_is_ignored_exactly(backend):
    out_a, lse_a, out_b, lse_b = parts(3)
    out_a[::2], lse_a[::2], out_b[1:], lse_b[1:] = math.nan, -math.inf, math.inf, -math.inf
    out, lse = check(backend, (out_a, lse_a, out_b, lse_b))
    assert torch.equal(out, torch.stack([out_b[0], out_a[1], torch.zeros_like(out[2])]))
    assert torch.equal(lse[:2], torch.stack([lse_b[0], lse_a[1]]))


def test_far_and_large_lses(backend):
    out_a, _, out_b, _ = parts(4, 1, dtype=F32)
    lse_a, lse_b = torch.tensor([[3e5, -3e5, 500, -1e4], [3e5 + 1, -3e5, -500, 0]])[..., None]
    check(backend, (out_a, lse_a, out_b, lse_b))


def test_merge_takes_views(backend):
    out_a, lse_a, out_b, lse_b = parts()
    check(backend, (strided(out_a), spaced(lse_a), strided(out_b, pad=8), lse_b.T.contiguous().T))


def test_merge_of_nothing(backend):
    check(backend, parts(0))


@never("interpreter")
def test_merge_of_many_rows(backend):
    check(backend, parts(70000 if backend.name == "cuda" else 3000, 1))


def test_merged_halves_equal_whole_attention(backend):
    """The sink goes to one half, and the second sequence has nothing in the other."""
    case = attention_case([50, 20], dtype=F32, sinks=torch.randn(4))
    first = attend(backend, case | {"context_lens": ints([32, 20])})
    rest = {"block_table": case["block_table"][:, 2:], "context_lens": ints([18, 0]), "sinks": None}
    oracle.assert_attention(backend.merge_attention(*first, *attend(backend, case | rest)), expected_of(case))
