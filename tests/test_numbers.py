"""Numbers in every form that PyTorch's attention takes, eager and traced, and per-head values in any float dtype."""

import numpy as np
import pytest
import torch
from torch._dynamo.decorators import mark_unbacked
from torch._dynamo.utils import counters
from torch.export import Dim

import npu_paged_ops as ops
from npu_paged_ops import atb
from tests import oracle
from tests.atb.test_tracing import operator_of, sample
from tests.backend import BF16, F16, Mirror, never, only
from tests.calls import OPERATORS, assert_right, assert_unchanged, snapshot, tensors_of, valid_call
from tests.cases import attend, expected_of, randn
from tests.test_compiled_pools import Calling, _fresh_compiler  # noqa: F401

NUMBERS = {  # all exact in bfloat16
    "paged_decode": {"scale": 0.25},
    "paged_prefill": {"scale": 0.25, "softcap": 3.0, "window": 5, "k_scale": 0.5, "v_scale": 2},
    "varlen_attention": {"scale": 0.25, "softcap": 3.0, "window": 5},
    "mla_decode": {"scale": 0.125},
    "sparse_mla": {"scale": 0.125},
    "paged_cache_store": {"k_scale": 0.5, "v_scale": 4},
    "rope_and_store": {"k_scale": 0.5, "v_scale": 4},
}


def doubled(numbers):
    return {name: 2 * x for name, x in numbers.items()}


def check_as_python(backend, operator, call, numbers):
    """`call(case)` must give the bits that these Python numbers give, which other tests hold to the oracle."""
    case = {name: x for name, x in valid_call(operator).items() if name not in numbers}
    expected = snapshot(case)
    getattr(backend, operator)(**expected, **numbers)
    backend.call(call, case)
    assert_unchanged(case, expected)


@pytest.mark.parametrize("operator", NUMBERS)
def test_host_tensors_as_numbers(backend, operator):
    held = {name: torch.tensor(x) for name, x in NUMBERS[operator].items()}
    check_as_python(backend, operator, lambda case: getattr(ops, operator)(**case, **held), NUMBERS[operator])


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_device_tensors_as_numbers(backend, dtype):
    case = valid_call("paged_decode")
    del case["out"]
    held = {"scale": torch.tensor(0.25, dtype=dtype), "softcap": torch.tensor(3), "window": torch.tensor(5).int()}
    result = attend(backend, case | held)
    oracle.assert_attention(result, expected_of(case | {"scale": 0.25, "softcap": 3.0, "window": 5}))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("scale", torch.ones(1), TypeError),
        ("scale", torch.tensor(True), TypeError),
        ("scale", torch.tensor(1j), TypeError),
        ("scale", torch.tensor(torch.nan), ValueError),
        ("scale", torch.ones((), requires_grad=True), RuntimeError),
        ("softcap", torch.tensor(0.0), ValueError),
        ("window", torch.tensor(2.0), TypeError),
        ("window", torch.tensor(0), ValueError),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensor_that_holds_no_good_number(name, value, error, compiled):
    case = valid_call("paged_decode")
    before = snapshot(case)
    decode = torch.compile(ops.paged_decode, backend="aot_eager") if compiled else ops.paged_decode
    with pytest.raises(error, match=f"{name} (must|requires)"):
        decode(**case, **{name: value})
    assert_unchanged(case, before)


@pytest.mark.parametrize(
    ("operator", "compiler"),
    [*[(name, "aot_eager") for name in NUMBERS], pytest.param("paged_prefill", "inductor", marks=never("ascend"))],
)
@never("interpreter")
def test_a_compiled_call_reads_its_tensors_each_time(backend, operator, compiler):
    held = {name: torch.tensor(x) for name, x in NUMBERS[operator].items()}
    compiled = torch.compile(lambda case: getattr(ops, operator)(**case, **held), backend=compiler, fullgraph=True)
    check_as_python(backend, operator, compiled, NUMBERS[operator])
    for x in held.values():
        x.mul_(2)
    check_as_python(backend, operator, compiled, doubled(NUMBERS[operator]))
    assert counters["stats"]["unique_graphs"] == 1


@never("interpreter")
def test_an_exported_call_reads_its_tensors_each_time(backend):
    example = Mirror(backend.device)(valid_call("paged_decode") | {"scale": torch.tensor(0.25)})
    run = torch.export.export(Calling(ops.paged_decode), (example,)).module()
    scale = torch.tensor(0.5, device=backend.device)
    check_as_python(backend, "paged_decode", lambda case: run(case | {"scale": scale}), {"scale": 0.5})


