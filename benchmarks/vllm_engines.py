"""For `benchmarks.in_vllm`: models with random weights, and a vLLM engine that runs one. It needs no network."""

import collections
import json
import random
import sys
import time
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from npu_paged_ops.integrations.vllm import register

_TOKENS = range(3, 32000)
_SMALL = {
    "vocab_size": 32000, "max_position_embeddings": 32768, "bos_token_id": 1, "eos_token_id": 2, "num_hidden_layers": 4,
    "hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8,
}  # fmt: skip
_DENSE = _SMALL | {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "head_dim": 128, "num_key_value_heads": 2,
}  # fmt: skip
MODELS: dict[str, dict[str, Any]] = {
    "llama-3-8b": _DENSE | {
        "vocab_size": 128256, "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8,
    },
    "dense": _DENSE,
    "sinks": _DENSE | {  # as GPT-OSS has them, but with no experts
        "architectures": ["LagunaForCausalLM"], "model_type": "laguna", "head_dim": 64, "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 2, "swa_attention_sink_enabled": True,
        "mlp_only_layers": [0, 1, 2, 3],
    },
    "mla": _SMALL | {
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "num_attention_heads": 16,
        "num_key_value_heads": 16, "q_lora_rank": 512, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 4, "num_nextn_predict_layers": 0,
        "n_routed_experts": 8, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2,
    },
    "encoder": _SMALL | {
        "architectures": ["BertModel"], "model_type": "bert", "num_attention_heads": 16,
        "max_position_embeddings": 2048,
    },
}  # fmt: skip


class Workload(NamedTuple):
    prompts: Sequence[int]  # their lengths
    new_tokens: Sequence[int]


def _prompts(lengths: Iterable[int], seed: str, shared: int = 0) -> list[dict[str, list[int]]]:
    """The same in every process. Another seed keeps them out of the prefix cache."""
    generator = random.Random(seed)
    prefix = generator.choices(_TOKENS, k=shared)
    return [{"prompt_token_ids": prefix + generator.choices(_TOKENS, k=length)} for length in lengths]


def _draw_weights(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
    """vLLM's own dummy weights are so near 0 that attention would be a plain mean, which hides its faults."""
    for name, parameter in model.named_parameters():
        weight = parameter.data
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if weight.dim() == 2:
            weight.normal_(0, (1.5 if "qkv" in name else 1) / weight.shape[1] ** 0.5, generator=generator)
        elif "sink" in name:  # about as heavy as a window's keys together
            weight.normal_(5, 1, generator=generator)
        else:
            weight.fill_("bias" not in name)


def kernel_times(spans: Iterable[tuple[str, int, int]]) -> dict[str, float]:
    """Milliseconds by name, from starts and ends in nanoseconds.

    Under PDL a kernel starts early and waits, so each is charged only from the end of the one before it.
    """
    totals: dict[str, float] = collections.defaultdict(float)
    reached = 0
    for name, start, end in sorted(spans, key=lambda span: span[2]):
        totals[name] += (end - max(start, reached)) / 1e6
        reached = end
    return dict(totals)


def is_attention(kernel: str) -> bool:
    """FlashAttention's kernels, its scheduler's included, or ours. Neither side's cache store counts."""
    package = "npu_paged_ops.backends.cuda.attention."
    ours = (module for name, module in list(sys.modules.items()) if name.startswith(package))
    return "flash::" in kernel or "N5flash" in kernel or any(kernel in vars(module) for module in ours)


class Engine:
    def __init__(self, model: str, backend: str, settings: dict[str, Any], folder: Path) -> None:
        import transformers
        import vllm
        from vllm import LLM  # which imports the modules that are patched below, in an order that works

        register()  # a checkout has no entry point
        self._vllm, self._encodes = vllm, model == "encoder"
        (folder / "config.json").write_text(json.dumps(MODELS[model]))
        if self._encodes:
            transformers.BertTokenizer().save_pretrained(folder)  # unused, but vLLM's pooling needs one
            settings = settings | {"runner": "pooling", "pooler_config": vllm.config.PoolerConfig(task="token_embed")}
        with (
            mock.patch("vllm.model_executor.model_loader.dummy_loader.DummyModelLoader.load_weights", _draw_weights),
            mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),  # is slow
        ):
            self._llm = LLM(
                str(folder), attention_backend=backend, load_format="dummy", skip_tokenizer_init=not self._encodes,
                **{"dtype": "bfloat16", **settings},
            )  # fmt: skip

    def _generate(self, prompts: list[Any], new_tokens: Iterable[int], **options: int) -> Any:
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, **options}
        sampling = [self._vllm.SamplingParams(max_tokens=count, **greedy) for count in new_tokens]
        return self._llm.generate(prompts, sampling, use_tqdm=False)

    def seconds(self, work: Workload, seed: str) -> float:
        prompts, start = _prompts(work.prompts, seed), time.perf_counter()
        outputs = self._generate(prompts, work.new_tokens)
        elapsed = time.perf_counter() - start
        if [len(x.outputs[0].token_ids) for x in outputs] != list(work.new_tokens):
            raise RuntimeError("vLLM generated other numbers of tokens than it was asked for")
        return elapsed

    def profile(self, work: Workload) -> dict[str, Any]:
        """The GPU's time in attention and in all kernels, and the longest ones, to show what was counted."""
        kinds = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CUDA if torch.cuda.is_available() else kinds.CPU]) as profile:
            self.seconds(work, "profile")
        events = profile.profiler.kineto_results.events()
        on_gpu = ((x.name(), x.start_ns(), x.duration_ns()) for x in events if x.device_type().name == "CUDA")
        times = kernel_times(
            (name, start, start + length) for name, start, length in on_gpu if not name.startswith(("Memcpy", "Memset"))
        )
        counted = {name: ms for name, ms in times.items() if is_attention(name)}
        ranked = sorted(times, key=times.__getitem__, reverse=True)
        return {
            "attention_ms": round(sum(counted.values()), 2),
            "gpu_ms": round(sum(times.values()), 2),
            "attention_kernels": [(name[:100], round(times[name], 2)) for name in ranked if name in counted],
            "other_kernels": [(name[:100], round(times[name], 2)) for name in ranked if name not in counted][:12],
        }

    def results(self, lengths: Sequence[int], new_tokens: int) -> dict[str, dict[Any, float]]:
        """Numbers by kind. Two engines have the same key for a number only if the same tokens led to it."""
        prompts = _prompts(lengths, "results", shared=40)
        if self._encodes:
            plain = self._vllm.PoolingParams(use_activation=False)
            outputs = self._llm.encode(prompts, plain, pooling_task="token_embed", use_tqdm=False)
            states = torch.cat([x.outputs.data.float().cpu() for x in outputs])
            return {"hidden states": dict(enumerate(states[:, ::16].flatten().tolist()))}

        counts = [new_tokens] * len(prompts)
        outputs = self._generate(prompts, counts, logprobs=20, prompt_logprobs=0)
        given = {
            (b, i): x.prompt_logprobs[i][token].logprob
            for b, x in enumerate(outputs)
            for i, token in enumerate(x.prompt_token_ids)
            if i > 0
        }
        outputs += self._generate(prompts, counts, logprobs=20)  # now from cached prefixes
        generated = {
            (b, *x.outputs[0].token_ids[:i], token): likely.logprob
            for b, x in enumerate(outputs)
            for i, step in enumerate(x.outputs[0].logprobs)
            for token, likely in step.items()
        }
        return {"prompt log-probabilities": given, "decode log-probabilities": generated}
