"""Private. The Ascend backend: hands checked calls to the plugin in op_plugin/."""

from npu_paged_ops.ops._backend import Backend, Served, eagerly

from ._plugin import launcher

_SCALES, _ROPE = "k_scale k_scale_number v_scale v_scale_number", "style=neox style=gptj axes"
_OPTIONS = "lse batch_invariant scale softcap sinks alibi_slopes bias causal window key_ranges"
_FEATURES = {
    "paged_cache_load": "seq_starts cumsum",
    "paged_cache_store": f"{_SCALES} value value_cache",
    "paged_attention": f"{_SCALES} {_OPTIONS} cu_seqlens_q value_block_table tree_mask",
    "varlen_attention": _OPTIONS,
    "mla_decode": "cu_seqlens_q lse batch_invariant scale",
    "sparse_mla": "cu_seqlens_q lse scale sinks q_rope rope_cache",
    "merge_attention": "",
    "rope": _ROPE,
    "rope_and_store": f"{_SCALES} {_ROPE} value value_cache",
}

BACKEND = Backend("Ascend 910B", {name: Served(launcher(name), served) for name, served in _FEATURES.items()}, eagerly)
