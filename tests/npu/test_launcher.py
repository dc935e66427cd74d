"""Engines' ways under `python -m npu_paged_ops run`."""

import re
from pathlib import Path

import pytest

from tests.atb.common import assert_succeeded, cpu_and_cuda, python
from tests.atb.test_run import RUN
from tests.backend import only

HERE = Path(__file__).parent


@cpu_and_cuda
def test_what_engines_do_around_the_operators(backend):
    process = python(*RUN, "--device", backend.device, HERE / "engine_script.py")
    assert_succeeded(process)
    assert re.search(r"Ran 17 tests.*OK", process.stderr, re.DOTALL)


@cpu_and_cuda
def test_transformers_flash_attention_gives_its_eager_logits(backend):
    pytest.importorskip("transformers")
    assert_succeeded(python(*RUN, "--device", backend.device, HERE / "transformers_script.py"))


@only("interpreter", "cuda")
def test_a_triton_launch_is_replayed_or_refused(backend):
    process = python(*RUN, "--device", backend.device, HERE / "triton_script.py")
    assert_succeeded(process)
    assert re.search(r"Ran 3 tests.*OK", process.stderr, re.DOTALL)


def test_a_child_keeps_its_own_sitecustomize_and_may_be_a_launcher(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins\nbuiltins.customized = True")
    (tmp_path / "inner.py").write_text("import torch\nassert customized and torch.ones(1).npu().is_npu")
    (tmp_path / "outer.py").write_text(
        f"import subprocess, sys\nsubprocess.run([sys.executable, *{RUN}, '--device', 'cpu', 'inner.py'], check=True)\n"
    )
    assert_succeeded(python(*RUN, "--device", "cpu", "outer.py", path=[tmp_path], cwd=tmp_path))
