"""All that looks public is frozen at release, so it is listed here. test_released.py holds us to the last one."""

import pkgutil
import re
from pathlib import Path

import pytest

import npu_paged_ops
from npu_paged_ops import atb, distributed, flash_attn, integrations, npu, testing  # noqa: F401
from tests.released import surface

NAMES = {
    npu_paged_ops: {
        "merge_attention", "mla_decode", "paged_cache_load", "paged_cache_store", "paged_decode", "paged_prefill",
        "rope", "rope_and_store", "sparse_mla", "lightning_indexer", "use_backend", "varlen_attention",
    },
    atb: {
        "_npu_flash_attention", "_npu_flash_attention_prefix_v2", "_npu_flash_attention_qlens",
        "_npu_flash_attention_unpad", "_npu_matmul_add_fp32",
        "_npu_multi_head_latent_attention_get_workspace", "_npu_paged_attention", "_npu_paged_attention_get_workspace",
        "_npu_paged_attention_mla", "_npu_paged_attention_quant", "_npu_paged_attention_splitfuse",
        "_npu_paged_attention_splitfuse_v2", "_npu_paged_attention_v2", "_npu_paged_attention_v2_get_workspace",
        "_npu_reshape_and_cache", "_npu_reshape_and_cache_siso", "_npu_rotary_embedding",
        "npu_multi_head_latent_attention", "npu_paged_cache_load", "npu_paged_decode", "npu_paged_prefill",
        "npu_ring_mla", "npu_rope", "npu_self_attention_prefix_encoder", "override", "restore",
    },
    npu: {
        "_npu_fused_infer_attention_score_get_max_workspace", "_npu_fused_infer_attention_score_infer_output",
        "_npu_fused_infer_attention_score_v2_get_max_workspace", "_npu_fused_infer_attention_score_v2_infer_output",
        "npu_add_rms_norm", "npu_apply_rotary_pos_emb", "npu_attention_update", "npu_format_cast",
        "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2", "npu_fusion_attention",
        "npu_gather_pa_kv_cache", "npu_gather_pa_kv_cache_functional", "npu_incre_flash_attention",
        "npu_interleave_rope", "npu_kv_rmsnorm_rope_cache", "npu_mrope", "npu_prompt_flash_attention", "npu_rms_norm",
        "npu_rotary_mul", "npu_scatter_pa_kv_cache", "npu_scatter_pa_kv_cache_functional", "npu_swiglu",
        "npu_top_k_top_p", "npu_transpose_batchmatmul", "npu_lightning_indexer", "npu_sparse_flash_attention",
        "override", "restore",
    },
    flash_attn: {"flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"},
    distributed: {"merge_across_ranks"},
    testing: {"SupportedDevices", "hostile_cache"},
}  # fmt: skip
PRIVATE_FOLDERS = {"backends", "ops"}  # despite their names
SUBMODULES = {npu_paged_ops: {"atb", "distributed", "flash_attn", "integrations", "npu", "testing", *PRIVATE_FOLDERS}}
VARIABLES = {"NPU_PAGED_OPS_CHECK", "NPU_PAGED_OPS_L2_HINTS", "NPU_PAGED_OPS_OVERRIDE"}
FLAGS = {"check": {"--device"}, "run": {"--device", "-m"}}

each_module = pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)


def looking_public(names):
    """The vendor's names count, underscore and all."""
    return {name for name in names if not name.startswith("_") or name.startswith("_npu_")}


@each_module
def test_a_module_shows_its_api_and_nothing_else(module):
    assert sorted(module.__all__) == sorted(NAMES[module])
    assert looking_public(dir(module)) == NAMES[module] | SUBMODULES.get(module, set())


@each_module
def test_no_other_file_looks_public(module):
    files = [found.name for found in pkgutil.iter_modules(module.__path__)]
    assert looking_public(files) == SUBMODULES.get(module, set())


@pytest.mark.parametrize("name", sorted(PRIVATE_FOLDERS))
def test_a_private_folder_says_so(name):
    assert getattr(npu_paged_ops, name).__doc__.startswith("Private.")


def test_environment_variables():
    source = "".join(path.read_text("utf-8") for path in Path(npu_paged_ops.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"\bNPU_PAGED_OPS_\w+", source)) == VARIABLES


def test_commands_and_flags():
    assert {command: {x.split()[0] for x in flags} - {"-h"} for command, flags in surface.flags().items()} == FLAGS
