"""`sparse_mode` and its mask as the options of our attention. Only a rule that those cannot state becomes a bias."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_paged_ops._adapters import _lengths
from npu_paged_ops._adapters._lengths import Batch
from npu_paged_ops.ops import _checks

UNBOUNDED = (1 << 31) - 1
_LONGEST = 1 << 30  # no context reaches it
_SIDE = 2048  # of the compressed mask, a triangle that serves every length and is never read
_FULL, _MASK_ONLY, _TOP_LEFT, _BOTTOM_RIGHT, _BAND = range(5)


class Rule(NamedTuple):
    causal: bool = False
    top_left: bool = False  # how `causal` is aligned
    window: int | None = None
    key_ranges: Tensor | None = None
    bias: Tensor | None = None


class Rows:
    """For each row of the flattened query, its sequence and its index there. `stride` is S, or None if packed."""

    def __init__(self, query: Tensor, batch: Batch, stride: int | None, first_keys: np.ndarray | None) -> None:
        self.query, self.batch = query, batch
        self._stride, self._first_keys = stride, first_keys

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        if self._stride is not None:
            return _lengths.places(np.full(self.batch.size, self._stride))
        sequences, indices = _lengths.places(self.batch.query_lens)
        unowned = 0, len(self.query) - len(indices)
        return np.pad(sequences, unowned), np.pad(indices, unowned)

    def read(self, name: str, x: Tensor) -> Tensor:
        """[T, H or 1, longest context] from [B or 1, H or 1, S, Skv], whose leading axes may be missing."""
        batch, heads, (sequences, indices) = self.batch, self.query.shape[1], self.places()
        first_keys = np.zeros_like(batch.key_lens) if self._first_keys is None else self._first_keys
        queries, keys = int(indices.max(initial=0)) + 1, int((first_keys + batch.key_lens).max(initial=0))
        planes = x[None, None] if x.dim() == 2 else x[:, None] if x.dim() == 3 else x
        if not (
            planes.dim() == 4
            and (len(planes) == 1 or len(planes) >= batch.size)
            and planes.shape[1] in (1, heads)
            and planes.shape[2] >= queries
            and planes.shape[3] >= keys
        ):
            raise ValueError(
                f"{name} must have shape [{batch.size} or 1, {heads} or 1, {queries} or more, {keys} or more], "
                f"where the second axis or the first two may be left out, got {list(x.shape)}"
            )
        _checks.same_device({"query": self.query, name: x})
        places = batch.upload(np.stack([sequences * (len(planes) > 1), indices]), np.int64)
        rows = planes[..., :keys][places[0], :, places[1]]
        if self._first_keys is None:
            return rows.contiguous()
        columns = batch.upload(first_keys[sequences, None, None], np.int64)
        columns = columns + torch.arange(batch.longest, device=batch.device)
        return rows.gather(2, columns.clamp(max=keys - 1).expand(-1, rows.shape[1], -1))

    def band(self, before: int, after: int, *, top_left: bool) -> Tensor:
        """Key ranges, from `before` behind each query to `after` ahead of it."""
        sequences, indices = self.places()
        positions = indices if top_left else indices + (self.batch.key_lens - self.batch.query_lens)[sequences]
        before, after = (min(max(x, -UNBOUNDED), UNBOUNDED) for x in (before, after))
        return self.batch.upload(np.stack([positions - before, positions + after + 1], 1), np.int64)


class Masks(NamedTuple):
    """A call's arguments, under fused attention's names."""

    atten_mask: Tensor | None
    sparse_mode: int = _FULL
    pre_tokens: int = UNBOUNDED
    next_tokens: int = UNBOUNDED
    pse_shift: Tensor | None = None

    def for_one_query(self) -> "Masks":
        """The vendor's kernel for S = 1 knows no modes, and takes [B, Skv] too. A compressed mask keeps its meaning."""
        mask = self.atten_mask
        if mask is not None and self.sparse_mode >= _TOP_LEFT and _is_compressed(mask):
            return self
        return Masks(mask[:, None] if mask is not None and mask.dim() == 2 else mask, pse_shift=self.pse_shift)

    def rule(self, rows: Rows) -> Rule:
        self._check(rows.query)
        if not rows.batch.longest:
            return Rule()
        rule, hidden = self._visibility(rows)
        bias = None if self.pse_shift is None else rows.read("pse_shift", self.pse_shift)
        if hidden is not None:
            bias = torch.where(hidden, -math.inf, rows.query.new_zeros(()) if bias is None else bias)
        return rule._replace(bias=bias)

    def _check(self, query: Tensor) -> None:
        mask, mode = self.atten_mask, self.sparse_mode
        if mode not in range(_BAND + 1):
            raise NotImplementedError(f"sparse_mode {mode} is not supported: it must be in 0..{_BAND}")
        if self.pse_shift is not None:
            _checks.same_dtype("pse_shift", self.pse_shift, "query", query, also=torch.float32)
        if mask is not None:
            _checks.dtype("atten_mask", mask, (torch.bool, torch.int8, torch.uint8))
        elif mode != _FULL:
            raise ValueError(f"atten_mask must be a tensor with sparse_mode {mode}, got None")
        if mask is not None and mode >= _TOP_LEFT and not _is_compressed(mask):
            raise ValueError(
                f"atten_mask must be the compressed one, [{_SIDE}, {_SIDE}], with sparse_mode {mode}, "
                f"got {list(mask.shape)}"
            )

    def _visibility(self, rows: Rows) -> tuple[Rule, Tensor | None]:
        """What our options say, and the keys that must be hidden besides."""
        mode, before, after = self.sparse_mode, self.pre_tokens, self.next_tokens
        if self.atten_mask is None:
            return Rule(), None
        if mode in (_TOP_LEFT, _BOTTOM_RIGHT):
            return Rule(causal=True, top_left=mode == _TOP_LEFT), None
        if mode == _BAND:
            reach = max(int(rows.batch.query_lens.max()) - 1, 0)  # no query has more keys ahead of it
            if before >= 0 and min(after, reach) in (0, min(before, reach)):
                return Rule(causal=min(after, reach) == 0, window=before + 1 if before < _LONGEST else None), None
            return Rule(key_ranges=rows.band(before, after, top_left=False)), None
        banded = mode == _FULL and min(before, after) < _LONGEST
        hidden = rows.read("atten_mask", self.atten_mask) != 0
        return Rule(key_ranges=rows.band(before, after, top_left=True) if banded else None), hidden


def _is_compressed(mask: Tensor) -> bool:
    return mask.shape[-2:] == (_SIDE, _SIDE) and mask.numel() == _SIDE * _SIDE
