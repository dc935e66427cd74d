"""`benchmarks.in_vllm`, as far as a CPU takes it: its models and processes, with our backend on both sides."""

import os
from unittest import mock

import pytest

from benchmarks import in_vllm, vllm_engines
from benchmarks.vllm_engines import Workload
from tests.engines import cpu_platform

ON_A_CPU = {"dtype": "float32", "enforce_eager": True, "compilation_config": {"mode": 0}, "block_size": 16}


def test_a_wave_compares_and_times_and_outlives_an_engine_that_fails(tmp_path, monkeypatch):
    for name, x in (in_vllm.ENVIRONMENT | cpu_platform.environment(tmp_path)).items():
        monkeypatch.setenv(name, x)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    work = Workload([9, 20], [2, 3])
    small = in_vllm.PARTS["dense"].settings | ON_A_CPU
    parts = {
        "timed": in_vllm.Part("dense", ("CUSTOM", "custom"), small, 0, timed=True),
        "broken": in_vllm.Part("no such model", ("CUSTOM",), small, 0),
    }
    with mock.patch.multiple(in_vllm, WORKLOADS={"two": work}, WARM_UP=work):
        failure, row = in_vllm.measure(parts, tmp_path, rounds=2, patience=600)
    assert failure["part"] == "broken" and "no such model" in failure["error"]
    assert row["tokens_per_s"]["CUSTOM"] == pytest.approx(5 / min(row["seconds"]["CUSTOM"]), abs=0.01)
    assert len(row["seconds"]["custom"]) == 2 and list(in_vllm.gains(row)) == ["tokens/s"]  # no GPU kernel ran


@pytest.mark.parametrize("name", ["sinks", "mla", "mla-float8", "encoder"])
def test_the_compared_numbers_show_a_fault_of_attention(vllm, tmp_path, name):
    """The fault is a scale that is a tenth too large."""

    def spoil(model):
        for layer in model.modules():
            if impl := getattr(layer, "impl", None):
                impl.scale *= 1.1

    part = in_vllm.PARTS[name]
    engine = vllm_engines.Engine(part.model, "CUSTOM", part.settings | ON_A_CPU, tmp_path)
    try:
        results = {"same": engine.results([1, 30], 3)}
        results["reference"] = engine.results([1, 30], 3)
        engine._llm.apply_model(spoil)
        results = {"spoiled": engine.results([1, 30], 3), **results}
    finally:
        engine._llm.llm_engine.engine_core.shutdown()
        vllm.envs.disable_envs_cache()
        vllm.distributed.cleanup_dist_env_and_memory()
    rows = list(in_vllm.agreement(results))
    assert len(rows) == (1 if name == "encoder" else 2)
    for row in rows:
        assert row["count"] >= 40 and row["mean_error"]["same"] < 1e-4 and row["mean_error"]["spoiled"] > 5e-3, row


def test_a_kernel_that_waits_for_another_is_charged_once():
    spans = [("join", 1_000_000, 5_000_000), ("attend", 0, 4_000_000), ("attend", 9_000_000, 11_000_000)]
    assert vllm_engines.kernel_times(spans) == {"attend": 6, "join": 1}


def test_parts_share_the_gpu_where_they_fit():
    assert in_vllm.waves(in_vllm.PARTS, 135) == [list(in_vllm.PARTS)]
    parts = {name: in_vllm.Part("dense", ("x", "y"), {}, gib) for name, gib in {"a": 20, "b": 20, "c": 5}.items()}
    assert in_vllm.waves(parts, 90) == [["a", "b", "c"]]
    assert in_vllm.waves(parts, 50) == [["a", "c"], ["b"]]
    assert in_vllm.waves(parts, 30) == [["a"], ["b"], ["c"]]
