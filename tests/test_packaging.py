"""What the sdist and its wheel hold, and that an installed package works. Nothing is downloaded."""

import email
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

import npu_paged_ops
from tests.atb.common import assert_succeeded, copy_checkout, pip_install, python

pytest.importorskip("setuptools", minversion="77")
pytest.importorskip("build.env")  # `build` alone would find the checkout's folder

NAME = f"npu_paged_ops-{npu_paged_ops.__version__}"


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a copy of the checkout, the unpacked sdist, and the wheel that was built from it."""
    folder = tmp_path_factory.mktemp("packaging")
    copy_checkout(folder / "checkout")
    command = "-m", "build", "--no-isolation", "--outdir", folder
    assert_succeeded(python(*command, cwd=folder / "checkout", ASCEND_HOME_PATH=""))
    with tarfile.open(folder / f"{NAME}.tar.gz") as sdist:
        sdist.extraction_filter = getattr(tarfile, "data_filter", None)
        sdist.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def wheel_file(folder):
    return folder / f"{NAME}-py3-none-any.whl"


@pytest.fixture
def git_url(tmp_path):
    repository = copy_checkout(tmp_path / "repository")
    settings = "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], ["commit", "-m", "Add all"]:
        subprocess.run(["git", *settings, *command], cwd=repository, check=True, capture_output=True)
    return f"git+{repository.as_uri()}"


def test_the_sdist_has_all_that_the_ascend_build_reads(folder):
    assert {"setup.py", "pyproject.toml", "LICENSE", "op_plugin/CMakeLists.txt"} <= files(folder / NAME)
    for sources in ("op_plugin", "kernels_ascendc"):
        assert files(folder / NAME / sources) == files(folder / "checkout" / sources)


def test_the_wheel_has_the_whole_package_and_nothing_else(folder, wheel_file):
    with zipfile.ZipFile(wheel_file) as wheel:
        shipped = {name for name in wheel.namelist() if not name.startswith(f"{NAME}.dist-info/")}
        metadata = email.message_from_bytes(wheel.read(f"{NAME}.dist-info/METADATA"))
        licence = wheel.read(f"{NAME}.dist-info/licenses/LICENSE").decode()
        entry_points = wheel.read(f"{NAME}.dist-info/entry_points.txt").decode()
    assert shipped == {f"npu_paged_ops/{name}" for name in files(folder / "checkout/python/npu_paged_ops")}
    assert "npu_paged_ops/py.typed" in shipped
    assert metadata["License-Expression"] == "Apache-2.0" and "Version 2.0, January 2004" in licence
    required = [line.partition(">")[0] for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert sorted(required) == ["numpy", "torch"]
    assert sorted(metadata.get_all("Provides-Extra")) == ["cuda", "examples", "test", "transformers", "vllm"]
    assert "[vllm.general_plugins]\nnpu_paged_ops = npu_paged_ops.integrations.vllm:register\n" in entry_points


@pytest.mark.parametrize("source", ["wheel_file", "git_url"])
def test_an_install_passes_check_outside_the_checkout_and_offers_vllm_its_plugin(request, tmp_path, source):
    site = tmp_path / "site"
    pip_install(request.getfixturevalue(source), site)
    assert_succeeded(python("-m", "npu_paged_ops", "check", "--device", "cpu", cwd=tmp_path, PYTHONPATH=str(site)))
    script = """from importlib.metadata import entry_points
print(entry_points(group="vllm.general_plugins")["npu_paged_ops"].load().__code__.co_filename)"""
    plugin = python("-c", script, cwd=tmp_path, PYTHONPATH=str(site))
    assert_succeeded(plugin)
    assert Path(plugin.stdout.strip()).is_relative_to(site)
