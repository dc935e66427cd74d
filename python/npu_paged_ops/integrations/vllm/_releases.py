"""The releases of vLLM whose interface the backend follows."""

import warnings

import vllm

OLDEST, NEWEST = (0, 26), (0, 36)


def check() -> None:
    """Not an ImportError, whose message vLLM would drop."""
    release = tuple(vllm.__version_tuple__[:2])
    known = "npu_paged_ops' attention backend is for vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if release < OLDEST:
        raise RuntimeError(f"{known}, got {vllm.__version__}: upgrade vLLM, or choose another --attention-backend")
    if release > NEWEST:
        warnings.warn(f"{known}, got {vllm.__version__}: compare its results with another backend's", stacklevel=3)
