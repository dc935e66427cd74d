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
        from npu_paged_ops.backends.cuda.runtime.launch import Launcher

        def run(launcher, sized, *args, real=Launcher.run):
            launches = zip(launcher.plan.compiled, sized.work.programs, strict=True)
            names.update(kernel.name for kernel, programs in launches if programs)
            real(launcher, sized, *args)

        monkeypatch.setattr(Launcher, "run", run)
    forget_signatures()
    yield names
    forget_signatures()


@pytest.fixture
def served_by_hopper(launched, expects_hopper):
    yield
    if expects_hopper:
        attention = launched - {"list_work", "join_work"}
        assert attention and attention <= {"prefill", "mla", "mla_few_heads", "mla_float8"}