@only("cuda")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_device_tensor_is_not_frozen_into_a_graph(backend, compiled):
    decode = torch.compile(ops.paged_decode, backend="aot_eager", fullgraph=True) if compiled else ops.paged_decode
    case = Mirror("cuda")(valid_call("paged_decode") | {"scale": torch.tensor(0.25)})
    decode(**case)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        case["out"].zero_()  # an empty graph draws a warning
        with pytest.raises(NotImplementedError, match=r"scale is a tensor .* capture"):
            decode(**case)


@only("cuda")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.cached
def test_inductors_graphs_follow_a_tensor(backend, device):
    scale, case = torch.tensor(0.0, device=device), valid_call("paged_decode")
    del case["out"]
    compiled = torch.compile(lambda case: ops.paged_decode(**case, scale=scale) * 1, mode="reduce-overhead")
    for value in (0.5, 0.25, 0.125, 0.0625):  # a warm-up, a capture and replays
        scale.fill_(value)
        oracle.assert_attention(backend.call(compiled, case), expected_of(case | {"scale": value}))


class Holding(torch.nn.Module):
    def __init__(self, function, options):
        super().__init__()
        self.function, self.options = function, options

    def forward(self, case):
        return self.function(**case, **self.options)


@pytest.mark.parametrize(("real", "integer"), [(np.float64, np.int64), (np.float32, np.int32)])
@pytest.mark.parametrize("operator", NUMBERS)
@never("interpreter")
def test_numpy_scalars_that_a_module_holds(backend, operator, real, integer):
    for numbers in NUMBERS[operator], doubled(NUMBERS[operator]):  # the second module must not get the first's
        held = {name: (real if isinstance(x, float) else integer)(x) for name, x in numbers.items()}
        compiled = torch.compile(Holding(getattr(ops, operator), held), backend="aot_eager", fullgraph=True)
        check_as_python(backend, operator, compiled, numbers)


@never("interpreter")
def test_numpy_flags_that_a_module_holds(backend):
    case = valid_call("paged_prefill")
    del case["out"]
    for flag in (True, False):
        flags = dict.fromkeys(["causal", "return_lse", "batch_invariant"], np.bool_(flag))
        compiled = torch.compile(Holding(atb.npu_paged_prefill, flags), backend="aot_eager", fullgraph=True)
        result = backend.call(compiled, case)
        assert isinstance(result, tuple) == flag
        oracle.assert_attention(result, expected_of(case | {"causal": flag}))


@never("interpreter")
def test_a_numpy_scalar_that_the_function_computes(backend):
    def decode(case):
        ops.paged_decode(**case, scale=1 / np.sqrt(16), k_scale=np.float32(2) * 2)

    compiled = torch.compile(decode, backend="aot_eager", fullgraph=True)
    check_as_python(backend, "paged_decode", compiled, {"scale": 0.25, "k_scale": 4.0})


@never("interpreter")
def test_symbolic_arguments(backend):
    compiled = torch.compile(
        lambda case, numbers: ops.paged_prefill(**case, **numbers), backend="aot_eager", fullgraph=True
    )
    numbers = NUMBERS["paged_prefill"]
    for now in numbers, doubled(numbers), *[doubled(numbers) | {"window": window} for window in range(2, 12)]:
        check_as_python(backend, "paged_prefill", lambda case, now=now: compiled(case, now), now)


@never("interpreter")
def test_numbers_that_an_exported_function_takes_from_sizes(backend):
    def decode(query, **case):
        batch, heads, d = query.shape
        return ops.paged_decode(query, **case, scale=1 / d, window=batch + 1, k_scale=heads)

    example, batch = valid_call("paged_decode"), Dim("batch")
    shapes = {name: None if name.endswith("_cache") else {0: batch} for name in example}
    shapes["query"] = {0: batch, 1: Dim.AUTO, 2: Dim.AUTO}
    program = torch.export.export(Calling(decode), (Mirror(backend.device)(example),), dynamic_shapes=[shapes])
    case = valid_call("paged_decode", [2, 0, 50, 7, 1])
    before = snapshot(case) | {"scale": 1 / case["query"].shape[2], "window": 6, "k_scale": 4.0}
    assert_right("paged_decode", before, case, backend.call(program.module(), case))


