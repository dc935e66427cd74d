"""Keeps a compiled write to a view right, wherever the view's base lies.

PyTorch compiles such a write with the view's offset in its storage. That is wrong as soon as the base is another layer
of a pool, and Inductor takes a symbolic offset for 0. So the graph gets a twin of the operator, which is given the
bases and finds each view from where its base then lies.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("npu_paged_ops", "FRAGMENT")


def define_twin(
    operator: Any, suffix: str, leading: str, run: Callable[..., None], fake: Callable[..., None], tag: torch.Tag
) -> Any:
    """An operator that takes the `leading` parameters, and then those of `operator` that they do not name."""
    name = operator.__name__.replace(".", "_").strip("_") + suffix
    parameters = torch._C.parse_schema(f"{name}({leading}) -> ()").arguments
    parameters += [x for x in operator._schema.arguments if all(x.name != other.name for other in parameters)]
    tags = list({tag, *{torch.Tag.cudagraph_unsafe}.intersection(operator.tags)})
    _LIBRARY.define(str(torch.FunctionSchema(name, "", parameters, [], False, False)), tags=tags)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    twin = getattr(torch.ops.npu_paged_ops, name).default
    torch.library.register_fake(twin, fake, lib=_LIBRARY)
    return twin


class OnBases:
    """The twin of an operator that returns nothing. It takes a place and a dtype for each written tensor."""

    def __init__(self, operator: Any, written: Sequence[str]) -> None:
        self._operator, self._written = operator, written
        leading = "Tensor(a!)[] bases" + "".join(f", SymInt[]? {name}, ScalarType? {name}_dtype" for name in written)
        self.twin = define_twin(
            operator, "_on_bases", leading, self._run, lambda *args, **kwargs: None, torch.Tag.needs_exact_strides
        )
        self._names = [argument.name for argument in self.twin._schema.arguments[1:]]

    def choose(self, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The operator to trace, and its arguments by name. The tensors are those of PyTorch's functionalization."""
        from torch._higher_order_ops.auto_functionalize import get_base

        base_of = {name: get_base(arguments[name]) for name in self._written if arguments.get(name) is not None}
        if all(base is None for base in base_of.values()):
            return self._operator, arguments
        bases: dict[int, Tensor] = {}  # each once, or a compiler that copies them would keep the writes to one copy
        places: dict[str, Any] = {name + suffix: None for name in self._written for suffix in ("", "_dtype")}
        for name, base in base_of.items():
            x = arguments[name]
            base = x if base is None else base
            bases[id(base)] = base
            distance = x.storage_offset() * x.itemsize - base.storage_offset() * base.itemsize
            places[name] = [list(bases).index(id(base)), _from_sizes(distance), *x.shape, *x.stride()]
            places[f"{name}_dtype"] = x.dtype
        return self.twin, {**arguments, **places, "bases": list(bases.values())}

    def _run(self, bases: list[Tensor], *args: Any, **kwargs: Any) -> None:
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        for name in self._written:
            place, dtype = arguments[name], arguments.pop(f"{name}_dtype")
            arguments[name] = None if place is None else _view(bases, place, dtype)
        self._operator(**arguments)


def _from_sizes(distance: Any) -> Any:
    """The same number, computed from its symbols. Otherwise a graph would ask the view for its storage offset."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    if isinstance(distance, int):
        return distance
    formula, shapes = distance.node.expr, distance.node.shape_env
    symbols = {symbol: shapes.create_symintnode(symbol, hint=None) for symbol in formula.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, symbols, formula)


def _view(bases: list[Tensor], place: list[int], dtype: torch.dtype) -> Tensor:
    """`place` is the base's index, the view's distance from it in bytes, and the view's sizes and strides."""
    index, distance, *layout = place
    base, rank = bases[index], len(layout) // 2
    offset = (base.storage_offset() * base.itemsize + distance) // dtype.itemsize
    if base.dtype != dtype:
        base = base.as_strided((0,), (1,), 0).view(dtype)
    return base.as_strided(layout[:rank], layout[rank:], offset)
