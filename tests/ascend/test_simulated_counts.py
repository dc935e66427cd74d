"""What the model counts, held to the limits of benchmarks/ascend_counts.py."""

from dataclasses import replace

import npu_sim_counts
import pytest
import torch

from benchmarks import ascend_counts
from benchmarks.ascend_counts import SCALED
from tests.ascend.common import ROOT
from tests.cases import attend, attention_case, ints, mla_case

pytestmark = pytest.mark.ascend

PAGE = ROOT / "docs/ascend-kernels.md"


@pytest.mark.parametrize(("name", "page"), [(name, page) for name, row in SCALED.items() for page in row.pages])
def test_work_is_near_the_minimum_and_spread_evenly(name, page):
    figures = ascend_counts.measure(SCALED[name], page)
    if torch.npu.get_device_name() == "Ascend910B1":
        assert ascend_counts.table_line(SCALED[name], page, figures) in PAGE.read_text()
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


@pytest.mark.parametrize(("build", "width"), [(attention_case, 2 * (32 + 32)), (mla_case, 64 + 16 + 64)])
def test_both_products_run_on_all_the_chips_cube_cores(npu, build, width):
    """The two KV heads share a tile, so each of the four rows is multiplied with both."""
    with npu_sim_counts.record() as launches:
        attend(npu, build([20000]))
    cubes = [core for core in launches[0].cores if core.cube]
    assert len(cubes) == {"Ascend910B1": 24, "Ascend910B4": 20}[torch.npu.get_device_name()]
    assert all(core.multiply_adds for core in cubes)
    assert sum(core.multiply_adds for core in cubes) == 4 * 20000 * width
