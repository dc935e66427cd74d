"""Writes the README's table of features from what each backend declares. It needs Triton, but no GPU.

Run it as `PYTHONPATH=python python docs/features.py`.
"""

import re
from pathlib import Path
from typing import NamedTuple

from npu_paged_ops import backends

README = Path(__file__).resolve().parents[1] / "README.md"
TABLE = re.compile(r"(?<=<!-- features -->\n).*?(?=<!-- end of features -->)", re.DOTALL)

# By dispatch key: the heading, and how whatever that backend serves was verified.
COLUMNS = {
    "CPU": ("CPU", "tested"),
    "CUDA": ("CUDA, sm_80 and later", "tested on an H200"),
    "PrivateUse1": ("Ascend 910B", "simulated only"),
}

Pairs = set[tuple[str, str]]  # an operator, and one of its features or "" for the operator itself

# No public function passes these. Only the adapters do, and only where they are served.
PRIVATE: Pairs = {("varlen_attention", "q_rope"), ("varlen_attention", "key_rope")}


class Row(NamedTuple):
    title: str
    operators: str
    features: str = ""  # if empty, the operators themselves and all their features that no other row names
    compared_with: str = ""


DENSE, MLA, CACHE = "paged_attention varlen_attention", "mla_decode sparse_mla", "paged_cache_load paged_cache_store"
ROWS = [
    Row("`paged_cache_load`, `paged_cache_store`", CACHE, "", "the source data, bit for bit"),
    Row("`paged_decode`, `paged_prefill`", "paged_attention", "", "Llama and Qwen tokens"),
    Row("`varlen_attention`", "varlen_attention", "", "ModernBERT and Qwen-VL layers"),
    Row("`mla_decode`", "mla_decode", "", "a DeepSeek-V3 layer"),
    Row("`sparse_mla`", "sparse_mla", "", "a DeepSeek-V3.2 layer"),
    Row("`lightning_indexer`", "lightning_indexer", "", "a DeepSeek-V3.2 layer"),
    Row("`merge_attention`", "merge_attention", "", "attention over the whole context"),
    Row("`rope`, `rope_and_store`", "rope rope_and_store", "", "Llama and Qwen tokens (the fused one)"),
    Row("`window`, `sinks`, `softcap`", DENSE, "window sinks softcap", "Mistral, GPT-OSS and Gemma 2 layers"),
    Row("`alibi_slopes`, `bias`, `tree_mask`", DENSE, "alibi_slopes bias tree_mask"),
    Row("`key_ranges`", DENSE, "key_ranges", "Gemma 3 and Llama 4 layers"),
    Row("`batch_invariant`", f"{DENSE} mla_decode", "batch_invariant"),
    Row("M-RoPE's `axes`", "rope rope_and_store", "axes", "Qwen-VL layers"),
    Row("Float8 caches", f"{CACHE} paged_attention rope_and_store", "float8"),
    Row("Float8 MLA caches", MLA, "float8 k_scale k_scale_number"),
    Row("`scale_cache`", f"paged_cache_store {MLA}", "scale_cache"),
    Row("torch_npu's [`npu_*` names](docs/atb.md#the-npu_-operators)",
        f"{CACHE} {DENSE} {MLA} lightning_indexer rope", "", "`transformers`' tokens, through vllm-ascend"),
    Row("torch_npu's [`atb` names](docs/atb.md#the-atb-operators)", f"{CACHE} {DENSE} mla_decode rope", "",
        "Huawei's source, but no result from an NPU"),
]  # fmt: skip


def declared(key: str) -> Pairs:
    kernels = backends.BY_DISPATCH_KEY[key]().kernels
    return {(operator, feature) for operator, kernel in kernels.items() for feature in ["", *kernel.features.split()]}


def named(row: Row) -> Pairs:
    return {(operator, feature) for operator in row.operators.split() for feature in row.features.split()}


def cell(needed: Pairs, served: Pairs, verified: str) -> str:
    if not needed & served:
        return "not supported"
    lacking = sorted({f"`{feature if (name, '') in served else name}`" for name, feature in needed - served})
    return f"{verified}; lacks {', '.join(lacking)}" if lacking else verified


def table(served: dict[str, Pairs]) -> str:
    public = served["CPU"] - PRIVATE  # the reference has everything
    rest = public.difference(*map(named, ROWS))
    lines = [["Feature", *(heading for heading, _ in COLUMNS.values()), "Also compared with"]]
    lines.append(["---"] * len(lines[0]))
    unlisted = set(public)
    for row in ROWS:
        needed = public & named(row) if row.features else {x for x in rest if x[0] in row.operators.split()}
        unlisted -= needed
        cells = [cell(needed, served[key], verified) for key, (_, verified) in COLUMNS.items()]
        lines.append([row.title, *cells, row.compared_with])
    if unlisted:
        raise ValueError(f"ROWS has no row for {sorted(unlisted)}")
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def render() -> str:
    """The README as it should be."""
    before, after = TABLE.split(README.read_text(encoding="utf-8"))
    return f"{before}\n{table({key: declared(key) for key in COLUMNS})}\n{after}"


if __name__ == "__main__":
    README.write_text(render(), encoding="utf-8")
