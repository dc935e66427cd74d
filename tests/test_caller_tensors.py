"""Tensors and options as callers really have them."""

import contextlib

import numpy as np
import pytest
import torch

import npu_paged_ops
from npu_paged_ops.ops import _signatures
from tests import oracle
from tests.backend import BF16, Mirror
from tests.calls import OPERATORS, assert_right, assert_unchanged, snapshot, tensors_of, valid_call
from tests.cases import attend, expected_of, ints, spaced

EVERY_OPERATOR = pytest.mark.parametrize("operator", OPERATORS)


def check(backend, operator, case):
    assert_right(operator, snapshot(case), case, getattr(backend, operator)(**case))


def shifted(x):
    """Dense, but one element into its storage."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


@EVERY_OPERATOR
def test_unaligned_storage_offsets(backend, operator):
    """The aligned call comes first, with the same shapes and strides: its wide accesses must not be used again."""
    case = valid_call(operator)
    check(backend, operator, snapshot(case))
    check(backend, operator, case | {name: shifted(x) for name, x in tensors_of(case).items()})


@pytest.mark.parametrize("operator", [name for name in OPERATORS if name != "merge_attention"])
def test_indices_with_gaps_and_tables_by_column(backend, operator):
    case = valid_call(operator)
    for name, x in tensors_of(case).items():
        if x.dtype == torch.int32:
            case[name] = spaced(x.t()).t()
    check(backend, operator, case)


@pytest.mark.parametrize("operator", ["paged_decode", "paged_prefill", "mla_decode", "paged_cache_load"])
def test_expanded_tables_and_lengths(backend, operator):
    """Beams that share all their pages; then a table that is one block throughout, as in a warm-up run."""
    case = valid_call(operator, [37] * 3, blocks=11) | {"context_lens": ints([37]).expand(3)}
    for table in case["block_table"][:1], case["block_table"][:1, :1]:
        check(backend, operator, case | {"block_table": table.expand(3, 4)})


@pytest.mark.parametrize("operator", ["rope", "rope_and_store"])
def test_expanded_positions(backend, operator):
    check(backend, operator, valid_call(operator) | {"positions": ints([7]).expand(3)})


@pytest.mark.parametrize("operator", ["paged_decode", "paged_prefill"])
def test_expanded_data_and_options(backend, operator):
    case = valid_call(operator)
    del case["out"]
    case["query"] = case["query"][:1, :1].expand_as(case["query"])
    case["key_cache"] = case["key_cache"][:, :, :1].expand_as(case["key_cache"])
    case.update(sinks=torch.ones(1).expand(4), v_scale=torch.full((1,), 0.5).expand(2))
    case.update(bias=torch.randn(1, 1, 64).expand(len(case["query"]), 4, 64))
    oracle.assert_attention(attend(backend, case), expected_of(case))


def parameters(case):
    floating = {name: x for name, x in tensors_of(case).items() if x.is_floating_point()}
    return case | {name: torch.nn.Parameter(x) for name, x in floating.items()}


def frozen_parameters(case):
    return case | {name: torch.nn.Parameter(x, requires_grad=False) for name, x in tensors_of(case).items()}


def as_given(case):
    return case


SETTINGS = {  # how the tensors are wrapped, the mode that they are made in, and the mode of the call
    "parameters, no_grad": (parameters, contextlib.nullcontext, torch.no_grad),
    "parameters, inference_mode": (parameters, contextlib.nullcontext, torch.inference_mode),
    "frozen parameters": (frozen_parameters, contextlib.nullcontext, contextlib.nullcontext),
    "inference_mode throughout": (as_given, torch.inference_mode, torch.inference_mode),
}


@EVERY_OPERATOR
@pytest.mark.parametrize("setting", SETTINGS)
def test_parameters_and_grad_modes(backend, operator, setting):
    wrap, made_in, called_in = SETTINGS[setting]
    case, mirror = valid_call(operator), Mirror(backend.device)
    before = snapshot(case)
    with made_in():
        arguments = wrap(mirror(case := snapshot(case)))
    with called_in(), backend.active():
        result = getattr(npu_paged_ops, operator)(**arguments)
        mirror.pull()
        assert_right(operator, before, case, mirror.on_host(result))


@EVERY_OPERATOR
def test_autocast_changes_nothing(backend, operator):
    """float32 data is judged by float32's tolerance, which a product in 16 bits would miss."""
    with torch.autocast(backend.device, dtype=BF16):
        case = valid_call(operator, dtype=torch.float32)
        before = snapshot(case)
        result = getattr(backend, operator)(**case)
    assert_right(operator, before, case, result)


@EVERY_OPERATOR
def test_autocast_to_the_other_16_bit_dtype_changes_nothing(backend, operator):
    """On the CPU, `torch.cat` refuses such data under autocast."""
    case = valid_call(operator, dtype=torch.float16)
    before = snapshot(case)
    with torch.autocast(backend.device, dtype=BF16):
        result = getattr(backend, operator)(**case)
    assert_right(operator, before, case, result)


@pytest.mark.parametrize("operator", ["paged_cache_store", "paged_decode"])
def test_inference_tensors_outside_inference_mode(backend, operator):
    """A cache made while a model was loaded. PyTorch lets its own operators write one only in that mode."""
    with torch.inference_mode():
        case, mirror = valid_call(operator), Mirror(backend.device)
        before, arguments = snapshot(case), mirror(case)
    with backend.active():
        result = getattr(npu_paged_ops, operator)(**arguments)
    with torch.inference_mode():
        mirror.pull()
    assert_right(operator, before, case, mirror.on_host(result))


@pytest.mark.parametrize("integer", [np.int8, np.uint32, np.int64])
def test_numpy_scalars_as_options(backend, integer):
    case = valid_call("paged_prefill")
    options = {"window": integer(3), "softcap": integer(2), "scale": np.float32(0.5), "v_scale": np.float16(2)}
    result = backend.paged_prefill(**case, **options, causal=np.True_, return_lse=np.True_)
    del case["out"]
    oracle.assert_attention(result, expected_of(case | {"window": 3, "softcap": 2.0, "scale": 0.5, "v_scale": 2.0}))


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda x: x.numpy(), TypeError, "block_table must be a tensor, got ndarray"),
        (lambda x: x.to_sparse(), NotImplementedError, "Sparse"),
    ],
    ids=["numpy", "sparse"],
)
def test_a_table_that_is_no_dense_tensor(change, error, cause):
    case = valid_call("paged_decode")
    before = snapshot(case)
    with pytest.raises(error, match=cause):
        npu_paged_ops.paged_decode(**case | {"block_table": change(case["block_table"])})
    assert_unchanged(case, before)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_repeated_call_is_known_by_the_quick_check(monkeypatch, mode, in_place):
    """Also after a warm-up in another mode. Only the slow check uses `Geometry`, and would fail without it."""

    def call():
        case = valid_call("rope")
        npu_paged_ops.rope(**case | ({"out": case["x"]} if in_place else {}))

    call()
    with mode():
        call()
        monkeypatch.delattr(_signatures, "Geometry")
        call()
