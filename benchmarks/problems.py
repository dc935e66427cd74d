"""A row's tensors, our call on them, and the float32 result that every contender must reach before it is timed."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import npu_paged_ops as ops
from benchmarks.rows import Row

COLD_BYTES = 256 << 20  # a timed graph rotates over this much input, five times an H100's L2

Inputs = SimpleNamespace  # one copy of the data; tables and lengths belong to the problem
Call = Callable[[Inputs], Any]  # returns what it wrote: a tensor or a tuple of them


class Problem:
    bytes_read: int
    bytes_written = 0  # counted only where it rivals what is read
    flops = 0
    tolerance = 0.01  # of the error's norm, over the result's

    def __init__(self, row: Row, page: int, device: str) -> None:
        self.row, self.page, self.device = row, page, device
        self.tokens = sum(row.lengths)
        counts = [math.ceil(length / page) for length in row.lengths]
        self.blocks = sum(counts)
        self.page_ids = torch.randperm(self.blocks, device=device).int()
        self.page_offsets = self.integers([0, *itertools.accumulate(counts)])
        self.lengths = self.integers(row.lengths)
        used = torch.arange(max(*counts, row.table_tokens // page), device=device) * page < self.lengths[:, None]
        self.table = self.page_ids.new_zeros(used.shape).masked_scatter(used, self.page_ids)
        seqs = torch.repeat_interleave(self.lengths.long())
        self.positions = torch.arange(self.tokens, device=device) - (self.lengths.cumsum(0) - self.lengths)[seqs]
        self.slots = self.table[seqs, self.positions // page].long() * page + self.positions % page

    def integers(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.row.dtype, device=self.device)

    def caches(self) -> dict[str, Tensor]:
        shape = (self.blocks, self.page, self.row.kv_heads)
        return {"k_cache": self.random(*shape, self.row.d), "v_cache": self.random(*shape, self.row.dv)}

    def rows(self) -> dict[str, Tensor]:
        shape = (self.tokens, self.row.kv_heads)
        return {"k": self.random(*shape, self.row.d), "v": self.random(*shape, self.row.dv)}

    def copies(self) -> list[Inputs]:
        return [self.inputs() for _ in range(math.ceil(COLD_BYTES / self.bytes_read) if self.device != "cpu" else 1)]

    @functools.cached_property
    def _sample(self) -> tuple[Inputs, tuple[Tensor, ...]]:
        x = self.inputs()
        return x, self.expected(x)

    def check(self, call: Call, tolerance: float = 0) -> None:
        x, expected = copy.deepcopy(self._sample[0]), self._sample[1]  # a deep copy keeps views as views
        result = self.observed(x, call(x))
        for got, wanted in zip(result, expected, strict=True):
            error = (got.float().reshape(wanted.shape) - wanted).norm() / wanted.norm()
            if not error <= max(self.tolerance, tolerance):
                raise AssertionError(f"{self.row.name}: relative error {error:.3g}")

    def observed(self, x: Inputs, result: Any) -> tuple[Tensor, ...]:
        return (result,) if isinstance(result, Tensor) else tuple(result)

    def inputs(self) -> Inputs:
        raise NotImplementedError

    def expected(self, x: Inputs) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def ours(self, x: Inputs) -> Any:
        raise NotImplementedError


def _ancestors(nodes: int) -> Tensor:
    """[node, other]: whether the other is the node, or above it in a random tree."""
    above = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        above[node] |= above[torch.randint(node, ())]
    return above


class Attention(Problem):
    """Decode, prefill and MLA. MLA's V is a view of its K."""

    tolerance = 0.005

    def __init__(self, row: Row, page: int, device: str) -> None:
        super().__init__(row, page, device)
        self.query_lens = row.query_lens or (1,) * (len(row.lengths) - row.shared)
        self.cu_seqlens_q = self.integers([0, *itertools.accumulate(self.query_lens)])
        self.scale = row.d**-0.5
        self.sinks = self.random(row.heads).float() if row.sinks else None
        sizes = list(zip((len(self.query_lens),) * row.shared + self.query_lens, row.lengths, strict=True))
        visible = [min(k, (row.window or k) + q - 1) for q, k in sizes]
        token_bytes = row.kv_heads * (row.d + (0 if row.kind == "mla" else row.dv)) * (1 if row.float8 else 2)
        self.bytes_read = sum(visible) * token_bytes + sum(self.query_lens) * row.heads * row.d * 2
        pairs = sum(min(k - i * row.causal, row.window or k) for q, k in sizes for i in range(q))
        self.flops = 2 * pairs * row.heads * (row.d + row.dv)
        options = {"scale": self.scale, "window": row.window, "sinks": self.sinks, "softcap": row.softcap}
        options |= {"return_lse": row.lse or None, "batch_invariant": row.batch_invariant or None}
        options["cu_seqlens_q"] = self.cu_seqlens_q if row.query_lens else None
        options["causal"] = None if row.causal else False
        self.options: dict[str, Any] = {name: x for name, x in options.items() if x is not None}
        self.cache_scale = 1 / 32 if row.float8 else 1.0
        if row.float8 or row.option == "scales":
            self.options |= {name: torch.tensor(self.cache_scale, device=device) for name in ("k_scale", "v_scale")}
        self._add_options()

    def _add_options(self) -> None:
        row, tokens = self.row, sum(self.query_lens)
        if row.tree:
            self.options["tree_mask"] = _ancestors(self.query_lens[0]).repeat(len(self.query_lens), 1).to(self.device)
        if row.option == "int64":
            self.table = self.table.long()
        elif row.option == "ranges":
            self.options["key_ranges"] = self.integers([[0, max(row.lengths)]] * tokens)
        elif row.option == "alibi":
            self.options["alibi_slopes"] = 2 ** torch.linspace(-8 / row.heads, -8, row.heads, device=self.device)
        elif row.option == "bias":
            self.options["bias"] = self.random(tokens, 1, max(row.lengths))

    def contexts(self) -> Sequence[Tensor]:
        """Each sequence's slots."""
        return self.slots.split(self.row.lengths)

    def inputs(self) -> Inputs:
        row, tokens = self.row, sum(self.query_lens)
        x = Inputs(q=self.random(tokens, row.heads, row.d), out=self.random(tokens, row.heads, row.dv), **self.caches())
        if row.lead or row.slope:  # the last channel adds this to a key's scores
            added = row.lead * (self.positions == 0) - row.slope * self.positions
            x.q[..., -1] = 1 / self.scale
            x.k_cache.flatten(0, 1)[self.slots, :, -1] = added[:, None].to(row.dtype)
        if row.kind == "mla":
            x.v_cache, x.rope_cache = x.k_cache.split([row.dv, row.d - row.dv], -1)
            x.q_nope, x.q_rope = x.q.split([row.dv, row.d - row.dv], -1)
        if row.kv_layout == "HND":  # peers take such a cache as an NHD view
            x.k_cache, x.v_cache = (c.transpose(1, 2).contiguous().transpose(1, 2) for c in (x.k_cache, x.v_cache))
        if row.float8:
            x.q8, x.k_cache, x.v_cache = (
                (c / self.cache_scale).to(torch.float8_e4m3fn) for c in (x.q, x.k_cache, x.v_cache)
            )
        return x

    def expected(self, x: Inputs) -> tuple[Tensor, ...]:
        row, outs = self.row, []
        caches = [c.flatten(0, 1).to(row.dtype) for c in (x.k_cache, x.v_cache)]
        all_tokens = torch.arange(len(x.q), device=self.device)
        for slots, tokens in zip(self.contexts(), all_tokens.split(self.query_lens), strict=True):
            k, v = (c[slots].float() * self.cache_scale for c in caches)
            keys = torch.arange(len(slots), device=self.device)
            for part, positions in zip(tokens.split(512), keys[-len(tokens) :].split(512), strict=True):
                q = x.q[part].float().unflatten(1, (row.kv_heads, -1))
                scores = torch.einsum("tkgd,skd->kgts", q, k) * self.scale
                if row.softcap:
                    scores = row.softcap * (scores / row.softcap).tanh()
                distance = positions[:, None] - keys
                if row.option == "alibi":
                    scores -= self.options["alibi_slopes"].view(row.kv_heads, -1, 1, 1) * distance.abs()
                elif row.option == "bias":
                    scores += self.options["bias"][part, 0, : len(keys)]
                hidden = ((distance < 0) & row.causal) | (distance >= (row.window or len(keys)))
                if row.tree:
                    hidden[:, -len(tokens) :] |= ~self.options["tree_mask"][part]
                scores.masked_fill_(hidden, -math.inf)
                lse = scores.logsumexp(-1, keepdim=True)
                if self.sinks is not None:
                    lse = lse.logaddexp(self.sinks.view(row.kv_heads, -1, 1, 1))
                outs.append(torch.einsum("kgts,skd->tkgd", (scores - lse).exp(), v).flatten(1, 2))
        return (torch.cat(outs),)

    def ours(self, x: Inputs) -> Any:
        if self.row.kind == "decode":
            return ops.paged_decode(x.q, x.k_cache, x.v_cache, self.table, self.lengths, out=x.out, **self.options)
        if self.row.kind == "mla":
            return ops.mla_decode(
                x.q_nope, x.q_rope, x.v_cache, x.rope_cache, self.table, self.lengths, out=x.out, **self.options
            )
        k, v = (c if self.row.kv_layout == "NHD" else c.transpose(1, 2) for c in (x.k_cache, x.v_cache))
        ops.paged_prefill(x.q, k, v, self.table, self.lengths, kv_layout=self.row.kv_layout, out=x.out, **self.options)
        return x.out