@pytest.mark.parametrize(
    ("operator", "compiler"),
    [*[(name, "aot_eager") for name in OPERATORS], pytest.param("rope_and_store", "inductor", marks=never("ascend"))],
)
@never("interpreter")
def test_an_unbacked_batch_size(backend, operator, compiler):
    compiled = torch.compile(getattr(ops, operator), backend=compiler, fullgraph=True)

    def marked(**case):
        for name, x in tensors_of(case).items():
            if not name.endswith("_cache") and name not in ("cos", "sin"):
                mark_unbacked(x, 0)
        return compiled(**case)

    for lengths in [37, 3, 19], [9], [2, 0, 50, 7, 1]:
        case = valid_call(operator, lengths)
        case.update({name: x.clone() for name, x in tensors_of(case).items()})
        assert_right(operator, snapshot(case), case, backend.call(marked, **case))
    assert counters["stats"]["unique_graphs"] == 1


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_unbacked_sizes_that_size_the_outputs():
    def layer(query, key_cache, value_cache, block_table, context_lens):
        out, lse = ops.paged_decode(query, key_cache, value_cache, block_table, context_lens, return_lse=True)
        loaded = ops.paged_cache_load(key_cache, value_cache, block_table, context_lens)
        return ops.merge_attention(out, lse, out, lse)[0], loaded[0]

    case = snapshot(valid_call("paged_decode"))
    del case["out"]
    for name in ("query", "block_table", "context_lens"):
        mark_unbacked(case[name], 0)
    out, key = torch.compile(layer, backend="aot_eager", fullgraph=True)(**case)
    oracle.assert_attention(out, expected_of(case))
    oracle.assert_same_bits(key, oracle.paged_cache_load(*list(case.values())[1:])[0])


@pytest.mark.parametrize("overload", ["_npu_paged_attention", "_npu_reshape_and_cache", "_npu_rotary_embedding"])
def test_the_vendors_names_take_an_unbacked_batch_size(overload):
    operator, eager = operator_of(overload), sample(overload)
    traced = snapshot(eager)
    for name, x in tensors_of(traced).items():
        if not name.endswith("_cache"):
            mark_unbacked(x, 0)
    arguments = [traced[x.name] for x in operator._schema.arguments if x.name in traced]
    torch.compile(lambda arguments: operator(*arguments), backend="aot_eager", fullgraph=True)(arguments)
    operator(**eager)
    assert_unchanged(traced, eager)


PER_HEAD_DTYPES = pytest.mark.parametrize("dtype", [F16, BF16, torch.float64])


def check_as_float32(call, case, values):
    expected = snapshot(case)
    wanted = call(**expected, **{name: x.float() for name, x in values.items()})
    torch.testing.assert_close(call(**case, **values), wanted, rtol=0, atol=0)
    assert_unchanged(case, expected)


def positive(count, dtype):
    return (torch.rand(count, dtype=torch.float64) + 0.5).to(dtype)


@PER_HEAD_DTYPES
@pytest.mark.parametrize("names", [["sinks", "v_scale"], ["sinks", "alibi_slopes", "k_scale"]], ids="+".join)
@pytest.mark.parametrize("operator", ["paged_decode", "paged_prefill"])
def test_per_head_values_of_attention(backend, operator, names, dtype):
    values = {name: positive(2 if name.endswith("_scale") else 4, dtype) for name in names}
    check_as_float32(getattr(backend, operator), valid_call(operator, [37, 0, 19]) | {"return_lse": True}, values)


@PER_HEAD_DTYPES
@pytest.mark.parametrize("operator", ["paged_cache_store", "rope_and_store"])
def test_per_head_scales_of_a_store(backend, operator, dtype):
    values = {"k_scale": positive(2, dtype), "v_scale": positive(1, dtype)}
    check_as_float32(getattr(backend, operator), valid_call(operator), values)


@PER_HEAD_DTYPES
@never("ascend")
def test_the_vendors_slopes(backend, dtype):
    case = sample("_npu_flash_attention_prefix_v2.out") | {"mask": randn(256, 256), "mask_type": 4}
    operator = operator_of("_npu_flash_attention_prefix_v2.out")
    check_as_float32(lambda **case: backend.call(operator, **case), case, {"slopes": -positive(4, dtype)})
