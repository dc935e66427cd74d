"""The vendor's masks as the options of our attention, whose kernels skip hidden keys. A bias has them all scored."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_paged_ops._adapters._lengths import Batch


class Rule(NamedTuple):
    causal: bool = False
    window: int | None = None
    key_ranges: np.ndarray | None = None  # [rows, 2]
    bias: Tensor | None = None
    tree_mask: Tensor | None = None  # only over pages

    @classmethod
    def of(cls, key_ranges: np.ndarray, positions: np.ndarray, lengths: np.ndarray) -> "Rule":
        """The simplest that shows these ranges to queries at `positions` in contexts of `lengths`."""
        lo, hi = key_ranges.T.clip(0, lengths)
        window = int((hi - lo).max(initial=1)) if lo.any() else None
        firsts = 0 if window is None else (positions + 1 - window).clip(min=0)
        if (hi == (positions + 1).clip(min=0)).all() and (lo == firsts).all():
            return cls(causal=True, window=window)
        return cls() if window is None and (hi == lengths).all() else cls(key_ranges=np.stack([lo, hi], 1))

    def has_only(self, *names: str) -> bool:
        return all(x is None or name in names for name, x in zip(self._fields, self, strict=True))

    def options(self, batch: Batch, rows: int) -> dict[str, Any]:
        """For a query of that many rows, of which the last may belong to no sequence."""
        ranges = self.key_ranges
        uploaded = None if ranges is None else batch.upload(np.pad(ranges, ((0, rows - len(ranges)), (0, 0))))
        options = {"causal": self.causal, "window": self.window, "key_ranges": uploaded, "bias": self.bias}
        return options if self.tree_mask is None else options | {"tree_mask": self.tree_mask}


def of_packed(key_ranges: np.ndarray, batch: Batch) -> Rule:
    return Rule.of(key_ranges, batch.positions(), np.repeat(batch.key_lens, batch.query_lens))


def runs(shown: Tensor, hidden: Tensor | None = None) -> np.ndarray | None:
    """[rows, 2], if each row of bool [rows, keys] shows at most one run of keys, with all others `hidden`. It syncs."""
    keys, counts = shown.shape[1], shown.sum(1)
    lo, hi = shown.view(torch.uint8).argmax(1), keys - shown.flip(1).view(torch.uint8).argmax(1)  # of the first 1
    judged = counts if hidden is None else keys - hidden.sum(1)
    found = torch.stack([lo, hi, counts, judged], 1).cpu().numpy()
    found[found[:, 2] == 0, :2] = 0
    return found[:, :2] if (found[:, 2:] == found[:, 1:2] - found[:, :1]).all() else None
