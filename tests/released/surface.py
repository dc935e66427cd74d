"""What users can rely on in whichever npu_paged_ops is imported, as plain data."""

import contextlib
import importlib
import inspect
import io
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import torch

import npu_paged_ops
from npu_paged_ops.__main__ import main
from tests.atb.common import assert_succeeded, python

MODULES = ("npu_paged_ops", "npu_paged_ops.atb", "npu_paged_ops.distributed", "npu_paged_ops.testing")
LIST_THE_STAND_IN = """
import json, sys
modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "torch_npu"}
print(json.dumps({name: [x for x in dir(modules[name]) if not x.startswith("__")] for name in sorted(modules)}))
"""


def names():
    return {name: sorted(importlib.import_module(name).__all__) for name in MODULES}


def parameters(function):
    """Each one's kind, position and default. A keyword-only parameter has no position that a caller could use."""
    return {
        p.name: p.kind.description
        + ("" if p.kind is p.KEYWORD_ONLY else f" at {position}")
        + ("" if p.default is p.empty else f" = {p.default!r}")
        for position, p in enumerate(inspect.signature(function).parameters.values())
    }


def signatures():
    """An operator of `torch.ops` has schemas instead."""
    members = {f"{module}.{x}": getattr(sys.modules[module], x) for module, listed in names().items() for x in listed}
    return {name: parameters(x) for name, x in members.items() if not hasattr(x, "overloads")}


def schemas():
    packets = [getattr(torch.ops.atb, name, None) for name in names()["npu_paged_ops.atb"]]
    overloads = [getattr(packet, name) for packet in packets if packet is not None for name in packet.overloads()]
    return {overload.name(): str(overload._schema) for overload in overloads}


def _help(*command):
    arguments = mock.patch.object(sys, "argv", ["npu_paged_ops", *command, "--help"])
    plain = mock.patch.dict(os.environ, PYTHON_COLORS="0")
    with arguments, plain, contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main()
    return text.getvalue()


def flags():
    """Of each command. A flag with fixed choices is listed once more for each."""
    found = {command: [] for command in re.findall(r"^    (\w+)", _help(), re.MULTILINE)}
    for command, listed in found.items():
        for flag, choices in re.findall(r"^  (-[\w-]+)(?: \{(.*?)\})?", _help(command), re.MULTILINE):
            listed += [flag, *(f"{flag} {choice}" for choice in choices.split(",") if choice)]
    return found


def variables():
    """Those that are read. A message, or the report of `check`, may still show one that no longer does anything."""
    paths = Path(npu_paged_ops.__file__).parent.rglob("*.py")
    source = "".join(path.read_text("utf-8") for path in paths if path.parent.name != "_check")
    return sorted(set(re.findall(r'"(NPU_PAGED_OPS_\w+)"', source)))


def stand_in(folder):
    """The names in each module of the launcher's torch_npu. Writes a script into `folder`."""
    script = Path(folder, "list_the_stand_in.py")
    script.write_text(LIST_THE_STAND_IN)
    process = python("-m", "npu_paged_ops", "run", "--device", "cpu", script)
    assert_succeeded(process)
    return json.loads(process.stdout.splitlines()[-1])
