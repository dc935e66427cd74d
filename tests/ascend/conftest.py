"""These tests need an NPU, real or simulated. Those in test_simulated_*.py need ci/npu-sim and its counts."""

import importlib.util

import pytest

from npu_paged_ops.testing import SupportedDevices
from tests.backend import BACKENDS

if importlib.util.find_spec("torch_npu") is None:
    collect_ignore_glob = ["test_*.py"]
elif importlib.util.find_spec("npu_sim_counts") is None:
    collect_ignore_glob = ["test_simulated_*.py"]


@pytest.fixture(autouse=True)
def npu():
    @SupportedDevices(["Ascend910B"])
    def gated():
        return BACKENDS["ascend"]

    return gated()
