"""setup.py where something is missing. ci/npu-sim itself runs it where nothing is."""

import pytest

from tests.ascend.common import ROOT
from tests.atb.common import assert_succeeded, python

pytestmark = pytest.mark.ascend

RUN = """
import importlib.util, runpy, setuptools
setuptools.setup = lambda **settings: print(sorted(settings))
find = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if name == {hidden!r} else find(name, *rest)
runpy.run_path("setup.py")
"""


@pytest.mark.parametrize(
    ("missing", "reason"),
    [
        ("cann", "ASCEND_HOME_PATH is not set"),
        ("toolkit", "has no ascendc.cmake"),
        ("torch_npu", "--no-build-isolation"),
    ],
)
def test_the_build_is_pure_python_and_says_why(missing, reason, tmp_path):
    environment = {"cann": {"ASCEND_HOME_PATH": ""}, "toolkit": {"ASCEND_HOME_PATH": str(tmp_path)}}.get(missing, {})
    process = python("-c", RUN.format(hidden=missing), cwd=ROOT, **environment)
    assert_succeeded(process)
    assert process.stdout == "[]\n"
    assert "without the Ascend extension" in process.stderr and reason in process.stderr
