"""The C++ tests: the host model catches each planted fault, and the tiling stays within the chip."""

import re

import pytest

from tests.ascend.common import ROOT, output, program

pytestmark = pytest.mark.ascend

CASES = re.findall(r'^    \{"(\w+)", \{"(\w+)"', (ROOT / "tests/ascend/planted_faults.cpp").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def planted_faults():
    return program("planted_faults")


@pytest.mark.parametrize(("name", "rule"), CASES)
def test_the_model_catches(planted_faults, name, rule):
    assert output(planted_faults, name, "right") == "passed\n"
    assert output(planted_faults, name, "wrong").startswith(f"{rule}: ")


def test_every_rule_has_a_planted_fault(planted_faults):
    assert sorted(CASES) == [tuple(line.split()) for line in output(planted_faults).splitlines()]
    sources = "".join(path.read_text() for path in (ROOT / "npu_sim").glob("*/*") if path.suffix in (".h", ".cpp"))
    assert set(re.findall(r'Fail\("(\w+)"', sources)) - {"model"} == {rule for _, rule in CASES}


def test_kernels_have_no_branch_for_the_model():
    sources = [path for path in (ROOT / "kernels_ascendc").rglob("*") if path.is_file()]
    assert sources
    assert [path.name for path in sources if re.search(r"npu_sim|^\s*#\s*if", path.read_text(), re.MULTILINE)] == []


def configure(folder):
    stand_in = ROOT / "npu_sim/runtime/ascendc.cmake"
    return output("cmake", "-S", ROOT / "op_plugin", "-B", folder, f"-DASCENDC_CMAKE={stand_in}")


def test_the_compiler_adds_no_synchronization_unless_asked(tmp_path, monkeypatch):
    monkeypatch.delenv("NPU_PAGED_OPS_AUTO_SYNC", raising=False)
    assert "--cce-auto-sync=off" in configure(tmp_path)
    monkeypatch.setenv("NPU_PAGED_OPS_AUTO_SYNC", "1")
    assert "auto-sync" not in configure(tmp_path)


def test_a_second_build_starts_without_canns_earlier_sub_builds(tmp_path):
    configure(tmp_path)
    (sub_build,) = tmp_path.glob("*-prefix")
    (sub_build / "linked.o").touch()
    configure(tmp_path)
    assert list(sub_build.iterdir()) == []


def test_tiling():
    assert output(program("tiling_test")) == ""
