"""Decode and prefill: op_plugin/attention.cpp."""

from npu_paged_ops.backends.ascend._plugin import operators, refuse_float8
from npu_paged_ops.ops.attention import AttentionCall

_TENSORS = AttentionCall._fields.index("lse") + 1


def paged_attention(call: AttentionCall) -> None:
    refuse_float8(call)
    operators().paged_attention.npu(
        *call[:_TENSORS], call.score_factor, call.value_factor, call.window, call.softcap, call.causal,
        call.batch_invariant,
    )  # fmt: skip
