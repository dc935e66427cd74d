"""Generates text greedily with a Llama or Qwen model whose RoPE, KV cache and attention are npu_paged_ops'.

The engine is beside this file: model.py calls the operators, scheduler.py shares out pages, engine.py runs the steps.
"""

import argparse
import importlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from examples.engine import Engine
from examples.model import Model, check_supported
from examples.scheduler import Sequence

PROMPTS = ["What is the capital of France?", "Explain in two sentences why the sky is blue."]

# Settings of a generation_config.json that would change transformers' greedy tokens, and that the engine lacks.
IGNORED_SETTINGS = (
    "bad_words_ids", "begin_suppress_tokens", "exponential_decay_length_penalty", "forced_bos_token_id",
    "forced_eos_token_id", "min_length", "min_new_tokens", "no_repeat_ngram_size", "sequence_bias", "stop_strings",
    "suppress_tokens",
)  # fmt: skip


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def available_device(text: str) -> torch.device:
    kind = text.partition(":")[0]
    if kind not in ("cpu", "cuda", "npu"):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or npu, with an optional :index, got {text!r}")
    try:
        if kind == "npu":
            importlib.import_module("torch_npu")  # it teaches PyTorch the device
        device = torch.device(text)
    except (ImportError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text}: {error}") from error
    count = torch.get_device_module(device).device_count()
    if (device.index or 0) >= count:
        raise argparse.ArgumentTypeError(f"cannot use {text}: PyTorch sees {count} {kind} devices")
    return device


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Generates text greedily with a Llama or Qwen model.")
    add, default_device = parser.add_argument, "cuda" if torch.cuda.is_available() else "cpu"
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or a folder (%(default)s)")
    add("--device", type=available_device, default=default_device, help="cpu, cuda[:N] or npu[:N] (%(default)s)")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="float32 on the CPU, otherwise bfloat16")
    add("--kv-dtype", choices=("auto", "fp8"), default="auto", help="the cache's dtype; auto is that of --dtype")
    add("--prompt", action="append", help="repeat it for several prompts")
    add("--max-new-tokens", type=positive, default=64, help="for each prompt (%(default)s)")
    add("--max-batch", type=positive, default=32, help="sequences in a step (%(default)s)")
    add("--step-tokens", type=positive, default=512, help="tokens in a step (%(default)s)")
    add("--json", action="store_true", help='print only a list of {"prompt_ids", "output_ids", "text"}')
    return parser


def encode(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(prompt)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def decode(tokenizer: Any, sequence: Sequence) -> str:
    # Cleaning up spaces would rewrite text that has already been streamed.
    return tokenizer.decode(sequence.output_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def start(args: argparse.Namespace, prompts: list[str]) -> tuple[Engine, Any, list[Sequence]]:
    """Loads the model and queues the prompts. Returns the engine, the tokenizer and the sequences."""
    import transformers  # slow, so not before the flags are checked

    if (args.model.startswith((".", "/", "~")) or args.model.count("/") > 1) and not Path(args.model).is_dir():
        raise ValueError("there is no such folder")
    transformers.logging.disable_progress_bar()
    check_supported(transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=False))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    prompt_ids = [encode(tokenizer, prompt) for prompt in prompts]
    dtype = args.dtype or ("float32" if args.device.type == "cpu" else "bfloat16")
    source = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, trust_remote_code=False)

    settings = source.generation_config
    if ignored := [name for name in IGNORED_SETTINGS if getattr(settings, name, None)]:
        print(f"warning: ignoring the model's generation settings {', '.join(ignored)}", file=sys.stderr)
    eos = settings.eos_token_id
    engine = Engine(
        Model(source, args.device),
        max_len=max(map(len, prompt_ids)) + args.max_new_tokens,
        max_batch=min(args.max_batch, len(prompts)),
        step_tokens=args.step_tokens,
        kv_dtype=torch.float8_e4m3fn if args.kv_dtype == "fp8" else None,
        stop_ids=[eos] if isinstance(eos, int) else eos or [],
        repetition_penalty=settings.repetition_penalty or 1.0,
    )
    return engine, tokenizer, [engine.add(ids, args.max_new_tokens) for ids in prompt_ids]


def stream(engine: Engine, tokenizer: Any, prompts: list[str], sequences: list[Sequence]) -> None:
    """Shows one answer at a time as it grows. The later ones advance meanwhile, in the same steps."""
    began = time.perf_counter()
    for prompt, sequence in zip(prompts, sequences, strict=True):
        print(f">>> {prompt}", flush=True)
        shown = ""
        while not sequence.finished:
            engine.step()
            text = decode(tokenizer, sequence).rstrip("\ufffd")  # a character's other bytes may be yet to come
            print(text[len(shown) :], end="", flush=True)
            shown = max(shown, text, key=len)
        print(decode(tokenizer, sequence)[len(shown) :], end="\n\n", flush=True)
    seconds = time.perf_counter() - began
    generated = sum(len(sequence.output_ids) for sequence in sequences)
    print(
        f"{generated} tokens in {seconds:.2f} s on {engine.model.device}: {generated / seconds:.1f} tokens/s "
        f"({sum(s.reused for s in sequences)} of {sum(s.prompt_len for s in sequences)} prompt tokens were reused)"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argument_parser()
    args = parser.parse_args(argv)
    prompts = args.prompt or PROMPTS
    if args.kv_dtype == "fp8" and args.device.type == "npu":
        parser.error("argument --kv-dtype: fp8 needs --device cpu or cuda")
    try:
        engine, tokenizer, sequences = start(args, prompts)
    except (ImportError, NotImplementedError, OSError, ValueError) as error:
        sys.exit(f"error: cannot run {args.model}: {error}")

    if not args.json:
        stream(engine, tokenizer, prompts, sequences)
        return
    engine.drain()
    rows = [
        {"prompt_ids": s.token_ids[: s.prompt_len], "output_ids": s.output_ids, "text": decode(tokenizer, s)}
        for s in sequences
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
