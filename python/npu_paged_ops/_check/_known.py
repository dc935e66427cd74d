"""Small float32 cases whose results follow from the definitions, for the reference itself."""

from math import inf, log, nan
from typing import Any

import torch
from torch import Tensor

import npu_paged_ops as ops
from npu_paged_ops._check._case import Case, paged


def known_cases() -> list[Case]:
    return [*_cache(), *_attention(), _indexer(), *_rope()]


def _rows(*values: float) -> Tensor:
    """[T, 1, 8], with one value in all of a row."""
    return torch.tensor(values, dtype=torch.float32)[:, None, None].repeat(1, 1, 8)


def _ramp(length: int, *others: int, first: int = 0) -> dict[str, Any]:
    """Token t has ln(t + 1) / 8 in its key and t in its value, so a query of ones weighs it t + 1 at a scale of 1."""
    key, value = _rows(*(log(t + 1) / 8 for t in range(length))), _rows(*range(length))
    return paged(key, value, [length, *others], first_tokens=[first, *others])


def _cache() -> list[Case]:
    ramp = _rows(*range(32)).view(2, 16, 1, 8)
    load = {"key_cache": ramp, "value_cache": -ramp, "block_table": torch.tensor([[1, 0]])}
    load |= {"context_lens": torch.tensor([14]), "seq_starts": torch.tensor([5])}
    loaded = _rows(*range(21, 32), 0, 1, 2)
    sevens = _rows(7, 7, 7, 7).view(2, 2, 1, 8)
    store = {"key": _rows(1, 2), "value": _rows(3, 4), "key_cache": sevens, "value_cache": sevens}
    store |= {"slot_mapping": torch.tensor([2, -1])}
    stored = {"key_cache": _rows(7, 7, 1, 7).view_as(sevens), "value_cache": _rows(7, 7, 3, 7).view_as(sevens)}
    return [
        Case(ops.paged_cache_load, "from an unaligned start", load, {"key": loaded, "value": -loaded}, True),
        Case(ops.paged_cache_store, "a slot of -1 is skipped", store, stored, True),
    ]


def _attention() -> list[Case]:
    def case(operator: Any, label: str, out: list[float], lse: list[float], **arguments: Any) -> Case:
        return Case(operator, label, arguments, {"out": _rows(*out), "lse": torch.tensor(lse)[:, None]})

    options: dict[str, Any] = {"scale": 1.0, "return_lse": True}
    rope_cache, latent_cache, table, lengths = _ramp(3).values()
    return [
        case(  # weights 1, 2, 3
            ops.paged_decode, "NaN in a page's tail, and an empty sequence", [8 / 6, 0], [log(6), -inf],
            query=_rows(1, 1), **_ramp(3, 0), **options,
        ),
        case(
            ops.paged_decode, "freed pages left of a window", [37.5], [log(4)],
            query=_rows(0), **_ramp(40, first=36), window=4, **options,
        ),
        case(  # the sink weighs as much as all the keys
            ops.paged_decode, "a sink", [31.5 / 2], [log(128)],
            query=_rows(0), **_ramp(64), sinks=torch.tensor([log(64)]), **options,
        ),
        case(
            ops.paged_prefill, "the causal mask is aligned bottom-right", [1.5, 2], [log(4), log(5)],
            query=_rows(0, 0), **_ramp(5), cu_seqlens_q=torch.tensor([0, 2]), **options,
        ),
        case(  # the keys 2, 3 and 4, then 3 and 4, then 6
            ops.varlen_attention, "two sequences, with key ranges", [3, 3.5, 6], [log(3), log(2), 0],
            query=_rows(0, 0, 0), key=_rows(*range(7)), value=_rows(*range(7)), cu_seqlens_q=torch.tensor([0, 2, 3]),
            cu_seqlens_k=torch.tensor([0, 5, 7]), key_ranges=torch.tensor([[2, 9], [3, 5], [1, 2]]), causal=False,
            **options,
        ),
        case(  # weights 2^t (t + 1): 1, 4, 12
            ops.mla_decode, "both parts of the score", [28 / 17], [log(17)],
            q_nope=_rows(log(2) / 8), q_rope=_rows(1), latent_cache=latent_cache, rope_cache=rope_cache,
            block_table=table, context_lens=lengths, **options,
        ),
        case(  # the same weights: 12, 1 and 12
            ops.sparse_mla, "a repeated entry, and two that are skipped", [48 / 25], [log(25)],
            q_nope=_rows(log(2) / 8), q_rope=_rows(1), latent_cache=latent_cache, rope_cache=rope_cache,
            block_table=table, context_lens=lengths, indices=torch.tensor([[2, -1, 0, 3, 2]]), **options,
        ),
        case(
            ops.merge_attention, "weights of 1 and 3, and two empty parts", [4, 0], [log(4), -inf],
            out_a=_rows(1, nan), lse_a=torch.tensor([[0], [-inf]]),
            out_b=_rows(5, nan), lse_b=torch.tensor([[log(3)], [-inf]]),
        ),
    ]  # fmt: skip


def _indexer() -> Case:
    """The logit of key k is 8 k where it is positive, and -24 k elsewhere: 16, 24, 16 and 40."""
    keys = _rows(2, -1, 2, 5)
    call = paged(keys, keys, [4]) | {"query": torch.tensor([[1.0], [-1]]).repeat(4, 1, 8), "top_k": 2}
    call |= {"weights": torch.tensor([[1.0, 3]] * 4), "cu_seqlens_q": torch.tensor([0, 4])}
    del call["value_cache"]
    picked = torch.tensor([[0, -1], [1, 0], [1, 0], [3, 1]], dtype=torch.int32)
    return Case(ops.lightning_indexer, "a tie, and a query that sees too few keys", call, {"out": picked})


def _rope() -> list[Case]:
    x = torch.arange(1.0, 9).view(1, 1, 8)
    cos = torch.tensor([[1.0, 1], [0, 0]])  # position 1 is a quarter turn
    turn = {"positions": torch.tensor([1]), "cos": cos, "sin": 1 - cos}
    neox, gptj = torch.tensor([[-3.0, -4, 1, 2, 5, 6, 7, 8], [-2, 1, -4, 3, 5, 6, 7, 8]]).view(2, 1, 1, 8)
    cache = torch.zeros(1, 1, 1, 8)
    fused = {"query": x, "key": 2 * x, "value": 3 * x, "key_cache": cache, "value_cache": cache, **turn}
    fused |= {"slot_mapping": torch.tensor([0])}
    written = {"query": neox, "key_cache": 2 * neox[None], "value_cache": 3 * x[None]}
    return [
        Case(ops.rope, "neox, 4 channels of 8", {"x": x, **turn}, {"out": neox}),
        Case(ops.rope, "gptj, 4 channels of 8", {"x": x, **turn, "style": "gptj"}, {"out": gptj}),
        Case(ops.rope_and_store, "neox, 4 channels of 8", fused, written),
    ]
