"""What the model counts, held to the limits of benchmarks/ascend_counts.py."""

from dataclasses import replace

import npu_sim_counts
import pytest
import torch

from benchmarks import ascend_counts, ascend_times
from benchmarks.ascend_counts import SCALED
from npu_paged_ops import atb
from npu_paged_ops._adapters import _register
from tests.cases import attend, attention_case, ints, mla_case

pytestmark = pytest.mark.ascend


@pytest.mark.parametrize("name", SCALED)
def test_work_is_near_the_minimum_and_spread_evenly(name):
    figures = ascend_counts.measure(SCALED[name], SCALED[name].pages[0])
    assert ascend_counts.misses(SCALED[name], figures) == [], figures
    assert figures.read >= 1 and figures.busiest >= 1 and (figures.cube is None or figures.tiles >= figures.cube >= 1)


def test_the_limits_catch_idle_cores():
    row = replace(SCALED["d1"], batch_invariant=True, lengths=(1024,))  # eight tiles that may not be cut
    assert ascend_counts.misses(row, ascend_counts.measure(row, 128)) == ["busiest"]


def test_counts_are_exact(npu):
    rows, cache = torch.ones(4, 2, 32), torch.zeros(1, 16, 2, 32)
    with npu_sim_counts.record() as launches:
        npu.paged_cache_store(rows, None, cache, None, ints([0, 1, 5, -1]))
    (core,) = launches[0].cores
    assert (core.input_bytes, core.output_bytes, core.dmas) == (rows.nbytes + 64, 3 * 256, 3)  # 64: a line of slots


@pytest.mark.parametrize(("build", "width"), [(attention_case, 32 + 32), (mla_case, 64 + 16 + 64)])
def test_both_products_run_on_all_the_chips_cube_cores(npu, build, width):
    with npu_sim_counts.record() as launches:
        attend(npu, build([20000]))
    cubes = [core for core in launches[0].cores if core.cube]
    assert len(cubes) == {"Ascend910B1": 24, "Ascend910B4": 20}[torch.npu.get_device_name()]
    assert all(core.multiply_adds for core in cubes)
    assert sum(core.multiply_adds for core in cubes) == 4 * 20000 * width


@pytest.mark.parametrize("name", ["d2", "m1", "p1", "p4", "g1", "w1", "r1"])
def test_the_timing_benchmark_makes_right_calls(name, monkeypatch):
    """Our adapters stand in for the vendor's kernels, and a constant for the clock, which the model lacks."""
    monkeypatch.setattr(torch.npu.Event, "elapsed_time", lambda *_: 0.001)
    queries = {"p1": (16, 16), "p4": (20, 1)}.get(name)
    row = replace(SCALED[name], lengths=(144, 16), query_lens=queries)
    atb.override()
    try:
        assert ascend_times.compare(row, cold_bytes=1).endswith("| 1.0 | 1.0 | 1.0 |")
    finally:
        atb.restore()


def test_the_timing_benchmark_never_times_our_kernel_as_the_vendors(monkeypatch):
    """Without NNAL we define the vendor's operators ourselves, and our kernels serve them."""
    monkeypatch.setattr(torch.npu.Event, "elapsed_time", lambda *_: 0.001)
    monkeypatch.setattr(_register, "DEFINED_HERE", {"_npu_paged_attention"})
    line = ascend_times.compare(replace(SCALED["d2"], lengths=(144, 16)), cold_bytes=1)
    assert "| 1.0 | 1.0 | failed: torch_npu lacks _npu_paged_attention" in line
