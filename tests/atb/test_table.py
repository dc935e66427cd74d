"""The table of adapters. test_registration.py compares its exports with those of the real torch_npu."""

import pytest
import torch

from npu_paged_ops import atb, npu
from npu_paged_ops._adapters._table import TABLE
from tests.atb.common import assert_succeeded, python

# A family in another namespace, with lengths under a name that no `atb` operator has. Its `attend` is an operator that
# torch_npu defines, and there a Python function stands for the vendor's kernel.
ANOTHER_FAMILY = """
import sys, torch
from unittest import mock
from npu_paged_ops import _standin
from npu_paged_ops._adapters import _override, _register
from npu_paged_ops._adapters._table import Entry

served, vendors = [], torch.library.Library("family", "FRAGMENT")
schema = "attend(Tensor x, SymInt[] totals, Tensor? workspace=None) -> ()"
vendors.define(schema)
vendors.impl("attend", lambda *args: served.append("vendor"), "PrivateUse1")
Entry("family", schema, module="torch_npu.inner", host_lengths=["totals"])(lambda **call: served.append("ours"))
Entry("family", "double(Tensor x) -> Tensor")(lambda x: 2 * x)
library = _register.register("family")
sys.modules["npu_paged_ops.family"] = torch.ops.family

_standin.install("cpu")
import torch_npu
x = torch.ones(1)
assert torch_npu.double(x) == 2 and torch_npu.inner.attend is torch.ops.family.attend
assert not hasattr(torch_npu, "attend") and not hasattr(torch.ops.atb, "attend")

def on_an_npu(*workspace):
    torch.ops.family.attend.default.redispatch(torch.DispatchKeySet(torch.DispatchKey.PrivateUse1), x, [3], *workspace)
    return served.pop()

switch = _override.Switch("family")
assert on_an_npu() == "vendor"
with mock.patch.object(_override, "_plugin"), mock.patch.object(torch, "get_device_module", lambda _: torch.npu):
    switch.override()
    assert (on_an_npu(), on_an_npu(x)) == ("ours", "vendor")
switch.restore()
assert on_an_npu() == "vendor"
"""


def test_no_two_namespaces_have_the_same_overload():
    """Registration remembers an overload by its name alone."""
    overloads = [entry.overload for entries in TABLE.values() for entry in entries]
    assert len(overloads) == len(set(overloads))


@pytest.mark.parametrize("entry", atb._ADAPTERS, ids=lambda entry: entry.overload)
def test_attention_declares_all_its_lengths_as_the_hosts(entry):
    """A length left out would let `override()` take a call that a graph updates."""
    lengths = {name for name in entry.parameters if "len" in name and entry.name != "npu_paged_cache_load"}
    assert set(entry.host_lengths) == lengths


@pytest.mark.parametrize("entry", npu._ADAPTERS, ids=lambda entry: entry.overload)
def test_every_list_of_lengths_is_declared_as_the_hosts(entry):
    """The `npu` operators keep tensors of lengths on the device. A shared prefix is refused, whatever its length."""
    lists = {x.name for x in torch._C.parse_schema(entry.schema).arguments if "List[int]" in str(x.type)}
    assert set(entry.host_lengths) == {name for name in lists if "len" in name} - {"actual_shared_prefix_len"}


def test_another_namespace_needs_only_its_entries():
    assert_succeeded(python("-c", ANOTHER_FAMILY, TORCH_DEVICE_BACKEND_AUTOLOAD="0"))
