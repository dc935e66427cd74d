"""Prefill and MLA for sm_90, in Triton's Gluon dialect.

A call is three launches. `work_list` orders the batch and decides what to split; one persistent program an SM
(`prefill`, `mla`, `mla_few_heads` or `mla_float8`) then works through that list; `join` joins what was split. Sparse
MLA needs no work list.
"""

WIDEST_HEAD = 512  # of Q and K: a tile of wider ones would not leave room in shared memory
MLA_FEATURES = (
    "float8 k_scale k_scale_number v_scale v_scale_number scale_cache cu_seqlens_q lse scale causal q_rope "
    "rope_cache indices sinks"
)
PREFILL_FEATURES = (
    "float8 k_scale k_scale_number v_scale v_scale_number cu_seqlens_q value_block_table lse batch_invariant scale "
    "softcap sinks alibi_slopes bias causal window key_ranges tree_mask key value cu_seqlens_k q_rope key_rope"
)
