"""flash-attn's shapes and options, as ours."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops._adapters._layouts import dense
from npu_paged_ops.ops import _arguments, _checks
from npu_paged_ops.ops._limits import MAX_SIZE

Places = Callable[[], tuple[Tensor, Tensor]]  # each query's sequence, and its position there. Few options need them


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

    def options(self, places: Places) -> dict[str, Any]:
        left, right = self
        if right in (0, left):
            return {"causal": right == 0, "window": None if left is None else left + 1}
        i = places()[1]
        ends = i - (MAX_SIZE if left is None else left), i + (2 * MAX_SIZE if right is None else right + 1)
        return {"causal": False, "key_ranges": torch.stack(ends, 1)}


def score_options(softmax_scale: float | None, softcap: float) -> dict[str, Any]:
    scale = None if softmax_scale is None else _arguments.real("softmax_scale", softmax_scale)
    cap = _arguments.real("softcap", softcap)
    return {"scale": scale, "softcap": None if cap <= 0 else cap}


def alibi_options(slopes: Tensor | None, batch: int, heads: int, most_keys: int, places: Places) -> dict[str, Any]:
    """The operators take one slope a head, so slopes that differ between sequences become a bias."""
    if slopes is None or _arguments.tensor("alibi_slopes", slopes).dim() != 2:
        return {"alibi_slopes": slopes}
    _checks.shape("alibi_slopes", slopes, (batch, heads), "the batch and heads of q")
    if batch <= 1 or slopes.stride(0) == 0:
        return {"alibi_slopes": slopes[0] if batch else None}
    sequence, position = places()
    distances = (position[:, None, None] - torch.arange(most_keys, device=position.device)).abs()
    return {"bias": -slopes.float()[sequence, :, None] * distances}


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
