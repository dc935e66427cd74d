"""The operators have no derivative. This keeps autograd, in any of its modes, from silently working without one."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch._C import _SetExcludeDispatchKeyGuard as _Excluding
from torch._C._functorch import TransformType, peek_interpreter_stack
from torch.autograd import forward_ad

from npu_paged_ops.ops._limits import is_cache
from npu_paged_ops.ops._signatures import Runner

count_writes = torch._C._increment_version  # `torch.autograd.graph.increment_version`, at a third of its cost
_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"  # the dispatch key that a call meets for each `torch.func` transform


def refuse_grad(name: str, x: Tensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} requires grad, but these operators are for inference only: "
            "call them under torch.no_grad() or torch.inference_mode()"
        )


def refuse_derivatives(arguments: Iterable[tuple[str, Any]]) -> None:
    """Of the backward mode and of the forward one."""
    forward = forward_ad._current_level >= 0
    for name, x in arguments if forward or torch.is_grad_enabled() else ():
        if isinstance(x, Tensor):
            if x.requires_grad:
                refuse_grad(name, x)
            if forward and _has_tangent(x):
                raise RuntimeError(f"{name} has a tangent, but these operators are for inference only: detach it")


def _has_tangent(x: Tensor) -> bool:
    """Inductor and dispatch modes call a kernel with autograd switched off, and only autograd can tell."""
    with _Excluding(DispatchKey.AutogradFunctionality, False), _Excluding(DispatchKey.ADInplaceOrView, False):
        return not x.is_inference() and forward_ad.unpack_dual(x).tangent is not None


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, *inputs: Any) -> Tensor:
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> None:
        raise RuntimeError("npu_paged_ops's operators are for inference only, and have no backward pass")


def _base(x: Tensor) -> Tensor:
    """Autograd lets nothing write to the views that `split` makes, nor use them after a write."""
    return x if x._base is None or x.requires_grad > x._base.requires_grad else x._base


def watcher(call: Any, names: Sequence[str], written: Iterable[str]) -> Callable[..., None]:
    """Runs calls like this one, each as an in-place change: a backward pass that needs an overwritten tensor raises."""
    places = [names.index(name) for name in written if getattr(call, name) is not None]
    outputs = operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1))
    results = [place for place in places if not is_cache(names[place])]

    def run_and_count(run: Runner, args: tuple[Any, ...], addresses: list[int]) -> None:
        if forward_ad._current_level >= 0:
            refuse_derivatives(zip(names, args, strict=True))
        run(args, addresses)
        count_writes(outputs(args))
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):  # an exported graph skips the refusal
            for place in results:
                _NoBackward.apply(*[_base(x) for x in (args[place], *args) if isinstance(x, Tensor)])

    return run_and_count


def watch_transforms(library: torch.library.Library, overload: Any, written: Sequence[str]) -> None:
    """`torch.func` keeps tangents and versions on wrappers of its own, which it takes off before any kernel runs."""
    names = [argument.name for argument in overload._schema.arguments]
    unwrap = torch.library.get_kernel(overload, _TRANSFORMS)

    def kernel(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        refuse_derivatives(arguments.items())
        if peek_interpreter_stack().key() == TransformType.Grad:
            for name in written:
                if (x := arguments.get(name)) is not None:
                    x[None][:0].zero_()  # a write of PyTorch's own, to no element
        return unwrap.call_boxed(keyset, *args, **kwargs)

    library.impl(overload, kernel, _TRANSFORMS, with_keyset=True)
