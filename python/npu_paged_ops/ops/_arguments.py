"""What a public function does to its arguments before the dispatcher, whose own errors would be obscure."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_paged_ops.ops import _autograd, _numbers

Real = float | Tensor  # the tensor has 0 dimensions
Scale = float | Tensor | None


def by_name(
    operator: Any, defaults: Mapping[str, Any], shorter: Any = None
) -> Callable[[Sequence[Tensor], dict[str, Any]], None]:
    """Calls the operator on its first tensors, and on options that are checked and converted as their types ask.

    An eager call takes the `shorter` overload instead, if that has every option given.
    """
    tidiers = {"Tensor": tensor, "float": real, "int": integer, "bool": flag, "str": text}
    parameters, traced, eager = {}, _numbers.traced(operator), operator.op
    for place, x in enumerate(operator._schema.arguments):
        kind = x.type.getElementType() if isinstance(x.type, torch.OptionalType) else x.type
        parameters[x.name] = place, tidiers[str(kind)]
    unset = {name: defaults.get(name) for name in parameters}
    blank, common = list(unset.values()), [x.name for x in (shorter or operator)._schema.arguments]
    rare, pick, short = unset.keys() - common, itemgetter(*map(list(unset).index, common)), (shorter or operator).op

    def call(first: Sequence[Tensor], options: dict[str, Any]) -> None:
        args, is_rare = blank.copy(), False
        args[: len(first)] = first
        for name, x in options.items():
            if x is not unset[name]:
                place, tidy = parameters[name]
                args[place] = tidy(name, x)
                is_rare |= name in rare
        if torch.compiler.is_compiling():
            traced(*args)
        elif is_rare:
            eager(*args)
        else:
            short(*pick(args))

    return call


def tensor(name: str, x: Any) -> Tensor:
    """Refuses what is not a tensor, and what autograd would expect a gradient for."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.requires_grad:
        _autograd.refuse_grad(name, x)
    return x


def tensors(required: dict[str, Any], optional: dict[str, Any]) -> None:
    for name, x in required.items():
        if not isinstance(x, Tensor) or x.requires_grad:
            tensor(name, x)
    for name, x in optional.items():
        if x is not None:
            tensor(name, x)


def all_fit(*xs: Any) -> bool:
    """A quick way to know that `tensors` would refuse none of these."""
    for x in xs:
        if not isinstance(x, Tensor) or x.requires_grad:
            return False
    return True


def real(name: str, x: Any) -> Real:
    """While a call is traced, a tensor stays one: `_numbers.traced` takes it. So it is with `integer`."""
    if type(x) is float:
        return x
    x = _unwrapped(x)
    if isinstance(x, Tensor):
        return _held(name, x, "a float", not x.is_complex())
    if isinstance(x, bool) or not isinstance(x, (float, int, numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be a float, got {type(x).__name__}")
    if isinstance(x, int) and abs(x) >= 1 << 128:
        raise ValueError(f"{name} must be finite in float32, got an int of {x.bit_length()} bits")
    return float(x)


def integer(name: str, x: Any) -> int | torch.SymInt | Tensor:
    if type(x) is not int:
        x = _unwrapped(x)
        if isinstance(x, Tensor):
            return _held(name, x, "an int", not x.is_complex() and not x.is_floating_point())
        if isinstance(x, torch.SymInt):
            return x
        if isinstance(x, bool) or not isinstance(x, (int, np.integer)):
            raise TypeError(f"{name} must be an int, got {type(x).__name__}")
    return max(min(int(x), 1 << 62), -1 << 62)  # the dispatcher's integers have 64 bits


def flag(name: str, x: Any) -> bool:
    if x is True or x is False:
        return x
    x = _unwrapped(x)
    if not isinstance(x, (bool, np.bool_, torch.SymBool)):
        raise TypeError(f"{name} must be a bool, got {type(x).__name__}")
    return bool(x)


def _unwrapped(x: Any) -> Any:
    """Dynamo shows a NumPy scalar as an array."""
    if not torch.compiler.is_dynamo_compiling() or not isinstance(x, np.ndarray):
        return x
    from npu_paged_ops.ops._compile import numpy_scalars  # which imports Dynamo

    x = numpy_scalars.constant(x)
    return torch.as_tensor(x) if isinstance(x, np.ndarray) else x


def _held(name: str, x: Tensor, kind: str, dtype_fits: bool) -> Any:
    if x.dim() != 0 or x.dtype == torch.bool or not dtype_fits:
        raise TypeError(f"{name} must be {kind}, or a 0-dim tensor that holds one, got {x.dtype} {list(x.shape)}")
    _autograd.refuse_grad(name, x)
    return x if torch.compiler.is_compiling() else _numbers.read(name, x)


def text(name: str, x: Any) -> str:
    if not isinstance(x, str):
        raise TypeError(f"{name} must be a str, got {type(x).__name__}")
    return x


def scale(name: str, x: Any, data: Tensor) -> tuple[Tensor | None, Real | None]:
    """A schema has no union type, so a scale travels as a tensor that kernels read, or as a number."""
    if x is None:
        return None, None
    if not isinstance(x, Tensor) or (x.dim() == 0 and ((x.is_cpu and not data.is_cpu) or not x.is_floating_point())):
        return None, real(name, x)
    return tensor(name, x), None
