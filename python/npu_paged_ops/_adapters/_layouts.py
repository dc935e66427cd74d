"""The vendor's shapes as views in ours, and the modes that have no counterpart."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from npu_paged_ops.ops import _checks

_FRACTAL_NZ = 29  # torch_npu's number for the format


def mode(name: str, value: str | None, options: Sequence[str]) -> str:
    """None means the first option."""
    if value is None:
        return options[0]
    _checks.choice(name, value, options)
    return value


def dense(x: Tensor) -> Tensor:
    """For inputs other than caches, which are never copied."""
    return x if x.is_contiguous() or x.stride(-1) == 1 else x.contiguous()


def by_head(name: str, x: Tensor, heads_name: str, heads: int) -> Tensor:
    """[T, H, D] from that or from [T, H * D]. A head count of 0 is taken from the tensor."""
    if x.dim() == 2:
        return split_heads(name, x, heads_name, heads)
    _checks.rank(name, x, "T, H, D")
    if heads != 0:
        _checks.same_size("head count", name, x.shape[1], heads_name, heads)
    return x


def split_heads(name: str, x: Tensor, heads_name: str, heads: int) -> Tensor:
    if heads < 1 or x.shape[-1] % heads != 0:
        raise ValueError(
            f"{heads_name} must be positive and divide the last axis of {name}, {x.shape[-1]}, got {heads}"
        )
    return x.unflatten(-1, (heads, x.shape[-1] // heads))


def cos_and_sin(cos_sin_cache: Tensor) -> tuple[Tensor, ...]:
    _checks.rank("cos_sin_cache", cos_sin_cache, "positions, R")
    if cos_sin_cache.shape[1] < 2 or cos_sin_cache.shape[1] % 2 != 0:
        raise ValueError(f"cos_sin_cache must have as many sines as cosines, got shape {list(cos_sin_cache.shape)}")
    return dense(cos_sin_cache).chunk(2, dim=1)


def first_rows(name: str, x: Tensor, count: int, source: str) -> Tensor:
    """The lengths say how many rows are in use. The rest are padding, neither read nor written."""
    if x.dim() == 0 or x.shape[0] < count:
        raise ValueError(f"{name} must have at least the {count} rows of {source}, got shape {list(x.shape)}")
    return x if x.shape[0] == count else x[:count]


def rows_and_sequences(count: int, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed row's number and its sequence, with no sync. Sequence b + 1 starts at row `bounds[b]`."""
    rows = torch.arange(count, device=bounds.device)
    return rows, torch.searchsorted(bounds.long().contiguous(), rows, right=True)


def refuse_nz(name: str, cache: Tensor, token_shape: tuple[int, ...] = ()) -> None:
    """Only an NPU tensor carries its format. Elsewhere NZ shows in a shape that suits `token_shape`, (Hk, D), as NZ."""
    on_npu = not (cache.is_cuda or cache.is_cpu) and cache.device.type == "npu"  # `device.type` is slow
    nz = on_npu and sys.modules["torch_npu"].get_npu_format(cache) == _FRACTAL_NZ
    if not nz and len(token_shape) == 2 and len(shape := cache.shape) == 4:
        lanes = 32 if cache.dtype == torch.int8 else 16
        nz = shape[3] == lanes and shape[1] * lanes == token_shape[0] * token_shape[1] and shape[2:] != token_shape
    if nz:
        hint = _checks.NO_KV_LAYOUT if cache.shape[1::2] == token_shape else ""
        raise NotImplementedError(f"NZ caches are not supported: {name} must be ND, [N, P, Hk, D]{hint}")


def refuse_int8(name: str, x: Tensor) -> None:
    if x.dtype == torch.int8:
        raise NotImplementedError(f"int8 attention is not supported: {name} must be floating")


def attention_cache(name: str, cache: Tensor, kv_heads: int, head_size: int | None = None) -> Tensor:
    """[N, P, Hk, D] from that or from [N, P, Hk * D]."""
    refuse_int8(name, cache)
    refuse_nz(name, cache, () if head_size is None else (kv_heads, head_size))
    if cache.dim() == 3:
        return split_heads(name, cache, "num_kv_heads", kv_heads)
    _checks.rank(name, cache, "N, P, Hk, D")
    if cache.shape[2] != kv_heads:
        hint = _checks.NO_KV_LAYOUT if cache.shape[1] == kv_heads else ""
        raise ValueError(f"{name} must have the head count of num_kv_heads, {kv_heads}, got {cache.shape[2]}{hint}")
    return cache


def attention_tensors(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, out: Tensor, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    query = by_head("query", dense(query), "num_heads", heads)
    heads = query.shape[1]
    key_cache = attention_cache("key_cache", key_cache, kv_heads or heads, query.shape[2])
    value_cache = attention_cache("value_cache", value_cache, kv_heads or heads)
    return query, key_cache, value_cache, by_head("out", out, "num_heads", heads)


@contextlib.contextmanager
def writing(name: str, out: Tensor, rows: Tensor | None) -> Iterator[Tensor]:
    """Yields a tensor for one of our operators to fill. It reaches only those rows of `out` where `rows` is True."""
    if rows is None and out.stride(-1) == 1:
        yield out
        return
    _checks.writable(name, out)
    result = out.new_empty(out.shape)
    yield result
    if rows is None:
        out.copy_(result)
    else:
        torch.where(rows.view(-1, *[1] * (out.dim() - 1)), result, out, out=out)
