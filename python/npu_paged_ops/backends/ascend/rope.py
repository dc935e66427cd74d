"""RoPE, alone or fused with the store: op_plugin/rope.cpp."""

from npu_paged_ops.backends.ascend._plugin import operators, refuse_float8
from npu_paged_ops.ops.rope import RopeAndStoreCall, RopeCall


def rope(call: RopeCall) -> None:
    operators().rope.npu(call.x, call.positions, call.cos, call.sin, call.out, call.style == "gptj")


def rope_and_store(call: RopeAndStoreCall) -> None:
    refuse_float8(call)
    operators().rope_and_store.npu(*call[:-2], call.style == "gptj")  # all before style and kv_layout
