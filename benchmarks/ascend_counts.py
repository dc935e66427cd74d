"""Counts the work that the Ascend kernels do on the host model: `ci/npu-sim python -m benchmarks.ascend_counts`.

The rows are those of benchmarks/rows.py, scaled down. Every figure is a count. None is a time, or predicts one.
"""

import argparse
import importlib.util
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from benchmarks import problems
from benchmarks.rows import ROWS, Row

MOST_READ, MOST_BUSIEST, MOST_CUBE = 1.15, 1.25, 1.3
_SIDE = 16  # of a cube tile

SCALED = {
    row.name: row
    for row in (
        replace(ROWS["d1"], work="1 x 8192", lengths=(8192,)),
        replace(ROWS["d2"], work="8 x 1024", lengths=(1024,) * 8),
        replace(ROWS["d5"], work="63 x 128 and 1 x 16384", lengths=(128,) * 63 + (16384,)),
        replace(ROWS["m1"], work="16 x 2048, 16 heads", lengths=(2048,) * 16),
        replace(ROWS["p1"], work="1 x 1024", lengths=(1024,), query_lens=(1024,)),
        replace(
            ROWS["p4"], work="1 x 512 with 16 decodes of 1024", lengths=(512,) + (1024,) * 16,
            query_lens=(512,) + (1,) * 16,
        ),
        replace(ROWS["g1"], work="32 x 512 tokens of 512 + 64", lengths=(512,) * 32),
        replace(ROWS["w1"], work="2048 tokens", lengths=(2048,)),
        replace(ROWS["r1"], work="2048 tokens x 40 heads", lengths=(2048,)),
    )
}  # fmt: skip


class Figures(NamedTuple):
    read: float  # bytes read from the inputs, over the data that the result depends on
    busiest: float  # the most that one core did, over the mean of all the chip's cores of its kind
    cube: float | None  # multiply-adds asked of the cubes, over the causal minimum
    tiles: float | None  # the same with every product padded to whole 16 x 16 x 16 tiles
    tile_floor: float | None  # what `tiles` would be if only KV heads with fewer than 16 query rows were padded
    workspace: float  # bytes to and from the workspace, over the same data as `read`
    dma_bytes: float  # the mean of the instructions that touch global memory


def measure(row: Row, page: int) -> Figures:
    """Also checks the result."""
    counts = importlib.import_module("npu_sim_counts")
    problem = problems.build(row, page, "npu")
    with counts.record() as launches:
        problem.check(problem.ours)
    cores = [core for launch in launches for core in launch.cores]
    total = counts.Core(*map(sum, zip(*cores, strict=True)))
    least = problem.bytes_read + (problem.cos_sin.nbytes if isinstance(problem, problems.Rope) else 0)
    needed = problem.flops / 2
    return Figures(
        read=total.input_bytes / least,
        busiest=max(_busiest(launches, cube) for cube in {core.cube for core in cores}),
        cube=total.multiply_adds / needed if needed else None,
        tiles=total.cube_tiles * _SIDE**3 / needed if needed else None,
        tile_floor=_padded_minimum(row) / needed if needed else None,
        workspace=total.workspace_bytes / least,
        dma_bytes=total.dma_bytes / total.dmas,
    )


def _busiest(launches: list[Any], cube: bool) -> float:
    """A core's work is its 32-byte blocks of DMA, cube tiles and vector repeats. Idle cores count towards the mean."""
    chip = torch.get_device_module("npu").get_device_properties()
    work = [0.0] * (chip.cube_core_num if cube else chip.vector_core_num)
    for launch in launches:
        for index, core in enumerate(core for core in launch.cores if core.cube == cube):
            work[index] += core.dma_bytes / 32 + core.cube_tiles + core.vector_repeats
    return max(work) * len(work) / sum(work)


def _padded_minimum(row: Row) -> float:
    group, total = row.heads // row.kv_heads, 0.0
    for keys, queries in zip(row.lengths, row.query_lens or (1,) * len(row.lengths), strict=True):
        total += (keys - (queries - 1) / 2) * max(queries * group, _SIDE)
    return total * row.kv_heads * (row.d + row.dv)


def misses(row: Row, figures: Figures) -> list[str]:
    """The figures that are over their limits."""
    limits = {"busiest": MOST_BUSIEST}
    if row.kind == "prefill":
        limits |= {"cube": MOST_CUBE, "tiles": MOST_CUBE * (figures.tile_floor or math.nan)}
    else:
        limits["read"] = MOST_READ
    return [name for name, limit in limits.items() if not getattr(figures, name) <= limit]


def table_line(row: Row, page: int, x: Figures) -> str:
    cube = "| |" if x.cube is None else f"| {x.cube:.2f} | {x.tiles:.2f} ({x.tile_floor:.2f})"
    return (
        f"| {row.name} | {row.work} | {page} | {x.read:.3f} | {x.busiest:.2f} {cube} | {x.workspace:.2f} "
        f"| {x.dma_bytes / 1024:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of {', '.join(SCALED)} (all)")
    names = parser.parse_args().rows or list(SCALED)
    if unknown := set(names) - set(SCALED):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    if importlib.util.find_spec("npu_sim_counts") is None:
        parser.error("the counts come from the host model: run this under ci/npu-sim")

    print(f"Simulated {torch.get_device_module('npu').get_device_name()}. Counts, not times.\n")
    print("| Row | Work | Page | Read | Busiest core | Cube | Cube tiles (floor) | Workspace | Mean DMA, KiB |")
    print("|---" * 9 + "|")
    missed = []
    for row in map(SCALED.__getitem__, names):
        for page in row.pages:
            x = measure(row, page)
            print(table_line(row, page, x))
            missed += [f"{name} of {row.name} at page {page}" for name in misses(row, x)]
    if missed:
        raise SystemExit(f"over the limit: {', '.join(missed)}")


if __name__ == "__main__":
    main()
