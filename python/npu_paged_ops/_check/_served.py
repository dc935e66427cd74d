"""Random cases in the shapes that a server has, so that they reach a device's fast kernels. A GPU compiles for each."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import npu_paged_ops as ops
from npu_paged_ops._check._case import Case, paged

_HEADS, _KV_HEADS, _D = 8, 2, 128
_BF16, _F16, _F8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def served_cases() -> list[Case]:
    with _seeded():
        return [*_cache_and_rope(), *_attention(), *_unpaged_and_masked(), _mla(64), _merge()]


def ascend_cases() -> list[Case]:
    """These take instructions or paths on an NPU that the others do not."""
    with _seeded():
        prefill = _call(torch.float32, [333, 600], [70, 1])
        return [Case(ops.paged_prefill, "float32, contexts of up to 600", prefill), _mla(128), _sparse_mla()]


def cuda_cases(float8: bool) -> list[Case]:
    """Sparse attention and, where the GPU converts float8, the MLA caches of that dtype."""
    with _seeded():
        return [_sparse_mla(), _indexer(_F8), *_float8_mla()] if float8 else [_sparse_mla(), _indexer(_BF16)]


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _unpaged_and_masked() -> list[Case]:
    key, value = _uniform(_BF16, 2, 330, _KV_HEADS, _D)
    query, bounds = _uniform(_BF16, 330, _HEADS, _D, limit=8), torch.tensor([0, 300, 330])
    unpaged = {"query": query, "key": key, "value": value, "cu_seqlens_q": bounds, "return_lse": True}
    masked = _call(_BF16, [700, 45], [30, 7]) | {"tree_mask": torch.rand(37, 30) < 0.5}
    masked["key_ranges"] = torch.stack([torch.randint(40, (37,)), torch.randint(600, 800, (37,))], 1)
    turn = _turn(3, 330)
    return [
        Case(ops.varlen_attention, "bfloat16, sequences of up to 300", unpaged),
        Case(ops.paged_prefill, "bfloat16, with key ranges and a tree mask", masked),
        Case(ops.rope, "bfloat16, three axes", {"x": query, **turn, "axes": torch.arange(_D // 2) % 3}),
    ]


def _uniform(dtype: torch.dtype, *shape: int, limit: float = 1) -> Tensor:
    return torch.empty(shape).uniform_(-limit, limit).to(dtype)


def _paged(dtype: torch.dtype, lengths: list[int]) -> dict[str, Any]:
    return paged(*_uniform(dtype, 2, sum(lengths), _KV_HEADS, _D), lengths)


def _turn(*shape: int) -> dict[str, Tensor]:
    angles = _uniform(torch.float32, 100, _D // 2, limit=torch.pi)
    return {"positions": torch.randint(len(angles), shape), "cos": angles.cos(), "sin": angles.sin()}


def _cache_and_rope() -> list[Case]:
    tokens, blocks, page = 70, 9, 16
    key, value = _uniform(_BF16, 2, tokens, _KV_HEADS, _D)
    key_cache, value_cache = _uniform(_BF16, 2, blocks, page, _KV_HEADS, _D)
    slots = torch.randperm(blocks * page)[:tokens]
    slots[5] = -1
    store = {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache, "slot_mapping": slots}
    turn = _turn(tokens)
    query = _uniform(_BF16, tokens, _HEADS, _D)
    return [
        Case(ops.paged_cache_load, "bfloat16, 3 sequences", _paged(_BF16, [300, 0, 17]), exact=True),
        Case(ops.paged_cache_store, "bfloat16, 70 tokens", store, exact=True),
        Case(ops.rope, "float16, gptj", {"x": query.half(), **turn, "style": "gptj"}),
        Case(ops.rope_and_store, "bfloat16, neox", {"query": query, **store, **turn}),
    ]


def _call(dtype: torch.dtype, lengths: list[int], query_lens: list[int] | None = None) -> dict[str, Any]:
    # Large queries let a few keys dominate. An even mean of thousands of values would be within the tolerance of 0.
    query = _uniform(dtype, sum(query_lens) if query_lens else len(lengths), _HEADS, _D, limit=8)
    offsets = {"cu_seqlens_q": torch.tensor([0, *itertools.accumulate(query_lens)]).int()} if query_lens else {}
    return {"query": query, **_paged(dtype, lengths), **offsets, "return_lse": True}


def _attention() -> list[Case]:
    options = {"window": 50, "softcap": 20.0, "sinks": _uniform(torch.float32, _HEADS, limit=4)}
    options["alibi_slopes"] = torch.rand(_HEADS) / 8
    decode, prefill = _call(_BF16, [5000, 0, 1, 333]), _call(_BF16, [200, 3000, 0, 45], [200, 1, 0, 7])
    windowed = _call(_F16, [130, 77], [70, 3]) | options
    return [
        Case(ops.paged_decode, "bfloat16, contexts of up to 5000", decode),
        Case(ops.paged_prefill, "bfloat16, a prompt among decodes of up to 3000", prefill),
        Case(ops.paged_prefill, "float16, with a window, a soft cap, sinks and ALiBi", windowed),
    ]


def _mla(heads: int) -> Case:
    lengths = [1500, 0, 37]
    latent, rope = (_uniform(_BF16, sum(lengths), 1, d) for d in (512, 64))
    call = paged(latent, rope, lengths, page_size=64, caches=("latent_cache", "rope_cache"))
    call |= {name: _uniform(_BF16, len(lengths), heads, d, limit=8) for name, d in (("q_nope", 512), ("q_rope", 64))}
    call |= {"scale": 576**-0.5, "return_lse": True}
    return Case(ops.mla_decode, f"bfloat16, {heads} heads of 512 + 64, contexts of up to 1500", call)


def _sparse_mla() -> Case:
    call = _mla(64).arguments
    indices = (torch.rand(3, 300) * 1.25 - 0.125) * call["context_lens"][:, None]  # a fifth lie outside the context
    call |= {"indices": indices.floor().int(), "sinks": _uniform(torch.float32, 64, limit=4)}
    return Case(ops.sparse_mla, "bfloat16, 64 heads of 512 + 64, lists of 300, sinks", call)


def _indexer(dtype: torch.dtype) -> Case:
    """Small integers make every logit exact, so that rounding changes no pick."""
    lengths = [9000, 0, 37]
    keys = torch.randint(-2, 3, (sum(lengths), 1, _D)).to(dtype)
    call = paged(keys, keys, lengths, page_size=64)
    call |= {"cu_seqlens_q": torch.tensor([0, 5, 5, 7]), "top_k": 2048}
    call |= {"query": torch.randint(-2, 3, (7, 64, _D)).to(dtype), "weights": torch.randint(-4, 5, (7, 64)).float()}
    del call["value_cache"]
    if dtype == _F8:
        call["scale_cache"] = _scales(call["key_cache"], 1)
    label = f"{str(dtype).removeprefix('torch.')}, the top 2048 of up to 9000"
    return Case(ops.lightning_indexer, label, call, any_order=True)


def _scales(cache: Tensor, groups: int) -> Tensor:
    return torch.randint(-2, 1, (*cache.shape[:3], groups)).exp2()


def _float8_mla() -> list[Case]:
    call = _mla(16).arguments
    latent, rope = call["latent_cache"].to(_F8), call["rope_cache"].to(_F8)
    by_group = {"latent_cache": latent, "scale_cache": _scales(latent, 4)}
    store = {"key": _uniform(_BF16, 70, 1, 512) * torch.rand(70, 1, 1).to(_BF16), "key_cache": latent}
    store |= {"value": _uniform(_BF16, 70, 1, 64), "value_cache": call["rope_cache"]}
    store |= {"scale_cache": by_group["scale_cache"], "slot_mapping": torch.randperm(len(latent) * 64)[:70]}
    plain = {"latent_cache": latent, "rope_cache": rope, "k_scale": 0.7}
    return [
        Case(ops.paged_cache_store, "float8, with 4 scales a token", store, exact=True),
        Case(ops.mla_decode, "float8, with 4 scales a token", call | by_group),
        Case(ops.mla_decode, "float8, with one scale", call | plain),
    ]


def _merge() -> Case:
    out_a, out_b = _uniform(_BF16, 2, 33, _HEADS, _D)
    lse_a, lse_b = _uniform(torch.float32, 2, 33, _HEADS, limit=3)
    lse_a[:2] = lse_b[1:3] = -torch.inf
    call = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    return Case(ops.merge_attention, "bfloat16, with empty parts", call)
