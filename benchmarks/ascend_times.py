"""Times our kernels against the vendor's on a real NPU: `python -m benchmarks.ascend_times`.

Each is checked against float32 first. Calls rotate over enough input that L2 is cold. The vendor's attention reads its
lengths on the host, so both are timed eagerly, host overhead included; ours is also timed as a replayed graph.
"""

import argparse
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

import npu_paged_ops
from benchmarks import ascend_calls
from benchmarks.problems import Call, Inputs, Problem
from benchmarks.rows import ROWS, Row

_NAMES = ("d1", "d2", "d3", "d4", "d5", "d6", "d8", "m1", "m2", "p1", "p2", "p3", "p4", "g1", "g2", "w1", "r1", "f1")
_OWN = (ascend_calls.UNPAGED, ascend_calls.SPARSE, ascend_calls.MERGE)
TIMED = {row.name: row for row in (*map(ROWS.__getitem__, _NAMES), *_OWN)}
COLD_BYTES = 768 << 20  # four times the L2 of a 910B1
PAGE = 128  # the only page size that all the vendor's attention takes
HEADER = f"""Microseconds a call, at page {PAGE}.

| Row | Work | Ours, graph | Ours, eager | Vendor's atb, eager | Vendor's fused, eager |
|---|---|---|---|---|---|"""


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
    problem = ascend_calls.problem(row, PAGE)
    problem.check(problem.ours)
    copies = [problem.inputs() for _ in range(min(math.ceil(cold_bytes / problem.bytes_read), 400))]
    graphed, eager = (microseconds(problem.ours, copies, graphed=graphed) for graphed in (True, False))
    atb, fused = (_theirs(build, problem, copies) for build in (ascend_calls.atb, ascend_calls.fused))
    return f"| {row.name} | {row.work} | {graphed:.1f} | {eager:.1f} | {atb} | {fused} |"


def _theirs(build: Callable[[Problem], Call | None], problem: Problem, copies: Sequence[Inputs]) -> str:
    try:
        if (call := build(problem)) is None:
            return "none"
        problem.check(call)
        return f"{microseconds(call, copies, graphed=False):.1f}"
    except Exception as error:  # it refuses the row, is wrong, or is missing, as without NNAL
        return f"failed: {' '.join(str(error).replace('|', ' ').split())[:120]}"


def launches(calls: int = 1000) -> dict[str, float]:
    """Microseconds a call on the host's clock, with next to no work. CANN allocates at each of our launches."""
    query, cache = torch.zeros(1, 1, 64).half().to("npu"), torch.zeros(1, PAGE, 1, 64).half().to("npu")
    table, lengths = torch.zeros(1, 64).int().to("npu"), torch.ones(1).int().to("npu")
    out = torch.empty_like(query)

    def decode(uncut: bool) -> object:
        return npu_paged_ops.paged_decode(query, cache, cache, table, lengths, out=out, batch_invariant=uncut)

    def time_of(call: Callable[[], object]) -> float:
        call()
        torch.accelerator.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.accelerator.synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    return {
        "torch.add": time_of(lambda: torch.add(query, query, out=out)),
        "paged_decode, one launch": time_of(lambda: decode(True)),
        "paged_decode, two launches": time_of(lambda: decode(False)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(TIMED)} (all)")
    parser.add_argument("--bare", action="store_true", help="print the rows with no heading")
    parser.add_argument("--launches", action="store_true", help="time launches with next to no work instead")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(TIMED):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    if importlib.util.find_spec("torch_npu") is None or importlib.util.find_spec("npu_sim_counts") is not None:
        parser.error("this needs torch_npu and a real NPU; without one, run benchmarks.ascend_counts under ci/npu-sim")
    torch_npu = importlib.import_module("torch_npu")
    for names in ("atb", "npu"):
        importlib.import_module(f"npu_paged_ops.{names}").restore()  # whatever NPU_PAGED_OPS_OVERRIDE says

    if arguments.launches:
        print(*(f"{name}: {each:.1f} microseconds a call" for name, each in launches().items()), sep="\n")
        return
    if not arguments.bare:
        print(f"{torch_npu.npu.get_device_name()}, torch_npu {torch_npu.__version__}. {HEADER}")
    for name in arguments.rows or TIMED:
        print(compare(TIMED[name]), flush=True)


if __name__ == "__main__":
    main()