class Unpaged(Attention):
    """Whole prompts, whose keys are packed like their queries."""

    def inputs(self) -> Inputs:
        x = super().inputs()
        x.k, x.v = (cache.flatten(0, 1)[self.slots] for cache in (x.k_cache, x.v_cache))
        return x

    def ours(self, x: Inputs) -> Any:
        return ops.varlen_attention(x.q, x.k, x.v, out=x.out, **self.options)


class Apart(Attention):
    """A prompt and decodes, in a call for each."""

    def ours(self, x: Inputs) -> Any:
        caches, count = (x.k_cache, x.v_cache), self.query_lens[0]
        ops.paged_prefill(
            x.q[:count], *caches, self.table[:1], self.lengths[:1], self.cu_seqlens_q[:2], out=x.out[:count]
        )
        ops.paged_decode(x.q[count:], *caches, self.table[1:], self.lengths[1:], out=x.out[count:])
        return x.out


class SharedPrefix(Attention):
    """Decodes that read their common prefix once, as the queries of one sequence."""

    def __init__(self, row: Row, page: int, device: str) -> None:
        super().__init__(row, page, device)
        self.all_queries = self.integers([0, len(self.query_lens)])

    def contexts(self) -> Sequence[Tensor]:
        prefix, *own = super().contexts()
        return [torch.cat([prefix, slots]) for slots in own]

    def ours(self, x: Inputs) -> Any:
        tensors = x.q, x.k_cache, x.v_cache
        old = ops.paged_prefill(
            *tensors, self.table[:1], self.lengths[:1], self.all_queries, causal=False, return_lse=True
        )
        return ops.merge_attention(
            *old, *ops.paged_decode(*tensors, self.table[1:], self.lengths[1:], return_lse=True)
        )[0]


