"""MLA runs on the attention kernels. With no value cache, they use the latent that they loaded as K for V too."""

from npu_paged_ops.backends.cuda._plan import Plan, same_names
from npu_paged_ops.backends.cuda._slices import Slices, within_scratch
from npu_paged_ops.backends.cuda.attention import DATA, OTHERS, plan_attention
from npu_paged_ops.ops.mla import MlaCall


def mla_decode(call: MlaCall) -> Plan | Slices:
    return within_scratch(call, _plan)


def _plan(call: MlaCall) -> Plan:
    data = {**same_names(*DATA), "query": "q_nope", "key_cache": "latent_cache", "value_cache": None}
    others = {name: name if name in call._fields else None for name in OTHERS}
    return plan_attention(call, call.latent_attention, data, others)
