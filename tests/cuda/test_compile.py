"""The kernels compile for each GPU generation, within its shared memory. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.compiler

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_kernels_compile(capability):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "python"), env.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tests.cuda.compile_kernels", str(capability)]
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    reports = {report["case"]: report for report in map(json.loads, run.stdout.splitlines())}

    if capability == 80:
        for case in ("decode float8", "store float8"):
            assert reports.pop(case)["refused"] == (
                "key_cache is float8_e4m3fn, which takes a GPU of sm_89 or later to convert, got sm_80"
            )
    assert {"decode float32 576", "prefill float32 576", "copy float8"} <= reports.keys()
    hopper = capability == 90 and triton.__version__.startswith(("3.6.", "3.9."))
    assert reports["decode"]["hinted"] == reports["mla of several queries"]["hinted"] == hopper
    tuned = ["prefill", "prefill options", "mla of several queries"]
    if capability == 90:
        tuned += ["prefill 64", "prefill 256 capped", "mla of 128 heads"]
        assert reports["prefill invariant"]["spare_shared_bytes"] > 114 << 10  # room for a second program
    for case in tuned:
        assert (case.split()[0] if hopper else "attend_tiles") in reports[case]["kernels"]
        # A barrier that lies inside a buffer corrupts it, though only about once in 200,000 calls on a shared GPU.
        assert not hopper or 0 < reports[case]["barrier_spread"] < 1024, case
    for case, report in reports.items():
        assert report["spare_shared_bytes"] >= 0, case
        assert report["wide_loads"], case
        assert not report["tf32"], case
        if case.startswith(("decode", "prefill", "mla")) and "float32" not in case:
            assert report["tensor_cores"], case
