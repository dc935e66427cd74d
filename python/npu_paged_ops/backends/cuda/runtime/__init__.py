"""Plans, launching, and all that knows a Triton release or the driver."""

import importlib.util

if importlib.util.find_spec("triton") is None:
    raise ImportError("npu_paged_ops needs Triton for CUDA tensors: pip install 'triton>=3.6'")

import triton

if [int(part) for part in triton.__version__.split(".")[:2]] < [3, 6]:
    raise ImportError(
        f"npu_paged_ops needs Triton 3.6 or later for CUDA tensors, as PyTorch 2.10 brings, got {triton.__version__}"
    )
