"""The docs' shell commands run as they are written, in a copy of the checkout. Long ones get arguments to be short."""

import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.atb.common import ROOT, assert_succeeded, copy_checkout
from tests.test_docs import PAGES, blocks, read


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"needs {module}")


def gpu(is_enough, what):
    absent = not (torch.cuda.is_available() and is_enough(torch.cuda.get_device_properties(0)))
    unaffected = pytest.mark.skipif("config.getoption('--portable')", reason="--portable reaches no other process")
    return [pytest.mark.cuda, pytest.mark.skipif(absent, reason=f"needs {what}"), unaffected]


HOST, MODELS = [], [needs("transformers")]
SIM = [pytest.mark.ascend, needs("npu_sim_counts")]
GPU = gpu(lambda x: True, "a GPU")
FLOAT8 = gpu(lambda x: (x.major, x.minor) >= (8, 9), "sm_89 or later")
HAS_VLLM = any(x.version.startswith("0.26.") for x in importlib.metadata.distributions(name="vllm"))
VLLM = gpu(lambda x: HAS_VLLM and x.major == 9 and x.total_memory > 79e9, "vLLM 0.26 and a Hopper GPU with 80 GB")

APART = "--no-index --no-build-isolation --no-deps --target site", "Successfully installed npu.paged.ops"
ENGINE = "python benchmarks/engine.py --output engine.jsonl"
BRIEF = "--batches 2 --prompt-tokens 20 --new-tokens 6 --runs 1 && cat engine.jsonl"
ROW = r'\{"contender": "%s"[^\n]*\n'
CONTENDERS = r'\A[^"]*' + ROW % "transformers" + ROW % "engine" + ROW % "engine, fp8 cache" + r"\Z"
ESTIMATES = "ci/npu-sim python -m benchmarks.ascend_estimates"

# The command, where it can run, what is added to it, and what it then prints. A benchmark checks its own results.
RUNS = [
    ("pip install .", HOST, *APART),
    ('pip install ".[cuda]"', HOST, *APART),
    ('pip install -e ".[test]"', HOST, *APART),
    ("pip install --no-build-isolation -e .", HOST, *APART),
    ("make demo", MODELS, "ARGS=--max-new-tokens=8", r"is Paris.*\n16 tokens in"),
    ("python -m benchmarks.demo", MODELS, "--runs 1 --max-new-tokens 4", "'tokens': 8, .*'tokens': 4, "),
    (ENGINE, MODELS, f"--tiny --device cpu {BRIEF}", CONTENDERS),
    (ENGINE, MODELS + FLOAT8, BRIEF, CONTENDERS),
    ("make bench", HOST, 'ARGS="d2 --device cpu"', r"\nd2 +16 .*\nd2 +128 .*geometric mean"),
    ('make bench ARGS="d1 p2"', GPU, "", r"\nd1 +16 .*\np2 +128 .*raw rows"),
    ("python -m benchmarks.sparse", FLOAT8, "q1 k3 i5", r"\nq1 .*\nk3 .*\ni5 .*raw rows"),
    ("python -m benchmarks.scale", FLOAT8, "d2 q1", r"d2: 10.0x the work .*\nq1: 10.0x the work"),
    ("python -m benchmarks.host", GPU, "", "'paged_decode', 'warm_us'.*'merge_attention', 'warm_us'"),
    ("python -m benchmarks.cold_start", GPU, "", r'"seconds": \d'),
    ("python -m benchmarks.in_vllm", VLLM, "dense", "dense, .* mean error against FLASH_ATTN"),
    ("python -m benchmarks.in_vllm float8 sinks", VLLM, "--rounds 1", "sinks, .* mean error.*geometric mean of 4"),
    ("ci/npu-sim python -m benchmarks.ascend_counts", SIM, "w1", r"\| w1 \|"),
    (ESTIMATES, SIM, "w1-small", r"\| w1-small \| store \|"),
    (f"{ESTIMATES} m2 --pipes 5", SIM, "", r"\| m2 \| [^\n]*(\d%, [^|,]+){4}\d% \|"),
    (f"{ESTIMATES} m2 --traces traces", SIM, "&& ls traces", r"m2-128\.json"),
]
GENERATORS = {
    "python -m benchmarks.report": "docs/benchmarks.md",
    "PYTHONPATH=python python docs/features.py": "README.md",
}
# By how they begin. These tests fill in a placeholder, or need an engine.
ELSEWHERE = {
    "python -m build": "test_packaging.py::test_the_wheel_has_the_whole_package",
    "python -m npu_paged_ops check": "test_packaging.py::test_an_install_passes_check",
    "python -m npu_paged_ops run --device cpu script.py": "atb/test_run.py::test_a_script_gets_its_arguments",
    "python -m npu_paged_ops run --device cuda -m pytest": "atb/test_run.py::test_pytest_runs_as_a_module",
    "python -m npu_paged_ops run --device npu script.py": "atb/test_run.py::test_npu_gets_the_real_torch_npu",
    "python examples/generate.py --prompt": "models/test_generate.py::test_pretrained_model",
    "ci/npu-sim python examples/generate.py": "ascend/test_engine.py::test_generates_the_right_tokens",
    "make -s -f npu_sim/Makefile": "ascend/test_simulated_timeline.py::test_it_is_within_15_percent",
    "python -m benchmarks.ascend_times": "ascend/test_simulated_report.py::test_the_timing_benchmark",
    "python -m benchmarks.ascend_report": "ascend/test_simulated_report.py::test_the_report_has_versions",
    "ci/engines python -m npu_paged_ops run": "engines/test_vllm_ascend.py::test_the_script_in_the_docs",
    "vllm serve MODEL": "engines/test_vllm_serve.py::test_chats_get_transformers_tokens",
}
TEST_RUNNERS = {"make test", "make test-engines", "ci/test-ascend"}


