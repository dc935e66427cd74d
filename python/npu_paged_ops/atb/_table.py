"""The table of adapters: for each overload of the `atb` namespace, its schema and the functions that serve it."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from npu_paged_ops.ops import _autograd

Function = TypeVar("Function", bound=Callable[..., Any])


class Entry(NamedTuple):
    """An adapter takes tensors of any device. It raises before it writes, NotImplementedError for a mode we lack."""

    overload: str  # "npu_ring_mla", or "npu_ring_mla.out"
    schema: str
    adapter: Callable[..., Any]
    fake: Callable[..., Any]
    vendors: bool  # whether the name is torch_npu's
    written: list[str]  # the arguments that the adapter overwrites


ADAPTERS: list[Entry] = []


def adapter(
    schema: str,
    *,
    fake: Callable[..., Any] | None = None,
    names: Mapping[str, str] | None = None,
    vendors: bool = True,
) -> Callable[[Function], Function]:
    """Enters a function in the table. The dispatcher omits arguments left at their default, so it repeats those.

    `fake` gives what the overload returns; without it, that is nothing or the written arguments. The fake of a vendor's
    overload checks no shape, because it also traces calls that the vendor's own kernel will serve.
    `names` maps our operators' argument names to the schema's, for error messages.
    """
    parsed = torch._C.parse_schema(schema)
    overload = schema.partition("(")[0]
    written = [argument.name for argument in parsed.arguments if argument.is_write and "get_workspace" not in overload]

    def enter(function: Function) -> Function:
        kernel = _kernel(function, parsed, names or {}, written)
        ADAPTERS.append(Entry(overload, schema, kernel, _fake(fake, parsed, written), vendors, written))
        return function

    return enter


def _kernel(
    function: Callable[..., Any], schema: torch.FunctionSchema, names: Mapping[str, str], written: list[str]
) -> Callable[..., Any]:
    """An adapter hands our operators views, which may have lost what autograd knew. So that is seen to here."""
    parameters = [argument.name for argument in schema.arguments]
    places = [(parameters.index(name), name) for name in written]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        _autograd.refuse_derivatives(zip(parameters, args, strict=False))
        if kwargs:
            _autograd.refuse_derivatives(kwargs.items())
        try:
            result = function(*args, **kwargs)
        except (ValueError, TypeError, IndexError) as error:
            error.args = (re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)),)
            raise
        for i, name in places:
            if (x := args[i] if i < len(args) else kwargs.get(name)) is not None:
                _autograd.count_writes((x,))
        return result

    return kernel


def _fake(results: Callable[..., Any] | None, schema: torch.FunctionSchema, written: list[str]) -> Callable[..., Any]:
    parameters = [argument.name for argument in schema.arguments]

    def fake(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False), **kwargs)
        if args[0].device.type != "npu":  # a compiled graph runs with grad mode off, so the kernel cannot tell
            _autograd.refuse_derivatives(given.items())
        if results is not None:
            return results(**given)
        if not schema.returns:
            return None
        return given[written[0]] if len(written) == 1 else tuple(given[name] for name in written)

    return fake
