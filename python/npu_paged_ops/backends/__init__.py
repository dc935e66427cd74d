"""Private. Which backend serves a call. Each is a package here, imported at its first use."""

import contextlib
import threading
from collections.abc import Iterator

_PACKAGE_BY_NAME = {"reference": "cpu", "triton": "cuda"}


class _Choice(threading.local):
    package: str | None = None  # None leaves the choice to the tensors' device


_choice = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Serves this thread's calls from one backend, whatever their device would pick.

    "reference" takes CPU or CUDA tensors. "triton" takes CUDA tensors, and CPU tensors under TRITON_INTERPRET=1.
    """
    if not isinstance(name, str) or name not in _PACKAGE_BY_NAME:
        raise ValueError(f"name of the backend must be 'reference' or 'triton', got {name!r}")
    outer, _choice.package = _choice.package, _PACKAGE_BY_NAME[name]
    try:
        yield
    finally:
        _choice.package = outer
