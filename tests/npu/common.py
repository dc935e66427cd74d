"""Calls of the `npu_*` attentions in every layout, and their results by dense float64 arithmetic."""

import itertools
import math

import torch

from npu_paged_ops.testing import hostile_cache
from tests import oracle
from tests.backend import F16
from tests.cases import D, nans, randn

SCALE = 0.2
TRIANGLE = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


def totals(lengths):
    return list(itertools.accumulate(lengths))


def laid_out(sequences, order, padded_to=None, fill=math.nan):
    """From a list of [tokens, heads, D]."""
    if "T" in order:
        x = torch.cat(sequences)
        return x if order == "TND" else x.transpose(0, 1).contiguous()
    x = sequences[0].new_full((len(sequences), padded_to or max(map(len, sequences)), *sequences[0].shape[1:]), fill)
    for row, sequence in zip(x, sequences, strict=True):
        row[: len(sequence)] = sequence
    if "H" in order:
        return x.flatten(2) if order == "BSH" else x.flatten(2).transpose(0, 1).contiguous()
    return torch.einsum(f"BSND->{order}", x).contiguous()


def everything(b, i, j, n, m):
    return j >= 0


def causal(b, i, j, n, m):
    return j <= i + m - n


class Case:
    """Sequence b has `queries[b]` queries and `keys[b]` keys. `cache` is the rank of a paged call's caches."""

    def __init__(
        self, queries, keys, layout="TND", *, cache=None, heads=4, kv_heads=2, d=D, dv=None, rope=0, latent=False,
        dtype=F16,
    ):  # fmt: skip
        self.layout, self.heads = layout, heads
        self.q = [randn(n, heads, d + rope, dtype=dtype) for n in queries]
        self.k = [randn(m, kv_heads, d + rope, dtype=dtype) for m in keys]
        self.v = [k[..., :d] if latent else randn(len(k), kv_heads, dv or d, dtype=dtype) for k in self.k]
        order, packed = layout.partition("_")[0], "T" in layout
        self.arguments = arguments = {
            "input_layout": layout, "num_heads": heads, "num_key_value_heads": kv_heads, "scale": SCALE,
            "actual_seq_lengths": totals(queries) if packed else queries,
            "actual_seq_lengths_kv": totals(keys) if packed and not cache else keys,
        }  # fmt: skip
        parts = {"": slice(0, d)} | ({"_rope": slice(d, None)} if rope else {})
        for suffix, part in parts.items():
            arguments["query" + suffix] = laid_out([q[..., part] for q in self.q], order)
        if cache:
            key, value, table, _ = hostile_cache(torch.cat(self.k), torch.cat(self.v), keys, page_size=16)
            tensors = {"key" + suffix: key[..., part] for suffix, part in parts.items()} | {"value": value}
            for name, x in tensors.items():
                arguments[name] = (x.flatten(2) if cache == 3 else x.transpose(1, 2)).contiguous()
            arguments |= {"block_table": table, "block_size": 16}
        else:
            for suffix, part in parts.items():
                arguments["key" + suffix] = laid_out([k[..., part] for k in self.k], order)
            arguments["value"] = laid_out(self.v, order)
        if latent:
            arguments["value"] = arguments["key"]

    def expected(self, sees=everything, *, added=None, sinks=None):
        """In the output's layout, with the LSE as [T, H, 1] or [B, H, S, 1]. `added[b]` is [H, S, Skv]."""
        results = []
        for b, (q, k, v) in enumerate(zip(self.q, self.k, self.v, strict=True)):
            k, v = (x.double().repeat_interleave(self.heads // x.shape[1], 1) for x in (k, v))
            n, m = len(q), len(k)
            scores = torch.einsum("ihd,jhd->hij", q.double(), k) * SCALE
            scores += 0 if added is None else added[b][:, :n, :m].double()
            scores.masked_fill_(~sees(b, torch.arange(n)[:, None], torch.arange(m), n, m), -math.inf)
            lse = scores.logsumexp(2, keepdim=True)
            lse = lse if sinks is None else lse.logaddexp(sinks.double()[:, None, None])
            weights = (scores - lse).exp().nan_to_num()
            out, mass = (torch.einsum("hij,jhd->ihd", weights, x) for x in (v, v.abs()))
            results.append((out, lse.transpose(0, 1).nan_to_num(neginf=math.inf), mass))
        outs, lses, masses = zip(*results, strict=True)
        order, lse_order = self.layout.rpartition("_")[2], "TND" if "T" in self.layout else "BNSD"
        out, mass = laid_out(outs, order, fill=0), laid_out(masses, order, fill=0)
        return oracle.Attention(out, laid_out(lses, lse_order, fill=math.inf), mass)

    def outputs(self):
        expected = self.expected()
        return [nans(*expected.out.shape, dtype=self.q[0].dtype), nans(*expected.lse.shape, dtype=torch.float32)]


def renamed(arguments, **names):
    """A name of None drops its argument."""
    return {names.get(name, name): x for name, x in arguments.items() if names.get(name, name)}


def as_v2(arguments):
    return renamed(
        arguments, num_heads="num_query_heads", scale="softmax_scale", actual_seq_lengths="actual_seq_qlen",
        actual_seq_lengths_kv="actual_seq_kvlen", softmax_lse_flag="return_softmax_lse",
    )  # fmt: skip


def as_fusion(arguments):
    lengths = ("actual_seq_qlen", "actual_seq_kvlen") if arguments["input_layout"] == "TND" else (None, None)
    return renamed(
        arguments, num_heads="head_num", num_key_value_heads=None, actual_seq_lengths=lengths[0],
        actual_seq_lengths_kv=lengths[1],
    )  # fmt: skip