def documented():
    """The lines of the `sh` blocks, and the commands in the prose that build the checkout or start its programs."""
    commands = set()
    for page in PAGES:
        for block in blocks(page, "sh"):
            block = re.sub(r"^cat >.*?^END$", "", block, flags=re.DOTALL | re.MULTILINE)
            commands |= {line.partition(" #")[0].strip() for line in block.splitlines() if line}
        commands |= set(re.findall(r"`([^`\n]*(?:python (?:-m benchmarks|-m build|\w+/)| -e )[^`\n]*)`", read(page)))
    return commands


def test_every_command_in_the_docs_has_a_test():
    here, commands = {command for command, *_ in RUNS} | GENERATORS.keys() | TEST_RUNNERS, documented()
    assert here - commands == set()
    assert [command for command in commands - here if not command.startswith(tuple(ELSEWHERE))] == []
    for start, test in ELSEWHERE.items():
        file, name = test.split("::")
        assert any(command.startswith(start) for command in commands) and f"def {name}" in read(f"tests/{file}"), start


def shell(command, checkout):
    """Under ci/npu-sim already, a command does not need it again, and the copy has no build of it."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(checkout / "python"), os.environ.get("PYTHONPATH", "")]),
        "PYTHON": sys.executable,
        "NPU_SIM_SOC": "Ascend910B1",
    }
    if command.startswith("pip "):
        environment["ASCEND_HOME_PATH"] = ""  # ci/npu-sim tests the build with CANN
    command = command.removeprefix("ci/npu-sim ").replace("PYTHONPATH=python ", "PYTHONPATH=python:$PYTHONPATH ")
    process = subprocess.run(
        command, shell=True, cwd=checkout, env=environment, capture_output=True, text=True, timeout=900
    )
    assert_succeeded(process)
    return process.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("commands") / "checkout")


@pytest.mark.parametrize(
    ("command", "prints"),
    [pytest.param(f"{command} {more}", prints, marks=marks, id=command) for command, marks, more, prints in RUNS],
)
def test_command(request, checkout, command, prints):
    if "float8 sinks" in command:
        request.getfixturevalue("gpu_memory")
    assert re.search(prints, shell(command, checkout), re.DOTALL)


@pytest.mark.compiler  # for the runs that have Triton
@needs("triton")
@pytest.mark.parametrize("command", GENERATORS)
def test_a_generator_restores_its_table(checkout, command):
    page = checkout / GENERATORS[command]
    text, count = re.subn(r"(<!-- (features|report: cpu) -->\n)", r"\1stale\n", page.read_text("utf-8"))
    assert count == 1
    page.write_text(text, "utf-8")
    shell(command, checkout)
    assert page.read_bytes() == (ROOT / GENERATORS[command]).read_bytes()
