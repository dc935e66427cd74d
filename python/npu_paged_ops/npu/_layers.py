"""What else a dense model calls. Each is a few lines of PyTorch in float32, and never replaces the vendor's kernel."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.npu import _options
from npu_paged_ops.ops import _checks

_plain = functools.partial(Entry, "npu", plain=True)


def normalized(name: str, x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """In float32, over the axes that `gamma` has. The second result is 1 / RMS."""
    _checks.same_device({name: x, "gamma": gamma})
    _checks.dtype(name, x, _checks.DATA_DTYPES)
    _checks.dtype("gamma", gamma, _checks.DATA_DTYPES)
    _checks.shape("gamma", gamma, x.shape[-max(gamma.dim(), 1) :], f"the last axes of {name}")
    x = x.float().contiguous()
    reciprocal = torch.rsqrt(x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return x * reciprocal * gamma.float(), reciprocal


@_plain("npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    y, reciprocal = normalized("input", input, gamma, epsilon)
    return y.to(input.dtype), reciprocal


@_plain("npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    _checks.same_device({"x1": x1, "x2": x2})
    _checks.same_dtype("x2", x2, "x1", x1)
    _checks.shape("x2", x2, x1.shape, "x1")
    total = (x1 + x2).contiguous()
    y, reciprocal = normalized("x1", total, gamma, epsilon)
    return y.to(x1.dtype), reciprocal, total


@_plain("npu_swiglu(Tensor input, int dim=-1) -> Tensor")
def swiglu(input: Tensor, dim: int) -> Tensor:
    _checks.dtype("input", input, _checks.DATA_DTYPES)
    if not -input.dim() <= dim < input.dim() or input.shape[dim] % 2 != 0:
        raise ValueError(f"dim must be an axis of even size of input, {list(input.shape)}, got {dim}")
    gate, up = input.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(input.dtype).contiguous()


@_plain(
    "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, Tensor? scale=None, "
    "int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, int? batch_split_factor=1) -> Tensor"
)
def transpose_batchmatmul(
    input: Tensor, weight: Tensor, perm_x1: list[int] | None, perm_x2: list[int] | None, perm_y: list[int] | None,
    batch_split_factor: int | None, **others: Any,
) -> Tensor:  # fmt: skip
    """[M, B, N], from [B, M, K] and [B, K, N] once those are permuted."""
    _options.refuse(**others, batch_split_factor=batch_split_factor not in (None, 1))
    _checks.same_device({"input": input, "weight": weight})
    _checks.same_dtype("weight", weight, "input", input)
    _checks.rank("input", input, "B, M, K")
    _checks.rank("weight", weight, "B, K, N")
    x = _permuted(input, "perm_x1", perm_x1, [0, 1, 2], [1, 0, 2])
    w = _permuted(weight, "perm_x2", perm_x2, [0, 1, 2], [0, 2, 1])
    _checks.shape("weight", w, (x.shape[0], x.shape[2], w.shape[2]), "input, once both are permuted")
    return _permuted(x @ w, "perm_y", perm_y, [1, 0, 2]).contiguous()


def _permuted(x: Tensor, name: str, order: list[int] | None, *options: list[int]) -> Tensor:
    """None means the first option."""
    if order is not None and order not in options:
        raise ValueError(f"{name} must be {' or '.join(map(str, options))}, got {order}")
    return x.permute(order or options[0])


@_plain("npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor")
def top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    """Sets to -inf what is below a row's k-th largest, and then its least likely tokens, up to a mass of 1 - p."""
    _checks.dtype("logits", logits, _checks.DATA_DTYPES)
    _checks.rank("logits", logits, "B, vocabulary")
    for name, x in (("p", p), ("k", k)):
        if x is not None:
            _checks.same_device({"logits": logits, name: x})
            _checks.shape(name, x, logits.shape[:1], "logits")
    rising, tokens = logits.sort(stable=True)
    if k is not None:
        _checks.index("k", k, "B")
        kth = rising.gather(1, (logits.shape[1] - k.long()[:, None]).clamp(0, logits.shape[1] - 1))
        rising = rising.masked_fill(rising < kth, -math.inf)
    if p is not None:
        _checks.dtype("p", p, _checks.DATA_DTYPES)
        tail = rising.float().softmax(1).cumsum(1) <= 1 - p.float()[:, None]
        rising[:, :-1].masked_fill_(tail[:, :-1], -math.inf)
    return logits.new_empty(logits.shape).scatter_(1, tokens, rising)


@_plain("npu_format_cast(Tensor input, int acl_format, *, int? customize_dtype=None, int? input_dtype=None) -> Tensor")
def format_cast(input: Tensor, acl_format: int, **others: Any) -> Tensor:
    """A format changes neither shape nor values, and only an NPU has more than one."""
    _options.refuse(**others)
    return input.clone(memory_format=torch.contiguous_format)
