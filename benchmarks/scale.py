"""How time and scratch memory grow when a row is made ten times as large: `python -m benchmarks.scale [ROW ...]`.

It needs a GPU. Results at such sizes are not checked here, but in tests/cuda/test_scale.py.
"""

import argparse
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import problems, sparse, timing
from benchmarks.memory import peak_bytes
from benchmarks.rows import ROWS, Row
from benchmarks.run import describe_machine

_SUSTAINED_US = 40_000  # a GPU slows under a long load, so both sizes are repeated to fill at least this long a graph
_MANY = (32,) * 10_000
_ROWS = ROWS | {
    "z1": Row("z1", "1 x 104858", "decode", (104858,)),
    "z2": Row("z2", "1 x 13108", "prefill", (13108,), (13108,)),
    "z3": Row("z3", "10000 x 32", "decode", _MANY),
    "z4": Row("z4", "10000 x (2 new of 32)", "prefill", _MANY, (2,) * len(_MANY)),
    "z5": Row("z5", "load of 10000 x 32", "load", _MANY, kv_heads=2),
    "z6": Row("z6", "3000 x 256 in a table for 16384, batch invariant", "decode", (256,) * 3000, table_tokens=16384,
              batch_invariant=True),
}  # fmt: skip
_LONGER = ("d1", "d2", "m2", "p1", "p2", "y4", "w1", "r1", "z1", "z2", "u1", "e7")
_WIDER = ("d3", "d4", "d5", "d7", "m1", "p3", "p4", "g2", "z3", "z4", "z5", "z6", "e1", "u4", "v3", "t2")
_SPARSE = ("i1", "i2", "k1", "k6", "q1", "q2")


def _ten_times(row: Row) -> Row:
    if row.name in _WIDER:
        what, lengths, query_lens = "sequences", row.lengths * 10, row.query_lens and row.query_lens * 10
    else:
        what, lengths = "tokens", tuple(10 * n for n in row.lengths)
        query_lens = lengths if row.query_lens == row.lengths else row.query_lens
    work = f"{row.work}; ten times the {what}"
    return replace(row, work=work, lengths=lengths, query_lens=query_lens)


def _sizes() -> Iterator[tuple[str, list[tuple[str, Callable[[], problems.Problem]]]]]:
    """Each row's name, and for both of its sizes the work and what builds it."""
    for name in sorted(_LONGER + _WIDER):
        rows = _ROWS[name], _ten_times(_ROWS[name])
        yield name, [(row.work, functools.partial(problems.build, row, row.pages[0], "cuda")) for row in rows]
    for name in _SPARSE:
        small = sparse.ROWS[name]
        works = {"": small, "; ten times the sequences": small._replace(batch=10 * small.batch)}
        yield name, [(small.describe() + text, functools.partial(sparse.build, name, x)) for text, x in works.items()]


def _measure(name: str, work: str, p: problems.Problem, least_us: float) -> tuple[dict[str, Any], int]:
    """The record, and the work: arithmetic for dense attention, and otherwise bytes."""
    copies = p.copies()
    record = {"row": name, "work": work, "page": p.page, "scratch_bytes": peak_bytes("cuda", lambda: p.ours(copies[0]))}
    return record | {"us": {"ours": round(timing.device_time(p.ours, copies, least_us), 2)}}, p.flops or p.bytes_read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="default: all")
    parser.add_argument("--output", type=Path, default=Path("build/scale.jsonl"), help="the raw rows")
    args, sizes = parser.parse_args(), dict(_sizes())
    if unknown := [name for name in args.rows if name not in sizes]:
        parser.error(f"no rows {unknown}; there are {list(sizes)}")
    machine = describe_machine("cuda")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with args.output.open("w") as raw, torch.inference_mode():
        for name in args.rows or sizes:
            (text, build), (longer_text, build_larger) = sizes[name]
            large, more_work = _measure(f"{name}-x10", longer_text, build_larger(), _SUSTAINED_US)
            small, work = _measure(name, text, build(), max(large["us"]["ours"], _SUSTAINED_US))
            torch.cuda.empty_cache()
            large["growth"] = round(more_work / work, 2)
            print(
                f"{name}: {large['growth']:.1f}x the work takes {large['us']['ours'] / small['us']['ours']:.1f}x "
                f"the time; scratch goes from {small['scratch_bytes']} to {large['scratch_bytes']} bytes",
                flush=True,
            )
            print(json.dumps(small | machine), json.dumps(large | machine), sep="\n", file=raw, flush=True)


if __name__ == "__main__":
    main()
