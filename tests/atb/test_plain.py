"""`npu_paged_prefill`, `npu_paged_decode` and `npu_rope`."""

import inspect

import pytest
import torch

import npu_paged_ops
from npu_paged_ops import atb
from tests import oracle
from tests.atb.common import call, cpu_and_cuda, lengths_anywhere
from tests.backend import F32, only
from tests.cases import attention_case, expected_of, ints, nans, operator_of, randn, rope_tables

pytestmark = cpu_and_cuda

either = pytest.mark.parametrize("query_lens", [None, [5, 0, 16]])


def on_host(case, where):
    return [name for name in ("context_lens", "cu_seqlens_q") if name in case and where == "host"]


@pytest.mark.parametrize("name", ["paged_prefill", "paged_decode", "rope"])
def test_functions_and_operators_have_the_public_functions_arguments(name):
    signature = inspect.signature(getattr(npu_paged_ops, name))
    assert inspect.signature(getattr(atb, f"npu_{name}")) == signature
    schema = getattr(torch.ops.atb, f"npu_{name}").default._schema
    assert [x.name for x in schema.arguments] == [x.removeprefix("return_") for x in signature.parameters]
    assert not schema.returns


@either
@lengths_anywhere
def test_functions_return_their_results(backend, where, query_lens):
    case = attention_case([37, 0, 16], query_lens)
    result = call(backend, getattr(atb, f"npu_{operator_of(case)}"), case | {"return_lse": True}, on_host(case, where))
    oracle.assert_attention(result, expected_of(case))


@either
@lengths_anywhere
def test_operators_write_out_and_lse(backend, where, query_lens):
    case = attention_case([37, 0, 16], query_lens)
    outputs = {"out": nans(*case["query"].shape), "lse": nans(*case["query"].shape[:2], dtype=F32)}
    operator = getattr(torch.ops.atb, f"npu_{operator_of(case)}")
    assert call(backend, operator, case | outputs, on_host(case, where)) is None
    oracle.assert_attention(tuple(outputs.values()), expected_of(case))


@only("reference")
@either
def test_operators_pass_every_option_on(backend, query_lens):
    case = attention_case(
        [37, 0, 16], query_lens, scale=0.3, window=9, sinks=torch.randn(4), alibi_slopes=torch.rand(4), softcap=2.0,
        k_scale=torch.tensor([0.5, 2.0]), v_scale=torch.tensor(3.0), kv_layout="HND", batch_invariant=True,
    )  # fmt: skip
    case["bias"] = randn(len(case["query"]), 4, 37)
    case["value_cache"] = case["value_cache"].flip(0)
    case["value_block_table"] = len(case["value_cache"]) - 1 - case["block_table"].long()
    out = nans(*case["query"].shape)
    getattr(torch.ops.atb, f"npu_{operator_of(case)}")(**case, out=out)
    oracle.assert_attention(out, expected_of(case))


def test_rope_as_a_function_and_as_an_operator(backend):
    arguments, out = (
        (randn(3, 4, 32), ints([9, 0, 3], torch.int64), *rope_tables(10, 32, torch.float16)),
        nans(3, 4, 32),
    )
    assert backend.call(torch.ops.atb.npu_rope, *arguments, style="gptj", out=out) is None
    oracle.assert_rounded(out, oracle.rope(*arguments, style="gptj"))
    oracle.assert_rounded(backend.call(atb.npu_rope, *arguments), oracle.rope(*arguments))
