"""Private. `python -m npu_paged_ops check`: describes this machine, then tries every operator on every device."""

import argparse
import functools
import io
import logging
import textwrap
import traceback

import torch

from npu_paged_ops._check import _system
from npu_paged_ops._check._case import Case, mismatches
from npu_paged_ops._check._known import known_cases
from npu_paged_ops._check._served import ascend_cases, cuda_cases, served_cases
from npu_paged_ops.ops._operator import forget_signatures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="try only this one, such as cpu, cuda:1 or npu:0")
    parser.set_defaults(serve=lambda arguments: _check(parser, arguments.device))


def _check(parser: argparse.ArgumentParser, chosen: str | None) -> int:
    _table("Versions", _system.versions())
    _table("Environment", _system.environment())
    devices = _system.devices()
    _table("Devices", {device.name: device.description for device in devices})
    if chosen is not None:
        names = [device.name for device in devices if device.state != "absent"]
        if chosen not in names:
            parser.error(f"--device must be one of {', '.join(names)}, got {chosen!r}")
        devices = [device for device in devices if device.name == chosen]

    failures = [f"{device.name} has no backend" for device in devices if device.state == "unusable"]
    served = functools.cache(served_cases)
    tried = [device.name for device in devices if device.state == "ready"]
    for name in tried:
        print(f"{name}, against {'known values' if name == 'cpu' else 'the reference on the CPU'}")
        cases = known_cases() if name == "cpu" else served() + _own_cases(name)
        failures += [f"{case.operator.__name__} on {name}" for case in cases if not _passes(case, name)]
        print()
    print(f"FAILED: {', '.join(dict.fromkeys(failures))}" if failures else f"All passed on {', '.join(tried)}")
    return 1 if failures else 0


def _own_cases(device: str) -> list[Case]:
    if device.startswith("npu"):
        return ascend_cases()
    return cuda_cases(float8=torch.cuda.get_device_capability(device) >= (8, 9))


def _table(title: str, rows: dict[str, str]) -> None:
    if rows:
        width = max(map(len, rows))
        print(title, *(f"  {name:{width}}  {text}" for name, text in rows.items()), "", sep="\n", flush=True)


def _passes(case: Case, device: str) -> bool:
    # Shown first, so that the last line names the case if a kernel hangs or ends the process.
    print(f"  {case.operator.__name__:18} {case.label:58} ", end="", flush=True)
    logger, handler = logging.getLogger("npu_paged_ops"), logging.StreamHandler(log := io.StringIO())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    forget_signatures()  # a backend names its kernels when it chooses them
    try:
        with torch.no_grad():
            faults = mismatches(case, device)
    except Exception as error:
        faults = ["".join(traceback.format_exception(error, limit=-2)).rstrip()]
    logger.removeHandler(handler)
    logger.setLevel(level)
    notes = (textwrap.indent(note, " " * 6) for note in (*log.getvalue().splitlines(), *faults))
    print("FAILED" if faults else "ok", *notes, sep="\n", flush=True)
    return not faults
