"""A bad shape, dtype, device or option is refused by name, before anything is written."""

import math

import numpy as np
import pytest
import torch

import npu_paged_ops
from tests import oracle
from tests.backend import F8, Mirror, only
from tests.calls import OPERATORS, assert_right, assert_unchanged, snapshot, tensors_of, valid_call
from tests.cases import D, ints, spaced

EVERY_OPERATOR = pytest.mark.parametrize("operator", OPERATORS)
WRITTEN = {
    "paged_cache_load": ["key", "value"],
    "paged_cache_store": ["key_cache", "value_cache"],
    "rope_and_store": ["query", "key_cache", "value_cache"],
}


def full_call(operator):
    """With every optional tensor."""
    case = valid_call(operator)
    if operator in ("paged_decode", "paged_prefill"):
        case.update(sinks=torch.zeros(4), alibi_slopes=torch.zeros(4), bias=torch.zeros(len(case["query"]), 4, 64))
        case.update(value_block_table=case["block_table"].clone())
    if operator in ("paged_decode", "paged_prefill", "paged_cache_store", "rope_and_store"):
        case.update(k_scale=torch.ones(2), v_scale=torch.ones(2))
    if operator == "paged_cache_load":
        case.update(seq_starts=ints([0, 0, 0]))
    return case


def assert_refused(operator, case, error, *names):
    before = snapshot(case)
    with pytest.raises(error) as caught:
        getattr(npu_paged_ops, operator)(**case)
    assert all(name in str(caught.value) for name in names), f"{names} not all in: {caught.value}"
    assert_unchanged(case, before)


def assert_each_refused(operator, spoil, error, applies=lambda name, x: True):
    case = full_call(operator)
    getattr(npu_paged_ops, operator)(**snapshot(case))  # a remembered good call must not excuse a bad one
    for name, x in tensors_of(case).items():
        if applies(name, x):
            assert_refused(operator, case | {name: spoil(x)}, error, name)


@EVERY_OPERATOR
def test_not_a_tensor(operator):
    assert_each_refused(operator, torch.Tensor.tolist, TypeError)


@EVERY_OPERATOR
def test_unsupported_dtype(operator):
    assert_each_refused(operator, lambda x: x.double() if x.is_floating_point() else x.short(), TypeError)


@EVERY_OPERATOR
def test_nothing_is_cast(operator):
    assert_each_refused(operator, torch.Tensor.bfloat16, TypeError)


@EVERY_OPERATOR
def test_wrong_rank(operator):
    assert_each_refused(operator, lambda x: x[None], ValueError)
    assert_each_refused(operator, lambda x: x[0], ValueError, lambda name, x: not name.endswith("_scale"))


@EVERY_OPERATOR
def test_last_axis_with_gaps(operator):
    assert_each_refused(operator, spaced, ValueError, lambda name, x: x.dim() > 2 or name in ("cos", "sin"))


@pytest.mark.parametrize("operator", [name for name in OPERATORS if name != "merge_attention"])
def test_written_tensor_whose_elements_overlap(operator):
    written = WRITTEN.get(operator, ["out"])
    assert_each_refused(operator, lambda x: x[:1].expand(x.shape), ValueError, lambda name, x: name in written)


@EVERY_OPERATOR
def test_tensor_on_another_device(operator):
    assert_each_refused(operator, lambda x: x.to("meta"), ValueError)


@only("cuda", "ascend")
@EVERY_OPERATOR
def test_tensor_left_on_the_host(backend, operator):
    case = full_call(operator)
    on_device = Mirror(backend.device)(case)
    for name, x in tensors_of(case).items():
        with pytest.raises(ValueError, match=name):
            getattr(npu_paged_ops, operator)(**on_device | {name: x})


@EVERY_OPERATOR
def test_requires_grad(operator):
    assert_each_refused(
        operator, lambda x: x.clone().requires_grad_(), RuntimeError, lambda _, x: x.is_floating_point()
    )


@EVERY_OPERATOR
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_requires_grad_is_fine_with_grad_mode_off(operator, mode):
    case = valid_call(operator)
    before = snapshot(case)
    for x in tensors_of(case).values():
        x.requires_grad_(x.is_floating_point())
    with mode():
        assert_right(operator, before, case, getattr(npu_paged_ops, operator)(**case))


