"""A small valid call of each public operator, for tests of what all operators share."""

import torch

from tests import oracle
from tests.backend import BACKENDS, F16
from tests.cases import LATENT, D, attention_case, ints, mla_case, offsets, randn, rope_tables, sparse_case

OPERATORS = [
    "paged_cache_load",
    "paged_cache_store",
    "paged_decode",
    "paged_prefill",
    "varlen_attention",
    "mla_decode",
    "sparse_mla",
    "lightning_indexer",
    "merge_attention",
    "rope",
    "rope_and_store",
]
WRITTEN = {
    "paged_cache_load": ["key", "value"],
    "paged_cache_store": ["key_cache", "value_cache"],
    "rope_and_store": ["query", "key_cache", "value_cache"],
    **{operator: ["out"] for operator in ("paged_decode", "paged_prefill", "mla_decode", "sparse_mla", "rope")},
    "varlen_attention": ["out"],
    "lightning_indexer": ["out"],
}


def served_by(name):
    """The operators that the backend of that name has."""
    return [operator for operator in OPERATORS if operator not in BACKENDS[name].lacks]


def valid_call(operator, lengths=(37, 3, 19), *, width=4, blocks=9, dtype=F16, d=D):
    """Arguments by name, outputs included, with no NaN. Shapes depend on the batch size but not on the lengths.

    Caches have `blocks` pages of 16 tokens and 2 KV heads (MLA: one); queries have 4 heads.
    """
    lengths, batch = list(lengths), len(lengths)
    query_lens = [n % 4 for n in lengths]
    ragged = {"query_lens": query_lens, "padding": 4 * batch - sum(query_lens)}

    def paged(build, **settings):
        case = build(lengths, width=width, dtype=dtype, **settings)
        for name, x in case.items():
            if name.endswith("_cache"):
                x = torch.cat([x, x.new_zeros(blocks - len(x), *x.shape[1:])])
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                case[name] = torch.where(x.isnan(), randn(*x.shape, dtype=dtype), x).contiguous()
        return case

    def rows(count, heads):
        return randn(count, heads, d, dtype=dtype)

    def rotation():
        cos, sin = rope_tables(50, d // 2)
        return {"positions": ints(lengths) % 50, "cos": cos, "sin": sin}

    def store():
        case = {"key": rows(batch, 2), "value": rows(batch, 2)}
        case.update({name: randn(blocks, 16, 2, d, dtype=dtype) for name in ("key_cache", "value_cache")})
        return case | {"slot_mapping": torch.randperm(blocks * 16)[:batch].int()}

    match operator:
        case "paged_cache_load":
            case = paged(attention_case, d=d)
            del case["query"]
            return case | {"key": rows(batch * width * 16, 2), "value": rows(batch * width * 16, 2)}
        case "paged_cache_store":
            return store()
        case "paged_decode":
            return paged(attention_case, d=d) | {"out": rows(batch, 4)}
        case "paged_prefill":
            return paged(attention_case, d=d, **ragged) | {"out": rows(4 * batch, 4)}
        case "varlen_attention":
            case = {"query": rows(4 * batch, 4)} | {name: rows(batch * width * 16, 2) for name in ("key", "value")}
            case.update(cu_seqlens_q=offsets(query_lens), cu_seqlens_k=offsets(lengths))
            return case | {"out": rows(4 * batch, 4)}
        case "mla_decode" | "sparse_mla":
            build, latent = mla_case if operator == "mla_decode" else sparse_case, LATENT if d == D else d
            return paged(build, heads=4, latent=latent, **ragged) | {"out": randn(4 * batch, 4, latent, dtype=dtype)}
        case "lightning_indexer":
            case = paged(attention_case, d=d, kv_heads=1, **ragged)
            del case["value_cache"]
            return case | {"weights": torch.randn(4 * batch, 4), "top_k": 8, "out": ints([[7] * 8] * 4 * batch)}
        case "merge_attention":
            outs = {"out_a": rows(batch, 4), "out_b": rows(batch, 4)}
            return outs | {"lse_a": torch.randn(batch, 4), "lse_b": torch.randn(batch, 4)}
        case "rope":
            return {"x": rows(batch, 4), "out": rows(batch, 4)} | rotation()
        case "rope_and_store":
            return {"query": rows(batch, 4)} | rotation() | store()


def full_call(operator):
    """With every optional tensor."""
    case = valid_call(operator)
    if operator in ("paged_decode", "paged_prefill", "varlen_attention"):
        case.update(sinks=torch.zeros(4), alibi_slopes=torch.zeros(4), bias=torch.zeros(len(case["query"]), 4, 64))
    if operator in ("paged_decode", "paged_prefill"):
        case.update(value_block_table=case["block_table"].clone())
    if operator in ("paged_prefill", "varlen_attention"):
        case.update(key_ranges=ints([[1, 30]] * len(case["query"])))
    if operator in ("paged_decode", "paged_prefill", "paged_cache_store", "rope_and_store"):
        case.update(k_scale=torch.ones(2), v_scale=torch.ones(2))
    if operator == "sparse_mla":
        case.update(sinks=torch.zeros(4))
    if operator == "paged_cache_load":
        case.update(seq_starts=ints([0, 0, 0]))
    return case


def tensors_of(case):
    return {name: x for name, x in case.items() if isinstance(x, torch.Tensor)}


def snapshot(case):
    return case | {name: x.clone() for name, x in tensors_of(case).items()}


def assert_unchanged(case, before, but=()):
    for name, x in tensors_of(case).items():
        if name not in but and not x.is_meta:
            oracle.assert_same_bits(x, before[name], name)


def assert_right(operator, before, case, result):
    """Judges a call like `valid_call`'s: `before` is a snapshot of its arguments, and `case` holds them afterwards."""
    inputs = {name: x for name, x in before.items() if name not in ("out", "return_lse")}
    written = ["out"]
    if operator == "paged_cache_load":
        written = ["key", "value"]
        loaded = oracle.paged_cache_load(**{name: x for name, x in inputs.items() if name not in written})
        for name, rows in zip(written, loaded, strict=True):
            oracle.assert_same_bits(case[name], torch.cat([rows, before[name][len(rows) :]]), name)
    elif operator == "lightning_indexer":
        oracle.assert_picked(result, oracle.indexer_logits(**{name: inputs[name] for name in set(inputs) - {"top_k"}}))
    elif operator == "rope":
        oracle.assert_rounded(result, oracle.rope(**inputs))
    elif operator in ("paged_cache_store", "rope_and_store"):
        written, key, slots = ["query", "key_cache", "value_cache"], before["key"], before["slot_mapping"]
        if operator == "rope_and_store":
            rotation = before["positions"], before["cos"], before["sin"]
            key, query = (oracle.rope(x, *rotation, axes=before.get("axes")) for x in (key, before["query"]))
            oracle.assert_rounded(case["query"], query, "query")
        oracle.assert_rounded(case["key_cache"], oracle.stored(key, before["key_cache"], slots).double(), "key_cache")
        oracle.assert_same_bits(case["value_cache"], oracle.stored(before["value"], before["value_cache"], slots))
    else:
        oracle.assert_attention(result, getattr(oracle, operator)(**inputs))
    assert_unchanged(case, before, but=written)
