"""A bad shape, dtype, device or option is refused by name, before anything is written."""

import math
import re

import pytest
import torch

import npu_paged_ops
from tests import oracle
from tests.atb.test_tracing import WORKING, operator_of, sample
from tests.backend import F8, Mirror, only
from tests.calls import OPERATORS, WRITTEN, assert_unchanged, full_call, snapshot, tensors_of, valid_call
from tests.cases import D, ints, spaced

EVERY_OPERATOR = pytest.mark.parametrize("operator", OPERATORS)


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


def not_per_head(name, x):
    return name not in ("sinks", "alibi_slopes", "k_scale", "v_scale")


@EVERY_OPERATOR
def test_not_a_tensor(operator):
    assert_each_refused(operator, torch.Tensor.tolist, TypeError)


@EVERY_OPERATOR
def test_unsupported_dtype(operator):
    assert_each_refused(operator, lambda x: x.double() if x.is_floating_point() else x.short(), TypeError, not_per_head)
    assert_each_refused(operator, torch.Tensor.short, TypeError)


@EVERY_OPERATOR
def test_nothing_is_cast(operator):
    assert_each_refused(operator, torch.Tensor.bfloat16, TypeError, not_per_head)


@EVERY_OPERATOR
def test_wrong_rank(operator):
    assert_each_refused(operator, lambda x: x[None], ValueError)
    assert_each_refused(operator, lambda x: x[0], ValueError, lambda name, x: not name.endswith("_scale"))


@EVERY_OPERATOR
def test_last_axis_with_gaps(operator):
    assert_each_refused(operator, spaced, ValueError, lambda name, x: x.dim() > 2 or name in ("cos", "sin"))


@pytest.mark.parametrize("operator", WRITTEN)
def test_written_tensor_whose_elements_overlap(operator):
    written = WRITTEN[operator]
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
        *[("paged_prefill", "key_ranges", axis, "query") for axis in (0, 1)],
        *[("varlen_attention", "query", axis, "key") for axis in (1, 2)],
        *[("varlen_attention", "value", axis, "key") for axis in (0, 1)],
        ("varlen_attention", "cu_seqlens_k", 0, "cu_seqlens_q"),
        ("varlen_attention", "out", 2, "value"),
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
        ("paged_prefill", {"causal": None}, TypeError),
        ("paged_prefill", {"cu_seqlens_q": None}, TypeError),
        *[("paged_prefill", {"tree_mask": torch.ones(x) > 0}, ValueError) for x in ((12, 129), (11, 4), (12,))],
        ("paged_prefill", {"tree_mask": torch.ones(12, 4, dtype=torch.uint8)}, TypeError),
        ("varlen_attention", {"cu_seqlens_q": ints([])}, ValueError),
        ("varlen_attention", {"key": torch.zeros(192, 0, D).half()}, ValueError),
        ("varlen_attention", {"value": torch.zeros(192, 2, 577).half()}, ValueError),
        ("varlen_attention", {"key": torch.zeros(192, 2, D, dtype=F8)}, TypeError),
        ("varlen_attention", {"window": 0}, ValueError),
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


WITH_A_CACHE = [name for name in OPERATORS if name not in ("merge_attention", "rope", "varlen_attention")]


def with_caches(case, change):
    return case | {name: change(x) for name, x in case.items() if name.endswith("_cache")}


def as_bytes(x):
    return x.to(F8).view(torch.uint8)


def as_hnd(x):
    return x.transpose(1, 2).contiguous()


@pytest.mark.parametrize("operator", WITH_A_CACHE)
def test_a_float8_cache_held_as_bytes(operator):
    case = valid_call(operator)
    for name in [name for name in case if name.endswith("_cache")]:
        assert_refused(operator, case | {name: as_bytes(case[name])}, TypeError, name, ".view(torch.float8_e4m3fn)")


@pytest.mark.parametrize("operator", WITH_A_CACHE)
def test_caches_in_the_other_layout(operator):
    case = valid_call(operator)
    assert_refused(operator, with_caches(case, as_hnd), ValueError, "kv_layout", ".transpose(1, 2)")
    if operator not in ("mla_decode", "sparse_mla", "lightning_indexer"):  # which have no kv_layout
        assert_refused(operator, case | {"kv_layout": "HND"}, ValueError, "kv_layout='NHD'")


