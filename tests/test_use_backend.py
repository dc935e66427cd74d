"""`use_backend`, and what importing the package loads.

A slot out of range tells the backends apart: the reference raises, and a kernel skips it.
"""

import importlib.metadata
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import npu_paged_ops
from npu_paged_ops import use_backend
from tests import oracle
from tests.backend import BF16, F8, F16, only
from tests.calls import OPERATORS, assert_right, snapshot, valid_call
from tests.cases import D, attention_case, check_attention, ints


def serving(device):
    key, cache = torch.ones(1, 1, 8, device=device), torch.zeros(1, 1, 1, 8, device=device)
    try:
        npu_paged_ops.paged_cache_store(key, None, cache, None, ints([1]).to(device))
    except IndexError:
        return "reference"
    return "triton"


@only("interpreter", "cuda")
def test_choices_nest_and_end(backend):
    native = "triton" if backend.device == "cuda" else "reference"
    assert serving(backend.device) == native
    with use_backend("triton"):
        with use_backend("reference"):
            assert serving(backend.device) == "reference"
        assert serving(backend.device) == "triton"
    for name in ("reference", "triton"):
        with pytest.raises(KeyError), use_backend(name):
            raise KeyError
        assert serving(backend.device) == native


@only("interpreter", "cuda")
def test_choice_holds_for_one_thread(backend):
    native, chosen = ("triton", "reference") if backend.device == "cuda" else ("reference", "triton")
    with use_backend(chosen), ThreadPoolExecutor(1) as pool:
        assert pool.submit(serving, backend.device).result() == native
        assert serving(backend.device) == chosen


@pytest.mark.parametrize("name", ["cuda", "", None, ["triton"]])
def test_unknown_backend(name):
    with pytest.raises(ValueError, match="'reference' or 'triton'"), use_backend(name):
        pass


@only("cuda")
@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.uint32])
def test_reference_on_cuda_tensors(backend, operator, index_dtype):
    case = valid_call(operator)
    indices = [name for name, x in case.items() if getattr(x, "dtype", None) == torch.int32 and name != "out"]
    case.update({name: case[name].to(index_dtype) for name in indices})
    with use_backend("reference"):
        assert_right(operator, snapshot(case), case, getattr(backend, operator)(**case))


@only("cuda")
@pytest.mark.parametrize(("dtype", "cache_dtype"), [(F16, F16), (BF16, F8)])
def test_reference_on_cuda_tensors_with_options(backend, dtype, cache_dtype):
    options = {"window": 20, "softcap": 5.0, "sinks": torch.randn(4), "alibi_slopes": torch.rand(4)}
    options.update(bias=torch.randn(9, 1, 40), k_scale=torch.rand(2), v_scale=2.0)
    case = attention_case([40, 0, 3], [4, 1, 4], dtype=dtype, cache_dtype=cache_dtype, **options)
    key, cache, slots = case["query"][:, :2], torch.zeros(1, 9, 2, D, dtype=cache_dtype), torch.randperm(9)
    expected = oracle.stored(key, cache, slots, scale=0.3)
    with use_backend("reference"):
        check_attention(backend, case)
        backend.paged_cache_store(key, None, cache, None, slots, k_scale=0.3)
    oracle.assert_rounded(cache, expected)


def run_fresh(script):
    """Runs `script` in a new process without TRITON_INTERPRET, where `rotate()` makes a call on CPU tensors."""
    prelude = """
        import sys, torch, npu_paged_ops
        def rotate():
            return npu_paged_ops.rope(torch.ones(1, 1, 2), torch.tensor([0]), torch.ones(1, 1), torch.zeros(1, 1))
    """
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(npu_paged_ops.__file__).parents[1]), env.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(script)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def test_cpu_use_imports_neither_triton_nor_pytest():
    done = run_fresh("""
        import npu_paged_ops.testing
        print(rotate().tolist(), [name for name in ("triton", "pytest") if name in sys.modules])
    """)
    assert done.stdout.strip() == "[[[1.0, 1.0]]] []", done.stderr


def test_triton_on_cpu_tensors_asks_for_the_interpreter():
    pytest.importorskip("triton")
    done = run_fresh("""
        with npu_paged_ops.use_backend("triton"):
            rotate()
    """)
    assert done.returncode != 0
    too_old = importlib.metadata.version("triton").startswith("3.5.")  # as PyTorch 2.9 brings
    assert ("Triton 3.6 or later" if too_old else "TRITON_INTERPRET=1") in done.stderr.splitlines()[-1]
