"""M-RoPE: `rope` and `rope_and_store` with `axes`."""

import pytest
import torch

import npu_paged_ops
from tests import oracle
from tests.backend import BF16, F16, F32, never
from tests.calls import assert_right, assert_unchanged, snapshot, valid_call
from tests.cases import ints, randn, rope_tables, spaced
from tests.test_bad_values import ROTATORS, assert_refused, run_guarded
from tests.test_signatures import assert_judged_as_if_first, checked  # noqa: F401

BOTH = pytest.mark.parametrize("operator", ROTATORS)


def mrope_call(operator, tokens=3):
    case = valid_call(operator, [1] * tokens, blocks=20)
    return case | {"positions": torch.randint(50, (3, tokens)), "axes": torch.arange(case["cos"].shape[1]).int() % 3}


@pytest.mark.parametrize("style", ["neox", "gptj"])
@pytest.mark.parametrize(
    ("d", "rotary", "count", "dtype"), [(128, 128, 3, F16), (256, 64, 3, BF16), (50, 22, 5, F32), (2100, 2100, 2, F16)]
)
def test_rope(backend, style, d, rotary, count, dtype):
    arguments = randn(7, 3, d, dtype=dtype), torch.randint(50, (count, 7)).int(), *rope_tables(50, rotary)
    options = {"style": style, "axes": torch.randint(count, (rotary // 2,))}
    oracle.assert_rounded(backend.rope(*arguments, **options), oracle.rope(*arguments, **options))


@BOTH
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint32])
def test_strided_indices(backend, operator, dtype):
    case = mrope_call(operator, 5)
    case.update(positions=spaced(case["positions"].T.to(dtype)).T, axes=spaced(case["axes"].to(dtype)))
    assert_right(operator, snapshot(case), case, getattr(backend, operator)(**case))


def test_text_gets_the_bits_of_plain_rope(backend):
    case = mrope_call("rope") | {"out": None, "positions": ints([9, 0, 49]).expand(3, 3)}
    oracle.assert_same_bits(backend.rope(**case), backend.rope(**case | {"positions": ints([9, 0, 49]), "axes": None}))


@BOTH
def test_a_new_token_count_is_not_checked_again(backend, checked, operator):  # noqa: F811
    for tokens in (2, 3, 7):
        case = mrope_call(operator, tokens)
        assert_right(operator, snapshot(case), case, getattr(backend, operator)(**case))
    assert len(checked) == 1


@BOTH
def test_other_sizes_are_judged_as_if_they_came_first(operator):
    case = mrope_call(operator)
    changes = [{"positions": torch.zeros(shape, dtype=torch.int64)} for shape in ((3, 2), (3, 4), (2, 3), (4, 3))]
    assert_judged_as_if_first(operator, case, changes)


@BOTH
@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("axes", lambda x: None, ValueError),
        ("axes", lambda x: x[1:], ValueError),
        ("axes", lambda x: x[None], ValueError),
        ("axes", torch.Tensor.float, TypeError),
        ("axes", torch.Tensor.tolist, TypeError),
        ("positions", lambda x: x[0], ValueError),
        ("positions", lambda x: x[:, 1:], ValueError),
    ],
)
def test_bad_shapes_and_types(operator, name, spoil, error):
    case = mrope_call(operator)
    case[name] = spoil(case[name])
    assert_refused(npu_paged_ops, operator, case, error, name)


@BOTH
@pytest.mark.parametrize(("name", "at", "value"), [("axes", 4, 3), ("axes", 0, -1), ("positions", (2, 1), 50)])
def test_checks_raise_before_writing(backend, monkeypatch, operator, name, at, value):
    monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "1")
    case = mrope_call(operator)
    case[name][at] = value
    assert_refused(backend, operator, case, IndexError, name)


@never("reference")
@BOTH
@pytest.mark.parametrize("bad", [-1, 3, 2**32])
def test_a_bad_axis_skips_every_token(backend, operator, bad):
    case = mrope_call(operator)
    case["axes"] = case["axes"].long().index_fill(0, torch.tensor(5), bad)
    before = snapshot(case)
    run_guarded(getattr(backend, operator), case)
    assert_unchanged(case, before)


@never("reference")
def test_a_bad_position_on_any_axis_skips_its_token(backend):
    case = mrope_call("rope", 4)
    expected = oracle.rope(**{name: x for name, x in case.items() if name != "out"})
    case["positions"][:, :3].diagonal().copy_(ints([-1, 50, 2**32 + 1], torch.int64))
    expected[:3] = case["out"][:3]
    oracle.assert_rounded(run_guarded(backend.rope, case), expected)


@never("interpreter")
@BOTH
def test_it_compiles_to_one_graph(backend, operator):
    torch.compiler.reset()
    compiled = torch.compile(getattr(npu_paged_ops, operator), backend="aot_eager", fullgraph=True, dynamic=True)
    case = mrope_call(operator, 5)
    assert_right(operator, snapshot(case), case, backend.call(compiled, **case))
