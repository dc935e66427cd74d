"""`python -m npu_paged_ops run`."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from npu_paged_ops.__main__ import main
from npu_paged_ops.testing import SupportedDevices
from tests.atb.common import assert_succeeded, cpu_and_cuda, python

RUN = ("-m", "npu_paged_ops", "run")


@cpu_and_cuda
def test_tests_written_for_an_npu_pass(backend):
    process = python(*RUN, "--device", backend.device, Path(__file__).with_name("ascend_script.py"), backend.device)
    assert_succeeded(process)
    assert re.search(r"Ran 12 tests.*OK \(skipped=1\)", process.stderr, re.DOTALL)


def test_a_script_gets_its_arguments_and_folder_and_gives_its_status(tmp_path):
    (tmp_path / "neighbour.py").write_text("STATUS = 3")
    script = tmp_path / "script.py"
    script.write_text(
        "import json, sys, neighbour\nprint(json.dumps([__name__, *sys.argv]))\nsys.exit(neighbour.STATUS)"
    )
    arguments = ["--device", "x", "-m", "--", "-h"]
    process = python(*RUN, "--device", "cpu", script, *arguments)
    assert process.returncode == 3, process.stderr
    assert json.loads(process.stdout.splitlines()[-1]) == ["__main__", str(script), *arguments]


@pytest.mark.parametrize("command", [["script.py"], ["-m", "script"]], ids=["script", "module"])
def test_main_is_as_python_makes_it_until_exit(tmp_path, command):
    (tmp_path / "script.py").write_text(
        "import atexit, os, pickle, sys\n"
        "class Result: pass\n"
        "os.chdir('..')\n"
        "print(__file__, sys.argv, repr(__package__), type(__loader__), type(__builtins__))\n"
        "atexit.register(lambda: print(pickle.loads(pickle.dumps(Result))))\n"
    )
    plain, launched = (python(*launcher, *command, cwd=tmp_path) for launcher in ((), (*RUN, "--device", "cpu")))
    assert_succeeded(launched)
    assert launched.stdout == plain.stdout and "__main__.Result" in plain.stdout


def test_pytest_runs_as_a_module_even_where_torch_autoloads_a_torch_npu(tmp_path):
    installed = tmp_path / "installed"
    (installed / "torch_npu-1.dist-info").mkdir(parents=True)
    (installed / "torch_npu-1.dist-info" / "METADATA").write_text("Name: torch_npu\nVersion: 1\n")
    (installed / "torch_npu-1.dist-info" / "entry_points.txt").write_text("[torch.backends]\nnpu = torch_npu:load\n")
    (installed / "torch_npu.py").write_text("import torch\ndef load(): torch.patched_for_npu = True")
    (tmp_path / "test_two.py").write_text(
        "import torch, torch_npu\n"
        "def test_good(): assert torch.ones(1).npu().is_npu and not hasattr(torch, 'patched_for_npu')\n"
        "def test_bad(): torch_npu.npu_quant_matmul\n"
    )
    environment = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    process = python(*RUN, "--device", "cpu", "-m", "pytest", "-q", path=[installed], cwd=tmp_path, **environment)
    assert process.returncode == 1, process.stderr
    assert "1 failed, 1 passed" in process.stdout and "torch_npu.npu_quant_matmul is missing" in process.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([__file__], "--device"),
        (["--device", "cpu"], "SCRIPT"),
        (["--device", "cpu", "absent.py"], "absent.py"),
        (["--device", "npu", __file__], "needs the real torch_npu"),
        (["--device", "cuda", __file__], "no CUDA device"),
    ],
)
def test_a_bad_command_line_is_explained(monkeypatch, capsys, arguments, words):
    monkeypatch.setattr(sys, "argv", ["npu_paged_ops", "run", *arguments])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(SystemExit, match="2"):
        main()
    assert words in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.ascend
@SupportedDevices(["Ascend910B"])
def test_npu_gets_the_real_torch_npu_with_our_operators(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, torch_npu\n"
        "assert torch.empty(1, device='npu').device.type == 'npu' and callable(torch_npu.atb.npu_paged_decode)\n"
        "assert 'npu_paged_ops._standin' not in sys.modules\n"
    )
    assert_succeeded(python(*RUN, "--device", "npu", script))
