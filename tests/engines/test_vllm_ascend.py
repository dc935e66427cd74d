"""vllm-ascend, as PyPI has it, generates under the launcher what transformers does in float32."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.atb.common import ROOT, assert_succeeded, python
from tests.models.tiny import VOCABULARY, random_model

TOKENS, BUDGET = 6, 128  # to generate, and to compute in one step
LENGTHS = 5, 300, 125  # the second is prefilled in chunks beside decodes, and the third decodes into a new block
MLA = {
    "num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2, "num_nextn_predict_layers": 0,
    "n_routed_experts": 8, "n_group": 1, "topk_group": 1,
}  # fmt: skip
# In float16, vllm-ascend gathers an MLA cache into a bfloat16 tensor, which we refuse.
MODELS = {"dense": ("qwen3", {}, "float16"), "mla": ("deepseek_v3", MLA, "bfloat16")}
SIZES = {"cudagraph_capture_sizes": [1, 4]}  # so that batches of two and three are padded
MODES = {
    "eager": {"enforce_eager": True},
    "all-graphs": {"compilation_config": SIZES},
    "decode-graphs": {"compilation_config": SIZES | {"cudagraph_mode": "FULL_DECODE_ONLY"}},
}


def clearest_prompt(model, length):
    """Of many random ones, that whose closest choice of a token is furthest from a tie, which rounding could tip."""
    prompts = torch.randint(VOCABULARY, (128, length))
    options = {"do_sample": False, "max_new_tokens": TOKENS, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    first, second = torch.stack(result.logits).topk(2).values.unbind(2)
    best = (first - second).amin(0).argmax()
    return prompts[best].tolist(), result.sequences[best, length:].tolist()


@pytest.mark.parametrize(
    ("kind", "mode", "start", "runs"),
    [
        ("dense", "eager", "spawn", 1),
        ("dense", "all-graphs", "fork", 2),  # the second run finds whatever the first has cached
        ("mla", "eager", "fork", 1),
        ("mla", "decode-graphs", "fork", 1),
    ],
)
def test_tokens(installed, tmp_path, kind, mode, start, runs):
    """With the package as pip installs it, so vLLM also loads its entry point."""
    model_type, settings, dtype = MODELS[kind]
    model = random_model(model_type, max_position_embeddings=512, **settings)
    for weight in model.parameters():
        weight.copy_(weight.to(getattr(torch, dtype)))
    model.save_pretrained(tmp_path / "model")
    prompts, expected = zip(*[clearest_prompt(model, length) for length in LENGTHS], strict=True)

    engine = MODES[mode] | {
        "model": str(tmp_path / "model"), "dtype": dtype, "skip_tokenizer_init": True, "max_num_seqs": 4,
        "max_num_batched_tokens": BUDGET, "enable_chunked_prefill": True, "kv_cache_memory_bytes": 1 << 24,
    }  # fmt: skip
    job, answer = tmp_path / "job.json", tmp_path / "answer.json"
    job.write_text(json.dumps({"engine": engine, "prompts": prompts, "tokens": TOKENS}))
    for _ in range(runs):
        answer.unlink(missing_ok=True)
        process = python(
            "-m", "npu_paged_ops", "run", "--device", "cpu", Path(__file__).with_name("vllm_script.py"),
            job, answer, path=[installed], cwd=tmp_path, timeout=900, HOME=str(tmp_path), HF_HUB_OFFLINE="1",
            VLLM_NO_USAGE_STATS="1", VLLM_WORKER_MULTIPROC_METHOD=start,
        )  # fmt: skip
        log = process.stdout + process.stderr
        (tmp_path / "log.txt").write_text(log)
        assert_succeeded(process)
        assert json.loads(answer.read_text()) == list(expected)
        assert ("(decode, FULL)" in log and "Replaying aclgraph" in log) == (mode != "eager")


def test_the_script_in_the_docs(tmp_path):
    """It samples, so only its running to the end is checked."""
    page = (ROOT / "docs/atb.md").read_text()
    script, command = re.search(
        r"<<'END'\n(.*?)^END\nci/engines python (.*?) +#", page, re.DOTALL | re.MULTILINE
    ).groups()
    (tmp_path / "generate.py").write_text(script)
    assert_succeeded(python(*command.split(), cwd=tmp_path, timeout=900))
