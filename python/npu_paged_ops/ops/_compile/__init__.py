"""What an operator that writes does at two stages of `torch.compile`. An eager call runs none of it."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode

from npu_paged_ops.ops._compile.views import OnBases

NAMESPACES: set[str] = set()  # of the registered operators


def register(operator: Any) -> None:
    """For an operator that returns nothing."""
    names = [argument.name for argument in operator._schema.arguments]
    written = [argument.name for argument in operator._schema.arguments if argument.is_write]
    on_bases = OnBases(operator, written)
    NAMESPACES.add(operator.namespace)

    def outputs(arguments: dict[str, Any]) -> list[Tensor]:
        return [arguments[name] for name in written if arguments.get(name) is not None]

    def when_faked(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from npu_paged_ops.ops._compile import inputs  # which imports Dynamo, and that takes seconds

        inputs.note_written(outputs(dict(zip(names, args, strict=False), **kwargs)), on_bases.twin)
        return mode.__torch_dispatch__(func, types, args, kwargs)

    def when_functionalized(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        torch.autograd.graph.increment_version(outputs(arguments))  # the backward pass is traced on these tensors
        chosen, arguments = on_bases.choose(arguments)
        return mode.__torch_dispatch__(chosen, types, (), arguments)

    torch.library.register_torch_dispatch(operator, FakeTensorMode, when_faked)
    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, when_functionalized)
