"""`mla_decode` against the oracle."""

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F16, F32, never
from tests.cases import check_attention, expected_of, mla_case, spaced, strided

BOTH = pytest.mark.parametrize("query_lens", [None, [3, 2, 4]], ids=["one-query", "several"])
LENGTHS = [45, 0, 3]


@BOTH
@pytest.mark.parametrize(
    ("heads", "latent", "rope", "page", "dtype"),
    [
        (4, 64, 16, 16, F16),
        (3, 20, 6, 3, F32),
        (16, 512, 64, 64, F16),
        (16, 512, 64, 16, BF16),
        pytest.param(20, 512, 64, 16, F32, marks=never("interpreter")),
        pytest.param(128, 512, 64, 64, BF16, marks=never("interpreter")),
        pytest.param(40, 256, 32, 1, BF16, marks=never("interpreter")),
    ],
)
def test_mla(backend, query_lens, heads, latent, rope, page, dtype):
    shape = {"heads": heads, "latent": latent, "rope": rope, "page": page, "dtype": dtype}
    check_attention(backend, mla_case(LENGTHS, query_lens, padding=2 if query_lens else 0, **shape))
    if not backend.slow:
        check_attention(backend, mla_case([3000, 1, 257], query_lens, **shape))


@BOTH
def test_mla_takes_separate_strided_tensors(backend, query_lens):
    case = mla_case(LENGTHS, query_lens, index_dtype=torch.int64, scale=-0.2)
    for name, pad in (("q_nope", 1), ("q_rope", 2), ("latent_cache", 3), ("rope_cache", 8)):
        case[name] = strided(case[name], pad)
    check_attention(backend, case | {name: spaced(case[name]) for name in ("block_table", "context_lens")})


@pytest.mark.parametrize("query_lens", [None, [2]], ids=["one-query", "several"])
def test_mla_on_a_split_context(backend, query_lens):
    check_attention(backend, mla_case([600 if backend.slow else 20000], query_lens))


@never("interpreter")
def test_mla_on_a_large_batch_and_a_whole_prompt(backend):
    check_attention(backend, mla_case([7 * b % 90 for b in range(200)]))
    check_attention(backend, mla_case([300, 70], [300, 1]))


def test_mla_allocates_its_output(backend):
    case = mla_case(LENGTHS)
    oracle.assert_attention(backend.mla_decode(**case), expected_of(case))


def test_mla_of_no_sequences(backend):
    check_attention(backend, mla_case([]))
