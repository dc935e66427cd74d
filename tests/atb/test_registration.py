"""Schemas, and life beside torch_npu. Registration lasts for a process, so most of these tests start one."""

import pytest
import torch

from npu_paged_ops import atb
from npu_paged_ops.testing import SupportedDevices
from tests.atb.common import assert_succeeded, python

OURS = {"npu_paged_prefill", "npu_paged_decode", "npu_rope"}

STORE_ON_THE_CPU = """
cache = torch.zeros(2, 4, 1, 8)
torch.ops.atb._npu_reshape_and_cache_siso(torch.ones(1, 1, 8), cache, torch.tensor([5]))
assert cache.sum() == cache[1, 1].sum() == 8
"""

# A torch_npu with one schema that we know, which has a kernel and a fake of its own, and two that we do not.
OTHER_RELEASE = """
import types, torch
atb = types.ModuleType("atb")
library = torch.library.Library("atb", "FRAGMENT")
library.define("_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()")
library.define("_npu_paged_attention(Tensor query, Tensor(a!) out) -> ()")
library.define("npu_ring_mla.out(Tensor query, *, Tensor(a!) out) -> ()")
calls = []
for key in ("PrivateUse1", "Meta"):
    library.impl("_npu_reshape_and_cache_siso", lambda *args, key=key: calls.append(key), key)
"""


def test_the_module_offers_every_operator_of_the_table():
    names = {entry.name for entry in atb._ADAPTERS}
    assert names | {"override", "restore"} == set(atb.__all__)
    assert {entry.overload for entry in atb._ADAPTERS if not entry.vendors} == OURS
    assert all(getattr(atb, name) is getattr(torch.ops.atb, name) for name in names - OURS)


@pytest.mark.parametrize("entry", atb._ADAPTERS, ids=lambda entry: entry.overload)
def test_every_overload_has_its_schema_and_kernels(entry):
    overload = entry.operator()
    assert overload._schema == torch._C.parse_schema(f"atb::{entry.schema}")
    for key in ("CPU", "CUDA", "Meta"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key)


def test_another_release_keeps_its_kernels_and_draws_one_warning(tmp_path):
    (tmp_path / "torch_npu.py").write_text(OTHER_RELEASE)
    script = f"""
import sys, warnings, torch, npu_paged_ops
assert "torch_npu" not in sys.modules
assert not [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("atb::")]

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    from npu_paged_ops import atb
import torch_npu
(message,) = [str(warning.message) for warning in caught]
assert message.endswith(": _npu_paged_attention, npu_ring_mla.out"), message
assert not torch._C._dispatch_has_kernel_for_dispatch_key("atb::_npu_paged_attention", "CPU")
assert torch._C._dispatch_has_kernel_for_dispatch_key("atb::npu_ring_mla", "CPU")
assert torch_npu.atb.npu_paged_decode is atb.npu_paged_decode
{STORE_ON_THE_CPU}
for key in ("PrivateUse1", "Meta"):
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    atb._npu_reshape_and_cache_siso.default.redispatch(keys, cache, cache, cache)
assert torch_npu.calls == ["PrivateUse1", "Meta"]
"""
    assert_succeeded(python("-c", script, path=[tmp_path], TORCH_DEVICE_BACKEND_AUTOLOAD="0"))


def test_a_torch_npu_that_fails_is_done_without_and_cannot_abort_later(tmp_path):
    (tmp_path / "torch_npu" / "lib").mkdir(parents=True)
    (tmp_path / "torch_npu" / "lib" / "libop_plugin_atb.so").touch()
    (tmp_path / "torch_npu" / "__init__.py").write_text("raise OSError('libhccl.so is missing')")
    script = f"""
import pytest, torch
with pytest.warns(UserWarning, match="libhccl"):
    import npu_paged_ops.atb
{STORE_ON_THE_CPU}
with pytest.raises(ImportError, match="before importing npu_paged_ops.atb") as failure:
    import torch_npu
assert "libhccl" in str(failure.value.__cause__)
"""
    assert_succeeded(python("-c", script, path=[tmp_path], TORCH_DEVICE_BACKEND_AUTOLOAD="0"))


@pytest.mark.ascend
@SupportedDevices(["Ascend910B"])
@pytest.mark.parametrize("first", ["torch_npu", "npu_paged_ops.atb"])
def test_the_real_torch_npu_has_our_schemas_and_keeps_its_kernels(first):
    script = f"""
import {first}, sys, torch, torch_npu, npu_paged_ops.atb
from npu_paged_ops._adapters import _register
assert _register.DEFINED_HERE == {OURS} and not _register.LEFT_ALONE
for entry in npu_paged_ops.atb._ADAPTERS:
    kernels = torch._C._dispatch_dump("atb::" + entry.overload).splitlines()
    (on_npu,) = [line for line in kernels if line.startswith("PrivateUse1")]
    assert (".cpp" in on_npu) == entry.vendors, on_npu
    exporting = [module.__name__ for module in (torch_npu, torch_npu.atb) if hasattr(module, entry.name)]
    assert exporting == [sys.modules[entry.module].__name__], (entry.name, exporting)
assert torch_npu.atb.npu_rope is npu_paged_ops.rope
{STORE_ON_THE_CPU.replace("torch.ops.atb", "torch_npu")}
"""
    assert_succeeded(python("-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD="0"))
