"""Attention in plain Triton, for every GPU. `softmax` has the loop; `stream_k` and `split_kv` divide the work."""

PLAIN_SCORES = (  # a call with these alone may skip `_adjust`
    "float8 k_scale_number v_scale v_scale_number cu_seqlens_q value_block_table lse batch_invariant scale sinks "
    "causal window key_ranges tree_mask q_rope rope_cache key key_rope value cu_seqlens_k "
    "float8_scale float8_scale_number scale_cache indices"
)
FEATURES = f"{PLAIN_SCORES} k_scale softcap alibi_slopes bias"
