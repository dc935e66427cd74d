"""Modules that exist only in `sys.modules`, and code that runs when a module is first imported."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _fill(module: ModuleType, members: dict[str, Any]) -> None:
    def missing(attribute: str) -> Any:
        raise AttributeError(f"{module.__name__}.{attribute} is missing from npu_paged_ops' stand-in for torch_npu")

    vars(module).update(members, __getattr__=missing, __path__=[])


def add(name: str, members: dict[str, Any]) -> ModuleType:
    """Missing parents are made too."""
    module = sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    _fill(module, members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules.get(parent) or add(parent, {}), child, module)
    return module


class Offered(MetaPathFinder, Loader):
    """A module that is built when it is imported. An installed one of that name comes first."""

    def __init__(self, name: str, build: Callable[[], dict[str, Any]] = dict) -> None:
        self._name, self._build = name, build
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == self._name else None

    def exec_module(self, module: ModuleType) -> None:
        _fill(module, self._build())


class AfterImport(MetaPathFinder):
    """Hands a module to `change`, before its importer sees it."""

    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self._name, self._change = name, change
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                self._change(module)

            spec.loader.exec_module = execute_and_change
        return spec
