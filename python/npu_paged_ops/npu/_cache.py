"""Cache store and load, and MLA's store, which normalizes and rotates first."""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters import _cache, _layouts, _lengths
from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.npu import _layers, _options, _rope
from npu_paged_ops.ops import _checks, _overlap
from npu_paged_ops.ops.cache import paged_cache_store

_SCATTER = (
    "Tensor key, Tensor value, Tensor{} key_cache, Tensor{} value_cache, Tensor slot_mapping, *, "
    'Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, str? cache_mode="PA_NZ"'
)
_GATHER = (
    "Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, Tensor{} key, Tensor{} value, *, "
    "Tensor? seq_offset=None, bool is_seq_lens_cumsum=False"
)
_scatter = functools.partial(Entry, "npu", names={"slot_indices": "slot_mapping"})
_gather = functools.partial(
    Entry, "npu", names={"block_table": "block_tables", "context_lens": "seq_lens", "seq_starts": "seq_offset"}
)


@_scatter(f"npu_scatter_pa_kv_cache({_SCATTER.format('(a!)', '(b!)')}) -> ()")
def scatter(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, cache_mode: str | None,
    **others: Any,
) -> None:  # fmt: skip
    _options.refuse(**others)
    if _layouts.mode("cache_mode", cache_mode, ("Norm", "PA_NZ")) == "Norm":
        _cache.store(key, key_cache, slot_mapping, value, value_cache)
        return
    _checks.same_device({"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache})
    parts = {"key": _nz("key", key, key_cache), "value": _nz("value", value, value_cache)}
    _checks.same_size("token count", "value", len(value), "key", len(key))
    _checks.same_dtype("value", value, "key", key)
    if parts["value"][1].shape[:2] != parts["key"][1].shape[:2]:
        raise ValueError(f"value_cache must have the blocks of key_cache, got shape {list(value_cache.shape)}")
    _store_each(parts, _lengths.on_device("slot_mapping", slot_mapping, key_cache.device))


def _store_each(parts: dict[str, tuple[Tensor, Tensor]], slots: Tensor) -> None:
    """NZ caches may differ in their number of runs, so each takes a call. Both are judged before either is written."""
    tensors = {"slot_mapping": slots}
    for name, (rows, cache) in parts.items():
        tensors |= {name: rows, f"{name}_cache": cache}
    for name in ("key_cache", "value_cache"):
        _checks.cache(name, tensors[name], "NHD")
        _checks.writable(name, tensors[name])
        for other, x in tensors.items():
            if other != name and not torch.compiler.is_compiling():  # a traced tensor has no address
                _overlap.refuse(name, tensors[name], other, x)
    for rows, cache in parts.values():
        paged_cache_store(rows, None, cache, None, slots)


def _nz(name: str, x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """NZ cuts a token into runs of 32 bytes, and lays a block out run by run. So each run is stored as a head."""
    _layouts.refuse_nz(f"{name}_cache", cache)
    _checks.rank(name, x, "T, Hk, D")
    _checks.same_dtype(f"{name}_cache", cache, name, x)
    run, channels = 32 // x.itemsize, x.shape[1] * x.shape[2]
    fits = cache.dim() in (4, 5) and cache.shape[-1] == run and cache.shape[1:-2].numel() * run == channels
    if not fits or not cache[:1].is_contiguous():
        raise ValueError(
            f"{name}_cache must have dense blocks of shape [{channels // run}, P, {run}] with cache_mode 'PA_NZ', the "
            f"default, got {list(cache.shape)}. An [N, P, Hk, D] cache needs cache_mode='Norm'"
        )
    return _layouts.dense(x.reshape(len(x), channels // run, run)), cache.flatten(1, -3).transpose(1, 2)


@_gather(f"npu_gather_pa_kv_cache({_GATHER.format('(a!)', '(b!)')}) -> ()")
def gather(
    key_cache: Tensor, value_cache: Tensor, block_tables: Tensor, seq_lens: Tensor, seq_offset: Tensor | None,
    is_seq_lens_cumsum: bool, **outputs: Tensor,
) -> None:  # fmt: skip
    """`seq_offset` is rounded down to a block."""
    _cache.load(
        key_cache, value_cache, seq_lens, seq_offset, block_table=block_tables, cumsum=is_seq_lens_cumsum, **outputs
    )


def _enter_functional(entry: Any, name: str, arguments: str, function: Any, written: tuple[str, str]) -> None:
    """The twin that writes to copies, and returns them."""

    def copies(**call: Any) -> tuple[Tensor, ...]:
        return tuple(call[x].clone(memory_format=torch.contiguous_format) for x in written)

    @entry(f"{name}_functional({arguments.format('', '')}) -> (Tensor, Tensor)", fake=copies)
    def functional(**call: Any) -> tuple[Tensor, ...]:
        for x in written:
            _layouts.refuse_nz(x, call[x])
        results = copies(**call)
        function(**call | dict(zip(written, results, strict=True)))
        return results


_enter_functional(_scatter, "npu_scatter_pa_kv_cache", _SCATTER, scatter, ("key_cache", "value_cache"))
_enter_functional(_gather, "npu_gather_pa_kv_cache", _GATHER, gather, ("key", "value"))


def _mla_results(kv: Tensor, k_cache: Tensor, ckv_cache: Tensor, **_: Any) -> tuple[Tensor, ...]:
    return k_cache, ckv_cache, *(kv.new_empty((*kv.shape[:3], x.shape[-1])) for x in (k_cache, ckv_cache))


@Entry(
    "npu",
    "npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, Tensor k_cache, "
    "Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, Tensor? k_rope_offset=None, "
    'Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, str cache_mode="Norm", bool is_output_kv=False) '
    "-> (Tensor, Tensor, Tensor, Tensor)",
    names={"slot_mapping": "index", "key": "kv", "value": "kv", "key_cache": "k_cache", "value_cache": "ckv_cache"},
    plain=True,
    unmarked=["k_cache", "ckv_cache"],
    fake=_mla_results,
)
def mla_store(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, index: Tensor, k_cache: Tensor, ckv_cache: Tensor,
    epsilon: float, cache_mode: str, is_output_kv: bool, **others: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`kv` is the latent, then the rope part. Results 2 and 3 hold what was stored, with `is_output_kv` or without."""
    _options.refuse(**others)
    if cache_mode == "Norm":
        raise NotImplementedError("unpaged caches are not supported: cache_mode must be a paged one, such as 'PA'")
    _checks.choice("cache_mode", cache_mode, ("PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"))
    _checks.same_device({"kv": kv, "k_cache": k_cache, "ckv_cache": ckv_cache})
    for name, cache in (("k_cache", k_cache), ("ckv_cache", ckv_cache)):
        _checks.same_dtype(name, cache, "kv", kv)
        _checks.rank(name, cache, "N, P, 1, D")
        _checks.shape(name, cache, (*k_cache.shape[:2], 1, cache.shape[3]), "one KV head and the blocks of k_cache")
    sizes = [ckv_cache.shape[3], k_cache.shape[3]]
    _checks.rank("kv", kv, "B, 1, S, D")
    _checks.shape("kv", kv, (kv.shape[0], 1, kv.shape[2], sum(sizes)), "ckv_cache and k_cache")

    latent, rope = kv.split(sizes, -1)
    latent = _layers.normalized("the latent in kv", latent, gamma, epsilon)[0].to(kv.dtype)
    rope = (
        _rope.turned("the rope part of kv", _rope.evens_first(rope), {"cos": cos, "sin": sin}).to(kv.dtype).contiguous()
    )
    slots = _slots_of_blocks(index, kv, k_cache.shape[1]) if "BLK" in cache_mode else index
    rows = [x.view(-1, 1, x.shape[3]) for x in (rope, latent)]
    if "NZ" in cache_mode:
        caches = _as_nz("k_cache", k_cache), _as_nz("ckv_cache", ckv_cache)
        key, value = ((x.view(-1, *cache.shape[2:]), cache) for x, cache in zip(rows, caches, strict=True))
        _store_each({"key": key, "value": value}, slots)
    else:
        paged_cache_store(rows[0], rows[1], k_cache, ckv_cache, slots)
    return k_cache, ckv_cache, rope, latent


def _as_nz(name: str, cache: Tensor) -> Tensor:
    """[N, P, runs, 32 bytes], of a cache that has the shape of ND and the memory of NZ."""
    (blocks, page, _, size), run = cache.shape, 32 // cache.itemsize
    if size % run != 0 or not cache[:1].is_contiguous():
        raise ValueError(f"{name} must have dense blocks and a multiple of {run} channels for NZ, got {size}")
    return cache.view(blocks, size // run, page, run).transpose(1, 2)


def _slots_of_blocks(index: Tensor, kv: Tensor, page: int) -> Tensor:
    """`index` has a slot for each `page` tokens of a sequence, which fill that slot's block from its first row."""
    batch, tokens = kv.shape[0], kv.shape[2]
    _checks.index("index", index, "B * pages")
    _checks.shape("index", index, [batch * -(-tokens // page)], "the blocks that kv fills")
    first = index.long().view(batch, -(-tokens // page), 1) // page * page
    return (first + torch.arange(page, device=index.device)).flatten(1)[:, :tokens].flatten()
