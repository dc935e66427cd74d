"""Tokens per second of the example engine beside transformers' `generate`, on a randomly initialised Llama.

Every contender gets the same prompts and makes the same number of tokens. A time covers prefill and decode, after a
warm-up. Each run has new prompts, so the engine reuses no prefix.
"""

import argparse
import importlib
import json
import platform
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import transformers
from torch import Tensor

import npu_paged_ops
from examples.engine import Engine
from examples.generate import available_device, positive
from examples.model import Model

LLAMA_1B = {  # the sizes of Llama 3.2 1B
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8,
}  # fmt: skip
TINY = {
    "vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "initializer_range": 0.08,
}  # fmt: skip
MAX_SHORTFALL = 0.5  # a random token's is 3 or more
WARM_UP_TOKENS = 8

Contender = Callable[[Tensor, int], list[list[int]]]  # (prompts [B, length] on the CPU, new tokens) -> whole sequences


def random_llama(sizes: dict[str, Any], positions: int, device: torch.device) -> Any:
    config = transformers.LlamaConfig(
        **sizes, max_position_embeddings=positions, tie_word_embeddings=True, bos_token_id=None, eos_token_id=None
    )
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def transformers_contender(source: Any) -> Contender:
    def run(prompts: Tensor, tokens: int) -> list[list[int]]:
        ids = prompts.to(source.device)
        return source.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=tokens
        ).tolist()

    return run


def engine_contender(model: Model, batch: int, kv_dtype: torch.dtype | None) -> Contender:
    engine = Engine(model, max_len=model.max_positions, max_batch=batch, step_tokens=4096, kv_dtype=kv_dtype)
    return lambda prompts, tokens: [sequence.token_ids for sequence in engine.generate(prompts.tolist(), tokens)]


def shortfall(source: Any, token_ids: list[int], prompt_len: int) -> float:
    """How far below its best transformers rates the generated tokens, on average, in deviations of the logits.

    Rounding makes bfloat16 runs part ways at a near tie, so equal tokens would be too much to ask.
    """
    ids = torch.tensor(token_ids, device=source.device)
    logits = source(ids[None], use_cache=False).logits[0, prompt_len - 1 : -1].float()
    return ((logits.amax(1) - logits.gather(1, ids[prompt_len:, None])[:, 0]) / logits.std(1)).mean().item()


def measure(name: str, run: Contender, source: Any, prompts: Tensor, tokens: int) -> dict[str, Any]:
    """`prompts` is [1 + runs, B, length]. A contender returns lists, so the device has finished by then."""
    _, batch, prompt_len = prompts.shape
    run(prompts[0], min(WARM_UP_TOKENS, tokens))
    seconds = []
    for timed in prompts[1:]:
        began = time.perf_counter()
        sequences = run(timed, tokens)
        seconds.append(time.perf_counter() - began)
    gap = max(shortfall(source, sequences[i], prompt_len) for i in {0, batch - 1})
    if [len(ids) for ids in sequences] != [prompt_len + tokens] * batch or not gap < MAX_SHORTFALL:
        sys.exit(f"{name} at batch {batch} made wrong tokens, or too few: shortfall {gap:.2f}")
    return {
        "contender": name, "batch": batch, "prompt_tokens": prompt_len, "new_tokens": tokens, "seconds": seconds,
        "tokens_per_second": batch * tokens / statistics.median(seconds), "shortfall": gap,
    }  # fmt: skip


def environment(source: Any, device: torch.device) -> dict[str, Any]:
    versions = {module.__name__: module.__version__ for module in (npu_paged_ops, torch, transformers)}
    if device.type == "cuda":
        versions |= {"triton": importlib.import_module("triton").__version__, "cuda": torch.version.cuda}
    name = platform.machine() if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    return {"device": name, "dtype": "bfloat16", "parameters": source.num_parameters(), "versions": versions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=available_device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batches", type=positive, nargs="+", default=[1, 32])
    parser.add_argument("--prompt-tokens", type=positive, default=512)
    parser.add_argument("--new-tokens", type=positive, default=128)
    parser.add_argument("--runs", type=positive, default=3, help="timed runs; the median counts")
    parser.add_argument("--tiny", action="store_true", help="a two-layer model, to try the benchmark on a CPU")
    parser.add_argument("--output", type=Path, help="where to write the rows, one JSON object a line")
    args = parser.parse_args()

    # cuDNN's attention builds a plan for each new context length, which would count against transformers at each step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    source = random_llama(TINY if args.tiny else LLAMA_1B, args.prompt_tokens + args.new_tokens, args.device)
    model, shared = Model(source, args.device), environment(source, args.device)
    print(f"{shared['device']}, {shared['parameters'] / 1e6:.1f}M parameters in bfloat16, {shared['versions']}")
    print(f"{args.prompt_tokens} prompt tokens and {args.new_tokens} new ones a sequence\n")
    print(f"{'batch':>5}  {'contender':<22}{'tokens/s':>10}{'speed-up':>10}{'shortfall':>11}")

    rows = []
    for batch in args.batches:
        prompts = torch.randint(source.config.vocab_size, (1 + args.runs, batch, args.prompt_tokens))
        contenders = {"transformers": transformers_contender(source), "engine": engine_contender(model, batch, None)}
        try:
            contenders["engine, fp8 cache"] = engine_contender(model, batch, torch.float8_e4m3fn)
        except NotImplementedError as error:
            print(f"{batch:>5}  no fp8 cache: {error}")
        speeds = []
        for name, run in contenders.items():
            row = measure(name, run, source, prompts, args.new_tokens)
            rows.append(row | shared)
            speeds.append(row["tokens_per_second"])
            figures = f"{speeds[-1]:>10.1f}{speeds[-1] / speeds[0]:>9.2f}x{row['shortfall']:>11.3f}"
            print(f"{batch:>5}  {name:<22}{figures}", flush=True)
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
