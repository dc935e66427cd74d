"""Keeps writes to views right under `torch.compile`.

PyTorch 2.13 compiles an operator's write to a view as if its storage offset were 0, when that offset is symbolic.
"""

import operator

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("npu_paged_ops", "FRAGMENT")


def pin_caches(*caches: Tensor | None) -> None:
    """Makes the caches' sizes, and with them their offsets, constants of a compiled graph."""
    if torch.compiler.is_compiling():
        for cache in caches:
            if cache is not None:
                for size in cache.shape:
                    operator.index(size)


def stand_in(rows: Tensor) -> Tensor:
    """What to write in place of a caller's [T, heads, D]; `write_back` follows.

    That is `rows` itself, unless its offset in a compiled graph depends on a token count, which must stay symbolic.
    """
    if not torch.compiler.is_compiling():
        return rows
    for size in rows.shape[1:]:
        operator.index(size)
    return torch.ops.npu_paged_ops.stand_in(rows)


def write_back(rows: Tensor | None, written: Tensor) -> Tensor:
    """Returns the caller's tensor, or `written` if there is none."""
    if rows is None or rows is written:
        return written
    torch.ops.npu_paged_ops.write_back(rows, written)
    return rows


def _has_symbolic_offset(rows: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(rows.storage_offset())


def _stand_in(rows: Tensor) -> Tensor:
    """Copies by index, because Inductor would see through a clone and hand the operator the view after all."""
    if not _has_symbolic_offset(rows):
        return rows
    return rows.index_select(0, torch.arange(rows.shape[0], device=rows.device))


def _write_back(rows: Tensor, written: Tensor) -> None:
    if _has_symbolic_offset(rows):
        rows.copy_(written)


# Dynamo cannot trace a storage offset. These operators dissolve one stage later, where it can be read.
_LIBRARY.impl(_LIBRARY.define("stand_in(Tensor(a) rows) -> Tensor(a)"), _stand_in, "CompositeImplicitAutograd")
_LIBRARY.impl(
    _LIBRARY.define("write_back(Tensor(a!) rows, Tensor written) -> ()"), _write_back, "CompositeImplicitAutograd"
)
