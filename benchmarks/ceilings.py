"""What this GPU can do at best, measured like the rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from benchmarks.problems import Problem
from benchmarks.timing import device_time


class Ceilings(NamedTuple):
    read_gb_s: float
    copy_gb_s: float  # bytes read plus bytes written
    matmul_tflop_s: float

    def least_time(self, p: Problem) -> float:
        """In microseconds: that of the bytes or of the arithmetic, whichever is longer."""
        bandwidth = self.copy_gb_s if p.bytes_written else self.read_gb_s
        return max((p.bytes_read + p.bytes_written) / bandwidth / 1e3, p.flops / self.matmul_tflop_s / 1e6)


@triton.jit
def _read(x: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), eviction_policy="evict_first")
    tl.store(sums + tl.program_id(0), tl.sum(block))


def measure() -> Ceilings:
    x, block = torch.randn(1 << 28, device="cuda"), 8192
    y = torch.empty_like(x)
    read = device_time(lambda x: _read[(len(x) // block,)](x, y, block, num_warps=8), [x])
    copy = device_time(lambda x: torch.neg(x, out=y), [x])  # a kernel: a graph would give `copy_` to the copy engine
    a = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    matmul = device_time(lambda a: a @ a.T, [a])
    return Ceilings(x.nbytes / read / 1e3, 2 * x.nbytes / copy / 1e3, 2 * len(a) ** 3 / matmul / 1e6)
