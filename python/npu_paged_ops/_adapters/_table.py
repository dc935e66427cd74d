"""The table of adapters: for each overload, its schema, the function that serves it, and how torch_npu treats it."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

import torch

from npu_paged_ops.ops import _autograd

Function = TypeVar("Function", bound=Callable[..., Any])

TABLE: dict[str, list["Entry"]] = collections.defaultdict(list)  # by namespace


@dataclass
class Entry:
    """Decorates the function that serves `schema`, and so enters the table.

    That function takes tensors of any device, and repeats the schema's defaults, which the dispatcher omits. It raises
    before it writes, NotImplementedError for a mode that we lack.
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

    def __post_init__(self) -> None:
        parsed = torch._C.parse_schema(self.schema)
        self.name, self._suffix = parsed.name, parsed.overload_name
        self.overload = f"{self.name}.{self._suffix}" if self._suffix else self.name
        self.returns = bool(parsed.returns)
        self.parameters = [argument.name for argument in parsed.arguments]
        self.written = [] if self.sizes_workspace else [x.name for x in parsed.arguments if x.is_write]
        self._places = [(self.parameters.index(name), name) for name in self.written]

    def __call__(self, function: Function) -> Function:
        self._function = function
        TABLE[self.namespace].append(self)
        return function

    def operator(self) -> Any:
        """None until someone defines it."""
        packet = getattr(getattr(torch.ops, self.namespace), self.name, None)
        return getattr(packet, self._suffix or "default", None)

    def adapter(self, /, *args: Any, **kwargs: Any) -> Any:
        """The function hands our operators views, which may have lost what autograd knew. So that is seen to here."""
        _autograd.refuse_derivatives(zip(self.parameters, args, strict=False))
        if kwargs:
            _autograd.refuse_derivatives(kwargs.items())
        try:
            result = self._function(*args, **kwargs)
        except (ValueError, TypeError, IndexError) as error:  # our operators' checks know only their own names
            error.args = (re.sub(r"\w+", lambda word: self.names.get(word[0], word[0]), str(error)),)
            raise
        for i, name in self._places:
            if (x := args[i] if i < len(args) else kwargs.get(name)) is not None:
                _autograd.count_writes((x,))
        return result

    def fake_kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        """For a vendor's overload it checks no shape, because it also traces calls that the vendor will serve."""
        given = dict(zip(self.parameters, args, strict=False), **kwargs)
        if args[0].device.type != "npu":  # a compiled graph runs with grad mode off, so the kernel cannot tell
            _autograd.refuse_derivatives(given.items())
        if self.sizes_workspace:
            return self._function(*args, **kwargs)
        if self.fake is not None:
            return self.fake(**given)
        if not self.returns:
            return None
        return given[self.written[0]] if len(self.written) == 1 else tuple(given[name] for name in self.written)
