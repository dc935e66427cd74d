import pytest
import torch

from npu_paged_ops.ops._operator import forget_signatures


@pytest.fixture
def expects_hopper(request):
    """By the GPU alone, so that a product which turns its Hopper kernels off fails."""
    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return on_hopper and not request.config.getoption("--portable")


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that the test's calls launch."""
    names = set()
    if torch.cuda.is_available():
        from npu_paged_ops.backends.cuda._plan import Plan

        def run(plan, sized, *args, real=Plan.run):
            names.update(x.name for x, programs in zip(plan.compiled, sized.work.programs, strict=True) if programs)
            real(plan, sized, *args)

        monkeypatch.setattr(Plan, "run", run)
    forget_signatures()
    yield names
    forget_signatures()
