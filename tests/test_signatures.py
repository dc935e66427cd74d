"""What an operator remembers of earlier calls saves work, changes no verdict, and stops growing."""

import gc
import math
import weakref

import pytest
import torch

import npu_paged_ops
from npu_paged_ops.ops import _operator, _signatures
from npu_paged_ops.ops._operator import Operator, forget_signatures
from tests import oracle
from tests.backend import only
from tests.calls import OPERATORS, assert_right, full_call, snapshot, tensors_of, valid_call
from tests.cases import attention_case, check_attention, ints, randn


@pytest.fixture
def checked(monkeypatch):
    """The calls that were checked in full, as the first of their family."""
    calls, check = [], Operator._check_arguments
    monkeypatch.setattr(Operator, "_check_arguments", lambda self, args: calls.append(check(self, args)))
    forget_signatures()
    return calls


def verdict(operator, case):
    try:
        getattr(npu_paged_ops, operator)(**snapshot(case))
    except (ValueError, TypeError, IndexError) as error:
        return repr(error)


def assert_judged_as_if_first(operator, case, changes):
    verdicts = []
    for change in changes:
        forget_signatures()
        verdicts.append(verdict(operator, case | change))
        forget_signatures()
        assert verdict(operator, case) is None
        assert verdict(operator, case | change) == verdicts[-1], list(change)
    assert any(verdicts)


@pytest.mark.parametrize("operator", OPERATORS)
def test_any_other_size_is_judged_as_if_it_came_first(operator):
    case = full_call(operator)
    changes = [
        {name: x.index_select(axis, torch.arange(size) % x.shape[axis])}
        for name, x in tensors_of(case).items()
        for axis in range(x.dim())
        for size in (0, 1, x.shape[axis] - 1, x.shape[axis] + 1)
    ]
    assert_judged_as_if_first(operator, case, changes)


@pytest.mark.parametrize("operator", ["paged_decode", "paged_cache_store"])
def test_any_other_number_is_judged_as_if_it_came_first(operator):
    numbers = {"k_scale": 0.5} | ({"scale": 0.5, "softcap": 30.0, "window": 9} if operator == "paged_decode" else {})
    floats = [0.0, -0.5, 1e-40, 1e30, 1e39, math.inf, math.nan]
    changes = [{name: x} for name in numbers for x in ([0, -1, 1 << 40] if name == "window" else floats)]
    assert_judged_as_if_first(operator, valid_call(operator) | numbers, changes)


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_new_batch_size_is_not_checked_again(backend, checked, operator):
    for lengths, width in ([5, 3], 2), ([5, 3, 17], 3), ([1] * 7, 5):
        case = valid_call(operator, lengths, width=width, blocks=9 + width)
        assert_right(operator, snapshot(case), case, getattr(backend, operator)(**case))
    assert len(checked) == 1


@pytest.mark.parametrize("query_lens", [None, [2, 3]], ids=["decode", "prefill"])
def test_each_layer_may_have_its_own_floats(backend, checked, query_lens):
    case = attention_case([19, 3], query_lens)
    for x in (0.01, 0.3, 2.5, 0.3):
        check_attention(backend, case | {"k_scale": x, "v_scale": 1 / x, "scale": 0.1 + x / 10, "softcap": 20 + x})
    assert len(checked) == 1


def test_each_layer_may_store_with_its_own_floats(backend, checked):
    for x in (0.01, 0.3, 2.5, 0.3):
        key, cache, slots = randn(2, 2, 32), randn(1, 4, 2, 32), ints([3, 0])
        expected = oracle.stored(key, cache, slots, scale=x)
        backend.paged_cache_store(key, None, cache, None, slots, k_scale=x)
        oracle.assert_rounded(cache, expected)
    assert len(checked) == 1


@only("reference", "cuda")
def test_drifting_batches_leave_nothing_for_the_garbage_collector(backend):
    x, cos = torch.ones(1500, 1, 8, device=backend.device), torch.ones(1, 4, device=backend.device)
    positions = torch.zeros(len(x), dtype=torch.int32, device=backend.device)

    def objects_after(sizes):
        for size in sizes:
            npu_paged_ops.rope(x[:size], positions[:size], cos, cos)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(2, 100))
    assert objects_after(range(100, 1500)) - before < 200


@only("reference", "interpreter", "cuda")
@pytest.mark.parametrize("operator", OPERATORS)
def test_no_tensor_is_kept(backend, operator):
    forget_signatures()
    case = {name: x.to(backend.device) if torch.is_tensor(x) else x for name, x in full_call(operator).items()}
    storages = {name: weakref.ref(x.untyped_storage()) for name, x in tensors_of(case).items()}
    with backend.active():
        getattr(npu_paged_ops, operator)(**case)
    del case
    gc.collect()
    assert not [name for name, storage in storages.items() if storage() is not None]


def test_pytorchs_private_guards_still_tell_tensors_apart():
    x, y = torch.zeros(4, 4), torch.zeros(3)
    matches = _signatures._guard((x, y))
    assert matches(x.clone(), y.clone())
    for other in x[:3], x.T, x[None], x.half(), x.to("meta"):
        assert not matches(other, y)


def test_the_dict_behind_os_environ_still_follows_it(monkeypatch):
    assert _operator._CHECK not in _operator._ENVIRONMENT
    monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "1")
    assert _operator._CHECK in _operator._ENVIRONMENT
