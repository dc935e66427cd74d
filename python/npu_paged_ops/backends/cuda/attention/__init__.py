"""Prefill, decode, unpaged attention and MLA, which are one problem to the kernels."""

from npu_paged_ops.ops.attention import AttentionProblem
from npu_paged_ops.ops.mla import MlaCall
from npu_paged_ops.ops.varlen import VarlenCall

from ..runtime.gpu import Gpu
from ..runtime.plan import Plan
from . import select


def paged_attention(call: AttentionProblem, gpu: Gpu) -> Plan:
    gpu.require_float8("key_cache", call.key_cache)
    gpu.require_float8("value_cache", call.value_cache)
    return select.plan(call, gpu)


def varlen_attention(call: VarlenCall, gpu: Gpu) -> Plan:
    return _plan_problem(call, gpu)


def mla_decode(call: MlaCall, gpu: Gpu) -> Plan:
    return _plan_problem(call, gpu)._replace(arguments={"query": "q_nope", "key_cache": "latent_cache"})


def _plan_problem(call: VarlenCall | MlaCall, gpu: Gpu) -> Plan:
    plan = select.plan(call.problem, gpu)
    return plan._replace(work=lambda call: plan.work(call.problem), floats=lambda call: plan.floats(call.problem))
