"""Runs when Python starts under ci/npu-sim. Once torch_npu is imported, replaces its kernels for aten operators."""

import ctypes
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any


class _AfterTorchNpu(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch_npu" else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        ctypes.PyDLL("libnpu_sim_aten.so").npu_sim_replace_aten_kernels()
        import npu_sim_counts

        npu_sim_counts.report_at_exit()


sys.meta_path.insert(0, _AfterTorchNpu())
