"""Makes sure that torch_npu defines its schemas before we look for them: defining one a second time aborts."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import torch

from npu_paged_ops._adapters._table import NAMESPACES


def load(namespace: str) -> ModuleType | None:
    """Returns torch_npu, with every schema that it will ever define. Without one, none can be imported afterwards."""
    try:
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:  # without CANN it fails in many ways
        absent = isinstance(error, ModuleNotFoundError) and error.name == "torch_npu"
        if not absent:
            message = f"torch_npu failed to import, so npu_paged_ops.{namespace} does without it: {error}"
            warnings.warn(message, stacklevel=3)
        sys.meta_path.insert(0, _LateImport(namespace, None if absent else error))
        return None
    for library in _schema_libraries(namespace, getattr(torch_npu, "__path__", ())):
        with contextlib.suppress(OSError):  # no NNAL, so no schemas
            torch.ops.load_library(str(library))  # in case this release waits for the first call to load it
    return torch_npu


def _schema_libraries(namespace: str, folders: Sequence[str]) -> list[Path]:
    return [library for folder in folders for library in Path(folder).glob(NAMESPACES[namespace])]


class _LateImport(MetaPathFinder, Loader):
    """Turns the abort into an ImportError, should torch_npu become importable after we defined its schemas."""

    def __init__(self, namespace: str, first_failure: Exception | None) -> None:
        self._namespace, self._first_failure = namespace, first_failure

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch_npu" else None
        if spec is None or not _schema_libraries(self._namespace, spec.submodule_search_locations or ()):
            return None
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        raise ImportError(
            f"torch_npu could not be imported when npu_paged_ops.{self._namespace} was, which has since defined the "
            f"{self._namespace} operators itself. Make torch_npu importable before importing "
            f"npu_paged_ops.{self._namespace}"
        ) from self._first_failure