def test_the_other_layout_when_only_the_lengths_show_it():
    """16 query heads fit a page of 16 taken for KV heads, and a load that allocates has no heads to compare."""
    case = with_caches(valid_call("paged_decode"), as_hnd) | {"query": torch.zeros(3, 16, D).half(), "out": None}
    assert_refused("paged_decode", case, ValueError, "context_lens", "kv_layout='HND'")
    del case["query"], case["out"]
    assert_refused("paged_cache_load", case, ValueError, "context_lens", "kv_layout='HND'")


def test_the_layout_is_not_blamed_for_another_fault():
    for change in {"window": 0}, {"context_lens": ints([65, 1, 1])}:
        with pytest.raises(ValueError) as caught:
            npu_paged_ops.paged_decode(**valid_call("paged_decode") | change)
        assert "kv_layout" not in str(caught.value)


READS_NO_CACHE = "workspace|matmul|ring|ro(pe|tary)|flash_attention(_unpad)?$"


@pytest.mark.parametrize("overload", [name for name in WORKING if not re.search(READS_NO_CACHE, name)])
def test_the_vendors_names_give_the_usual_cause(overload):
    arguments = sample(overload)
    caches = [name for name, x in tensors_of(arguments).items() if x.dim() == 4]
    with pytest.raises(TypeError, match=r"\.view\(torch\.float8_e4m3fn\)"):
        operator_of(overload)(**arguments | {name: as_bytes(arguments[name]) for name in caches})
    with pytest.raises((ValueError, NotImplementedError), match="kv_layout"):
        operator_of(overload)(**arguments | {name: as_hnd(arguments[name]) for name in caches})


def test_scale_for_an_integer_cache():
    case = {name: x.char() if x.dim() > 1 else x for name, x in valid_call("paged_cache_store").items()}
    assert_refused("paged_cache_store", case | {"k_scale": 2.0}, TypeError, "k_scale")


@pytest.mark.parametrize(
    ("operator", "shapes", "name"),
    [
        ("paged_decode", {"block_table": (3, 2**26)}, "block_table"),
        ("paged_prefill", {"value_block_table": (3, 2**26)}, "value_block_table"),
        ("mla_decode", {"block_table": (3, 2**26)}, "block_table"),
        ("paged_cache_load", {"block_table": (3, 2**26)}, "block_table"),
        ("paged_decode", {"key_cache": (2**30, 16, 2, D), "value_cache": (2**30, 16, 2, D)}, "key_cache"),
        ("rope", {"cos": (2**30, D // 2), "sin": (2**30, D // 2)}, "cos"),
        ("paged_cache_store", {"key": (2**29, 2, D), "value": (2**29, 2, D), "slot_mapping": (2**29,)}, "key"),
    ],
)
def test_a_call_past_a_limit_is_refused_at_once(backend, operator, shapes, name):
    """Strides of 0 make tensors that large from a few bytes."""
    case = full_call(operator)
    before, mirror = snapshot(case), Mirror(backend.device)
    huge = mirror(case)
    for field, shape in shapes.items():
        dense = huge[field].is_floating_point()
        huge = huge | {field: huge[field].as_strided(shape, [0] * (len(shape) - 1) + [int(dense)])}
    with backend.active(), pytest.raises(ValueError, match=rf"{name} must .*2\^30"):
        getattr(npu_paged_ops, operator)(**huge)
    mirror.pull()
    assert_unchanged(case, before)


@pytest.mark.parametrize(
    ("operator", "name"),
    [("paged_decode", "query"), ("paged_prefill", "query"), ("mla_decode", "q_nope"), ("rope", "x"),
     ("merge_attention", "out_a")],
)  # fmt: skip
def test_a_limit_is_named_when_the_output_cannot_be_allocated(operator, name):
    case = {field: x for field, x in valid_call(operator).items() if field != "out"}
    case[name] = case[name][:1].expand(2**50, -1, -1)
    with pytest.raises(ValueError, match=rf"{name} must .*2\^30"):
        getattr(npu_paged_ops, operator)(**case)


def test_a_load_past_the_limit_allocates_nothing():
    cache, table = torch.zeros(1, 16, 2, D), ints([[0]]).expand(64, 2**20)
    with pytest.raises(ValueError, match=r"context_lens must .*2\^30"):
        npu_paged_ops.paged_cache_load(cache, cache, table, ints([2**24] * 64))


def test_checks_guard_the_private_operators(backend):
    x, out, positions, cos, sin = valid_call("rope").values()
    before = out.clone()
    with pytest.raises(ValueError, match="positions"):
        backend.call(torch.ops.npu_paged_ops.rope, x, positions[:2], cos, sin, None, out, "neox")
    oracle.assert_same_bits(out, before)
