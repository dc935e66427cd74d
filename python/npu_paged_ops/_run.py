"""Private. `python -m npu_paged_ops run`: runs a script or a module as Python would, with a `torch_npu` in place."""

import argparse
import builtins
import importlib
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

import torch

from npu_paged_ops._adapters._table import import_namespaces

_STAND_IN = "_NPU_PAGED_OPS_STAND_IN"  # read by the sitecustomize.py in this folder:
_SITE = os.path.join(os.path.dirname(__file__), "_standin", "site")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --device {cpu,cuda,npu} (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--device",
        required=True,
        choices=("cpu", "cuda", "npu"),
        help="cpu and cuda get a stand-in torch_npu; npu gets the real one",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, such as pytest")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT", help="it, or MODULE, and its arguments")
    parser.set_defaults(serve=lambda arguments: _run(parser, arguments))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """The script's SystemExit, or its exception, passes through and sets the exit status."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("SCRIPT or -m MODULE is required")
    if not arguments.is_module and not os.path.exists(command[0]):
        parser.error(f"cannot open SCRIPT {command[0]!r}: no such file")
    if os.environ.pop(_STAND_IN, None):  # this process has another launcher's stand-in
        os.execv(sys.executable, sys.orig_argv)
    if arguments.device == "npu":
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError) as error:
            parser.error(f"--device npu needs the real torch_npu, which cannot be imported: {error}")
        import_namespaces()
    else:
        _restart_without_torch_npu(parser)
        if arguments.device == "cuda" and not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU, but PyTorch finds no CUDA device")
        importlib.import_module("npu_paged_ops._standin").install(arguments.device)
        _pass_on_to_children(arguments.device)

    sys.argv = command
    if arguments.is_module:
        _new_main()
        runpy._run_module_as_main(command[0])  # type: ignore[attr-defined]  # what `python -m` calls
    else:
        _run_script(os.path.join(os.getcwd(), command[0]))


def _new_main(**members: Any) -> dict[str, Any]:
    """runpy's public functions take theirs away on return, when threads and exit handlers may still pickle from it."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(members, __builtins__=builtins)
    return vars(main)


def _run_script(path: str) -> None:
    """`path` is absolute, so that `__file__` survives a change of directory."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    if path.endswith(".pyc") or pkgutil.get_importer(path) is not None:  # the second is a folder or an archive
        runpy.run_path(path, run_name="__main__")
        return
    loader = SourceFileLoader("__main__", path)
    exec(loader.source_to_code(loader.get_data(path), path), _new_main(__file__=path, __loader__=loader))


def _pass_on_to_children(device_type: str) -> None:
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", _SITE)]
    os.environ["PYTHONPATH"] = os.pathsep.join([_SITE, *others])
    os.environ[_STAND_IN] = f"{device_type} {sys.prefix}"
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"


def _restart_without_torch_npu(parser: argparse.ArgumentParser) -> None:
    """Where torch_npu is installed, `import torch` has already imported it, and that cannot be undone."""
    if sys.modules.get("torch_npu") is None:
        return
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD") == "0":
        parser.error("the real torch_npu was imported at start-up, so nothing can stand in for it")
    os.execve(sys.executable, sys.orig_argv, {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
