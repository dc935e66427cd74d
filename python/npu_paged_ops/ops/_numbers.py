"""Numbers that come as 0-dim tensors. A traced call cannot read one, so its graph gets an operator that does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops.ops import _autograd, _compile

_LIBRARY = torch.library.Library("npu_paged_ops", "FRAGMENT")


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
    first_option = max(i for i, argument in enumerate(arguments) if "Tensor" in str(argument.type)) + 1
    name = operator.__name__.replace(".", "_") + "_reading"
    parameters = str(operator._schema).partition("(")[2]
    _LIBRARY.define(f"{name}(Tensor[] numbers, int[] places, {parameters}", tags=torch.Tag.cudagraph_unsafe)
    twin = getattr(torch.ops.npu_paged_ops, name).default

    def run(numbers: list[Tensor], places: list[int], *args: Any) -> None:
        values = {place: read(names[place], x) for place, x in zip(places, numbers, strict=True)}
        operator(*[values.get(i, x) for i, x in enumerate(args)])

    def call(*args: Any) -> None:
        places = [i for i in range(first_option, len(args)) if isinstance(args[i], Tensor)]
        if places:  # 1 stands in for each, as every check takes it
            twin([args[i] for i in places], places, *[1 if i in places else x for i, x in enumerate(args)])
        else:
            operator(*args)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(twin, lambda numbers, places, *args: operator(*args), lib=_LIBRARY)
    _compile.register(twin)
    return call
