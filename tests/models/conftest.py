import pytest
import torch

from npu_paged_ops.testing import SupportedDevices


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    @SupportedDevices([request.param.upper()])
    def gated():
        return torch.device(request.param)

    return gated()
