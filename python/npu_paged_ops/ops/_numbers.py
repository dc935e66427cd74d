"""Numbers that come as 0-dim tensors. A traced call cannot read one, so its graph gets an operator that does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops.ops import _autograd, _compile
from npu_paged_ops.ops._compile.views import define_twin


def read(name: str, x: Tensor) -> Any:
    if not x.is_cpu and torch.get_device_module(x.device).is_current_stream_capturing():
        raise NotImplementedError(
            f"{name} is a tensor on {x.device}, whose value a graph under capture cannot read: pass a Python number"
        )
    _autograd.refuse_derivatives([(name, x)])
    return x.item()


def traced(operator: Any) -> Callable[..., None]:
    """The operator, for a call that is being traced, whose numbers may be tensors."""
    arguments = operator._schema.arguments
    names = [argument.name.removesuffix("_number") for argument in arguments]
    options = [i for i, x in enumerate(arguments) if not x.type.isSubtypeOf(torch.OptionalType.ofTensor())]

    def run(numbers: list[Tensor], places: list[int], *args: Any) -> None:
        values = {place: read(names[place], x) for place, x in zip(places, numbers, strict=True)}
        operator(*[values.get(i, x) for i, x in enumerate(args)])

    def call(*args: Any) -> None:
        places = [i for i in options if isinstance(args[i], Tensor)]
        if places:  # 1 stands in for each, as every check takes it
            twin([args[i] for i in places], places, *[1 if i in places else x for i, x in enumerate(args)])
        else:
            operator(*args)

    twin = define_twin(
        operator, "_reading", "Tensor[] numbers, int[] places", run, lambda numbers, places, *args: operator(*args),
        torch.Tag.cudagraph_unsafe,
    )  # fmt: skip
    _compile.register(twin)
    return call
