"""Where calls of torch_npu's `atb` operators go. The model's counts tell whether our kernel ran."""

import npu_sim_counts
import pytest
import torch
import torch_npu

from npu_paged_ops import atb
from tests.atb.common import assert_rows, assert_succeeded, paged_call, python
from tests.backend import Mirror
from tests.cases import expected_of

pytestmark = pytest.mark.ascend


@pytest.fixture
def vendor_calls():
    """The vendor's kernels need a real NPU, so these stand in for some, and note their arguments."""
    calls, library = [], torch.library.Library("atb", "IMPL")

    def note(*args, **kwargs):
        calls.append((args, kwargs))

    def note_and_give_a_workspace(*args):
        note(*args)
        return torch.empty(64, dtype=torch.uint8, device="npu")

    for name in ("_npu_paged_attention", "_npu_paged_attention_quant", "_npu_reshape_and_cache"):
        library.impl(name, note, "PrivateUse1")
    library.impl("_npu_paged_attention_get_workspace", note_and_give_a_workspace, "PrivateUse1")
    atb.override()
    yield calls
    atb.restore()
    library._destroy()


def decode_call(lengths="host"):
    case, arguments = paged_call([20, 300])
    on_device = Mirror("npu")(arguments)
    if lengths == "host":
        on_device["context_lens"] = arguments["context_lens"]
    return expected_of(case), on_device


def kernels_of(function, *args, **kwargs):
    with npu_sim_counts.record() as launches:
        function(*args, **kwargs)
    return {launch.kernel for launch in launches} - {"npo_attention_combine"}


def in_a_graph(function, **kwargs):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        function(**kwargs)
    graph.replay()
    torch.npu.synchronize()


def test_override_and_restore_may_be_repeated(vendor_calls):
    for _ in range(2):
        expected, call = decode_call()
        atb.override()
        assert kernels_of(torch_npu._npu_paged_attention, **call) == {"npo_attention"} and not vendor_calls
        assert_rows(call["out"].cpu(), expected)
        atb.restore()
        atb.restore()
        assert kernels_of(torch_npu._npu_paged_attention, **call) == set() and vendor_calls.pop()


def test_it_covers_all_the_vendors_operators_but_get_workspace():
    def native():
        kernels = {entry.overload: torch._C._dispatch_dump(f"atb::{entry.overload}") for entry in atb._ADAPTERS}
        lines = {
            name: next(x for x in dump.splitlines() if x.startswith("PrivateUse1")) for name, dump in kernels.items()
        }
        return {name for name, line in lines.items() if ".cpp" in line}

    vendors = {entry.overload for entry in atb._ADAPTERS if entry.vendors}
    assert native() == vendors
    atb.override()
    during = native()
    atb.restore()
    assert during == {name for name in vendors if "get_workspace" in name or "matmul" in name}
    assert native() == vendors


def test_a_mode_that_we_lack_goes_to_the_vendor_with_its_arguments(vendor_calls):
    rows, cache = torch.empty(3, 2, 32, device="npu"), torch.empty(5, 4, 16, 16, device="npu")  # the shape of NZ
    slots = torch.zeros(3, dtype=torch.int32).npu()
    assert kernels_of(torch_npu._npu_reshape_and_cache, rows, rows, cache, cache, slots) == set()
    assert [x.data_ptr() for x in vendor_calls[0][0]] == [x.data_ptr() for x in (rows, rows, cache, cache, slots)]
    int8 = {"quant_type": 1, "outdata_type": 1, "k_descale": rows, "v_descale": rows}
    assert kernels_of(torch_npu._npu_paged_attention_quant, **decode_call()[1], **int8) == set()
    assert len(vendor_calls) == 2


def test_a_bad_argument_is_named_and_not_passed_on(vendor_calls):
    with pytest.raises(ValueError, match="num_heads"):
        torch_npu._npu_paged_attention(**decode_call()[1] | {"num_heads": 6})
    assert not vendor_calls


@pytest.mark.parametrize("lengths", ["host", "device"])
@pytest.mark.parametrize("how", ["workspace", "capture"])
def test_only_host_lengths_that_a_graph_may_update_go_to_the_vendor(vendor_calls, lengths, how):
    expected, call = decode_call(lengths)
    if how == "workspace":
        workspace = torch_npu._npu_paged_attention_get_workspace(**call)
        assert len(workspace) == 64 and vendor_calls.pop()
        kernels = kernels_of(torch_npu._npu_paged_attention, **call, workspace=workspace)
        assert all(kwargs["workspace"] is workspace for _, kwargs in vendor_calls)
    else:
        kernels = kernels_of(in_a_graph, torch_npu._npu_paged_attention, **call)
    assert (kernels, len(vendor_calls)) == ((set(), 1) if lengths == "host" else ({"npo_attention"}, 0))
    if lengths == "device":
        assert_rows(call["out"].cpu(), expected)


def test_our_own_names_need_no_override():
    _, call = decode_call("device")
    tensors = [call[name] for name in ("query", "key_cache", "value_cache", "block_table", "context_lens")]
    assert kernels_of(torch.ops.atb.npu_paged_decode, *tensors, out=call["out"]) == {"npo_attention"}


def test_the_environment_variable_overrides_and_the_real_vendor_kernel_stays_reachable():
    script = """
import torch, torch_npu, npu_paged_ops.atb, npu_sim_counts
rows, slots = torch.ones(1, 2, 32).half().npu(), torch.zeros(1, dtype=torch.int32).npu()
cache = torch.zeros(1, 16, 2, 32).half().npu()
torch_npu._npu_reshape_and_cache_siso(rows, cache, slots)
assert cache.cpu().sum() == 64 and npu_sim_counts.launches() == {"npo_cache_store": 1}
print("ours ran", flush=True)
torch_npu._npu_reshape_and_cache_siso(rows, cache.view(1, 4, 16, 16), slots)
"""
    process = python("-c", script, NPU_PAGED_OPS_OVERRIDE="1")
    assert "ours ran" in process.stdout, process.stderr
    assert "Overriding" not in process.stderr
    assert "CreateOperation failed" in process.stderr, process.stderr  # the vendor's code, finding that ATB is a stub


def test_override_without_the_extension_fails_at_once(tmp_path):
    script = """
import pytest, npu_paged_ops.atb
with pytest.raises(RuntimeError, match="need the Ascend extension"):
    npu_paged_ops.atb.override()
"""
    assert_succeeded(python("-c", script, _NPU_PAGED_OPS_PLUGIN_DIR=str(tmp_path)))


def test_override_at_import_leaves_the_kernels_unloaded():
    """Loading them starts CANN's runtime, and a server may not have chosen its devices yet."""
    script = """
import pathlib, torch, torch_npu, npu_paged_ops.atb
def loaded():
    return "libnpu_paged_ops_kernels" in pathlib.Path("/proc/self/maps").read_text()
assert not loaded()
part = torch.ones(1, 1, 8).npu(), torch.zeros(1, 1).npu()
npu_paged_ops.merge_attention(*part, *part)
assert loaded()
"""
    assert_succeeded(python("-c", script, NPU_PAGED_OPS_OVERRIDE="1"))
