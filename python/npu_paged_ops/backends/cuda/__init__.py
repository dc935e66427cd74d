"""Private. The Triton backend. Each operator's function returns a `Plan`: its launches for one call signature."""

import importlib.util

if importlib.util.find_spec("triton") is None:
    raise ImportError("npu_paged_ops needs Triton for CUDA tensors: pip install 'triton>=3.6'")
