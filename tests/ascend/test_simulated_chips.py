"""The plugin launches only on chips that CANN would load the kernels on."""

import pytest

from tests.atb.common import assert_succeeded, python

pytestmark = pytest.mark.ascend

MERGE = """
import pytest, torch, npu_paged_ops
part = torch.ones(1, 1, 8).npu(), torch.zeros(1, 1).npu()
def merge():
    return npu_paged_ops.merge_attention(*part, *part)[0].cpu()
"""


@pytest.mark.parametrize("chip", ["Ascend310P3", "Ascend910B"])
def test_a_chip_of_another_family_is_refused_every_time(chip):
    script = f"""{MERGE}
for _ in range(2):
    with pytest.raises(NotImplementedError, match="910B4 family, got {chip}"):
        merge()
"""
    assert_succeeded(python("-c", script, NPU_SIM_SOC=chip))


def test_a_chip_that_cann_does_not_list_raises_every_time_but_under_capture():
    script = f"""{MERGE}
with torch.npu.graph(torch.npu.NPUGraph()):
    npu_paged_ops.merge_attention(*part, *part)
for _ in range(2):
    with pytest.raises(RuntimeError, match="CANN did not load the Ascend kernels on this Ascend910_9363"):
        merge()
"""
    assert_succeeded(python("-c", script, NPU_SIM_SOC="Ascend910_9363"))


def test_a_later_chip_with_the_same_cores_is_served():
    assert_succeeded(python("-c", f"{MERGE}assert merge().sum() == 8", NPU_SIM_SOC="Ascend910_9391"))


def test_the_timeline_refuses_a_chip_whose_rates_it_lacks():
    script = "import torch, npu_sim_timeline; npu_sim_timeline.estimate().__enter__()"
    assert "only the rates of the Ascend910B1" in python("-c", script, NPU_SIM_SOC="Ascend910B4").stderr
