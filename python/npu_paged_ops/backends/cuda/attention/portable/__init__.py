"""Attention in plain Triton, for every GPU. `softmax` has the loop; `stream_k` and `split_kv` divide the work."""

FEATURES = (
    "float8 k_scale k_scale_number v_scale v_scale_number cu_seqlens_q value_block_table lse batch_invariant scale "
    "softcap sinks alibi_slopes bias causal window q_rope rope_cache"
)
