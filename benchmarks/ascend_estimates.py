"""Estimates the Ascend kernels' times on the model's timeline: `ci/npu-sim python -m benchmarks.ascend_estimates`.

No NPU has run the kernels. These figures rank our own designs, and cannot be compared with a measured time.
"""

import argparse
import functools
import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import npu_paged_ops
from benchmarks import ascend_calls
from benchmarks.ascend_counts import SCALED
from benchmarks.rows import ROWS

CASES = {name: ROWS[name] for name in ("d3", "m1", "m2")} | {
    "sparse": ascend_calls.SPARSE,
    "dense": replace(ascend_calls.SPARSE, name="m2", work="64 x 8192, 128 heads"),
    "short": replace(ROWS["d4"], work="256 x 128", lengths=(128,) * 256),
    "prompt": replace(ROWS["p1"], work="1 x 4096", lengths=(4096,), query_lens=(4096,)),
    "gptj": replace(SCALED["r1"], work="2048 tokens x 40 heads, gptj"),
}
CASES |= {f"{name}-small": row for name, row in SCALED.items()}


def estimate(name: str, page: int, trace: Path | None = None) -> Any:
    """The kernels run dry, so the data need no values."""
    problem: Any = ascend_calls.problem(CASES[name], page)
    with mock.patch.object(problem, "random", lambda *shape: torch.empty(shape, dtype=problem.row.dtype, device="npu")):
        x = problem.inputs()
    call = functools.partial(problem.ours, x)
    if name == "gptj":
        call = functools.partial(npu_paged_ops.rope, x.qk, problem.positions, problem.cos, problem.sin, style="gptj")
        call = functools.partial(call, out=x.qk)
    with importlib.import_module("npu_sim_timeline").estimate(dry=True, trace=trace) as found:
        call()
    return found


def _busiest(found: Any, count: int) -> str:
    return ", ".join(f"{name} {busy / found.microseconds:.0%}" for name, busy in found.busy.most_common(count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of {', '.join(CASES)} (all)")
    parser.add_argument("--pipes", type=int, default=1, metavar="N", help="name the N busiest pipes (1)")
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="write CASE-PAGE.json there, for Perfetto")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    if importlib.util.find_spec("npu_sim_timeline") is None:
        parser.error("the estimates come from the host model: run this under ci/npu-sim")
    if arguments.traces:
        arguments.traces.mkdir(parents=True, exist_ok=True)

    print(f"Simulated {torch.get_device_module('npu').get_device_name()}. Estimates in microseconds, not times.\n")
    print("| Case | Operator | Work | Page | Estimate | Bound, kind end | Bound, harsh end |\n" + "|---" * 7 + "|")
    for name in arguments.cases or CASES:
        row = CASES[name]
        for page in row.pages:
            kind, harsh = estimate(name, page, arguments.traces and arguments.traces / f"{name}-{page}.json")
            print(
                f"| {name} | {row.kind} | {row.work} | {page} | {kind.microseconds:.1f} to {harsh.microseconds:.1f} "
                f"| {_busiest(kind, arguments.pipes)} | {_busiest(harsh, arguments.pipes)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
