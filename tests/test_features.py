"""A kernel serves only the features that it declares."""

import ast
from collections import namedtuple
from pathlib import Path

import pytest
import torch

import npu_paged_ops
from npu_paged_ops import backends
from npu_paged_ops.ops import attention
from npu_paged_ops.ops._operator import Operator
from npu_paged_ops.ops._signatures import Schema
from tests import oracle
from tests.calls import assert_unchanged, snapshot, valid_call

PACKAGE = Path(npu_paged_ops.__file__).parent
UNUSED = {"tensor": None, "number": None, "flag": False}
FIELDS = attention.AttentionProblem.__annotations__ | dict.fromkeys(UNUSED, object)
DEFAULTS = [*attention.AttentionProblem._field_defaults.values(), *UNUSED.values()]


class MadeUp(namedtuple("MadeUp", FIELDS, defaults=DEFAULTS)):
    __annotations__ = FIELDS
    visible, is_mla = attention.AttentionProblem.visible, attention.AttentionProblem.is_mla
    score_factor, value_factor = attention.AttentionProblem.score_factor, attention.AttentionProblem.value_factor


OPERATOR = Operator(
    "paged_attention.made_up(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
    "Tensor context_lens, Tensor(a!) out, Tensor? tensor, float? number, bool flag) -> ()",
    MadeUp,
    attention._check,
    attention.check_values,
    attention._axes,
)
OPERATOR.serve(backends.BY_DISPATCH_KEY)


@pytest.mark.parametrize(("name", "value"), [("tensor", torch.ones(1)), ("number", 0.0), ("flag", True)])
def test_every_backend_refuses_a_made_up_option(backend, name, value):
    case = valid_call("paged_decode")
    before = snapshot(case)
    with pytest.raises(NotImplementedError, match=f"{name} is given, which the .* lacks"):
        backend.call(OPERATOR.overload, **case, **UNUSED | {name: value})
    assert_unchanged(case, before)


def test_calls_that_leave_it_out_are_served(backend):
    case = valid_call("paged_decode")
    backend.call(OPERATOR.overload, **case, **UNUSED)
    oracle.assert_attention(case.pop("out"), oracle.paged_decode(**case))


def test_an_option_cannot_be_lost_on_its_way_to_a_backend():
    with pytest.raises(KeyError, match="flag"):
        attention.attend((), {"flag": False})
    with pytest.raises(TypeError, match="AttentionProblem lacks the fields"):
        Schema.of(OPERATOR.overload._schema, attention.AttentionProblem, attention._axes)


@pytest.mark.parametrize(
    "function", [npu_paged_ops.paged_prefill, npu_paged_ops.paged_decode, npu_paged_ops.varlen_attention]
)
def test_no_keyword_is_dropped_by_a_public_function(function):
    """One that a short cut forgot would be served, whatever its value."""
    for name in function.__kwdefaults__:
        with pytest.raises((TypeError, ValueError), match=name):
            function(**valid_call(function.__name__) | {name: object()})


def imports_of(folder):
    """The modules that a folder's files import, by absolute names."""
    for path in (PACKAGE / folder).rglob("*.py"):
        package = path.relative_to(PACKAGE.parent).parts[:-1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                base = [*package[: len(package) + 1 - node.level]] if node.level else []
                yield from (".".join(filter(None, [*base, node.module, x.name])) for x in node.names)
            elif isinstance(node, ast.Import):
                yield from (x.name for x in node.names)


@pytest.mark.parametrize("folder", ["ops", "backends/reference", "backends/cuda", "backends/ascend"])
def test_no_backend_is_imported_but_by_itself(folder):
    names = list(imports_of(folder))
    own = f"npu_paged_ops.{folder.replace('/', '.')}"
    assert any(name.startswith(own) for name in names)
    assert not [name for name in names if name.startswith("npu_paged_ops.backends") and not name.startswith(own)]
