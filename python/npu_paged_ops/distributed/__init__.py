"""Attention over a context whose pages are spread across processes."""

from npu_paged_ops.distributed._merge import merge_across_ranks

__all__ = ["merge_across_ranks"]
