"""All that vllm-ascend alone needs."""

import os
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._standin import modules


def install() -> None:
    modules.Offered("acl")
    modules.Offered("acl.rt", lambda: {"memcpy": _imported_only("acl.rt.memcpy", "sleep mode")})
    modules.Offered("npugraph_ex")
    allocator = _imported_only("torch.npu.memory.NPUPluggableAllocator", "sleep mode")
    vars(sys.modules["torch_npu.npu.memory"])["NPUPluggableAllocator"] = allocator
    group = _imported_only("ProcessGroupHCCL", "loading weights from a peer")
    group.Options = SimpleNamespace  # vLLM falls back to gloo, which reads no options
    modules.add("torch_npu._C._distributed_c10d", {"ProcessGroupHCCL": group})
    vars(torch.distributed)["is_hccl_available"] = lambda: False
    modules.AfterImport("vllm_ascend.utils", _do_without_its_kernels)
    modules.AfterImport("vllm_ascend.platform", _cache_no_graphs)
    modules.AfterImport("vllm_ascend.worker.block_table", _replace_slot_kernel)
    modules.AfterImport("vllm_ascend.compilation.compiler_interface", _run_graphs_as_traced)
    modules.AfterImport("vllm_ascend.compilation.graph_fusion_pass_manager", _fuse_nothing)


def _imported_only(name: str, use: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{name}, which {use} needs, is missing from npu_paged_ops' stand-in for torch_npu")

    return refuse


def _do_without_its_kernels(utils: Any) -> None:
    """It would find that out by a failed import, which may come while Dynamo is tracing."""
    utils._CUSTOM_OP_ENABLED = False


def _run_graphs_as_traced(compilers: Any) -> None:
    """Its graphs need `torch.compile`, whose backends here are Huawei's compiler and passes for Huawei's kernels."""
    compilers.npugraph_ex_compile = compilers.fusion_pass_compile = lambda graph, *settings: (graph, None)


def _cache_no_graphs(platform: Any) -> None:
    """vLLM saves only what a compiler made, so the next run would load graphs that lack all their pieces."""
    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"


def _fuse_nothing(passes: Any) -> None:
    passes.GraphFusionPassManager.configure = lambda self, config: None


def _replace_slot_kernel(block_table: Any) -> None:
    block_table._compute_slot_mapping_kernel = _SlotKernel()


class _SlotKernel:
    """vllm-ascend has it only in Triton for Ascend, and launches it as `kernel[grid](...)`."""

    def __getitem__(self, grid: Any) -> "_SlotKernel":
        return self

    def __call__(
        self, tokens: int, most_tokens: int, query_starts: Tensor, positions: Tensor, block_table: Tensor, stride: int,
        page: int, slots: Tensor, *, PAD_ID: int, TOTAL_CP_WORLD_SIZE: int, **tiling: int,
    ) -> None:  # fmt: skip
        if TOTAL_CP_WORLD_SIZE != 1:
            raise NotImplementedError("context parallelism is missing from npu_paged_ops' stand-in")
        sequences = torch.repeat_interleave(query_starts.diff())
        positions = positions[: len(sequences)]
        slots[: len(sequences)] = block_table[sequences, positions // page] * page + positions % page
        slots[tokens:most_tokens] = PAD_ID
