"""Our attention inside vLLM 0.26, beside FlashAttention's, on a Hopper GPU: `python -m benchmarks.in_vllm [PART ...]`.

`bfloat16` and `float8` time Llama-3-8B's shape with that cache. The other parts compare a small model's results, ours
and those of vLLM's Triton backend, with FlashAttention's or FlashMLA's. As many engines as fit start at once, and are
timed in turn.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.run import describe_machine
from benchmarks.vllm_engines import Engine, Workload

_chats = random.Random(1)
_CHATS = [(min(int(_chats.lognormvariate(6, 1)) + 8, 6000), _chats.randrange(16, 160)) for _ in range(128)]
WORKLOADS = {
    "64 x 1k prompts, 128 new": Workload([1024] * 64, [128] * 64),
    "128 chats": Workload(*zip(*_CHATS, strict=True)),
    "2 x 30k, 32 new": Workload([30000] * 2, [32] * 2),
    "1 x 8k, 128 new": Workload([8192], [128]),
}
WARM_UP = Workload([9000, 300, 20, 1], [4, 6, 8, 10])
COMPARED = [1, 7, 16, 33, 130, 517, 900, 1500], 32  # prompts, which are prefilled in chunks beside decodes; new tokens

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0", "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "PYTHONUNBUFFERED": "1",
}  # fmt: skip


class Part(NamedTuple):
    model: str
    backends: Sequence[str]  # ours first, and FlashAttention's or FlashMLA's last
    settings: dict[str, Any]
    gib: int  # of each engine
    timed: bool = False


def _timed(cache: str, cache_gib: int) -> Part:
    settings = {
        "kv_cache_dtype": cache, "kv_cache_memory_bytes": cache_gib << 30, "max_model_len": 32768, "max_num_seqs": 128,
        "max_num_batched_tokens": 8192, "compilation_config": {"mode": 3, "cudagraph_mode": "FULL_AND_PIECEWISE"},
    }  # fmt: skip
    return Part("llama-3-8b", ("CUSTOM", "FLASH_ATTN"), settings, 18 + cache_gib, timed=True)


def _compared(model: str, peers: Sequence[str] = ("TRITON_ATTN", "FLASH_ATTN"), **changes: Any) -> Part:
    settings = {
        "kv_cache_memory_bytes": 1 << 28, "max_model_len": 2048, "max_num_seqs": 16, "max_num_batched_tokens": 512,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    }  # fmt: skip
    return Part(model, ("CUSTOM", *peers), settings | changes, 2)


PARTS = {
    "bfloat16": _timed("auto", 10),
    "float8": _timed("fp8", 5),
    "dense": _compared("dense"),
    "sinks": _compared("sinks"),
    "mla": _compared("mla", ("TRITON_MLA", "FLASH_ATTN_MLA")),
    "mla-float8": _compared("mla", ("TRITON_MLA", "FLASHMLA"), kv_cache_dtype="fp8"),
    "encoder": _compared("encoder", enforce_eager=True, compilation_config={"mode": 0}, max_num_batched_tokens=4096),
}


def _serve(connection: Connection, part: Part, backend: str, log: Path, folder: Path) -> None:
    """An engine's process. It answers each request with the result of that method."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    start = time.perf_counter()
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")  # engines that compile at once must not share it
    engine = Engine(part.model, backend, {"gpu_memory_utilization": 0.01, **part.settings}, folder)
    print(f"started in {time.perf_counter() - start:.0f} s", flush=True)
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(engine, method)(*arguments))


class EngineFailed(Exception):
    pass


class Worker:
    def __init__(self, part: Part, backend: str, log: Path, patience: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._log, self._patience, self._folder = log, patience, tempfile.TemporaryDirectory()
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, part, backend, log, Path(self._folder.name)))
        self._process.start()
        theirs.close()

    def ask(self, method: str, *arguments: Any) -> "Worker":
        self._deadline = time.monotonic() + self._patience
        with contextlib.suppress(ConnectionError):  # `answer` reports it
            self._connection.send((method, arguments))
        return self

    def answer(self) -> Any:
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connection.poll(max(self._deadline - time.monotonic(), 0)):
                return self._connection.recv()
        self.close()
        tail = self._log.read_text(errors="replace").splitlines()[-12:] if self._log.exists() else []
        raise EngineFailed("\n".join([f"an engine failed or took too long. {self._log} ends:", *tail]))

    def close(self) -> None:
        self._process.kill()  # vLLM's own shutdown takes seconds
        self._process.join()
        self._folder.cleanup()


def waves(parts: Mapping[str, Part], gib: float) -> list[list[str]]:
    """Parts that fit on the GPU together. One that fits nowhere is tried alone."""
    found: list[list[str]] = []
    for name in parts:
        for wave in found:
            if sum(parts[x].gib * len(parts[x].backends) for x in (*wave, name)) <= gib:
                wave.append(name)
                break
        else:
            found.append([name])
    return found


def agreement(results: Mapping[str, dict[str, dict[Any, float]]]) -> Iterator[dict[str, Any]]:
    """How far each backend's numbers are from the last one's, over those that all have."""
    *others, reference = results
    for kind, expected in results[reference].items():
        keys = [key for key in expected if all(key in results[name][kind] for name in others)]
        values = {name: np.array([result[kind][key] for key in keys]) for name, result in results.items()}
        errors = {name: np.abs(values[name] - values[reference]) for name in others}
        yield {
            "of": kind, "against": reference, "count": len(keys),
            "mean_error": {name: round(float(x.mean()), 6) for name, x in errors.items()},
            "max_error": {name: round(float(x.max(initial=0)), 6) for name, x in errors.items()},
        }  # fmt: skip


