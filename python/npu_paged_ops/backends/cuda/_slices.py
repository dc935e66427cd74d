"""Bounds the scratch of invariant decode, which grows with the batch, by serving a large batch in slices."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from npu_paged_ops.backends.cuda._plan import Plan

MAX_SCRATCH_FLOATS = 1 << 28  # 1 GiB

_BY_SEQUENCE = ("query", "q_nope", "q_rope", "block_table", "value_block_table", "context_lens", "bias", "out", "lse")


class Slices:
    """Serves every call of one signature, `size` sequences at a time."""

    def __init__(self, call: Any, plan: Callable[[Any], Plan], size: int) -> None:
        self._batch, self._size = len(call.block_table), size
        self._cut = [name in _BY_SEQUENCE and x is not None for name, x in call._asdict().items()]
        # Planned on the first rows: any later ones are at least as well aligned.
        counts = {size, self._batch % size} - {0}
        self._plans = {count: plan(call._make(self._slice(call, 0, count))) for count in counts}

    def _slice(self, args: tuple[Any, ...], start: int, count: int) -> tuple[Any, ...]:
        return tuple(x[start : start + count] if cut else x for x, cut in zip(args, self._cut, strict=True))

    def run(self, args: tuple[Any, ...], addresses: list[int]) -> None:
        for start in range(0, self._batch, self._size):
            count = min(self._size, self._batch - start)
            part = self._slice(args, start, count)
            self._plans[count].run(part, [x.data_ptr() for x in part if isinstance(x, Tensor)])


def within_scratch(call: Any, plan: Callable[[Any], Plan]) -> Plan | Slices:
    """`call` is that of attention or of MLA."""
    whole = plan(call)
    if not call.batch_invariant or call.cu_seqlens_q is not None or whole.scratch_floats <= MAX_SCRATCH_FLOATS:
        return whole
    return Slices(call, plan, max(len(call.block_table) * MAX_SCRATCH_FLOATS // whole.scratch_floats, 1))
