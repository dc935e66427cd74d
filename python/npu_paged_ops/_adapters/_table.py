"""The table of adapters: for each overload, its schema, the function that serves it, and how torch_npu treats it."""

import collections
import importlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from npu_paged_ops.ops import _autograd

Function = TypeVar("Function", bound=Callable[..., Any])

TABLE: dict[str, list["Entry"]] = collections.defaultdict(list)  # by namespace
# Each namespace is a module of this package, and has its schemas defined by this library of torch_npu's.
NAMESPACES = {"atb": "lib/libop_plugin_atb.so", "npu": "lib/libtorch_npu.so"}


def import_namespaces() -> None:
    for namespace in NAMESPACES:
        importlib.import_module(f"npu_paged_ops.{namespace}")


def no_workspace(**call: Any) -> torch.Tensor:
    """Our operators take no workspace, so an empty one is enough."""
    return next(iter(call.values())).new_empty(0, dtype=torch.uint8)


@dataclass
class Entry:
    """Decorates the function that serves `schema`, and so enters the table.

    That function gets every argument by name, defaults included, and tensors of any device. It raises before it writes,
    NotImplementedError for a mode that we lack. An overload that marks arguments as written returns those, or nothing.
    """

    namespace: str  # in torch.ops
    schema: str
    _: KW_ONLY
    module: str = "torch_npu"  # where torch_npu exports it
    host_lengths: Sequence[str] = ()  # the arguments that hold lengths which callers keep on the host
    names: Mapping[str, str] = field(default_factory=dict)  # our operators' argument names -> the schema's, for errors
    fake: Callable[..., Any] | None = None  # gives the results, unless they are nothing or the written arguments
    vendors: bool = True  # whether the name is torch_npu's
    sizes_workspace: bool = False  # then it writes nothing despite its schema, is its own fake, and is not overridden
    plain: bool = False  # it needs none of our kernels: it is not overridden, and is its own fake unless given one
    unmarked: Sequence[str] = ()  # the arguments that it writes, though its schema does not say so
    traced: Callable[..., Any] | None = None  # shows a compiler those writes, if the function itself cannot be traced

    def __post_init__(self) -> None:
        parsed = torch._C.parse_schema(self.schema)
        self.name, self._suffix = parsed.name, parsed.overload_name
        self.overload = f"{self.name}.{self._suffix}" if self._suffix else self.name
        self.returns = bool(parsed.returns)
        # In the schema's order. Python matches a keyword fastest when it is interned.
        self.parameters = {sys.intern(x.name): x.default_value for x in parsed.arguments}
        self.marked = [] if self.sizes_workspace else [x.name for x in parsed.arguments if x.is_write]
        self.written = [*self.marked, *self.unmarked]
        self._outputs = itemgetter(*self.marked) if self.returns and self.marked else lambda given: None

    def __call__(self, function: Function) -> Function:
        self._function = function
        self.traced = self.traced or function
        if self.fake is None and (self.sizes_workspace or self.plain) and self.returns:
            self.fake = function
        TABLE[self.namespace].append(self)
        return function

    def operator(self) -> Any:
        """None until someone defines it."""
        packet = getattr(getattr(torch.ops, self.namespace), self.name, None)
        return getattr(packet, self._suffix or "default", None)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The dispatcher omits the arguments that are left at their defaults."""
        given = self.parameters.copy()
        given.update(zip(self.parameters, args))  # noqa: B905  (the keyword alone takes 0.2 microseconds)
        return given | kwargs if kwargs else given

    def adapter(self, /, *args: Any, **kwargs: Any) -> Any:
        """The function hands our operators views, which may have lost what autograd knew. So that is seen to here."""
        given = self.bind(args, kwargs)
        _autograd.refuse_derivatives(given.items())
        try:
            result = self._function(**given)
        except (ValueError, TypeError, IndexError) as error:  # our operators' checks know only their own names
            error.args = (re.sub(r"\w+", lambda word: self.names.get(word[0], word[0]), str(error)),)
            raise
        for name in self.written:
            if (x := given[name]) is not None:
                _autograd.count_writes(x if isinstance(x, list) else (x,))
        return self._outputs(given) if self.marked else result

    def fake_kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        """For a vendor's overload it checks no shape, because it also traces calls that the vendor will serve."""
        given = self.bind(args, kwargs)
        if not on_an_npu(args):  # a compiled graph runs with grad mode off, so the kernel cannot tell
            _autograd.refuse_derivatives(given.items())
        result = None if self.fake is None else self.fake(**given)
        return self._outputs(given) if self.marked else result


def on_an_npu(args: Sequence[Any]) -> bool:
    return any(x.device.type == "npu" for x in tree_leaves(args[0]))
