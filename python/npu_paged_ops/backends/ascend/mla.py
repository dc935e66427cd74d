"""MLA: op_plugin/attention.cpp."""

from npu_paged_ops.backends.ascend._plugin import operators
from npu_paged_ops.ops.mla import MlaCall


def mla_decode(call: MlaCall) -> None:
    operators().mla_decode.npu(*call)
