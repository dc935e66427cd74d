"""Each operator's result against the oracle.

A judge takes `before`, a copy of the call while it was valid; `case`, its arguments after it ran; its result; and the
`Damage` that was done to it in between, if any.
"""

import itertools

import torch

from tests import oracle
from tests.cases import expected_of
from tests.properties.faults import capacity
from tests.properties.layouts import is_poison


def _spared_queries(before, tokens, damage):
    offsets = before["cu_seqlens_q"].tolist() if "cu_seqlens_q" in before else range(tokens + 1)
    spared = torch.ones(tokens, dtype=torch.bool)
    for b, (start, stop) in enumerate(itertools.pairwise([*offsets, tokens])):  # the padding comes last
        spared[start:stop] = b not in damage.victims
    return spared


def _attention(before, case, result, damage):
    expected = expected_of({name: x for name, x in before.items() if name not in ("out", "return_lse")})
    results = result if "return_lse" in case else (result,)
    assert results[0] is case.get("out", results[0])
    right = _spared_queries(before, len(expected.out), damage)
    judged = tuple(x[right] for x in results)
    oracle.assert_attention(judged if len(judged) == 2 else judged[0], oracle.Attention(*[x[right] for x in expected]))


def _indexer(before, case, result, damage):
    """Either of two logits within float32's error may win. Whole numbers have no error, and then ties are judged."""
    inputs, top_k = {name: x for name, x in before.items() if name not in ("out", "top_k")}, case["top_k"]
    assert result is case.get("out", result) and result.shape == (len(case["query"]), top_k)
    assert ((result >= -1) & (result < capacity(case))).all()
    right = _spared_queries(before, len(result), damage)
    logits = list(itertools.compress(oracle.indexer_logits(**inputs), right.tolist()))
    oracle.assert_picked(result[right], logits)
    if not any(x.float().nan_to_num().frac().any() for x in inputs.values() if x.is_floating_point()):
        for row, (values, _) in zip(result[right].tolist(), logits, strict=True):
            best = values.argsort(descending=True, stable=True)[:top_k].tolist()
            assert set(row[: len(best)]) == set(best), "the lower position wins a tie"


def _load(before, case, result, damage):
    counts = before["context_lens"].long()
    lengths = counts.diff() if "cumsum" in case else counts
    options = {name: before[name] for name in ("seq_starts", "kv_layout") if name in before}
    loaded = oracle.paged_cache_load(
        before["key_cache"], before["value_cache"], before["block_table"], lengths, **options
    )
    if "cumsum" in case:
        offsets = counts.tolist()
    else:  # a wild length is clamped, and the later sequences follow it as far as the output goes
        offsets = [0, *case["context_lens"].long().clamp(0, capacity(case)).cumsum(0).tolist()]
    for name, actual, packed in zip(("key", "value"), result, loaded, strict=True):
        assert actual is case.get(name, actual)
        rows = next((len(case[given]) for given in ("key", "value") if given in case), offsets[-1])
        expected = before[name] if name in case else torch.zeros(rows, *packed.shape[1:], dtype=packed.dtype)
        right = torch.ones(rows, dtype=torch.bool)
        for b, tokens in enumerate(packed.split(lengths.tolist())):
            place = slice(offsets[b], offsets[b + 1])
            if b in damage.victims:
                right[place] = False
            else:
                oracle.bits(expected)[place] = oracle.bits(tokens)[: len(expected[place])]
        assert actual.dtype == expected.dtype
        oracle.assert_same_bits(oracle.bits(actual)[right], oracle.bits(expected)[right], name)


def _stored(before, name, rows, damage):
    slots = before["slot_mapping"].long().clone()
    slots[list(damage.victims)] = -1
    scale, layout = before.get(f"{name[0]}_scale"), before.get("kv_layout", "NHD")
    return oracle.stored(rows, before[f"{name}_cache"], slots, scale=scale, kv_layout=layout)


def _store(before, case, result, damage, names=("key", "value")):
    for name in (name for name in names if case[name] is not None):
        expected = _stored(before, name, before[name], damage)
        check = oracle.assert_rounded if expected.dtype == torch.float64 else oracle.assert_same_bits
        check(case[f"{name}_cache"], expected, f"{name}_cache")


def _rotated(before, name):
    rotation = before["positions"], before["cos"], before["sin"]
    return oracle.rope(before[name], *rotation, style=before["style"], axes=before.get("axes"))


def _assert_rotated(actual, before, source, target, damage):
    expected = _rotated(before, source)
    for token in damage.entries.get("positions", ()):
        expected[token] = before[target][token]
    oracle.assert_rounded(actual, expected, target)


def _rope(before, case, result, damage):
    assert result is case.get("out", result)
    _assert_rotated(result, before, "x", "out", damage)


def _rope_and_store(before, case, result, damage):
    _assert_rotated(case["query"], before, "query", "query", damage)
    _store(before, case, result, damage, names=["value"])
    # The key is rounded to its dtype before it is stored, and float32's error may tip that rounding either way.
    key, cache = _rotated(before, "key"), case["key_cache"]
    ends = [(key + sign * 1e-6 * (1 + key.abs())).to(case["key"].dtype).double() for sign in (-1, 1)]
    low, high = (_stored(before, "key", end, damage) for end in ends)
    oracle.assert_rounded(cache, cache.double().nan_to_num().maximum(low).minimum(high), "key_cache")


def _merge(before, case, result, damage):
    oracle.assert_attention(result, oracle.merge_attention(**before))


def assert_read_no_poison(case, names):
    for name in (name for name in names if case.get(name) is not None):
        assert not is_poison(case[name]).any(), f"{name} holds what lay outside a tensor"


# Each operator's judge, and the arguments that it may write.
JUDGES = {
    "paged_cache_load": (_load, ["key", "value"]),
    "paged_cache_store": (_store, ["key_cache", "value_cache"]),
    "paged_decode": (_attention, ["out"]),
    "paged_prefill": (_attention, ["out"]),
    "varlen_attention": (_attention, ["out"]),
    "mla_decode": (_attention, ["out"]),
    "sparse_mla": (_attention, ["out"]),
    "lightning_indexer": (_indexer, ["out"]),
    "merge_attention": (_merge, []),
    "rope": (_rope, ["out"]),
    "rope_and_store": (_rope_and_store, ["query", "key_cache", "value_cache"]),
}