@pytest.mark.parametrize(
    ("operator", "name", "axis", "other"),
    [
        ("paged_decode", "query", 0, "block_table"),
        ("paged_decode", "query", 1, "key_cache"),
        ("paged_decode", "query", 2, "key_cache"),
        *[("paged_decode", "value_cache", axis, "key_cache") for axis in (1, 2)],
        ("paged_decode", "context_lens", 0, "block_table"),
        ("paged_decode", "value_block_table", 0, "block_table"),
        ("paged_decode", "out", 0, "query"),
        ("paged_decode", "out", 2, "value_cache"),
        *[("paged_decode", name, 0, "query") for name in ("sinks", "alibi_slopes", "bias")],
        ("paged_decode", "bias", 1, "query"),
        ("paged_prefill", "cu_seqlens_q", 0, "block_table"),
        ("mla_decode", "q_nope", 2, "latent_cache"),
        ("mla_decode", "q_rope", 1, "q_nope"),
        ("mla_decode", "q_rope", 2, "rope_cache"),
        ("mla_decode", "rope_cache", 0, "latent_cache"),
        ("merge_attention", "out_b", 2, "out_a"),
        ("merge_attention", "lse_b", 1, "out_a"),
        ("paged_cache_load", "value_cache", 0, "key_cache"),
        ("paged_cache_load", "context_lens", 0, "block_table"),
        ("paged_cache_load", "seq_starts", 0, "block_table"),
        ("paged_cache_load", "key", 2, "key_cache"),
        ("paged_cache_load", "value", 0, "key"),
        ("paged_cache_store", "key", 1, "key_cache"),
        ("paged_cache_store", "value", 2, "value_cache"),
        ("paged_cache_store", "value", 0, "slot_mapping"),
        ("rope", "positions", 0, "x"),
        ("rope", "sin", 1, "cos"),
        ("rope", "out", 1, "x"),
        ("rope_and_store", "positions", 0, "query"),
        ("rope_and_store", "key", 2, "key_cache"),
    ],
)
def test_size_mismatch_names_both_arguments(operator, name, axis, other):
    case = full_call(operator)
    case[name] = case[name].narrow(axis, 0, case[name].shape[axis] - 1)
    assert_refused(operator, case, ValueError, name, other)


@pytest.mark.parametrize(
    ("operator", "change", "error"),
    [
        *[("paged_decode", {"window": value}, ValueError) for value in (0, -1)],
        *[("paged_decode", {"window": value}, TypeError) for value in (2.0, True)],
        *[("paged_decode", {"softcap": value}, ValueError) for value in (0.0, -1.0, math.nan, 1e39, 1e-50, 10**400)],
        ("paged_prefill", {"window": 4, "causal": False}, ValueError),
        ("paged_prefill", {"causal": None}, TypeError),
        ("paged_prefill", {"cu_seqlens_q": None}, TypeError),
        ("paged_decode", {"scale": math.inf}, ValueError),
        ("paged_decode", {"scale": "1"}, TypeError),
        ("paged_decode", {"k_scale": torch.ones(4)}, ValueError),
        ("paged_decode", {"v_scale": math.nan}, ValueError),
        ("paged_decode", {"kv_layout": "nhd"}, ValueError),
        ("paged_decode", {"return_lse": "yes"}, TypeError),
        ("paged_decode", {"key_cache": torch.zeros(9, 16, 2, D, dtype=torch.int8)}, TypeError),
        ("paged_decode", {"query": torch.zeros(3, 4, D, dtype=F8)}, TypeError),
        ("paged_decode", {"value_cache": torch.zeros(9, 16, 2, 577).half()}, ValueError),
        ("paged_decode", {"key_cache": torch.zeros(9, 0, 2, D).half()}, ValueError),
        ("mla_decode", {"scale": None}, TypeError),
        ("mla_decode", {"latent_cache": torch.zeros(9, 16, 2, D).half()}, ValueError),
        ("paged_cache_load", {"cumsum": True}, ValueError),
        ("paged_cache_load", {"kv_layout": None}, TypeError),
        ("paged_cache_store", {"value": None}, ValueError),
        ("paged_cache_store", {"value_cache": None}, ValueError),
        ("paged_cache_store", {"k_scale": 0.0}, ValueError),
        ("rope", {"style": "llama"}, ValueError),
        ("rope", {"cos": torch.zeros(50, D // 2 + 1), "sin": torch.zeros(50, D // 2 + 1)}, ValueError),
        ("rope_and_store", {"style": 1}, TypeError),
    ],
)
def test_bad_option(operator, change, error):
    assert_refused(operator, valid_call(operator) | change, error, *change)


def test_scale_for_an_integer_cache():
    case = {name: x.char() if x.dim() > 1 else x for name, x in valid_call("paged_cache_store").items()}
    assert_refused("paged_cache_store", case | {"k_scale": 2.0}, TypeError, "k_scale")


def test_numpy_scalars_are_numbers():
    case = valid_call("paged_decode")
    expected = npu_paged_ops.paged_decode(**case, scale=0.5, window=3, softcap=2).clone()
    out = npu_paged_ops.paged_decode(**case, scale=np.float32(0.5), window=np.int64(3), softcap=np.float64(2))
    oracle.assert_same_bits(out, expected)


def test_checks_guard_the_private_operators(backend):
    x, out, positions, cos, sin = valid_call("rope").values()
    before = out.clone()
    with pytest.raises(ValueError, match="positions"):
        backend.call(torch.ops.npu_paged_ops.rope, x, positions[:2], cos, sin, out, "neox")
    oracle.assert_same_bits(out, before)
