"""`lightning_indexer` against the oracle."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import torch

import npu_paged_ops
from npu_paged_ops.ops import indexer
from npu_paged_ops.ops._operator import forget_signatures
from tests import oracle
from tests.backend import BF16, F8, F16, F32, never, only
from tests.calls import assert_unchanged, snapshot, valid_call
from tests.cases import Guarded, attention_case, ints, spaced, strided
from tests.test_bad_values import assert_refused, run_guarded

SERVED = never("ascend")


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
    check(backend, indexer_case([20000, 300], [3 if backend.slow else 30, 300]), 2048)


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


def exact_case(lengths, query_lens=None, dtype=F16, **settings):
    """Small integers make every logit exact on any tensor core, and many of them equal."""
    case = indexer_case(lengths, query_lens, F32, **settings)
    case |= {name: case[name].round().to(dtype) for name in ("query", "key_cache")}
    return case | {"weights": case["weights"].mul(2).round()}


def best_first(case, top_k):
    rows = [logits.argsort(descending=True, stable=True)[:top_k] for logits, _ in oracle.indexer_logits(**case)]
    return torch.stack([torch.nn.functional.pad(row, (0, top_k - len(row)), value=-1) for row in rows]).int()


def check_exactly(backend, case, top_k):
    out = Guarded(torch.full((len(case["query"]), top_k), -7, dtype=torch.int32))
    backend.lightning_indexer(**case, top_k=top_k, out=out.tensor)
    out.assert_intact()
    expected = best_first(case, top_k)
    oracle.assert_same_bits(out.tensor.sort().values, expected.sort().values)
    oracle.assert_same_bits(out.tensor < 0, expected < 0)


@SERVED
@pytest.mark.parametrize("dtype", [F16, F8])
@pytest.mark.parametrize(("length", "top_k"), [(4096, 2048), (9000, 2048), (9000, 3), (13000, 4500)])
def test_ties_in_long_rows(backend, dtype, length, top_k):
    check_exactly(backend, exact_case([length, top_k + 1], [1, 2], dtype, page=64), top_k)


def case_with_logits(values):
    """One query, which sees all but the last 12."""
    scales = values.view(-1, 64, 1, 1)
    return {
        "query": torch.ones(1, 1, 1).to(F8), "weights": torch.ones(1, 1), "key_cache": torch.ones_like(scales).to(F8),
        "scale_cache": scales, "block_table": torch.arange(len(scales))[None], "context_lens": ints([len(values) - 12]),
    }  # fmt: skip


@SERVED
@pytest.mark.parametrize("top_k", [2048, 700])  # for the second, the row is so long that its values are marked
@pytest.mark.parametrize("order", ["rising", "falling", "equal", "in-step", "zeros-of-both-signs", "infinite"])
def test_logits_in_orders_that_defeat_a_sampled_floor(backend, order, top_k):
    ramp = torch.arange(13312.0)
    values = {
        "rising": ramp - 9000, "falling": -ramp, "equal": ramp * 0 + 1, "in-step": ramp % 4096,
        "zeros-of-both-signs": (ramp % 3 - 1) * 0, "infinite": torch.where(ramp % 50 == 0, math.inf, -math.inf),
    }[order]  # fmt: skip
    check_exactly(backend, case_with_logits(values), top_k)


@SERVED
def test_a_row_of_several_steps_whose_best_lie_in_few_threads(backend):
    values = torch.randn(40960).mul(8).round()
    values[511::512] += 100
    values[32767] = 200
    check_exactly(backend, case_with_logits(values), 2048)


@SERVED
@pytest.mark.parametrize(
    ("heads", "d", "page", "dtype"), [(300, 32, 16, F16), (40, 576, 5, F16), (20, 576, 128, F32), (5, 72, 24, F8)]
)
def test_many_heads_and_wide_ones(backend, heads, d, page, dtype):
    check_exactly(backend, exact_case([150, 9, 70], [5, 1, 3], dtype, heads=heads, d=d, page=page, padding=1), 8)


@only("interpreter")
def test_a_tile_of_two_products_as_a_hopper_gpu_has(backend, monkeypatch):
    from npu_paged_ops.backends.cuda import indexer as kernels

    real = kernels._constants
    monkeypatch.setattr(kernels, "_constants", lambda *args: dataclasses.replace(real(*args), queries=4, products=2))
    forget_signatures()
    check_exactly(backend, exact_case([150, 9, 70], [7, 1, 3], heads=20, padding=2), 8)
    forget_signatures()


@SERVED
def test_the_private_order_is_best_first(backend):
    case, out = exact_case([150, 9, 70], [2, 1, 3]), torch.zeros(6, 40, dtype=torch.int32)
    backend.call(indexer.pick, **case, scale_cache=None, out=out, best_first=True)
    oracle.assert_same_bits(out, best_first(case, 40))


def check_in_rounds(backend, case, top_k, segment):
    forget_signatures()
    with mock.patch.multiple("npu_paged_ops.backends.cuda.indexer", MAX_SCRATCH_FLOATS=1000, _LEAST_SEGMENT=segment):
        check_exactly(backend, case, top_k)
    forget_signatures()


@only("interpreter", "cuda")
@pytest.mark.parametrize("query_lens", [None, [20, 1, 0, 9]])
def test_a_call_that_takes_several_rounds(backend, query_lens):
    check_in_rounds(backend, exact_case([400, 7, 90, 260], query_lens, heads=20), 30, segment=128)


@only("interpreter", "cuda")
@pytest.mark.parametrize("slope", [1, 0, -1])
def test_long_rows_in_several_rounds(backend, slope):
    check_in_rounds(backend, case_with_logits(torch.arange(10240.0) * slope), 100, segment=5120)


@only("interpreter", "cuda")
@pytest.mark.parametrize(
    ("name", "where", "value"),
    [("block_table", (0, 1), -(2**31)), ("block_table", (0, 1), 9), ("context_lens", 0, 2**31 - 1),
     ("context_lens", 0, -1), ("cu_seqlens_q", 0, -1), ("cu_seqlens_q", 1, 2**31 - 1)],
)  # fmt: skip
def test_a_wild_index_spares_the_last_sequence(backend, name, where, value):
    case = valid_call("lightning_indexer")
    logits = oracle.indexer_logits(**{name: x for name, x in case.items() if name not in ("out", "top_k")})
    case[name][where] = value
    lists = run_guarded(backend.lightning_indexer, case)
    oracle.assert_picked(lists[4:], logits[4:])
    assert ((lists >= -1) & (lists < 64)).all()


@only("ascend")
def test_ascend_refuses_it(backend):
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
