"""One call of an operator, and how its results are judged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.testing import hostile_cache

# The others return nothing, or (out, lse).
_RESULTS = {"paged_cache_load": ("key", "value"), "rope": ("out",), "lightning_indexer": ("out",)}


class Case(NamedTuple):
    operator: Callable[..., Any]
    label: str
    arguments: dict[str, Any]  # by name; tensors are on the CPU
    known: dict[str, Tensor] | None = None  # what it returns and writes; None asks the reference
    exact: bool = False
    any_order: bool = False  # within each row of `out`


def paged(*args: Any, caches: tuple[str, str] = ("key_cache", "value_cache"), **options: Any) -> dict[str, Any]:
    """A `hostile_cache`, as arguments."""
    return dict(zip((*caches, "block_table", "context_lens"), hostile_cache(*args, **options), strict=True))


def mismatches(case: Case, device: str) -> list[str]:
    """Arguments are compared too, so a write to an input or to another slot shows."""
    expected = _run(case, "cpu") if case.known is None else case.arguments | case.known
    found = (_mismatch(name, x, expected[name], case.exact) for name, x in _run(case, device).items())
    return [text for text in found if text]


def _run(case: Case, device: str) -> dict[str, Tensor]:
    """Only plain copies run on the device, so that no kernel but ours can be at fault."""
    tensors = {name: x.to(device, copy=True) for name, x in case.arguments.items() if isinstance(x, Tensor)}
    returned = case.operator(**case.arguments | tensors)
    if returned is not None:
        names = _RESULTS.get(case.operator.__name__, ("out", "lse"))
        tensors = dict(zip(names, returned if isinstance(returned, tuple) else (returned,), strict=True)) | tensors
    results = {name: x.cpu() for name, x in tensors.items()}
    return results | {"out": results["out"].sort().values} if case.any_order else results


def _mismatch(name: str, actual: Tensor, expected: Tensor, exact: bool) -> str | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{name} is {actual.dtype} {list(actual.shape)}, expected {expected.dtype} {list(expected.shape)}"
    relative = absolute = 0.0
    if actual.is_floating_point() and not exact:
        # Each side rounds its result, and a kernel may round its weights, which multiply values of at most 1.
        step = torch.finfo(actual.dtype).eps
        relative, absolute = step, max(step / 2, 1e-4)
    wrong = ~torch.isclose(actual.double(), expected.double(), rtol=relative, atol=absolute, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{name}{list(at)} is {actual[at].item():.6g}, expected {expected[at].item():.6g}; "
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    )
