"""The table of adapters: for each overload of the `atb` namespace, its schema and the functions that serve it."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from npu_paged_ops.ops import _arguments

Function = TypeVar("Function", bound=Callable[..., Any])


class Entry(NamedTuple):
    """An adapter takes tensors of any device. It raises before it writes, NotImplementedError for a mode we lack."""

    overload: str  # "npu_ring_mla", or "npu_ring_mla.out"
    schema: str
    adapter: Callable[..., Any]
    fake: Callable[..., Any]
    vendors: bool  # whether the name is torch_npu's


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
    overload refuses nothing, because it also traces calls that the vendor's own kernel will serve.
    `names` maps our operators' argument names to the schema's, for error messages.
    """
    parsed = torch._C.parse_schema(schema)

    def enter(function: Function) -> Function:
        overload = schema.partition("(")[0]
        ADAPTERS.append(Entry(overload, schema, _kernel(function, parsed, names or {}), _fake(fake, parsed), vendors))
        return function

    return enter


def _kernel(function: Callable[..., Any], schema: torch.FunctionSchema, names: Mapping[str, str]) -> Callable[..., Any]:
    parameters = [argument.name for argument in schema.arguments]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():  # a view made below autograd forgets requires_grad, so our functions cannot tell
            for name, x in (*zip(parameters, args, strict=False), *kwargs.items()):
                if isinstance(x, Tensor) and x.requires_grad:
                    _arguments.tensors({name: x}, {})
        try:
            return function(*args, **kwargs)
        except (ValueError, TypeError, IndexError) as error:
            error.args = (re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)),)
            raise

    return kernel


def _fake(results: Callable[..., Any] | None, schema: torch.FunctionSchema) -> Callable[..., Any]:
    parameters = [argument.name for argument in schema.arguments]
    written = [argument.name for argument in schema.arguments if argument.alias_info is not None]

    def fake(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False), **kwargs)
        for name in written:  # offsets, and all sizes but token counts, become constants: `ops._views` says why
            if (x := given.get(name)) is not None:
                for size in x.shape[0 if name.endswith("_cache") else max(x.dim() - 2, 1) :]:
                    operator.index(size)
                operator.index(x.storage_offset())
        if results is not None:
            return results(**given)
        if not schema.returns:
            return None
        return given[written[0]] if len(written) == 1 else tuple(given[name] for name in written)

    return fake
