"""How much memory a call needs."""

import itertools

import torch


def peak_bytes(device, function):
    """The most that PyTorch holds while `function` runs, beyond what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - held
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes))
