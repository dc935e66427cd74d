"""`python -m npu_paged_ops check`: it passes on sound backends, and names what is broken or missing."""

import importlib

import pytest

from npu_paged_ops._check._case import mismatches
from npu_paged_ops._check._served import cuda_cases
from tests.atb.common import python
from tests.backend import never, only
from tests.calls import OPERATORS, served_by

PACKAGES = {"cpu": "reference", "cuda": "cuda", "npu": "ascend"}
FUNCTIONS = {  # a backend's function: a tensor that it writes, and the public operators that it serves
    "paged_cache_load": ("value", ["paged_cache_load"]),
    "paged_cache_store": ("value_cache", ["paged_cache_store"]),
    "paged_attention": ("out", ["paged_decode", "paged_prefill"]),
    "varlen_attention": ("out", ["varlen_attention"]),
    "mla_decode": ("lse", ["mla_decode"]),
    "sparse_mla": ("out", ["sparse_mla"]),
    "lightning_indexer": ("out", ["lightning_indexer"]),
    "merge_attention": ("out", ["merge_attention"]),
    "rope": ("out", ["rope"]),
    "rope_and_store": ("key", ["rope_and_store"]),  # an input, which it must leave alone
}


def first_device(backend):
    return "cpu" if backend.device == "cpu" else f"{backend.device}:0"


@pytest.fixture
def plant(monkeypatch, backend):
    kernels = importlib.import_module(f"npu_paged_ops.backends.{PACKAGES[backend.device]}").BACKEND.kernels

    def replace(name, spoil):
        monkeypatch.setitem(kernels, name, kernels[name]._replace(function=spoil(name, kernels[name].function)))

    return replace


def one_wrong_element(name, function):
    def spoiled(call):
        function(call)
        written = getattr(call, FUNCTIONS[name][0])
        host = written.to("cpu", copy=True)
        host.view(-1)[0] += 0.03 if host.is_floating_point() else 1
        written.copy_(host)

    return spoiled


def operators_with(verdict, report):
    return {line.split()[0] for line in report.splitlines() if line.endswith(f" {verdict}")}


@never("interpreter")
def test_every_operator_passes(backend, check):
    status, report = check(first_device(backend))
    assert status == 0, report
    assert operators_with("ok", report) == set(served_by(backend.name))
    assert f"All passed on {first_device(backend)}\n" in report


@only("reference")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_wrong_element_fails_its_operator_alone(backend, check, plant, function):
    plant(function, one_wrong_element)
    status, report = check("cpu")
    written, operators = FUNCTIONS[function]
    assert status == 1
    assert f"FAILED: {', '.join(f'{name} on cpu' for name in operators)}\n" in report
    assert f"      {written}[0, 0" in report
    assert operators_with("ok", report) == set(OPERATORS) - set(operators)


@only("interpreter")
def test_the_gpus_indexer_case_passes_in_any_order_and_fails_on_a_wrong_pick(backend):
    """The interpreter stands in for a GPU, and the reference gives the known values."""
    case = next(case for case in cuda_cases(float8=True) if case.any_order)
    known = case.operator(**case.arguments).sort().values
    with backend.active():
        assert not mismatches(case._replace(known={"out": known}), "cpu")
        known[0, 0] += 1
        assert mismatches(case._replace(known={"out": known}), "cpu")


@only("ascend")
def test_a_device_is_held_to_the_reference_in_every_operator(backend, check, plant):
    for function in FUNCTIONS.keys() - backend.lacks:
        plant(function, one_wrong_element)
    status, report = check("npu:0")
    assert status == 1
    assert operators_with("FAILED", report) == set(served_by("ascend")) and not operators_with("ok", report)
    assert "Traceback" not in report


@never("interpreter")
def test_it_goes_on_after_an_exception(backend, check, plant):
    def broken(*args):
        raise RuntimeError("planted")

    plant("paged_attention", lambda name, function: broken)
    device = first_device(backend)
    status, report = check(device)
    assert status == 1
    assert "RuntimeError: planted" in report
    assert f"FAILED: paged_decode on {device}, paged_prefill on {device}\n" in report
    assert operators_with("ok", report) == set(served_by(backend.name)) - {"paged_decode", "paged_prefill"}


@only("ascend")
def test_it_says_that_the_extension_is_not_built(backend, check, monkeypatch, tmp_path):
    monkeypatch.setenv("_NPU_PAGED_OPS_PLUGIN_DIR", str(tmp_path))
    status, report = check("npu:0")
    assert status == 1
    assert "built without it" in report and "FAILED: npu:0 has no backend" in report


def test_a_device_that_is_not_there_is_refused(check):
    status, report = check("cuda:99")
    assert status == 2
    assert "--device must be one of cpu" in report


WITH_AN_OLD_GPU = """
import runpy, sys, types
sys.modules.update(dict.fromkeys({hidden!r}))
import torch
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(name="Tesla T4", major=7, minor=5)
runpy.run_module("npu_paged_ops", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("hidden", "reason"), [(["triton"], "needs Triton"), pytest.param([], "sm_80 or later", marks=pytest.mark.compiler)]
)
def test_it_says_why_backends_are_missing_and_needs_no_test_tools(hidden, reason, tmp_path):
    if not hidden:
        pytest.importorskip("triton", minversion="3.6")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    script = WITH_AN_OLD_GPU.format(hidden=[*hidden, "pytest", "expecttest", "hypothesis", "transformers", "tests"])
    process = python("-c", script, "check", path=[tmp_path], TORCH_DEVICE_BACKEND_AUTOLOAD="0", TRITON_INTERPRET="0")
    assert process.returncode == 1, process.stderr
    lines = {line.split()[0]: line for line in process.stdout.splitlines() if line}
    assert "Tesla T4, sm_75: no backend" in lines["cuda:0"] and reason in lines["cuda:0"]
    assert "torch_npu fails to import: ImportError: libhccl.so" in lines["npu"]
    assert lines["FAILED:"] == "FAILED: cuda:0 has no backend, npu has no backend"
    assert operators_with("ok", process.stdout) == set(OPERATORS)
