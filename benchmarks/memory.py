"""How much memory a call needs."""

import itertools
from collections.abc import Callable

import torch


def peak_bytes(device: str, function: Callable[[], object]) -> int:
    """The most that PyTorch holds while `function` runs, beyond what it held before."""
    if device == "cuda":  # as requested: the allocator may hand out a larger block that it has cached
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_stats()["requested_bytes.all.current"]
        function()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - held
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes))
