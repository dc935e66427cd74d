"""The one choice between the Hopper kernels and the portable ones."""

import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from npu_paged_ops.backends.cuda import _triton
from npu_paged_ops.backends.cuda._gpu import Gpu
from npu_paged_ops.backends.cuda._plan import is_aligned
from npu_paged_ops.ops.attention import AttentionCall

LEAST_FACTOR = 2.0**-41  # of the scores, for a kernel that needs a positive one. It is below any two moderate floats'


def why_not_hopper(call: AttentionCall, rope_cache: Tensor | None, data: Sequence[Tensor], gpu: Gpu) -> str | None:
    """What the Hopper kernel needs and this call lacks, or None if it serves the call. `data` is the call's queries,
    caches and output. No batch changes the answer, so neither path compiles late."""
    heads, d = call.query.shape[1:]
    _, page, _, dv = call.value_cache.shape
    caches = [x for x in data if x.dim() == 4]
    needs = {"an sm_90 GPU": gpu.capability == 90, "a head": heads > 0}
    if rope_cache is None:
        needs["paged_prefill"] = call.cu_seqlens_q is not None
        needs["K and V heads both of 64, 128 or 256"] = d == dv and d in (64, 128, 256)
    else:  # one query of up to 32 heads only streams memory, which the portable kernel does as well
        needs["over 32 heads, or cu_seqlens_q"] = heads > 32 or call.cu_seqlens_q is not None
        needs["a latent of 512 and a rope part of 64"] = (d, rope_cache.shape[3]) == (512, 64)
    needs |= {
        "float16 or bfloat16 queries and caches": all(x.dtype in (torch.float16, torch.bfloat16) for x in data),
        "a page size that is a multiple of 8": page % 8 == 0,
        "rows aligned to 16 bytes": all(map(is_aligned, data)),
        "caches that are neither empty nor broadcast": all(
            len(x) > 0 and x.stride(0) > 0 and all(x.stride(i) > 0 or x.shape[i] == 1 for i in (1, 2)) for x in caches
        ),
        "no alibi_slopes": call.alibi_slopes is None,
        "no bias": call.bias is None,
        "a float for k_scale": call.k_scale is None,  # the sign of the scores' factor must be known here
        "a positive scale": call.score_factor > LEAST_FACTOR,
        "a softcap of at most 128": (call.softcap or 0) <= 128,  # the cap multiplies the error of its tanh
        "batch_invariant=False": not call.batch_invariant,
        "Triton without instrumentation": not _triton.is_instrumented(),
    }
    lacking = next((need for need, met in needs.items() if not met), None)
    if lacking is None and _triton.RELEASE not in _triton.RELEASES:
        lacking = f"Triton {_triton.RELEASES[0]} to {_triton.RELEASES[-1]}, not {_triton.RELEASE}"
        _warn_once(lacking)
    return lacking


@functools.cache
def _warn_once(need: str) -> None:
    warnings.warn(
        f"npu_paged_ops serves prefill and MLA with its portable kernel, which takes about 1.6 times as long on this "
        f"GPU, because its Hopper kernels need {need}",
        RuntimeWarning,
        stacklevel=1,
    )
