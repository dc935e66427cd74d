"""`lightning_indexer` against the oracle."""

import numpy as np
import pytest
import torch

import npu_paged_ops
from tests import oracle
from tests.backend import BF16, F8, F16, F32, never, only
from tests.calls import assert_unchanged, snapshot, valid_call
from tests.cases import attention_case, ints, spaced, strided
from tests.test_bad_values import assert_refused

SERVED = only("reference")


def indexer_case(lengths, query_lens=None, dtype=F16, **settings):
    case = attention_case(lengths, query_lens, kv_heads=1, dtype=F32, **settings)
    del case["value_cache"]
    case |= {name: case[name].to(dtype) for name in ("query", "key_cache")}
    return case | {"weights": torch.randn(case["query"].shape[:2])}


def check(backend, case, top_k):
    lists = backend.lightning_indexer(**case, top_k=top_k)
    assert lists.shape == (len(case["query"]), top_k)
    oracle.assert_picked(lists, oracle.indexer_logits(**case))
    return lists


@SERVED
@pytest.mark.parametrize("query_lens", [None, [3, 2, 5, 0]])
@pytest.mark.parametrize(
    ("heads", "d", "page", "top_k", "dtype"),
    [(64, 128, 64, 32, BF16), (16, 256, 16, 200, F16), (3, 20, 3, 1, F32), (32, 128, 64, 40, F8), (1, 8, 1, 0, F16)],
)
def test_indexer(backend, query_lens, heads, d, page, top_k, dtype):
    settings = {"heads": heads, "d": d, "page": page, "padding": 2 if query_lens else 0}
    case = indexer_case([150, 0, 3, 41], query_lens, dtype, **settings)
    if dtype == F8:
        case["scale_cache"] = torch.rand(*case["key_cache"].shape[:3], 1) + 0.1
    check(backend, case, top_k)


@SERVED
def test_a_long_context_and_a_whole_prompt(backend):
    check(backend, indexer_case([20000, 300], [30, 300]), 2048)


@SERVED
def test_the_lower_position_wins_a_tie(backend):
    case = indexer_case([70], [2])
    lists = check(backend, case | {"weights": torch.zeros(2, 4)}, 5)
    assert lists.sort().values.tolist() == [[0, 1, 2, 3, 4]] * 2


@SERVED
def test_views_and_numbers_as_users_hold_them(backend):
    case = indexer_case([45, 9], [3, 2])
    case["weights"] = case["weights"].half().float()
    held = case | {"weights": spaced(case["weights"].half()), "query": strided(case["query"], 3)}
    assert torch.equal(check(backend, held, np.int64(7)), check(backend, case, 7))


@SERVED
def test_no_sequences(backend):
    check(backend, indexer_case([]), 4)


@never("reference")
def test_the_other_backends_refuse_it(backend):
    case = valid_call("lightning_indexer")
    assert_refused(backend, "lightning_indexer", case, NotImplementedError, "lacks lightning_indexer")


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"top_k": -1}, ValueError), ({"top_k": 2.0}, TypeError), ({"top_k": 9}, ValueError),
        ({"weights": torch.zeros(12, 3)}, ValueError), ({"weights": ints([[0] * 4] * 12)}, TypeError),
        ({"key_cache": torch.zeros(9, 16, 2, 32).half()}, ValueError), ({"out": torch.zeros(12, 8).long()}, TypeError),
        ({"scale_cache": torch.ones(9, 16, 1, 1)}, TypeError),
    ],
)  # fmt: skip
def test_refusals_name_the_argument(change, error):
    case = valid_call("lightning_indexer") | change
    before = snapshot(case)
    with pytest.raises(error, match=next(iter(change))):
        npu_paged_ops.lightning_indexer(**case)
    assert_unchanged(case, before)
