"""Prefill and MLA for sm_90, in Triton's Gluon dialect.

A call is three launches. `work_list` orders the batch and decides what to split; one persistent program an SM
(`prefill` or `mla`) then works through that list; `join` joins what was split.
"""

HEAD_SIZES = [(64, 64), (128, 128), (256, 256)]  # of Q and K, and of V: those whose settings are tuned
# A tensor `k_scale` is not among them, as the sign of the scores' factor must be known on the host.
FEATURES = (
    "k_scale_number v_scale v_scale_number cu_seqlens_q value_block_table lse scale softcap sinks causal window "
    "q_rope rope_cache"
)
