"""A kernel serves only the features that it declares."""

import ast
import re
from collections import namedtuple
from pathlib import Path

import pytest
import torch

import npu_paged_ops
from npu_paged_ops import backends
from npu_paged_ops.backends import ascend
from npu_paged_ops.ops import attention
from npu_paged_ops.ops._operator import Operator
from npu_paged_ops.ops._signatures import Schema
from tests import oracle
from tests.backend import BF16, only
from tests.calls import OPERATORS, assert_unchanged, snapshot, valid_call

PACKAGE = Path(npu_paged_ops.__file__).parent
UNUSED = {"tensor": None, "number": None, "flag": False}
FIELDS = attention.AttentionProblem.__annotations__ | dict.fromkeys(UNUSED, object)
DEFAULTS = [*attention.AttentionProblem._field_defaults.values(), *UNUSED.values()]


class MadeUp(namedtuple("MadeUp", FIELDS, defaults=DEFAULTS)):
    __annotations__ = FIELDS
    visible, is_mla = attention.AttentionProblem.visible, attention.AttentionProblem.is_mla
    one_query = attention.AttentionProblem.one_query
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

each_option = pytest.mark.parametrize(("name", "value"), [("tensor", torch.ones(1)), ("number", 0.0), ("flag", True)])


@each_option
def test_every_backend_refuses_a_made_up_option(backend, name, value):
    case = valid_call("paged_decode")
    before = snapshot(case)
    with pytest.raises(NotImplementedError, match=f"{name} is given, which the .* lacks"):
        backend.call(OPERATOR.overload, **case, **UNUSED | {name: value})
    assert_unchanged(case, before)


@only("interpreter")
@each_option
def test_the_hopper_kernel_leaves_a_made_up_option_to_the_portable_ones(backend, name, value):
    from npu_paged_ops.backends.cuda.attention import select
    from npu_paged_ops.backends.cuda.runtime.gpu import Gpu

    call, h100 = MadeUp(**valid_call("paged_prefill", dtype=BF16)), Gpu(90, 132, 227 << 10)
    assert select.why_not_hopper(call, h100) is None
    assert select.why_not_hopper(call._replace(**{name: value}), h100) == f"a call without {name}"


def test_calls_that_leave_it_out_are_served(backend):
    case = valid_call("paged_decode")
    backend.call(OPERATOR.overload, **case, **UNUSED)
    oracle.assert_attention(case.pop("out"), oracle.paged_decode(**case))


def test_an_option_cannot_be_lost_on_its_way_to_a_backend():
    with pytest.raises(KeyError, match="flag"):
        attention.attend((), {"flag": False})
    with pytest.raises(TypeError, match="AttentionProblem lacks the fields"):
        Schema.of(OPERATOR.overload._schema, attention.AttentionProblem, attention._axes)


@pytest.mark.parametrize("operator", OPERATORS)
def test_no_keyword_is_dropped_by_a_public_function(operator):
    """One that a short cut forgot would be served, whatever its value."""
    function = getattr(npu_paged_ops, operator)
    for name in function.__kwdefaults__ or ():
        with pytest.raises((TypeError, ValueError), match=name):
            function(**valid_call(operator) | {name: object()})


@pytest.mark.parametrize("operator", ascend.BACKEND.kernels)
def test_ascends_plugin_is_handed_every_feature_that_it_declares(operator):
    """It gets only what its schema names, and several operators share a list of features."""
    source = "".join(path.read_text("utf-8") for path in Path(__file__).parents[1].glob("op_plugin/*.cpp"))
    joined = re.sub(r'"\s+"', "", source)
    schema = torch._C.parse_schema(re.search(rf'"({operator}\.npu\(.*?)"', joined)[1])
    handed = {x.name for x in schema.arguments}
    if {"score_factor", "value_factor"} <= handed:
        handed |= {"scale", "k_scale_number", "v_scale_number"}
    assert {x.partition("=")[0] for x in ascend.BACKEND.kernels[operator].features.split()} <= handed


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


def test_only_the_integrations_import_an_engine():
    folders = [path.name for path in PACKAGE.iterdir() if path.is_dir()]
    engines = {"vllm", "vllm_ascend", "transformers"}
    assert [x for x in folders if engines & {name.partition(".")[0] for name in imports_of(x)}] == ["integrations"]
