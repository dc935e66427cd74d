"""Times our operators beside whichever peers can be imported: `python -m benchmarks.run [ROW ...]`."""

import argparse
import contextlib
import importlib.metadata
import json
import platform
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import atb_calls, npu_calls, peers, problems, timing
from benchmarks.rows import CPU_ROWS, ROWS, Row
from npu_paged_ops.ops._operator import forget_signatures

_ROUNDED_TOLERANCE = 0.06  # for peers that round Q and P to float8
HOST_TIMED = ("d8", "m2", "p2")


def describe_machine(device: str) -> dict[str, Any]:
    name = (
        torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()}, {torch.get_num_threads()} threads"
    )
    versions = {"python": platform.python_version()}
    for package in ("torch", "triton", "flashinfer-python", "vllm"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return {"device": name, "versions": versions}


@contextlib.contextmanager
def _portable_kernels() -> Iterator[None]:
    forget_signatures()
    with mock.patch("npu_paged_ops.backends.cuda.attention.select.why_not_hopper", return_value="another row"):
        yield
    forget_signatures()


def _time_row(row: Row, p: problems.Problem, absent: dict[str, str]) -> dict[str, Any]:
    """Our own failure ends the run. A peer that is missing, refuses the row or is wrong is noted in `absent`."""
    on_gpu, copies = p.device == "cuda", p.copies()
    measure = timing.device_time if on_gpu else timing.cpu_time
    record: dict[str, Any] = {"row": row.name, "kind": row.kind, "work": row.work, "page": p.page, "us": {}}

    def enter(name: str, call: problems.Call) -> None:
        p.check(call, 0 if name.startswith("ours") else _ROUNDED_TOLERANCE if row.float8 else 0.01)
        record["us"][name] = round(measure(call, copies), 2)
        if on_gpu and row.name in HOST_TIMED:
            record.setdefault("host_us", {})[name] = round(timing.host_time(call, copies[0]), 1)

    enter("ours", p.ours)
    if on_gpu and row.atb:
        enter("ours, atb", atb_calls.build(p))
    if on_gpu and row.npu:
        from npu_paged_ops import npu  # not at the top: it registers operators

        p.check(fused := npu_calls.attention(p, npu.npu_fused_infer_attention_score))
        calls = {"ours": p.ours, "ours, npu": fused}
        record["queued_us"] = {name: round(timing.queued_time(call, copies), 2) for name, call in calls.items()}
    for name, build in ({} if "-" in row.name else peers.of(row) if on_gpu else peers.ON_CPU).items():
        try:
            enter(name, build(p))
        except Exception as error:
            where = name if isinstance(error, ImportError) else f"{name} on {row.name}"
            absent[where] = f"{type(error).__name__}: {error}".splitlines()[0][:150]
    return record


def _best_peer(times: dict[str, float]) -> str | None:
    return min((name for name in times if not name.startswith("ours")), key=times.__getitem__, default=None)


def _line(record: dict[str, Any]) -> str:
    times, peer = record["us"], _best_peer(record["us"])
    text = f"{record['row']:12}{record['page']:5}{times['ours']:12.1f}"
    text += f"{record['least_us'] / times['ours']:9.0%}" if "least_us" in record else " " * 9
    if peer:
        text += f"{times[peer]:12.1f}{times[peer] / times['ours']:8.3f}  {peer}"
    if "ours, atb" in times:
        text += f"  (through atb: {times['ours, atb']:.1f})"
    if queued := record.get("queued_us"):
        text += f"  (through npu: {queued['ours, npu'] / queued['ours']:.3f} times as long)"
    if "host_us" in record:
        text += "\n        host us: " + "; ".join(f"{name} {us}" for name, us in record["host_us"].items())
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark.jsonl"), help="the raw rows")
    args = parser.parse_args()
    rows = ROWS if args.device == "cuda" else CPU_ROWS
    if unknown := [name for name in args.rows if name not in rows]:
        parser.error(f"no rows {unknown} on {args.device}; there are {list(rows)}")

    setup, ceilings = describe_machine(args.device), None
    if args.device == "cuda":
        from benchmarks.ceilings import measure

        ceilings = measure()
        setup["ceilings"] = {name: round(x) for name, x in ceilings._asdict().items()}
    print(setup)
    print(f"{'row':12}{'page':>5}{'ours, us':>12}{'ceiling':>9}{'best peer':>12}{'ratio':>8}")
    absent: dict[str, str] = {}
    ratios = []
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with args.output.open("w") as raw, torch.inference_mode():
        for row in (rows[name] for name in args.rows or rows):
            for page in row.pages:
                p = problems.build(row, page, args.device)
                with _portable_kernels() if row.portable else contextlib.nullcontext():
                    record = _time_row(row, p, absent)
                if ceilings:
                    record["least_us"] = round(ceilings.least_time(p), 2)
                if peer := _best_peer(record["us"]):
                    ratios.append(record["us"][peer] / record["us"]["ours"])
                print(_line(record), flush=True)
                torch.cuda.empty_cache()  # of the graphs' own pools too
                print(json.dumps(record | setup), file=raw, flush=True)
    if ratios:
        print(f"geometric mean of the ratios: {statistics.geometric_mean(ratios):.3f}")
    for where, reason in absent.items():
        print(f"not timed: {where}: {reason}")
    print(f"raw rows: {args.output}")


if __name__ == "__main__":
    main()
