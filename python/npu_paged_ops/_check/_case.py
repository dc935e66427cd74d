"""One call of an operator, and how its results are judged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Case(NamedTuple):
    operator: Callable[..., Any]
    label: str
    arguments: dict[str, Any]  # by name; tensors are on the CPU
    results: tuple[str, ...]  # names for the tensors that the operator returns
    known: dict[str, Tensor] | None = None  # what it returns and writes; None asks the reference
    exact: bool = False


def mismatches(case: Case, device: str) -> list[str]:
    """Arguments are compared too, so a write to an input or to another slot shows."""
    expected = _run(case, "cpu") if case.known is None else case.arguments | case.known
    found = (_mismatch(name, x, expected[name], case.exact) for name, x in _run(case, device).items())
    return [text for text in found if text]


def _run(case: Case, device: str) -> dict[str, Tensor]:
    """Only plain copies run on the device, so that no kernel but ours can be at fault."""
    tensors = {name: x.to(device, copy=True) for name, x in case.arguments.items() if isinstance(x, Tensor)}
    returned = case.operator(**case.arguments | tensors)
    if not isinstance(returned, tuple):
        returned = () if returned is None else (returned,)
    return {name: x.cpu() for name, x in (dict(zip(case.results, returned, strict=True)) | tensors).items()}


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
