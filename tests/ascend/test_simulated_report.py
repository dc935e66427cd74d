"""The benchmarks for a real NPU, as far as the model can run them with no clock and no vendor's kernel."""

import importlib
import sys
from dataclasses import replace

import npu_sim_counts
import pytest
import torch

from benchmarks import ascend_report, ascend_times
from npu_paged_ops._adapters import _register
from tests.calls import served_by

pytestmark = pytest.mark.ascend


@pytest.fixture
def compare(monkeypatch):
    """Our adapters stand in for the vendor's kernels, and a constant for the clock."""
    monkeypatch.setattr(torch.npu.Event, "elapsed_time", lambda *_: 0.001)
    modules = [importlib.import_module(f"npu_paged_ops.{names}") for names in ("atb", "npu")]
    for module in modules:
        module.override()

    def times(name):
        queries = {"p1": (16, 16), "p4": (20, 1), "unpaged": (144, 16)}.get(name)
        lengths = (144, 144) if name == "sparse" else (144, 16)
        row = replace(ascend_times.TIMED[name], lengths=lengths, query_lens=queries)
        return ascend_times.compare(row, cold_bytes=1).strip("| ").split(" | ")[2:]

    yield times
    for module in modules:
        module.restore()


@pytest.mark.parametrize("name", ["d2", "m1", "p1", "p4", "g1", "w1", "r1", "f1", "unpaged", "sparse", "j1"])
def test_the_timing_benchmark_makes_right_calls(compare, name):
    atb, fused = "none" if name[0] in "sj" else "1.0", "1.0" if name[0] in "dmpusj" else "none"
    assert compare(name) == ["1.0", "1.0", atb, fused]


def test_it_never_times_our_kernel_as_the_vendors(compare, monkeypatch):
    """Without NNAL we define the vendor's operators ourselves, and our kernels serve them."""
    monkeypatch.setattr(_register, "DEFINED_HERE", {"_npu_paged_attention", "npu_fused_infer_attention_score"})
    *ours, atb, fused = compare("d2")
    assert ours == ["1.0", "1.0"]
    assert atb.startswith("failed: torch_npu lacks _npu_paged_attention")
    assert fused == "failed: torch_npu lacks npu_fused_infer_attention_score"


def test_the_launches_are_as_many_as_their_names_say():
    with npu_sim_counts.record() as launches:
        ascend_times.launches(calls=1)
    one, two = ["npo_attention"], ["npo_attention", "npo_attention_combine"]
    assert [launch.kernel for launch in launches] == 2 * one + 2 * two


def test_the_report_has_versions_and_checks_and_outlives_failed_steps(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ascend_report", "d8", "--output", str(tmp_path / "report.md")])
    with pytest.raises(SystemExit) as stop:
        ascend_report.main()
    report = (tmp_path / "report.md").read_text()
    assert stop.value.code == 1 and capsys.readouterr().out.startswith(report)
    assert "torch_npu" in report and "CANN" in report and "All passed on npu:0" in report
    assert {line.split()[0] for line in report.splitlines() if line.endswith(" ok")} == set(served_by("ascend"))
    assert "| d8 | failed: see below |" in report and report.count("this needs torch_npu and a real NPU") == 2


def test_the_report_gathers_the_rows_into_one_table(tmp_path, monkeypatch):
    monkeypatch.setattr(ascend_report, "run", lambda command, seconds: (f"[INFO] a log\n| {command[-1]} |\n", None))
    with (tmp_path / "report.md").open("w") as file:
        assert ascend_report.write_report(file, ["d1", "m2"], 1)
    assert f"{ascend_times.HEADER}\n| d1 |\n| m2 |\n" in (tmp_path / "report.md").read_text()


def test_a_step_that_hangs_or_is_missing_is_a_failure(tmp_path):
    assert ascend_report.run([sys.executable, "-c", "import signal; signal.pause()"], 0.1)[1].startswith(
        "stopped after"
    )
    assert "No such file" in ascend_report.run([str(tmp_path / "npu-smi")], 1)[1]
