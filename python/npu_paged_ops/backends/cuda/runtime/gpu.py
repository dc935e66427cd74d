"""What launch settings may know about a GPU."""

import functools
from typing import NamedTuple

import torch
import triton

INTERPRETING: bool = triton.knobs.runtime.interpret  # Triton too reads it once, when a kernel is defined


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    sms: int
    shared_bytes: int  # the most that one program may have

    @property
    def dependent_launch(self) -> bool:
        """Whether a kernel can be launched while the one before it runs, and wait for it on the device."""
        return self.capability >= 90

    @property
    def float8(self) -> bool:
        return self.capability >= 89

    @property
    def tensor_columns(self) -> int:
        """Of an SM's tensor memory, where the sm_100 family keeps the accumulators of products of 64 rows or more."""
        return 512 if 100 <= self.capability < 120 else 0

    def require_float8(self, name: str, cache: torch.Tensor) -> None:
        if cache.dtype == torch.float8_e4m3fn and not self.float8:
            raise NotImplementedError(
                f"{name} is float8_e4m3fn, which takes a GPU of sm_89 or later to convert, got sm_{self.capability}"
            )


@functools.cache
def describe(device: torch.device) -> Gpu:
    if INTERPRETING:  # few SMs, so that small inputs are split as large ones are on a GPU
        return Gpu(capability=89, sms=4, shared_bytes=227 << 10)
    if device.type != "cuda":
        raise ValueError(
            f"use_backend('triton') needs CUDA tensors, or TRITON_INTERPRET=1 set before its first use, got {device}"
        )
    gpu = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    if capability < 80 or torch.version.hip:
        raise NotImplementedError(f"the Triton kernels need an NVIDIA GPU of sm_80 or later, got {gpu.name}")
    return Gpu(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)  # type: ignore[attr-defined]
