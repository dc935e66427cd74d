"""One suite for every backend. A test that takes `backend` runs on each; `-m NAME` selects one.

A test is not generated for a backend that lacks a dtype or an operator among its parameters, or that `only` or `never`
rules out.
"""

import dataclasses
import functools
import gc
import importlib.util
import os
import sys

import pytest
import torch
from filelock import FileLock

from npu_paged_ops.__main__ import main
from npu_paged_ops.ops._operator import forget_signatures
from npu_paged_ops.testing import SupportedDevices
from tests.backend import BACKENDS

pytest.register_assert_rewrite("tests.oracle", "tests.cases")

HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON and not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined, so it holds for the whole process
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--portable", action="store_true", help="keep a Hopper GPU on the kernels that other GPUs take")
    parser.addoption("--exact-bounds", action="store_true", help="for memcheck: allocate each CUDA tensor by itself")


def pytest_configure(config):
    if config.getoption("--portable"):
        from npu_paged_ops.backends.cuda.attention import select

        select.why_not_hopper = lambda *args: "a run without --portable"
    for line in (
        "reference: runs the reference backend on CPU tensors",
        "interpreter: runs the Triton kernels on CPU tensors, in Triton's interpreter",
        "compiler: compiles the Triton kernels for GPUs that need not be present",
        "cuda: needs an NVIDIA GPU",
        "cached: needs PyTorch's caching allocator, even with --exact-bounds",
        "ascend: needs an Ascend 910B",
        "only(*backends): exists for these backends alone",
        "never(*backends): exists for all backends but these",
    ):
        config.addinivalue_line("markers", line)
    for category in ("DeprecationWarning", "RuntimeWarning"):  # numpy's remarks on the interpreter's own arithmetic
        config.addinivalue_line("filterwarnings", f"ignore::{category}:triton.runtime.interpreter")


def _applies(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    name = params.get("backend")
    if name is None and item.get_closest_marker("ascend"):
        return params.get("operator") not in BACKENDS["ascend"].lacks
    if not isinstance(name, str) or name not in BACKENDS:
        return True
    return (
        all(name in mark.args for mark in item.iter_markers("only"))
        and not any(name in mark.args for mark in item.iter_markers("never"))
        and not any(isinstance(x, (torch.dtype, str)) and x in BACKENDS[name].lacks for x in params.values())
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = filter(_applies, items)


def pytest_collection_finish():
    gc.freeze()  # so that a test's `gc.collect()` need not scan the thousands of others


def pytest_make_parametrize_id(val):
    return str(val).removeprefix("torch.") if isinstance(val, torch.dtype) else None


@functools.cache
def _speed_up_interpreter():
    """Over half of its time goes to patching the language again for each call of a helper, and to computing overflow
    checks that only its debug mode reads."""
    from triton.runtime import interpreter

    @functools.cache
    def prepared(helper):
        interpreter._patch_lang(helper.fn)
        return helper.rewrite()

    interpreter.InterpretedFunction.__call__ = lambda helper, *args, **kwargs: prepared(helper)(*args, **kwargs)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in BACKENDS])
def backend(request):
    chosen = BACKENDS[request.param]
    if chosen.name == "interpreter":
        if not (HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"):
            pytest.skip("needs Triton and TRITON_INTERPRET=1")
        _speed_up_interpreter()

    @SupportedDevices([chosen.gate])
    def gated():
        return chosen

    return gated()


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    torch.default_generator.manual_seed(0)
    monkeypatch.delenv("NPU_PAGED_OPS_CHECK", raising=False)


@pytest.fixture(autouse=True)
def _exact_bounds(request, monkeypatch):
    """A graph's capture cannot do without the caching allocator."""
    if not request.config.getoption("--exact-bounds"):
        return
    enable, graph = torch.cuda.memory.caching_allocator_enable, torch.cuda.CUDAGraph
    torch.cuda.init()
    enable(cached := request.node.get_closest_marker("cached") is not None)
    if not cached:
        begin, end = graph.capture_begin, graph.capture_end
        monkeypatch.setattr(graph, "capture_begin", lambda *args, **kwargs: (enable(True), begin(*args, **kwargs)))
        monkeypatch.setattr(graph, "capture_end", lambda self: (enable(False), end(self)))


@pytest.fixture
def gpu_memory(tmp_path_factory):
    """For tests that take much of it: one at a time, however many workers run the suite."""
    if torch.cuda.mem_get_info()[1] < 39e9:
        pytest.skip("needs a GPU with 40 GB")
    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu-memory.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def check(monkeypatch, capsys):
    """`python -m npu_paged_ops check --device DEVICE`: its status and its report."""

    def run(device):
        monkeypatch.setattr(sys, "argv", ["npu_paged_ops", "check", "--device", device])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    yield run
    forget_signatures()  # they may hold a backend's function that the test replaced
