"""What vLLM is told that we serve, so that it refuses the rest at start-up, and how its caches are laid out."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.attention.backends import utils

from npu_paged_ops.integrations.vllm import _attention, _mla
from npu_paged_ops.ops import _checks


def for_current_model() -> type:
    config = get_current_vllm_config_or_none()
    model = None if config is None else config.model_config
    return MLABackend if model is not None and model.use_mla else Backend


def _answer(value: bool) -> Any:
    return classmethod(lambda cls, *question: value)


class _Common(AttentionBackend):
    supported_dtypes: ClassVar = list(_checks.DATA_DTYPES)
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_attention.FLOAT8]
    supports_device_cpu_query_lens_mismatch = _answer(False)  # the host's query lengths choose the operator

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Any size works, but vLLM gives a windowed layer the smallest that is listed."""
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _checks.MAX_HEAD_SIZE

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.to_int() >= 80 and not current_platform.is_rocm()

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, block_size: int | None, use_mla: bool,
        has_sink: bool, use_sparse: bool, use_mm_prefix: bool, device_capability: Any,
    ) -> str | None:  # fmt: skip
        if kv_cache_dtype in _attention.FLOAT8 and device_capability.to_int() < 89:
            return "a float8 cache needs compute capability 8.9"
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"a 16-bit kv_cache_dtype must be the model's dtype, {dtype}, got {kv_cache_dtype}"
        return None


class Backend(_Common):
    forward_includes_kv_cache_update = False
    supports_attn_type = supports_non_causal = supports_sink = supports_sliding_window = _answer(True)
    supports_batch_invariance = supports_per_head_quant_scales = _answer(True)

    @staticmethod
    def get_impl_cls() -> type:
        return _attention.Impl

    @staticmethod
    def get_builder_cls() -> type:
        return _attention.Builder

    # Later releases ask for neither of these, and lay out every backend's cache in this way themselves.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """The order in memory, which a KV connector may choose."""
        if utils.get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)


class MLABackend(_Common):
    is_mla = _answer(True)
    supports_kv_connector = _answer(False)  # some tell an MLA cache by the class of vLLM's own metadata

    @staticmethod
    def get_impl_cls() -> type:
        return _mla.Impl

    @staticmethod
    def get_builder_cls() -> type:
        return _mla.Builder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size
