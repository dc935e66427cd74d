"""Joining two partial attention results: op_plugin/merge.cpp."""

from npu_paged_ops.backends.ascend._plugin import operators
from npu_paged_ops.ops.merge import MergeCall


def merge_attention(call: MergeCall) -> None:
    operators().merge_attention.npu(*call)
