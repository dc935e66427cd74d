"""Bounds the scratch of invariant decode, which grows with the batch, by serving a large batch in slices."""

from typing import Any

from torch import Tensor

from npu_paged_ops.backends.cuda._plan import Plan
from npu_paged_ops.ops._signatures import Geometry, Runner, Schema

MAX_SCRATCH_FLOATS = 1 << 28  # 1 GiB

_BY_SEQUENCE = ("query", "q_nope", "q_rope", "block_table", "value_block_table", "context_lens", "bias", "out", "lse")


class SlicedPlan(Plan):
    """A slice is of its batch's family, and at least as well aligned."""

    def runner(self, schema: Schema, args: tuple[Any, ...], geometry: Geometry) -> Runner:
        work, unsliced = self.work(schema.parse(*args)), super().runner
        if work.scratch_floats <= MAX_SCRATCH_FLOATS:
            return unsliced(schema, args, geometry)
        batch = work.integers["batch"]
        size = max(batch * MAX_SCRATCH_FLOATS // work.scratch_floats, 1)

        def run(args: tuple[Any, ...], addresses: list[int]) -> None:
            for start in range(0, batch, size):
                part = tuple(
                    x[start : start + size] if name in _BY_SEQUENCE and x is not None else x
                    for name, x in zip(schema.names, args, strict=True)
                )
                tensors = tuple(x for x in part if isinstance(x, Tensor))
                unsliced(schema, part, Geometry.of(tensors))(part, [x.data_ptr() for x in tensors])

        return run
