"""Private. Which backend serves a call. Each is a package here with a record, `BACKEND`, imported at its first use."""

import contextlib
import importlib
from collections.abc import Callable, Iterator

from npu_paged_ops.ops._backend import Backend, choice
from npu_paged_ops.ops._operator import OPERATORS


def _loader(package: str) -> Callable[[], Backend]:
    return lambda: importlib.import_module(f"{__name__}.{package}").BACKEND


BY_DISPATCH_KEY = {"CPU": _loader("reference"), "CUDA": _loader("cuda"), "PrivateUse1": _loader("ascend")}
_BY_NAME = {"reference": BY_DISPATCH_KEY["CPU"], "triton": BY_DISPATCH_KEY["CUDA"]}


def serve_operators() -> None:
    """Once, after the package has imported every operator."""
    for operator in OPERATORS:
        operator.serve(BY_DISPATCH_KEY)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Serves this thread's calls from one backend, whatever their device would pick.

    "reference" takes CPU or CUDA tensors. "triton" takes CUDA tensors, and CPU tensors under TRITON_INTERPRET=1.
    """
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"name of the backend must be 'reference' or 'triton', got {name!r}")
    outer, choice.load = choice.load, _BY_NAME[name]
    try:
        yield
    finally:
        choice.load = outer
