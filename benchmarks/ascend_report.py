"""All that only an NPU can tell us, in one file to attach to a bug: `python -m benchmarks.ascend_report`.

It lists the versions, checks every operator, and times each beside the vendor's. Every step is a process of its own, so
a kernel that crashes or hangs costs only its own part of the report.
"""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from benchmarks import ascend_times

ROOT = Path(__file__).resolve().parents[1]


def run(command: Sequence[str], seconds: float) -> tuple[str, str | None]:
    """What it printed and, if it failed, how, with what it said of that."""
    try:
        process = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=seconds, check=False)
        out, errors = process.stdout, process.stderr
        failure = f"exit status {process.returncode}" if process.returncode else None
    except subprocess.TimeoutExpired as late:
        out, errors, failure = late.stdout or b"", late.stderr or b"", f"stopped after {seconds:g} seconds"
    except OSError as error:
        return "", str(error)
    return out.decode(errors="replace"), failure and f"{failure}\n{errors.decode(errors='replace')}".rstrip()


def write_report(file: TextIO, rows: Sequence[str], seconds: float) -> bool:
    """Returns whether our operators passed every step."""
    failures = []

    def say(text: str) -> None:
        for target in (file, sys.stdout):
            print(text, file=target, flush=True)

    def quote(*command: str) -> bool:
        out, failure = run(command, seconds)
        say(f"```text\n$ {shlex.join(command)}\n{out}{f'FAILED: {failure}' if failure else ''}".rstrip() + "\n```\n")
        return not failure

    say("# npu_paged_ops on an Ascend NPU\n\n## The machine\n")
    quote("git", "describe", "--always", "--dirty")
    quote("npu-smi", "info")
    say("## Versions, and every operator's results\n")
    checked = quote(sys.executable, "-m", "npu_paged_ops", "check", "--device", "npu:0")
    say("## What a launch costs\n")
    launched = quote(sys.executable, "-m", "benchmarks.ascend_times", "--launches")
    say(f"## Times\n\n{ascend_times.HEADER}")
    for name in rows:
        out, failure = run([sys.executable, "-m", "benchmarks.ascend_times", "--bare", name], seconds)
        lines = [line for line in out.splitlines() if line.startswith("|")]  # CANN may log there too
        say("\n".join(lines) or f"| {name} | failed: see below | | | | |")
        failures += [f"\n```text\n{name}: {out}{failure}\n```"] if failure else []
    say("\n".join(failures))
    return checked and launched and not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"time only some of {', '.join(ascend_times.TIMED)}")
    parser.add_argument("--output", type=Path, default=Path("ascend-report.md"), help="(ascend-report.md)")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for each step (600)")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ascend_times.TIMED):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    if not 0 < arguments.timeout <= 86400:
        parser.error(f"--timeout must be more than 0 and at most 86400, got {arguments.timeout:g}")
    try:
        file = arguments.output.open("w", encoding="utf-8")
    except OSError as error:
        parser.error(f"--output cannot be written: {error}")
    with file:
        passed = write_report(file, arguments.rows or list(ascend_times.TIMED), arguments.timeout)
    print(f"{'All passed' if passed else 'Some steps FAILED'}. Please attach {arguments.output} to a bug report.")
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
