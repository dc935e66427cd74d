"""The kernels compile for each GPU generation, into code with the properties that they need. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.compiler

ROOT = Path(__file__).parents[2]
HOPPER_CASES = {  # by the kernel that serves them
    "prefill": [
        "prefill", "prefill options", "prefill 64", "prefill 256 capped", "prefill two-sided", "prefill float8",
        "prefill 512 gathered", "prefill biased", "prefill masked", "prefill unpaged", "prefill rope apart",
        "prefill float8 256", "prefill float8 80",
    ],
    "mla": ["mla of several queries", "mla of 128 heads", "mla sparse", "mla sparse float8 of 128 heads"],
    "mla_few_heads": ["mla", "mla sparse of 32 heads", "mla scaled of 32 heads"],
    "mla_float8": [
        "mla float8 of 576 bytes", "mla float8 of 32 heads", "mla float8 of 128 heads", "mla float8 listed",
        "mla float8 of several queries", "mla float8 of wide steps",
    ],
}  # fmt: skip


def reports_of(capability, *cases):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "python"), env.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "tests.cuda.compile_kernels", str(capability), *cases]
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return {report["case"]: report for report in map(json.loads, run.stdout.splitlines())}


def compiled(capability, *cases):
    reports = reports_of(capability, *cases)
    if capability < 89:
        for case in ("decode float8", "store float8", "store float8 of 656 bytes", "mla float8 of 576 bytes"):
            cache = "latent_cache" if "mla" in case else "key_cache"
            assert reports.pop(case)["refused"] == (
                f"{cache} is float8_e4m3fn, which takes a GPU of sm_89 or later to convert, got sm_{capability}"
            )
    expected = cases or ("decode float32 576", "prefill float32 576", "copy float8", "mla of 128 heads")
    assert reports.keys() >= set(expected)
    for case, report in reports.items():
        assert report["spare_shared_bytes"] >= 0, case
        assert report["tensor_columns"] <= (512 if capability == 100 else 0), case
        assert "float32" in case or report["spilled_bytes"] <= 400, case
        assert capability < 90 or not report["early"], case
        assert report["wide_loads"], case
        assert not report["tf32"], case
        if case.startswith(("decode", "prefill", "mla", "indexer")) and "float32" not in case:
            assert report["tensor_cores"], case
    return reports


@pytest.mark.parametrize("capability", [80, 86, 89, 100, 120])
def test_portable_kernels(capability):
    for case, report in compiled(capability).items():
        assert not report["hinted"] and not any(name.startswith(("prefill", "mla")) for name in report["kernels"]), case


def test_the_rewrite_of_the_ptx_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("NPU_PAGED_OPS_L2_HINTS", "0")
    assert not reports_of(90, "decode")["decode"]["hinted"]


def test_no_length_of_unpaged_keys_is_compiled_in():
    reports = reports_of(80, "prefill unpaged", "prefill unpaged, longer")
    assert reports["prefill unpaged"]["hashes"] == reports["prefill unpaged, longer"]["hashes"]


@pytest.mark.parametrize("kernel", HOPPER_CASES)
def test_hopper_kernels_on_sm_90(kernel):
    for case, report in compiled(90, *HOPPER_CASES[kernel]).items():
        assert report["kernels"][-2] == kernel, case  # the last is the join
        # A barrier that lies inside a buffer corrupts it, though only about once in 200,000 calls on a shared GPU.
        assert 0 < report["barrier_spread"] < 1024, case
        # `mla_float8` hands over its weights among the next scores' products. Its warps met after they stored them.
        allowed = [None] + ["wgmma.wait_group.sync.aligned 1"] * (kernel == "mla_float8")
        assert len(report["arrivals"]) > 10 and all(x in allowed for x in report["arrivals"]), case
        assert report["written_for_its_assembler"], case
        # An assembler that gives up on overlapping products waits for each. 64 rows of `mla_float8` wait for pairs.
        waits_for_pairs = case in ("mla float8 of 128 heads", "mla float8 of wide steps")
        assert report["products_a_wait"] > (2 if waits_for_pairs else 3), case
        assert report["spilled_bytes"] <= 128, case
        assert report["hinted"] or case != "mla of several queries"


def test_the_other_cases_on_sm_90():
    from tests.cuda.compile_kernels import CASES, SM_90_CASES

    others = sorted((CASES | SM_90_CASES).keys() - set().union(*HOPPER_CASES.values()))
    reports = compiled(90, "mla of 128 heads", *others)
    assert reports["decode"]["hinted"]
    assert "attend_tiles" in reports["prefill portable"]["kernels"]
    assert reports["decode int64"]["copies_in_flight"] == reports["decode"]["copies_in_flight"] > 0
    # The engines' formats are copied in 16 bytes: two KV tiles of 64 keys before the loop, and one in it.
    for case, key_bytes in ("mla portable of 576 bytes", 576), ("mla portable of 656 bytes", 640):
        assert reports[case]["copied_bytes"] >= 3 * 64 * key_bytes and reports[case]["copies_in_flight"], case
    assert reports["indexer float8"]["copied_bytes"] >= 3 * 64 * 128 and reports["indexer float8"]["copies_in_flight"]
    # These joins get numbers of the same types, under other names.
    assert reports["mla of 128 heads"]["hashes"][-1] != reports["mla sparse, one query each"]["hashes"][-1]
    assert reports["prefill portable invariant"]["spare_shared_bytes"] > 114 << 10  # room for a second program
