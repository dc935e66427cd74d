"""The tests of the `atb` adapters, repeated on NPU tensors under `override()`."""

import pytest
import torch

from npu_paged_ops import atb
from tests.atb import test_cache, test_decode, test_empty, test_mla, test_prefill, test_rope, test_unpaged

pytestmark = pytest.mark.ascend

for module in (test_cache, test_decode, test_empty, test_mla, test_prefill, test_rope, test_unpaged):
    prefix = module.__name__.rpartition(".")[2]
    globals().update({f"{prefix}_{name[5:]}": test for name, test in vars(module).items() if name.startswith("test_")})


@pytest.fixture
def backend(npu):
    """The adapters stand in for the vendor's kernels too, so a call that is passed on does what those tests expect."""
    library = torch.library.Library("atb", "IMPL")
    for entry in atb._ADAPTERS:
        if entry.vendors:
            library.impl(entry.overload, entry.adapter, "PrivateUse1")
    atb.override()
    yield npu
    atb.restore()
    library._destroy()


@pytest.fixture(params=[0, 2])
def batch(request):
    """For test_empty.py, whose own parameters belong to its module."""
    return request.param
