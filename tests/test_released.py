"""What the release promised still holds: its examples run, and its API has only grown. Nothing here is ever skipped."""

import json
import re
import unittest

import pytest
import torch

from tests.atb.common import assert_succeeded, python
from tests.released import surface
from tests.test_docs import ROOT, blocks, read, run, run_on_ranks

RELEASED = json.loads(read("tests/released/surface.json"))
PAGES = sorted(path.stem for path in ROOT.glob("tests/released/*.md"))


def missing(released, today):
    return [(owner, name) for owner, names in released.items() for name in names if name not in today.get(owner, ())]


def test_no_example_is_lost():
    counts = {page: len(blocks(f"tests/released/{page}.md")) for page in PAGES}
    assert counts == {"README": 1, "ascend": 1, "atb": 1, "development": 1, "distributed": 2, "migrating": 3}


@pytest.mark.parametrize("page", [page for page in PAGES if page not in ("ascend", "distributed")])
def test_examples(page):
    try:
        run(f"tests/released/{page}.md")
    except unittest.SkipTest as skip:  # one of them is under `SupportedDevices`
        pytest.fail(f"an example skipped itself: {skip}")


def test_examples_on_two_ranks(tmp_path):
    run_on_ranks("tests/released/distributed.md", tmp_path)


def test_examples_for_an_npu_under_the_launcher(tmp_path):
    """So that they run on every machine. test_docs.py runs them on an NPU too."""
    script = tmp_path / "examples.py"
    script.write_text("".join(blocks("tests/released/ascend.md")))
    assert_succeeded(python("-m", "npu_paged_ops", "run", "--device", "cpu", script))


def test_names():
    assert missing(RELEASED["names"], surface.names()) == []


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_signature_gains_only_parameters_with_defaults(name):
    released, today = RELEASED["signatures"][name], surface.signatures()[name]
    assert {
        parameter: text for parameter, text in today.items() if parameter in released or " = " not in text
    } == released


@pytest.mark.parametrize("overload", RELEASED["schemas"])
def test_a_schema_gains_only_keywords_with_defaults(overload):
    """Both are printed by this PyTorch. Comparing the objects would take a SymInt for an int."""
    released, today = torch._C.parse_schema(RELEASED["schemas"][overload]), surface.schemas()[overload]
    for x in torch._C.parse_schema(today).arguments[len(released.arguments) :]:
        assert x.kwarg_only and x.has_default_value(), x.name
        today = re.sub(rf", \S+ {x.name}=[^,)]+", "", today)
    assert today == str(released)


def test_commands_and_flags():
    assert missing(RELEASED["flags"], surface.flags()) == []


def test_environment_variables():
    assert set(RELEASED["variables"]) <= set(surface.variables())


def test_the_stand_ins_names(tmp_path):
    assert missing(RELEASED["stand_in"], surface.stand_in(tmp_path)) == []
