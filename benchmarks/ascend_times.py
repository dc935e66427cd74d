"""Times our kernels against torch_npu's `atb` operators on a real NPU: `python -m benchmarks.ascend_times`.

Each is checked against float32 first. Calls rotate over enough input that L2 is cold. The vendor's attention reads its
lengths on the host, so both are timed eagerly, host overhead included; ours is also timed as a replayed graph.
"""

import argparse
import importlib.util
import math
import statistics
from collections.abc import Callable, Sequence

import torch

from benchmarks import atb_calls, problems
from benchmarks.problems import Call, Inputs
from benchmarks.rows import ROWS, Row

DEFAULT_ROWS = ("d1", "d2", "d3", "d4", "d5", "d6", "d8", "m1", "m2", "p1", "p2", "p3", "p4", "g1", "g2", "w1", "r1")
COLD_BYTES = 768 << 20  # four times the L2 of a 910B1
PAGE = 128  # the only page size that all the vendor's attention takes


def microseconds(call: Call, copies: Sequence[Inputs], *, graphed: bool) -> float:
    """A call's share of a pass over `copies`: the median of 11 passes."""
    npu = torch.get_device_module("npu")

    def eager() -> None:
        for x in copies:
            call(x)

    run: Callable[[], None] = eager
    run()
    if graphed:
        graph = npu.NPUGraph()
        with npu.graph(graph):
            eager()
        run = graph.replay
    times = []
    for _ in range(11):
        start, stop = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
        start.record()
        run()
        stop.record()
        npu.synchronize()
        times.append(start.elapsed_time(stop) * 1e3 / len(copies))
    return statistics.median(times)


def compare(row: Row, cold_bytes: int = COLD_BYTES) -> str:
    """A line of the table."""
    problem = problems.build(row, PAGE, "npu")
    problem.check(problem.ours)
    copies = [problem.inputs() for _ in range(min(math.ceil(cold_bytes / problem.bytes_read), 400))]
    graphed, eager = (microseconds(problem.ours, copies, graphed=graphed) for graphed in (True, False))
    try:
        call = atb_calls.build(problem, for_vendor=True)
        problem.check(call)
        theirs = f"{microseconds(call, copies, graphed=False):.1f}"
    except (RuntimeError, AssertionError) as error:  # it refuses the row, is wrong, or NNAL is missing
        theirs = f"failed: {str(error).splitlines()[0][:80]}"
    return f"| {row.name} | {row.work} | {graphed:.1f} | {eager:.1f} | {theirs} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(DEFAULT_ROWS)} (all)")
    names = parser.parse_args().rows or DEFAULT_ROWS
    if unknown := set(names) - set(DEFAULT_ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    if importlib.util.find_spec("torch_npu") is None or importlib.util.find_spec("npu_sim_counts") is not None:
        parser.error("this needs torch_npu and a real NPU; without one, run benchmarks.ascend_counts under ci/npu-sim")
    torch_npu = importlib.import_module("torch_npu")
    importlib.import_module("npu_paged_ops.atb").restore()  # whatever NPU_PAGED_OPS_OVERRIDE says

    print(f"{torch_npu.npu.get_device_name()}, torch_npu {torch_npu.__version__}, page {PAGE}. Microseconds a call.\n")
    print("| Row | Work | Ours, graph | Ours, eager | Vendor, eager |\n" + "|---" * 5 + "|")
    for name in names:
        print(compare(ROWS[name]), flush=True)


if __name__ == "__main__":
    main()
