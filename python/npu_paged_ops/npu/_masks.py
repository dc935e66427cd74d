"""`sparse_mode` and its mask as the options of our attention. Only a rule that those cannot state becomes a bias."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_paged_ops._adapters import _lengths, _rules
from npu_paged_ops._adapters._lengths import Batch
from npu_paged_ops._adapters._rules import Rule
from npu_paged_ops.ops import _checks
from npu_paged_ops.ops._limits import MAX_SIZE

UNBOUNDED = (1 << 31) - 1
_SIDE = 2048  # of the compressed mask, a triangle that serves every length and is never read
_FULL, _MASK_ONLY, _TOP_LEFT, _BOTTOM_RIGHT, _BAND = range(5)


class Rows:
    """For each row of the flattened query, its sequence and its index there. `stride` is S, or None if packed."""

    def __init__(
        self, query: Tensor, batch: Batch, stride: int | None, first_keys: np.ndarray | None, *, paged: bool
    ) -> None:
        self.query, self.batch = query, batch
        self._stride, self._first_keys, self._paged = stride, first_keys, paged

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        if self._stride is not None:
            return _lengths.places(np.full(self.batch.size, self._stride))
        sequences, indices = _lengths.places(self.batch.query_lens)
        unowned = 0, len(self.query) - len(indices)
        return np.pad(sequences, unowned), np.pad(indices, unowned)

    def read(self, name: str, x: Tensor) -> Tensor:
        """[T, H or 1, up to the last key] from [B or 1, H or 1, S, Skv], whose leading axes may be missing."""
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
        return planes[..., :keys][places[0], :, places[1]].contiguous()

    def band(self, before: int, after: int, *, top_left: bool) -> np.ndarray:
        """Key ranges, from `before` behind each query to `after` ahead of it. Padding sees nothing."""
        sequences, indices = self.places()
        queries, keys = self.batch.query_lens[sequences], self.batch.key_lens[sequences]
        positions = indices if top_left else indices + keys - queries
        before, after = (min(max(x, -UNBOUNDED), UNBOUNDED) for x in (before, after))
        return np.stack([positions - before, positions + after + 1]).clip(0, keys * (indices < queries)).T

    def showing(self, key_ranges: np.ndarray) -> Rule:
        """The simplest rule for them."""
        sequences, indices = self.places()
        queries, keys = self.batch.query_lens[sequences], self.batch.key_lens[sequences]
        live = indices < queries
        return Rule.of(key_ranges, np.where(live, indices + keys - queries, -1), keys * live)

    def runs(self, hidden: Tensor) -> np.ndarray | None:
        """The key ranges of a mask, if it says no more than those. That syncs."""
        ranges = _rules.runs(~hidden[:, 0]) if hidden.shape[1] == 1 else None
        if ranges is None or self._first_keys is None:
            return ranges
        return ranges - self._first_keys[self.places()[0], None]

    def tree(self, hidden: Tensor) -> Tensor | None:
        """The `tree_mask` of draft tokens, if the mask hides no key older than they are. That syncs."""
        batch, (sequences, indices) = self.batch, self.places()
        roots, size = batch.key_lens - batch.query_lens, int(batch.query_lens.max())
        if not (self._paged and hidden.shape[1] == 1 and 1 < size <= _checks.MAX_TREE_SIZE and roots.min() >= 0):
            return None
        roots = batch.upload(roots[sequences] * (indices < batch.query_lens[sequences]), np.int64)[:, None]
        keys = torch.arange(hidden.shape[2], device=hidden.device)
        if (hidden[:, 0] & (keys < roots)).any():
            return None
        return ~hidden[:, 0].gather(1, (roots + keys[:size]).clamp(max=len(keys) - 1))

    def among(self, keys: int, rule: Rule) -> Rule:
        """The same rule, where each sequence owns all `keys` rows of its padded keys."""
        reach = UNBOUNDED if rule.window is None else rule.window - 1
        ranges = self.band(reach, 0 if rule.causal else reach, top_left=False)
        ranges = ranges if rule.key_ranges is None else _common(ranges, rule.key_ranges)
        if self._first_keys is not None:
            ranges = ranges + self._first_keys[self.places()[0], None]
        bias = rule.bias
        if bias is not None and bias.shape[2] < keys:
            bias = torch.nn.functional.pad(bias, (0, keys - bias.shape[2]))
        return Rule(key_ranges=ranges, bias=bias)


def _common(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.stack([np.maximum(a[:, 0], b[:, 0]), np.minimum(a[:, 1], b[:, 1])], 1)


class Masks(NamedTuple):
    """A call's arguments, under fused attention's names."""

    atten_mask: Tensor | None
    sparse_mode: int = _FULL
    pre_tokens: int = UNBOUNDED
    next_tokens: int = UNBOUNDED
    pse_shift: Tensor | None = None

    def for_one_query(self, *, has_rope: bool) -> "Masks":
        """With S = 1 a 2-D mask is [B, Skv], and the mode counts only with rope or a compressed mask."""
        mask, compressed_mode = self.atten_mask, self.sparse_mode >= _TOP_LEFT
        if compressed_mode and (has_rope or (mask is not None and _is_compressed(mask))):
            return self
        mask = mask[:, None] if mask is not None and mask.dim() == 2 else mask
        return self._replace(atten_mask=mask) if has_rope else Masks(mask, pse_shift=self.pse_shift)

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
        if mode == _BOTTOM_RIGHT:
            return Rule(causal=True), None
        if mode == _TOP_LEFT:
            return rows.showing(rows.band(UNBOUNDED, 0, top_left=True)), None
        if mode == _BAND:
            reach = max(int(rows.batch.query_lens.max()) - 1, 0)  # no query has more keys ahead of it
            if before >= 0 and min(after, reach) in (0, min(before, reach)):
                return Rule(causal=min(after, reach) == 0, window=before + 1 if before < MAX_SIZE else None), None
            return Rule(key_ranges=rows.band(before, after, top_left=False)), None
        hidden = rows.read("atten_mask", self.atten_mask) != 0
        band = rows.band(before, after, top_left=True) if mode == _FULL and min(before, after) < MAX_SIZE else None
        if (runs := rows.runs(hidden)) is not None:
            return rows.showing(runs if band is None else _common(runs, band)), None
        tree = rows.tree(hidden)
        return Rule(key_ranges=band, tree_mask=tree), hidden if tree is None else None


def _is_compressed(mask: Tensor) -> bool:
    return mask.shape[-2:] == (_SIDE, _SIDE) and mask.numel() == _SIDE * _SIDE
