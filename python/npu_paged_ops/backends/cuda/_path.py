"""The one choice between the Hopper kernels and the portable ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_paged_ops.backends.cuda import _triton
from npu_paged_ops.backends.cuda._gpu import Gpu
from npu_paged_ops.backends.cuda._plan import is_aligned
from npu_paged_ops.ops.attention import AttentionCall


def takes_hopper_path(call: AttentionCall, rope_cache: Tensor | None, data: Sequence[Tensor], gpu: Gpu) -> bool:
    """`data` is the call's queries, caches and output. No batch changes the answer, so neither path compiles late."""
    heads, d = call.query.shape[1:]
    _, page, _, dv = call.value_cache.shape
    if rope_cache is None:
        shape_fits = call.cu_seqlens_q is not None and d == dv and d in (64, 128, 256) and heads > 0
    else:  # one query of up to 32 heads only streams memory, which the portable kernel does as well
        shape_fits = (d, rope_cache.shape[3]) == (512, 64) and heads > (32 if call.cu_seqlens_q is None else 0)
    caches = [x for x in data if x.dim() == 4]
    return (
        gpu.capability == 90
        and _triton.launches_directly()
        and _triton.RELEASE in _triton.TRIED_RELEASES
        and shape_fits
        and page % 8 == 0
        and all(x.dtype in (torch.float16, torch.bfloat16) and is_aligned(x) for x in data)
        and all(len(x) > 0 and all(x.stride(i) > 0 or x.shape[i] == 1 for i in range(3)) for x in caches)
        and call.alibi_slopes is None
        and call.bias is None
        and call.k_scale is None  # the sign of the scores' factor must be known here
        and call.score_factor > 1e-9
        and (call.softcap is None or call.softcap <= 100)  # the cap multiplies the error of its tanh
        and not call.batch_invariant
    )
