"""The orders of axes that `input_layout` names. N counts heads, and H is N and D as one axis."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from npu_paged_ops._adapters import _layouts
from npu_paged_ops.ops import _checks

PADDED = ("BSH", "BSND", "BNSD")


class Layout(NamedTuple):
    query: str  # unpaged keys and values have it too
    out: str

    @classmethod
    def parse(cls, input_layout: str, options: Sequence[str]) -> "Layout":
        _checks.choice("input_layout", input_layout, options)
        query, _, out = input_layout.partition("_")
        return cls(query, out or query)

    @property
    def packed(self) -> bool:
        return "T" in self.query


def as_bsnd(name: str, x: Tensor, order: str, heads_name: str, heads: int) -> Tensor:
    """A view. An order without B is a batch of one."""
    _checks.rank(name, x, ", ".join(order))
    if "H" in order:
        x, order = _layouts.split_heads(name, x, heads_name, heads), order.replace("H", "ND")
    if "B" not in order:
        x, order = x[None], "B" + order.replace("T", "S")
    _checks.same_size("head count", name, x.shape[order.index("N")], heads_name, heads)
    return x.permute([order.index(axis) for axis in "BSND"])


def shape(order: str, batch: int, tokens: int, heads: int, size: int) -> list[int]:
    sizes = {"B": batch, "S": tokens, "T": tokens, "N": heads, "D": size, "H": heads * size}
    return [sizes[axis] for axis in order]
