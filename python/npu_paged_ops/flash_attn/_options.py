"""flash-attn's shapes and options, as ours."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops._adapters._layouts import dense
from npu_paged_ops.ops import _arguments, _checks
from npu_paged_ops.ops._limits import MAX_SIZE


class Sides(NamedTuple):
    """How many keys a query sees before and after its own. None is all of them."""

    left: int | None
    right: int | None

    @classmethod
    def of(cls, causal: bool, window_size: Sequence[int]) -> "Sides":
        if not hasattr(window_size, "__len__") or len(window_size) != 2:
            raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}")
        left, right = (min(int(_arguments.integer("window_size", x)), MAX_SIZE) for x in window_size)
        right = 0 if causal else right
        return cls(None if left < 0 else left, None if right < 0 else right)

    def options(self, positions: Callable[[], Tensor]) -> dict[str, Any]:
        """`positions` gives each query's. Only sides that `causal` and `window` cannot express need them."""
        left, right = self
        if right in (0, left):
            return {"causal": right == 0, "window": None if left is None else left + 1}
        i = positions()
        ends = i - (MAX_SIZE if left is None else left), i + (2 * MAX_SIZE if right is None else right + 1)
        return {"causal": False, "key_ranges": torch.stack(ends, 1)}


def score_options(
    softmax_scale: float | None, softcap: float, alibi_slopes: Tensor | None, batch: int
) -> dict[str, Any]:
    if alibi_slopes is not None and _arguments.tensor("alibi_slopes", alibi_slopes).dim() == 2:
        _checks.same_size("batch size", "alibi_slopes", len(alibi_slopes), "q", batch)
        if batch > 1 and alibi_slopes.stride(0) != 0:
            raise NotImplementedError("alibi_slopes has a row for each sequence, but we take only one, of shape [H]")
        alibi_slopes = alibi_slopes[0] if batch else None
    scale = None if softmax_scale is None else _arguments.real("softmax_scale", softmax_scale)
    cap = _arguments.real("softcap", softcap)
    return {"scale": scale, "softcap": None if cap <= 0 else cap, "alibi_slopes": alibi_slopes}


def packed(name: str, x: Tensor) -> Tensor:
    """[B, S, H, D] as [B * S, H, D]."""
    _checks.rank(name, _arguments.tensor(name, x), "batch, seqlen, heads, D")
    return dense(x.flatten(0, 1))


def even_offsets(x: Tensor) -> Tensor:
    """Of the sequences of a [B, S, H, D] tensor."""
    return torch.arange(len(x) + 1, device=x.device) * x.shape[1]


def by_sequence(q: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """[B, S, H, Dv] and [B, H, S]."""
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).transpose(1, 2).contiguous()
