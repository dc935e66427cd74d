"""Joins partial attention results."""

import math

import torch
from torch import Tensor

from npu_paged_ops._adapters import _layouts
from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.ops import _autograd, _checks
from npu_paged_ops.ops.merge import merge_all


def _results(lse: list[Tensor], local_out: list[Tensor], update_type: int) -> tuple[Tensor, Tensor | None]:
    return local_out[0].new_empty(local_out[0].shape), lse[0].new_empty(lse[0].shape) if update_type else None


@Entry(
    "npu", "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)", fake=_results
)
def attention_update(lse: list[Tensor], local_out: list[Tensor], update_type: int) -> tuple[Tensor, Tensor | None]:
    """Either infinity as an LSE means that the part has no keys. Sums stay in float32 until the end."""
    if update_type not in (0, 1):
        raise ValueError(f"update_type must be 0, or 1 to get the LSE too, got {update_type}")
    if not lse or len(lse) != len(local_out):
        raise ValueError(
            f"lse and local_out must list the same parts, at least one, got {len(lse)} and {len(local_out)}"
        )
    parts = [_part(i, *pair, local_out[0]) for i, pair in enumerate(zip(local_out, lse, strict=True))]
    out, total = merge_all(parts)
    return out[:, 0].to(local_out[0].dtype), total[:, 0] if update_type else None


def _part(i: int, out: Tensor, lse: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """As [rows, 1, D] and [rows, 1]."""
    out_name, lse_name = f"local_out[{i}]", f"lse[{i}]"
    _autograd.refuse_derivatives([(out_name, out), (lse_name, lse)])
    _checks.same_device({"local_out[0]": first, out_name: out, lse_name: lse})
    _checks.dtype(out_name, out, _checks.DATA_DTYPES)
    _checks.same_dtype(out_name, out, "local_out[0]", first)
    _checks.rank(out_name, out, "rows, D")
    _checks.shape(out_name, out, first.shape, "local_out[0]")
    _checks.dtype(lse_name, lse, (torch.float32,))
    _checks.shape(lse_name, lse, out.shape[:1], out_name)
    return _layouts.dense(out.float())[:, None], lse.nan_to_num(math.nan, -math.inf, -math.inf)[:, None]
