"""These tests need an engine. `make test-engines` installs one into an environment of its own."""

import importlib.util
import os
import sys
from unittest import mock

import pytest

from tests.atb.common import copy_checkout, pip_install
from tests.engines import cpu_platform

if importlib.util.find_spec("vllm_ascend") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder into which pip has put the package, with its entry point."""
    folder = tmp_path_factory.mktemp("installed")
    pip_install(copy_checkout(folder / "checkout"), folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def vllm(installed, tmp_path_factory):
    """In this process, on the CPU platform. It changes the environment, so that is put back afterwards."""
    folder = tmp_path_factory.mktemp("platform")
    environment = cpu_platform.environment(folder) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "HF_HUB_OFFLINE": "1"}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch("sys.path", [*sys.path, str(folder), str(installed)]),
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),  # saves 20 s
    ):
        yield sys.modules["vllm"]
