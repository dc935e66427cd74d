"""Which kernel serves a problem, and why not a faster one. No batch changes the answer, so none compiles late."""

import functools
import warnings

import torch

from npu_paged_ops.ops._backend import lacking
from npu_paged_ops.ops.attention import AttentionProblem

from ..runtime import compiler
from ..runtime.gpu import Gpu
from ..runtime.plan import LOG, Plan, alignment
from . import hopper
from .portable.plan import plan_portable
from .problem import DATA, LEAST_FACTOR


def plan(call: AttentionProblem, gpu: Gpu) -> Plan:
    if call.cu_seqlens_q is None and not call.is_mla:
        return plan_portable(call, gpu)  # it only streams memory, which no kernel does faster
    if need := why_not_hopper(call, gpu):
        made = plan_portable(call, gpu)
        LOG.info("the faster Hopper kernel needs %s", need)
        return made
    from .hopper.plan import plan_hopper  # which imports Gluon, as the releases that we know have it

    return plan_hopper(call, gpu)


def why_not_hopper(call: AttentionProblem, gpu: Gpu) -> str | None:
    """What the Hopper kernel needs and this call lacks, or None if it serves the call."""
    heads, d = call.query.shape[1:]
    data = [x for name in DATA if (x := getattr(call, name)) is not None]
    caches = [x for x in (call.key_cache, call.value_cache, call.rope_cache) if x is not None]
    needs = {"an sm_90 GPU": gpu.capability == 90, "a head": heads > 0}
    features = hopper.MLA_FEATURES if call.is_mla else hopper.PREFILL_FEATURES
    needs["no k_scale, or one that applies to both caches"] = call.float8_scale is call.float8_scale_number is None
    needs |= {f"a call without {feature}": False for feature in lacking(call, features)}
    if not call.is_mla:
        widest = hopper.WIDEST_HEAD // (2 if call.key_cache.itemsize == 1 else 1)
        needs[f"Q and K heads of at most {widest}"] = d <= widest
        needs["heads of 128 beside a rope part of 64"] = call.q_rope is None or (d, call.q_rope.shape[2]) == (128, 64)
        needs["K and V of one dtype"] = call.key_cache.dtype == call.value_cache.dtype
    else:
        needs |= _needs_of_mla(call)
    needs |= {
        "float16 or bfloat16": call.query.dtype != torch.float32,
        "rows aligned to 16 bytes": all(alignment(x) >= (8 if x.itemsize == 1 else 16) for x in data),
        "caches that are neither empty nor broadcast": all(
            len(x) > 0 and (call.key is not None or not _is_broadcast(x)) for x in caches
        ),
        "a positive scale": call.score_factor > LEAST_FACTOR,
        "a softcap of at most 128": (call.softcap or 0) <= 128,  # the cap multiplies the error of its tanh
        "Triton without instrumentation": not compiler.is_instrumented(),
    }
    unmet = next((need for need, met in needs.items() if not met), None)
    if unmet is None and compiler.RELEASE not in compiler.RELEASES:
        _warn_once(unmet := f"Triton {compiler.RELEASES[0]} to {compiler.RELEASES[-1]}, not {compiler.RELEASE}")
    return unmet


def _needs_of_mla(call: AttentionProblem) -> dict[str, bool]:
    latent, rope, scales = call.key_cache, call.rope_cache, call.scale_cache
    return {
        "a latent of 512": latent.shape[3] == 512,
        "a rope part of 64, or none": rope is None or rope.shape[3] == 64,
        "a float8 latent, if the rope part is float8": rope is None or rope.itemsize >= latent.itemsize,
        "a scale for each 128 channels": scales is None or scales.shape[3] == 4,
        "float8 rows aligned to 16 bytes": all(
            x is None or x.itemsize > 1 or alignment(x) == 16 for x in (latent, rope)
        ),
    }


def _is_broadcast(cache: torch.Tensor) -> bool:
    return cache.stride(0) == 0 or any(cache.stride(i) == 0 and cache.shape[i] > 1 for i in (1, 2))


@functools.cache
def _warn_once(need: str) -> None:
    warnings.warn(
        f"npu_paged_ops serves prefill and MLA with its portable kernel, which can take 1.6 times as long on this "
        f"GPU, because its Hopper kernels need {need}",
        RuntimeWarning,
        stacklevel=1,
    )
