"""The matrix product with which vllm-ascend warms ATB up."""

import torch
from torch import Tensor

from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.ops import _checks


@Entry("atb", "_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()", plain=True)
def matmul_add(x: Tensor, weight: Tensor, C: Tensor) -> None:
    """C += x.T @ weight, in float32."""
    _checks.same_device({"x": x, "weight": weight, "C": C})
    _checks.rank("x", x, "K, M")
    _checks.rank("weight", weight, "K, N")
    _checks.same_size("row count", "weight", len(weight), "x", len(x))
    _checks.shape("C", C, (x.shape[1], weight.shape[1]), "x and weight")
    _checks.dtype("C", C, (torch.float32,))
    _checks.writable("C", C)
    C.addmm_(x.T.float(), weight.float())
