"""Tools for testing code that uses a paged cache."""

from npu_paged_ops.testing._devices import SupportedDevices
from npu_paged_ops.testing._paged import hostile_cache

__all__ = ["SupportedDevices", "hostile_cache"]
