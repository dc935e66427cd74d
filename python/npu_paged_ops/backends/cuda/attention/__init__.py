"""Prefill, decode, unpaged attention and MLA, dense or sparse, which are one problem to the kernels."""

from collections.abc import Callable
from typing import Any

import torch

from npu_paged_ops.ops.attention import AttentionProblem
from npu_paged_ops.ops.mla import MlaCall
from npu_paged_ops.ops.sparse_mla import SparseMlaCall
from npu_paged_ops.ops.varlen import VarlenCall

from ..runtime.gpu import Gpu
from ..runtime.plan import Plan
from . import select

_MLA_ARGUMENTS = {"query": "q_nope", "key_cache": "latent_cache", "float8_scale": "k_scale", "v_scale": "k_scale"}


def paged_attention(call: AttentionProblem, gpu: Gpu) -> Plan:
    gpu.require_float8("key_cache", call.key_cache)
    gpu.require_float8("value_cache", call.value_cache)
    return select.plan(call, gpu)


def varlen_attention(call: VarlenCall, gpu: Gpu) -> Plan:
    return _through(lambda call: call.problem, select.plan(call.problem, gpu))


def mla_decode(call: MlaCall | SparseMlaCall, gpu: Gpu) -> Plan:
    gpu.require_float8("latent_cache", call.latent_cache)
    if call.rope_cache is not None:
        gpu.require_float8("rope_cache", call.rope_cache)
    return _through(_mla_problem, select.plan(_mla_problem(call), gpu))._replace(arguments=_MLA_ARGUMENTS)


sparse_mla = mla_decode


def _mla_problem(call: MlaCall | SparseMlaCall) -> AttentionProblem:
    fields = call._asdict()
    query, latent, scale, number = map(fields.pop, ("q_nope", "latent_cache", "k_scale", "k_scale_number"))
    if call.latent_cache.dtype == torch.float8_e4m3fn:
        fields |= {"v_scale": scale, "v_scale_number": number}
    fields |= {"query": query, "key_cache": latent, "value_cache": latent}
    if call.rope_cache is None or call.rope_cache.dtype == latent.dtype:  # one factor serves both products
        return AttentionProblem(**fields, k_scale=scale, k_scale_number=number)
    return AttentionProblem(**fields, float8_scale=scale, float8_scale_number=number)


def _through(problem_of: Callable[[Any], AttentionProblem], plan: Plan) -> Plan:
    """A problem's plan, as one for the operator's own calls."""
    return plan._replace(
        work=lambda call: plan.work(problem_of(call)), floats=lambda call: plan.floats(problem_of(call))
    )
