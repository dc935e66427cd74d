"""`make demo` beside transformers' `generate`, with the same model on the CPU: `python -m benchmarks.demo`."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.run import describe_machine
from examples import generate

WORK = {"The demo's two prompts": generate.PROMPTS, "Its longer answer alone": generate.PROMPTS[1:]}


def measure(prompts: list[str], runs: int, new_tokens: int) -> dict[str, Any]:
    demo = generate.argument_parser().parse_args(["--device=cpu", f"--max-new-tokens={new_tokens}"])
    source = transformers.AutoModelForCausalLM.from_pretrained(demo.model, dtype="float32")
    seconds: dict[str, list[float]] = {"engine": [], "transformers": []}
    for _ in range(runs):
        engine, tokenizer, sequences = generate.start(demo, prompts)  # a new one, which reuses no prefix
        batch = tokenizer.pad({"input_ids": [s.token_ids for s in sequences]}, padding_side="left", return_tensors="pt")
        start = time.perf_counter()
        engine.drain()
        middle = time.perf_counter()
        with torch.inference_mode():
            theirs = source.generate(**batch, do_sample=False, max_new_tokens=demo.max_new_tokens)
        seconds["engine"].append(middle - start)
        seconds["transformers"].append(time.perf_counter() - middle)
        for row, sequence in zip(theirs[:, batch.input_ids.shape[1] :].tolist(), sequences, strict=True):
            if row[: len(sequence.output_ids)] != sequence.output_ids:
                raise SystemExit("the engine and transformers chose different tokens")
    tokens = sum(len(sequence.output_ids) for sequence in sequences)
    return {"tokens": tokens, "tokens_per_s": {name: round(tokens / min(x), 1) for name, x in seconds.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=generate.positive, default=5, help="of each, in turn; the fastest counts")
    as_the_demo = generate.argument_parser().get_default("max_new_tokens")
    parser.add_argument("--max-new-tokens", type=generate.positive, default=as_the_demo, help="for each prompt")
    parser.add_argument("--output", type=Path, default=Path("build/demo.jsonl"), help="the raw rows")
    args = parser.parse_args()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with args.output.open("w") as raw:
        for work, prompts in WORK.items():
            print(record := {"work": work, **measure(prompts, args.runs, args.max_new_tokens)}, flush=True)
            print(json.dumps(record | describe_machine("cpu")), file=raw)


if __name__ == "__main__":
    main()
