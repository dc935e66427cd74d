"""MLA runs on the attention kernels. With no value cache, they use the latent that they loaded as K for V too."""

from npu_paged_ops.backends.cuda._plan import Plan, same_names
from npu_paged_ops.backends.cuda.attention import DATA, OTHERS, plan_attention
from npu_paged_ops.ops.mla import MlaCall


def mla_decode(call: MlaCall) -> Plan:
    data = {**same_names(*DATA), "query": "q_nope", "key_cache": "latent_cache", "value_cache": None}
    return plan_attention(call, lambda call: call.latent_attention, data, same_names(*OTHERS))
