"""Shows a capture the Triton launches, which are no operator calls and would otherwise pass it by."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from npu_paged_ops._standin import modules
from npu_paged_ops._standin.recording import state


def install() -> None:
    for name, change in (
        ("triton.runtime.jit", lambda module: _watch_source(module.JITFunction)),
        ("triton.runtime.interpreter", lambda module: _watch_source(module.InterpretedFunction)),
        ("triton.compiler.compiler", lambda module: _watch_compiled(module.CompiledKernel)),
    ):
        if name in sys.modules:
            change(sys.modules[name])
        else:
            modules.AfterImport(name, change)


def _launch(name: str, start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    start = functools.partial(start, *args, **kwargs)
    return start() if state.recording is None else state.recording.launch(name, start)


def _watch_source(kind: Any) -> None:
    run = kind.run

    @functools.wraps(run)
    def watched(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup"):  # it only compiles
            return run(kernel, *args, **kwargs)
        return _launch(kernel.fn.__name__, run, kernel, *args, **kwargs)

    kind.run = watched


def _watch_compiled(kind: Any) -> None:
    on_grid = kind.__getitem__
    kind.__getitem__ = lambda kernel, grid: functools.partial(_launch, kernel.name, on_grid(kernel, grid))
