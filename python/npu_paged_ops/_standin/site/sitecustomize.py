"""Gives the launcher's child processes its stand-in, when they import torch or torch_npu.

The launcher puts this folder on PYTHONPATH, so Python runs this file at start-up. Other Pythons are left as they are.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)


def _load(name: str, folders: list[str]) -> Any:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _prepare(device_type: str) -> None:
    modules = _load("modules", [os.path.dirname(_HERE)])  # by itself, as importing its package would import torch

    def install(torch: ModuleType) -> None:
        importlib.import_module("npu_paged_ops._standin").install(device_type)

    def import_torch() -> dict[str, object]:
        importlib.import_module("torch")  # which puts the stand-in in this module's place
        return {}

    modules.AfterImport("torch", install)
    modules.Offered("torch_npu", import_torch)
    sys.meta_path.insert(0, sys.meta_path.pop())  # ahead of a real one


_device_type, _, _prefix = os.environ.get("_NPU_PAGED_OPS_STAND_IN", "").partition(" ")
if _prefix == sys.prefix:
    _prepare(_device_type)
_load("sitecustomize", sys.path[sys.path.index(_HERE) + 1 :])  # the one that this file hides