def _speed(workers: Mapping[str, Worker], rounds: int) -> Iterator[dict[str, Any]]:
    """The profiler comes last, as it slows whatever follows it. Should it fail, the rows still have their times."""
    rows: dict[str, dict[str, Any]] = {}
    for name, work in WORKLOADS.items():
        seconds: dict[str, list[float]] = {backend: [] for backend in workers}
        for turn in range(rounds):
            for backend in list(workers)[:: (-1) ** turn]:  # so that neither always finds the GPU warmer
                seconds[backend].append(round(workers[backend].ask("seconds", work, f"{name} {turn}").answer(), 4))
        rates = {backend: round(sum(work.new_tokens) / min(x), 2) for backend, x in seconds.items()}
        rows[name] = {"work": name, "seconds": seconds, "tokens_per_s": rates}
    try:
        for name, work in WORKLOADS.items():
            for backend, worker in workers.items():
                for field, x in worker.ask("profile", work).answer().items():
                    rows[name].setdefault(field, {})[backend] = x
    finally:
        yield from rows.values()


def measure(parts: Mapping[str, Part], logs: Path, rounds: int, patience: float) -> Iterator[dict[str, Any]]:
    """The rows of one wave. A part that fails gets a row that says why, and the others go on."""
    with contextlib.ExitStack() as stack:
        engines: dict[str, dict[str, Worker]] = {name: {} for name in parts}
        for name, part in parts.items():
            for backend in part.backends:
                worker = engines[name][backend] = Worker(part, backend, logs / f"{name}-{backend}.log", patience)
                stack.callback(worker.close)
                if part.timed:
                    worker.ask("seconds", WARM_UP, "warm-up")
                else:
                    worker.ask("results", *COMPARED)

        def finishing(name: str, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
            try:
                yield from ({"part": name} | row for row in rows)
            except EngineFailed as error:
                yield {"part": name, "error": str(error)}
            for worker in engines.pop(name).values():
                worker.close()

        for name in sorted(parts, key=lambda name: parts[name].timed):  # nothing is timed until all have answered
            answers = {}
            for backend, worker in engines[name].items():
                try:
                    answers[backend] = worker.answer()
                except EngineFailed as error:
                    yield {"part": name, "backend": backend, "error": str(error)}
            if not parts[name].timed or len(answers) < len(engines[name]):
                comparable = not parts[name].timed and len(answers) > 1
                yield from finishing(name, agreement(answers) if comparable else iter(()))
        for name in list(engines):
            yield from finishing(name, _speed(engines[name], rounds))


def gains(row: dict[str, Any]) -> dict[str, float]:
    """Above 1, we are faster."""
    found = {}
    for name, field, power in (("tokens/s", "tokens_per_s", 1), ("attention", "attention_ms", -1)):
        if len(pair := list(row.get(field, {}).values())) == 2 and all(pair):
            found[name] = (pair[0] / pair[1]) ** power
    return found


def _line(row: dict[str, Any]) -> str:
    if "error" in row:
        return f"{row['part']}: {row['error']}"
    if "of" in row:
        return f"{row['part']}, {row['count']} {row['of']}, mean error against {row['against']}: {row['mean_error']}"
    ratios = ", ".join(f"{name} {x:.3f}" for name, x in gains(row).items())
    return f"{row['part']}, {row['work']}: {row['tokens_per_s']} tokens/s, {row.get('attention_ms')} ms; {ratios}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--output", type=Path, default=Path("build/in-vllm.jsonl"), help="the raw rows")
    parser.add_argument("--logs", type=Path, default=Path("build/in-vllm"), help="a folder for the engines' logs")
    parser.add_argument("--rounds", type=int, default=2, help="of each workload, of which the fastest counts")
    parser.add_argument("--patience", type=float, default=240, help="seconds for an engine's start, or for one answer")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"no parts {unknown}; there are {list(PARTS)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU, but PyTorch finds no CUDA device")

    os.environ.update(ENVIRONMENT)
    setup, start, rows = describe_machine("cuda"), time.perf_counter(), []
    room = torch.cuda.get_device_properties(0).total_memory / 2**30 - 4
    print(setup, flush=True)
    for folder in (args.output.parent, args.logs):
        folder.mkdir(parents=True, exist_ok=True)
    with args.output.open("w") as raw:
        for wave in waves({name: PARTS[name] for name in args.parts or PARTS}, room):
            for row in measure({name: PARTS[name] for name in wave}, args.logs, args.rounds, args.patience):
                rows.append(row)
                print(f"[{time.perf_counter() - start:3.0f} s] {_line(row)}", flush=True)
                print(json.dumps(row | setup), file=raw, flush=True)
    for name in ("tokens/s", "attention"):
        if ratios := [found[name] for found in map(gains, rows) if name in found]:
            mean = statistics.geometric_mean(ratios)
            print(f"{name}: geometric mean of {len(ratios)} ratios {mean:.3f}, least {min(ratios):.3f}")
    print(f"raw rows: {args.output}")
    raise SystemExit(any("error" in row for row in rows))


if __name__ == "__main__":
    main()
