"""`sparse_mla` against the oracle."""

import math

import pytest
import torch

import npu_paged_ops
from tests import oracle
from tests.backend import BF16, F16, F32
from tests.calls import assert_unchanged, snapshot, valid_call
from tests.cases import attend, check_attention, expected_of, ints, mla_case, spaced, sparse_case, strided
from tests.test_bad_values import assert_refused

BOTH = pytest.mark.parametrize("query_lens", [None, [3, 2, 4]], ids=["one-query", "several"])
LENGTHS = [45, 0, 3]


@BOTH
@pytest.mark.parametrize(
    ("heads", "latent", "rope", "page", "top_k", "dtype"),
    [
        (4, 64, 16, 16, 20, F16),
        (3, 20, 6, 3, 7, F16),
        (1, 32, 16, 1, 1, BF16),
        (16, 512, 64, 64, 130, F16),
        (128, 512, 64, 64, 64, BF16),
        (64, 512, 0, 16, 33, BF16),
        (2, 576, 0, 16, 16, F16),
        (5, 40, 8, 5, 19, F32),
    ],
)
def test_sparse_mla(backend, query_lens, heads, latent, rope, page, top_k, dtype):
    shape = {"heads": heads, "latent": latent, "rope": rope, "page": page, "top_k": top_k, "dtype": dtype}
    check_attention(backend, sparse_case(LENGTHS, query_lens, padding=2 if query_lens else 0, **shape))


@pytest.mark.parametrize(("length", "queries", "top_k"), [(9000, 2, 2048), (3000, 1, 5000), (150, 150, 128)])
def test_long_lists_and_a_whole_prompt(backend, length, queries, top_k):
    check_attention(backend, sparse_case([length, 70], [queries, 1], top_k=top_k))


def test_a_large_batch(backend):
    check_attention(backend, sparse_case([7 * b % 90 for b in range(100)]))


@BOTH
def test_listing_every_key_is_dense_mla(backend, query_lens):
    case = mla_case(LENGTHS, query_lens)
    indices = torch.rand(len(case["q_nope"]), 48).argsort()
    oracle.assert_attention(attend(backend, case | {"indices": indices}), expected_of(case))


def test_a_repeated_entry_counts_twice(backend):
    case = mla_case([9])
    case["q_nope"], case["q_rope"] = case["q_nope"] * 0, case["q_rope"] * 0
    out, lse = attend(backend, case | {"indices": ints([[5, -1, 2, 9, 5]])})
    latents = case["latent_cache"][case["block_table"][0, 0], :, 0].double()
    mean, mass = (((2 * x[5] + x[2]) / 3).expand(out.shape) for x in (latents, latents.abs()))
    oracle.assert_attention((out, lse), oracle.Attention(mean, torch.full(lse.shape, math.log(3)).double(), mass))


@BOTH
@pytest.mark.parametrize("sink_dtype", [F32, BF16])
def test_sinks(backend, query_lens, sink_dtype):
    sinks = spaced(torch.tensor([-math.inf, -1.0, 3.0, 200.0], dtype=sink_dtype))
    check_attention(backend, sparse_case(LENGTHS, query_lens, padding=2 if query_lens else 0, sinks=sinks))


@pytest.mark.parametrize(
    ("wild", "dtype"),
    [
        ([-1, 45, 2**31 - 1, -(2**31)], torch.int32),
        ([2**32 + 1, 1 - 2**32, 2**63 - 1, -(2**63)], torch.int64),
        ([45, 2**31, 2**31 + 1, 2**32 - 1], torch.uint32),
    ],
)
def test_wild_entries_are_skipped(backend, wild, dtype):
    indices = ints([[*wild, 7, 44], [*wild, 0, 1], [*wild, *wild[:2]]], dtype)
    out, lse = check_attention(backend, mla_case(LENGTHS) | {"indices": indices})
    assert not out[1:].any() and (lse[1:] == -math.inf).all()


def test_skipped_entries_may_fill_whole_tiles(backend):
    indices = torch.full((3, 1100), -1)
    indices[0, -1], indices[1, 0], indices[2, 600] = 3, 4, 5
    check_attention(backend, mla_case([20, 20, 20]) | {"indices": indices})


def test_keys_and_pages_that_no_query_lists_may_hold_anything(backend):
    case = mla_case([45]) | {"indices": ints([[17, -1, 40, 45]])}
    table, page = case["block_table"][0], case["latent_cache"].shape[1]
    for j in set(range(45)) - {17, 40}:
        case["latent_cache"][table[j // page], j % page] = case["rope_cache"][table[j // page], j % page] = math.nan
    table[0] = 2**31 - 1
    assert check_attention(backend, case)[0].isfinite().all()


def test_a_bad_id_of_a_listed_key_is_refused_by_the_checks(backend, monkeypatch):
    monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "1")
    case = valid_call("sparse_mla")
    case["indices"][0, 0], case["block_table"][0, 2] = 33, 9
    assert_refused(backend, "sparse_mla", case, IndexError, "block_table[0, 2]")


@BOTH
def test_separate_strided_tensors(backend, query_lens):
    case = sparse_case(LENGTHS, query_lens, index_dtype=torch.int64, scale=-0.2)
    case.update({name: strided(case[name], pad) for pad, name in enumerate(("q_nope", "q_rope", "rope_cache"), 1)})
    case.update(latent_cache=strided(case["latent_cache"], 8), indices=spaced(case["indices"].T).T)
    check_attention(backend, case | {name: spaced(case[name]) for name in ("block_table", "context_lens")})


def test_it_allocates_its_output(backend):
    case = sparse_case(LENGTHS)
    oracle.assert_attention(backend.sparse_mla(**case), expected_of(case))


def test_no_sequences_and_empty_lists(backend):
    check_attention(backend, sparse_case([]))
    check_attention(backend, sparse_case(LENGTHS, top_k=0))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"q_rope": None}, ValueError),
        ({"rope_cache": None}, ValueError),
        ({"indices": torch.zeros(11, 8, dtype=torch.int32)}, ValueError),
        ({"sinks": torch.zeros(3)}, ValueError),
    ],
)
def test_refusals_name_the_argument(change, error):
    case = valid_call("sparse_mla") | change
    before = snapshot(case)
    with pytest.raises(error, match=next(iter(change))):
        npu_paged_ops.sparse_mla(**case)
    assert_unchanged(case, before)


def test_a_window_and_picked_keys_are_two_calls_and_a_merge(backend):
    """DeepSeek V4 takes one softmax, with a sink, over its last 16 tokens and some entries of a second cache."""
    sinks, picks = torch.randn(4), ints([[30, 2, -1, 11]])
    recent, older = (sparse_case([length], rope=0, heads=4) for length in (70, 33))
    query, scale = recent["q_nope"], recent["scale"]
    latents = recent["latent_cache"], recent["latent_cache"], recent["block_table"], recent["context_lens"]
    near = backend.paged_decode(query, *latents, scale=scale, window=16, sinks=sinks, return_lse=True)
    far = backend.sparse_mla(**older | {"q_nope": query, "indices": picks}, return_lse=True)

    def rows(case, keys):
        return torch.stack([case["latent_cache"][case["block_table"][0, j // 16], j % 16] for j in keys])

    keys = torch.cat([rows(recent, range(54, 70)), rows(older, [30, 2, 11])])[None]
    expected = oracle.paged_decode(query, keys, keys, ints([[0]]), ints([19]), scale=scale, sinks=sinks)
    oracle.assert_attention(backend.merge_attention(*near, *far), expected)
