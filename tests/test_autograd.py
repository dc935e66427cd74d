"""The operators have no derivative, and no mode of autograd may silently work without one."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad

import npu_paged_ops
from tests.atb.test_tracing import WORKING, operator_of, sample
from tests.backend import Mirror, never
from tests.calls import OPERATORS, WRITTEN, assert_unchanged, full_call, snapshot, tensors_of, valid_call
from tests.test_compile import PrivateCalls

IN_PLACE = "modified by an inplace operation"


def loss_on(x):
    weight = torch.ones((), dtype=x.dtype, device=x.device, requires_grad=True)
    return (weight * x).sum()


def check_versions(call, arguments, written, mode=contextlib.nullcontext):
    """A backward pass that needs an argument raises if the call wrote it, and otherwise works."""
    losses = {name: loss_on(x) for name, x in tensors_of(arguments).items() if x.is_floating_point()}
    with mode():
        call(**arguments)
    for name, loss in losses.items():
        with pytest.raises(RuntimeError, match=IN_PLACE) if name in written else contextlib.nullcontext():
            loss.backward()


def on_device(backend, case):
    return case | {name: x.clone().to(backend.device) for name, x in tensors_of(case).items()}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("operator", WRITTEN)
def test_an_overwritten_tensor_spoils_the_backward_pass(backend, operator, mode):
    with backend.active():
        for _ in ("first", "warm"):
            arguments = on_device(backend, valid_call(operator))
            check_versions(getattr(npu_paged_ops, operator), arguments, WRITTEN[operator], mode)


def test_a_write_to_a_view_counts_for_its_base(backend):
    arguments = on_device(backend, valid_call("rope"))
    qk = torch.stack([arguments["x"]] * 2, 1)
    loss = loss_on(qk)
    with backend.active():
        npu_paged_ops.rope(**arguments | {"x": qk[:, 1], "out": qk[:, 1]})
    with pytest.raises(RuntimeError, match=IN_PLACE):
        loss.backward()


@never("interpreter")
@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("operator", ["paged_decode", "rope", "rope_and_store"])
def test_an_exported_program_runs_with_grad_mode_on_but_not_backwards(backend, operator, decomposed):
    arguments, name = on_device(backend, valid_call(operator)), "x" if operator == "rope" else "query"
    x = arguments.pop(name)
    arguments.pop("out", None)

    class Model(torch.nn.Linear):
        def forward(self, x, arguments):
            fused = torch.cat([x, x], 1) * self.weight
            result = getattr(npu_paged_ops, operator)(fused.chunk(2, 1)[0], **arguments)
            return fused if operator == "rope_and_store" else fused.sum() + result

    model = Model(1, 1, device=x.device, dtype=x.dtype)
    with torch.no_grad():
        program = torch.export.export(model, (x, snapshot(arguments)))
        expected = model(x, snapshot(arguments))
    result = (program.run_decompositions() if decomposed else program).module()(x, arguments)
    assert torch.equal(result, expected)
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


def test_a_refused_call_spoils_nothing():
    def refused(**arguments):
        with pytest.raises(IndexError):
            npu_paged_ops.rope(**arguments)

    case = valid_call("rope")
    check_versions(refused, case | {"positions": case["positions"] + 50}, [])


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("overload", WORKING)
@never("ascend", "interpreter")
def test_the_vendors_names_count_their_writes(backend, overload, mode):
    operator = operator_of(overload)
    written = [x.name for x in operator._schema.arguments if x.is_write and "get_workspace" not in overload]
    check_versions(operator, on_device(backend, sample(overload)), written, mode)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@never("interpreter")
def test_a_compiled_write_counts(backend, compiler):
    torch.compiler.reset()
    compiled = torch.compile(npu_paged_ops.rope_and_store, backend=compiler, fullgraph=True)
    check_versions(compiled, on_device(backend, valid_call("rope_and_store")), WRITTEN["rope_and_store"])


@pytest.mark.parametrize("rope", [npu_paged_ops.rope, torch.ops.atb.npu_rope], ids=["ours", "atb"])
def test_a_write_between_a_compiled_forward_and_its_backward(rope):
    def function(weight, x, out, **rotation):
        out = out * 2
        loss = (weight * out).sum()
        rope(x, **rotation, out=out)
        return loss

    torch.compiler.reset()
    weight, compiled = torch.ones(1, requires_grad=True), torch.compile(function, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=IN_PLACE):
        compiled(weight, **valid_call("rope")).backward()


def test_a_compiled_call_of_the_vendors_refuses_grad_as_an_eager_one_does():
    torch.compiler.reset()
    operator, arguments = torch.ops.atb._npu_paged_attention, sample("_npu_paged_attention")
    arguments["query"].requires_grad_()
    compiled = torch.compile(lambda arguments: operator(**arguments), backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match="query requires grad"):
        compiled(arguments)
    with torch.no_grad():
        compiled(arguments)


def with_a_dual(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, torch.ones_like(x)))


def under_jvp(function, x):
    torch.func.jvp(lambda x: (function(x), x + 0)[1], (x,), (torch.ones_like(x),))


def under_an_outer_jvp(function, x):
    """The innermost transform knows nothing of the tangent."""
    under_jvp(lambda x: under_jvp(lambda _: function(x), torch.zeros(1)), x)


def check_tangents_refused(call, arguments, differentiate):
    before = snapshot(arguments)
    for name, x in tensors_of(arguments).items():
        if x.is_floating_point():
            with pytest.raises(RuntimeError, match=f"{name} has a tangent"):
                differentiate(lambda x, name=name: call(**arguments | {name: x}), x.clone())
    assert_unchanged(arguments, before)


@pytest.mark.parametrize("differentiate", [with_a_dual, under_jvp, under_an_outer_jvp])
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_tangent_is_refused(operator, differentiate):
    check_tangents_refused(getattr(npu_paged_ops, operator), full_call(operator), differentiate)


@pytest.mark.parametrize("differentiate", [with_a_dual, under_jvp])
@pytest.mark.parametrize("overload", WORKING)
def test_the_vendors_names_refuse_a_tangent(overload, differentiate):
    check_tangents_refused(operator_of(overload), sample(overload), differentiate)


@pytest.mark.parametrize("differentiate", [with_a_dual, under_jvp])
def test_a_tangent_on_a_number_or_across_ranks_is_refused(differentiate):
    case = valid_call("paged_decode")
    check_tangents_refused(
        lambda scale: npu_paged_ops.paged_decode(**case, scale=scale), {"scale": torch.ones(())}, differentiate
    )
    parts = {"out": torch.zeros(1, 2, 8), "lse": torch.zeros(1, 2)}
    check_tangents_refused(npu_paged_ops.distributed.merge_across_ranks, parts, differentiate)


@pytest.mark.parametrize("differentiate", [with_a_dual, under_jvp])
def test_a_call_that_no_tangent_reaches_is_served(backend, differentiate):
    arguments = Mirror(backend.device)(valid_call("rope"))
    with backend.active():
        expected = npu_paged_ops.rope(**arguments | {"out": None})
        differentiate(lambda _: npu_paged_ops.rope(**arguments), torch.zeros(1))
    assert torch.equal(arguments["out"], expected)


def test_tangents_are_seen_under_a_dispatch_mode():
    """It switches autograd off for the kernel, as Inductor does."""
    case = valid_call("rope")
    with forward_ad.dual_level(), PrivateCalls():
        npu_paged_ops.rope(**case)
        with pytest.raises(RuntimeError, match="x has a tangent"):
            npu_paged_ops.rope(**case | {"x": forward_ad.make_dual(case["x"], case["x"])})


@pytest.mark.parametrize("rope", [npu_paged_ops.rope, torch.ops.atb.npu_rope], ids=["ours", "atb"])
def test_func_grad(rope):
    case = valid_call("rope", dtype=torch.float32)

    def loss(weight, saved, out):
        saved = saved()
        result = (weight * saved).sum()
        rope(**case | {"out": out(saved)})
        return result

    grad = torch.func.grad(loss)
    torch.testing.assert_close(grad(torch.ones(()), case["x"].clone, torch.empty_like), case["x"].sum())
    with pytest.raises(RuntimeError, match=IN_PLACE):
        grad(torch.ones(()), case["x"].clone, lambda saved: saved)
    with pytest.raises(RuntimeError, match="would mutate a captured Tensor"):
        grad(torch.ones(()), lambda: case["out"], lambda saved: saved)
    with pytest.raises(RuntimeError, match="x requires grad"):
        torch.func.grad(lambda x: (rope(**case | {"x": x, "out": (out := torch.empty_like(x))}), out.sum())[1])(
            case["x"]
        )
