"""What a server's changing batches cost the host: `python -m benchmarks.host`."""

import argparse
import functools
import gc
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import npu_paged_ops as ops
from benchmarks.run import describe_machine

_STEPS, _LAYERS, _MOST = 8000, 32, 2048  # the last is the largest batch

Call = Callable[..., Any]


def _operators(device: str) -> dict[str, Callable[[int, int], Call]]:
    """For each operator, its call on a batch of a size, with tables of a width. Sequences are empty: the GPU idles."""

    def data(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.bfloat16, device=device)

    qkv, out = data(_MOST, 8 + 2 + 2, 128), data(_MOST, 8, 128)
    mla_q, mla_out = data(_MOST, 16, 576), data(_MOST, 16, 512)
    caches, latents, cos = data(64, 2, 16, 2, 128).unbind(1), data(64, 64, 1, 576).split([512, 64], -1), data(8, 64)
    zeros = torch.zeros(_MOST * 64, dtype=torch.int32, device=device)
    lse = torch.zeros(_MOST, 8, device=device)
    partial: Callable[..., Call] = functools.partial

    def paged(n: int, width: int) -> tuple[Tensor, Tensor]:
        return zeros[: n * width].view(n, width), zeros[:n]

    def parts(n: int) -> tuple[Tensor, ...]:
        return qkv[:n].split([8, 2, 2], 1)

    return {
        "paged_decode": lambda n, w: partial(ops.paged_decode, parts(n)[0], *caches, *paged(n, w), out=out[:n]),
        "paged_prefill": lambda n, w: partial(
            ops.paged_prefill, parts(n)[0], *caches, *paged(n, w), zeros[: n + 1], out=out[:n]
        ),
        "mla_decode": lambda n, w: partial(
            ops.mla_decode, *mla_q[:n].split([512, 64], -1), *latents, *paged(n, w), scale=0.1, out=mla_out[:n]
        ),
        "paged_cache_store": lambda n, w: partial(ops.paged_cache_store, *parts(n)[1:], *caches, zeros[:n]),
        "paged_cache_load": lambda n, w: partial(
            ops.paged_cache_load, *caches, *paged(n, w), key=parts(n)[1], value=parts(n)[2]
        ),
        "rope": lambda n, w: partial(ops.rope, parts(n)[0], zeros[:n], cos, cos, out=out[:n]),
        "rope_and_store": lambda n, w: partial(ops.rope_and_store, *parts(n), zeros[:n], cos, cos, *caches, zeros[:n]),
        "merge_attention": lambda n, w: partial(ops.merge_attention, out[:n], lse[:n], parts(n)[0], lse[:n]),
    }


def _us(call: Call, **options: Any) -> float:
    start = time.perf_counter()
    call(**options)
    return (time.perf_counter() - start) * 1e6


def _new_sizes(build: Callable[[int, int], Call], sync: Callable[[], None]) -> dict[str, float]:
    """Each step has sizes that are new to the signatures that an operator remembers."""
    generator, firsts, warms, pauses = random.Random(0), [], [], [0.0]

    def on_collection(phase: str, info: dict[str, int]) -> None:
        pauses.append(time.perf_counter() - pauses.pop() if phase == "stop" else time.perf_counter())

    build(2, 2)()
    gc.collect()
    objects = len(gc.get_objects())
    gc.callbacks.append(on_collection)
    for step in range(_STEPS):
        call = build(2 + step * 37 % (_MOST - 2), generator.randint(2, 64))
        firsts.append(_us(call))
        call()
        warms.append(_us(call))
        if step % 16 == 0:
            sync()
    gc.callbacks.remove(on_collection)
    return {
        "warm_us": round(statistics.median(warms), 1),
        "first_us": round(statistics.median(firsts), 1),
        "longest_pause_ms": round(max(pauses) * 1e3, 2),
        "objects_kept": len(gc.get_objects()) - objects,
    }


def _own_scales(build: Callable[[int, int], Call], sync: Callable[[], None], device: str) -> dict[str, float]:
    """The mean call of a step whose layers each have their own scales, as floats and as tensors."""
    floats = [0.01 * 1.2**layer for layer in range(_LAYERS)]
    tensors = [torch.tensor(x, device=device) for x in floats]
    scales: dict[str, list[Any]] = {"float_scales_us": floats, "tensor_scales_us": tensors}
    steps: dict[str, list[float]] = {name: [] for name in scales}
    for step in range(200):
        call = build(2 + step, 4)
        for name, layers in scales.items():
            steps[name].append(statistics.mean(_us(call, k_scale=x, v_scale=x) for x in layers))
            sync()
    return {name: round(statistics.median(times), 1) for name, times in steps.items()}


def measure(device: str) -> Iterator[dict[str, Any]]:
    sync = torch.get_device_module(device).synchronize
    for name, build in _operators(device).items():
        scaled = name in ("paged_decode", "paged_prefill", "paged_cache_store", "rope_and_store")
        yield {"operator": name, **_new_sizes(build, sync), **(_own_scales(build, sync, device) if scaled else {})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/host.jsonl"), help="the raw rows")
    output = parser.parse_args().output
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w") as raw, torch.inference_mode():
        for record in measure("cuda"):
            print(record, flush=True)
            print(json.dumps(record | describe_machine("cuda")), file=raw)


if __name__ == "__main__":
    main()