class Load(Problem):
    tolerance = 0.0

    def __init__(self, row: Row, page: int, device: str) -> None:
        super().__init__(row, page, device)
        self.bytes_read = self.bytes_written = self.tokens * row.kv_heads * (row.d + row.dv) * 2

    def inputs(self) -> Inputs:
        return Inputs(**self.caches(), **self.rows())

    def expected(self, x: Inputs) -> tuple[Tensor, ...]:
        return tuple(cache.flatten(0, 1)[self.slots].float() for cache in (x.k_cache, x.v_cache))

    def ours(self, x: Inputs) -> Any:
        return ops.paged_cache_load(x.k_cache, x.v_cache, self.table, self.lengths, key=x.k, value=x.v)


class Store(Load):
    def expected(self, x: Inputs) -> tuple[Tensor, ...]:
        return x.k.float(), x.v.float()

    def observed(self, x: Inputs, result: Any) -> tuple[Tensor, ...]:
        return super().expected(x)

    def ours(self, x: Inputs) -> Any:
        ops.paged_cache_store(x.k, x.v, x.k_cache, x.v_cache, self.slots)


class Rope(Problem):
    """Q and K side by side in one tensor, as a fused projection leaves them."""

    def __init__(self, row: Row, page: int, device: str) -> None:
        super().__init__(row, page, device)
        self.bytes_read = self.bytes_written = self.tokens * (row.heads + row.kv_heads) * row.d * 2
        angles = self.positions[:, None] * 1e4 ** -torch.linspace(0, 1, row.d // 2, device=device)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        self.cos, self.sin = self.cos_sin.chunk(2, 1)

    def inputs(self) -> Inputs:
        qk = self.random(self.tokens, self.row.heads + self.row.kv_heads, self.row.d)
        return Inputs(qk=qk, q=qk[:, : self.row.heads], k=qk[:, self.row.heads :])

    def expected(self, x: Inputs) -> tuple[Tensor, ...]:
        (a, b), cos, sin = x.qk.float().chunk(2, -1), self.cos[:, None], self.sin[:, None]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).split([self.row.heads, self.row.kv_heads], 1)

    def ours(self, x: Inputs) -> Any:
        ops.rope(x.qk, self.positions, self.cos, self.sin, out=x.qk)
        return x.q, x.k


class RopeAndStore(Rope):
    def inputs(self) -> Inputs:
        return Inputs(**vars(super().inputs()), v=self.rows()["v"], **self.caches())

    def expected(self, x: Inputs) -> tuple[Tensor, ...]:
        return (*super().expected(x), x.v.float())

    def observed(self, x: Inputs, result: Any) -> tuple[Tensor, ...]:
        return result, x.k_cache.flatten(0, 1)[self.slots], x.v_cache.flatten(0, 1)[self.slots]

    def ours(self, x: Inputs) -> Any:
        ops.rope_and_store(x.q, x.k, x.v, self.positions, self.cos, self.sin, x.k_cache, x.v_cache, self.slots)
        return x.q


def build(row: Row, page: int, device: str) -> Problem:
    torch.manual_seed(0)
    kinds = {"load": Load, "store": Store, "rope": Rope, "rope_and_store": RopeAndStore}
    attention = (
        Unpaged if row.unpaged else SharedPrefix if row.shared else Apart if row.option == "apart" else Attention
    )
    return kinds.get(row.kind, attention)(row, page, device)
