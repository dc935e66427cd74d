"""The timeline: its calibration, and what it says of launches. Its clocks are simulated, so nothing here is timed."""

import itertools
import json

import npu_sim_timeline
import pytest
import torch

from benchmarks import ascend_estimates
from tests.ascend.common import ROOT, output, program
from tests.cases import attend, attention_case, ints

pytestmark = [
    pytest.mark.ascend,
    pytest.mark.skipif(torch.npu.get_device_name() != npu_sim_timeline.CHIP, reason="the timeline is of one chip"),
]


def test_it_is_within_15_percent_of_the_published_examples_as_the_docs_say():
    table = output(program("calibration"))
    fitted = [line.split("|")[2:4] for line in table.splitlines()[2:] if "Held out" not in line]
    assert len(fitted) == 13
    for published, estimates in fitted:
        assert [float(x) for x in estimates.split("to")] == pytest.approx([float(published)] * 2, rel=0.15)
    assert table in (ROOT / "docs/ascend-timeline.md").read_text()


def test_a_dry_run_gives_the_same_estimate(npu):
    case, found = attention_case([3000, 70], [1, 70]), []
    for dry in (False, True):
        with npu_sim_timeline.estimate(dry=dry) as estimate:
            attend(npu, case)
        found.append([end.microseconds for end in estimate])
    assert found[0] == pytest.approx(found[1], rel=0.02)  # the tensors may lie differently in cache lines
    assert 0 < found[0][0] < found[0][1]


def test_a_large_copy_is_bound_by_hbm(npu):
    rows, cache = torch.zeros(4096, 8, 128), torch.zeros(32, 128, 8, 128)
    with npu_sim_timeline.estimate(dry=True) as found:
        npu.paged_cache_store(rows, None, cache, None, ints(list(range(4096))))
    for end in found:
        assert end.bound == "HBM"
        assert end.microseconds == pytest.approx(2 * rows.nbytes / 1.49e6, rel=0.15)  # the published rate to UB


@pytest.mark.parametrize(
    ("name", "page", "resource", "least_shares"),
    [
        ("m2", 128, "cube M", (0.65, 0.6)),
        ("prompt", 16, "cube M", (0.6, 0.37)),
        ("d3", 16, "HBM", (0.95, 0.9)),
        ("short", 128, "HBM", (0.85, 0.7)),
    ],
)
def test_attention_keeps_what_bounds_it_busy(name, page, resource, least_shares):
    for end, least in zip(ascend_estimates.estimate(name, page), least_shares, strict=True):
        assert end.busy[resource] / end.microseconds >= least, end


def test_gptj_costs_little_more_than_neox():
    for gptj, neox in zip(*(ascend_estimates.estimate(name, 16) for name in ("gptj", "r1-small")), strict=True):
        assert gptj.microseconds <= 1.15 * neox.microseconds


def test_the_trace_has_each_pipes_instructions_in_turn(npu, tmp_path):
    with npu_sim_timeline.estimate(trace=tmp_path / "trace.json") as found:
        attend(npu, attention_case([3000]))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {(x["pid"], x["args"]["name"]): x["tid"] for x in events if x["name"] == "thread_name"}
    slices = {track: [x for x in events if x["ph"] == "X" and x["tid"] == tid] for track, tid in tracks.items()}
    for pid, end in enumerate(found, 1):
        kernels = slices[pid, "kernels"]
        assert [x["name"] for x in kernels] == ["npo_attention", "npo_attention_combine"]
        assert sum(x["dur"] for x in kernels) == pytest.approx(end.microseconds, abs=0.002)
        product = next(x for x in slices[pid, "cube M"] if x["name"] == "Mmad")
        assert product["ts"] < slices[pid, "cube FIX"][0]["ts"] < slices[pid, "vector 1 MTE2"][0]["ts"]
    for track in slices.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(track))
