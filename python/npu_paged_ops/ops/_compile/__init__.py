"""What an operator that writes does at two stages of `torch.compile`. An eager call runs none of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._pytree import tree_leaves

from npu_paged_ops.ops._compile.views import OnBases

NAMESPACES: set[str] = set()  # of the registered operators


def register(operator: Any) -> None:
    """For an operator that returns nothing."""
    written = [argument.name for argument in operator._schema.arguments if argument.is_write]
    on_bases = OnBases(operator, written)
    NAMESPACES.add(operator.namespace)
    watch_inputs(operator, written, on_bases.twin)

    def when_functionalized(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        arguments = _by_name(operator, args, kwargs)
        torch.autograd.graph.increment_version(_given(arguments, written))  # the backward pass is traced on these
        chosen, arguments = on_bases.choose(arguments)
        return mode.__torch_dispatch__(chosen, types, (), arguments)

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, when_functionalized)


def watch_inputs(operator: Any, written: Sequence[str], twin: Any = None) -> None:
    """Keeps a graph right for any views that it is given to write. With no twin, other operators do the writing."""

    def when_faked(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from npu_paged_ops.ops._compile import inputs  # which imports Dynamo, and that takes seconds

        inputs.note_written(_given(_by_name(operator, args, kwargs), written), twin)
        return mode.__torch_dispatch__(func, types, args, kwargs)

    torch.library.register_torch_dispatch(operator, FakeTensorMode, when_faked)


def _by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False), **kwargs)


def _given(arguments: dict[str, Any], names: Sequence[str]) -> list[Tensor]:
    return tree_leaves([arguments[name] for name in names if arguments.get(name) is not None])
