"""The `npu_*` operators beside the real torch_npu: their tests under `override()`, and where each call goes."""

import npu_sim_counts
import pytest
import torch
import torch_npu

from npu_paged_ops import npu as names
from npu_paged_ops._adapters import _register
from tests.ascend.test_simulated_override import in_a_graph, kernels_of
from tests.atb.common import assert_succeeded, python
from tests.backend import Mirror
from tests.npu import test_cache, test_fused, test_layers, test_other_attention, test_sparse
from tests.npu.common import Case
from tests.npu.test_overloads import ENTRIES, FUSED, sample

pytestmark = pytest.mark.ascend

for module in (test_cache, test_fused, test_other_attention, test_sparse):
    globals().update({name: test for name, test in vars(module).items() if name.startswith("test_")})
test_mrope = test_layers.test_mrope


def as_the_vendors(kernel_of):
    """The vendor's kernels need a real NPU, so others stand in for them."""
    library = torch.library.Library("npu", "IMPL")
    for name, entry in ENTRIES.items():
        if name != "npu_format_cast":  # which torch_npu itself needs
            library.impl(name, kernel_of(entry), "PrivateUse1")
    names.override()
    yield
    names.restore()
    library._destroy()


@pytest.fixture
def backend(npu):
    """A call that is passed on does what the shared tests expect."""
    for _ in as_the_vendors(lambda entry: entry.adapter):
        yield npu


@pytest.fixture
def vendor_calls():
    calls = []

    def noting(entry):
        return lambda *args, **kwargs: calls.append(entry.overload) or entry.fake_kernel(*args, **kwargs)

    for _ in as_the_vendors(noting):
        yield calls


def test_the_real_torch_npu_has_our_schemas_and_keeps_its_kernels():
    assert not (_register.DEFINED_HERE | _register.LEFT_ALONE) & set(ENTRIES)
    for name, entry in ENTRIES.items():
        (kernel,) = [x for x in torch._C._dispatch_dump(f"npu::{name}").splitlines() if x.startswith("PrivateUse1")]
        assert ".cpp" in kernel and hasattr(torch_npu, entry.name), name


@pytest.mark.parametrize("overload", [name for name in ENTRIES if name != "npu_format_cast"])
def test_only_what_needs_our_kernels_is_replaced(vendor_calls, overload):
    with npu_sim_counts.record() as launches:
        ENTRIES[overload].operator()(**Mirror("npu")(sample(overload)))
    ours = any(word in overload for word in ("attention", "pa_kv_cache", "mrope")) and not overload.startswith("_")
    assert (bool(launches), vendor_calls) == ((True, []) if ours else (False, [overload]))


def test_what_we_lack_graphs_and_training_go_to_the_vendor(vendor_calls):
    case, fused = Case([3], [19], cache=3), torch_npu.npu_fused_infer_attention_score
    arguments, out = Mirror("npu")((case.arguments, case.outputs()))
    assert kernels_of(fused, **arguments) == {"npo_attention"}
    assert not kernels_of(fused, **arguments, antiquant_scale=out[1])
    assert not kernels_of(fused.out, **arguments, workspace=out[1], out=out)
    assert not kernels_of(in_a_graph, fused, **arguments)
    arguments = Mirror("npu")(sample("npu_fusion_attention"))
    arguments["query"].requires_grad_()
    assert not kernels_of(torch_npu.npu_fusion_attention, **arguments)
    assert vendor_calls == [FUSED, f"{FUSED}.out", FUSED, "npu_fusion_attention"]


@pytest.mark.parametrize(
    ("setting", "module", "replaced"),
    [("1", "npu, atb", [True, False]), ("all", "npu", [True, True]), ("all", "atb", [True, True])],
)
def test_the_environment_variable(setting, module, replaced):
    script = f"""
import torch
from npu_paged_ops import {module}
dumps = [torch._C._dispatch_dump(name).splitlines() for name in ("atb::_npu_reshape_and_cache", "npu::npu_mrope")]
assert [".cpp" not in next(x for x in dump if x.startswith("PrivateUse1")) for dump in dumps] == {replaced}
"""
    assert_succeeded(python("-c", script, NPU_PAGED_OPS_OVERRIDE=setting))
