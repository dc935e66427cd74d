"""A vLLM platform on which its ordinary wheel runs on a CPU, and chooses attention backends as it does on an H100.

That wheel has no CPU kernels, so those that greedy decoding needs outside attention are written here.
"""

import itertools
from types import SimpleNamespace

import torch


def environment(folder):
    """vLLM finds platforms only through entry points, so this writes one. The folder must be on the path."""
    record = folder / "cpu_platform-0.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-platform\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ncpu_platform = {__name__}:plugin\n")
    return {
        "VLLM_PLUGINS": "cpu_platform,npu_paged_ops",  # and not vllm-ascend's
        "VLLM_CACHE_ROOT": str(folder / "cache"), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_USE_V2_MODEL_RUNNER": "0",
    }  # fmt: skip


def plugin():
    return f"{__name__}.Platform"


def _slots(self, num_reqs, query_start_loc, positions):
    sequences = torch.repeat_interleave(query_start_loc.diff().long())
    positions, run = positions[: len(sequences)], self.cp_kv_cache_interleave_size
    turns = positions // run
    rows = turns // self.dcp_world_size * run + positions % run
    slots = self.block_table.gpu[sequences, rows // self.block_size] * self.block_size + rows % self.block_size
    self.slot_mapping.gpu.fill_(-1)[: len(slots)] = slots.where(turns % self.dcp_world_size == self.dcp_rank, -1)


def _accept_drafts(out, ends, drafts, targets, bonus, is_greedy, longest):
    for b, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        accepted = int((drafts[start:end] == targets[start:end]).cumprod(0).sum())
        out[b, : accepted + 1] = torch.cat([targets[start:end], bonus[b].view(1)])[: accepted + 1]


def _weigh_by_lse(out, lses, rank, context, is_lse_base_on_e):
    return out * lses.softmax(0)[rank, ..., None], lses.logsumexp(0)


class UnusedPrefill(SimpleNamespace):
    """vLLM's MLA layer always builds FlashAttention's prefill, which we never call."""


def _replace_triton_kernels():
    from vllm.v1.attention.backends.mla.prefill import registry
    from vllm.v1.attention.ops import common
    from vllm.v1.worker.block_table import BlockTable
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    GPUModelRunner._dummy_sampler_run = lambda self, hidden_states: None  # it samples at random, to measure memory
    BlockTable.compute_slot_mapping = _slots
    common.correct_attn_out = _weigh_by_lse
    registry.register_mla_prefill_backend(registry.MLAPrefillBackendEnum.FLASH_ATTN, f"{__name__}.UnusedPrefill")


def __getattr__(name):
    """vLLM imports this module while its own platforms are half loaded."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import DeviceCapability

    class Platform(CpuPlatform):
        @classmethod
        def import_kernels(cls):
            torch.ops._C.init_cpu_memory_env = lambda nodes: None
            torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
            torch.ops._C.rejection_greedy_sample_kernel_impl = _accept_drafts
            for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast"):
                setattr(torch.ops._C, name, None)  # layers look these up, and never call them

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            _replace_triton_kernels()  # any earlier, the imports are circular
            backend, layer = selected_backend.get_class(), attn_selector_config._asdict()
            if reasons := backend.validate_configuration(device_capability=DeviceCapability(9, 0), **layer):
                raise ValueError(f"{selected_backend} is refused: {reasons}")
            return ".".join(backend.full_cls_name())

        @classmethod
        def check_and_update_config(cls, vllm_config):
            scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
            asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
            vllm_config.compilation_config.custom_ops = ["none"]  # PyTorch's own norms, activations and RoPE
            super().check_and_update_config(vllm_config)  # which turns these off for MLA
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = asked

    globals()["Platform"] = Platform
    return Platform
