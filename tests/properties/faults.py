"""Puts wild values into a valid call."""

from typing import NamedTuple

import torch
from hypothesis import assume
from hypothesis import strategies as st

from tests import oracle
from tests.calls import tensors_of
from tests.properties.batches import extremes
from tests.properties.layouts import is_poison

ERRORS = {
    "block_table": IndexError, "value_block_table": IndexError, "slot_mapping": IndexError, "positions": IndexError,
    "context_lens": ValueError, "cu_seqlens_q": ValueError, "cu_seqlens_k": ValueError, "seq_starts": ValueError,
}  # fmt: skip


class Damage(NamedTuple):
    """`victims` are the sequences or tokens that have a wild value. Every other one must come out right.

    An offset belongs to the sequences on both sides of it. Offsets that are in range but out of order give some rows
    two owners, and no one entry is at fault. Then a kernel need only stay inside its tensors.
    """

    entries: dict[str, list[int]]  # the sequences or tokens, of each argument with a wild value
    victims: set[int]
    out_of_order: bool = False


def remove_poison(case):
    """A wild value may lead anywhere in a tensor. After this, poison in a result has come from outside one."""
    for x in tensors_of(case).values():
        if x.is_floating_point() or x.dtype == torch.int8:
            oracle.bits(x).masked_fill_(is_poison(x), oracle.bits(torch.ones(()).to(x.dtype)))


def blocks_and_page(case, name="key_cache"):
    cache = case.get(name, case.get("latent_cache"))
    return len(cache), cache.shape[2 if case.get("kv_layout") == "HND" else 1]


def capacity(case):
    return case["block_table"].shape[1] * blocks_and_page(case)[1]


def _is_offsets(case, name):
    return name.startswith("cu_seqlens") or (name == "context_lens" and "cumsum" in case)


def _columns_in_use(case, b):
    """Of sequence b's row of a table. Key ranges may leave out those at either end."""
    if "key_ranges" not in case:
        return range(case["block_table"].shape[1])
    (first, stop), length = case["cu_seqlens_q"][b : b + 2].tolist(), case["context_lens"].tolist()[b]
    window, page, seen = case.get("window", 2**31), blocks_and_page(case)[1], []
    for i, (lo, hi) in enumerate(case["key_ranges"][first:stop].tolist(), length - (stop - first)):
        keys = range(max(lo, 0, i - window + 1), min(hi, length, i + (1 if case.get("causal", True) else window)))
        seen += [*keys[:1], *keys[-1:]]
    return range(min(seen) // page, max(seen) // page + 1) if seen else range(0)


def _allowed(case, name):
    """The entries that the call reads, each with the highest value that it may hold."""
    x = case[name].long()
    if name.endswith("block_table"):
        blocks = blocks_and_page(case, "value_cache" if name.startswith("value") else "key_cache")[0]
        entries, used = ((x >= 0) & (x < blocks)).nonzero().tolist(), [_columns_in_use(case, b) for b in range(len(x))]
        return {(b, column): blocks - 1 for b, column in entries if column in used[b]}
    if name == "seq_starts":
        lengths = case["context_lens"].long().diff() if "cumsum" in case else case["context_lens"]
        return {(b,): capacity(case) - length for b, length in enumerate(lengths.tolist()) if length}
    if _is_offsets(case, name):
        top = len(case["out" if name == "cu_seqlens_q" else "key"])
    elif name == "context_lens":
        top = min(capacity(case), case["bias"].shape[2]) if "bias" in case else capacity(case)
    elif name == "slot_mapping":
        blocks, page = blocks_and_page(case)
        top = blocks * page - 1
    else:
        top = len(case["cos"]) - 1
        if "axes" in case:
            return {(axis, token): top for axis in range(x.shape[0]) for token in range(x.shape[1])}
    return {(i,): top for i in range(len(x))}


def _put(x, at, value):
    oracle.bits(x)[at] = oracle.bits(torch.tensor(value).to(x.dtype))


def spoil(draw, case):
    allowed = {name: entries for name in ERRORS if name in case and (entries := _allowed(case, name))}
    assume(allowed)
    damage = Damage({}, set())
    for name in draw(st.lists(st.sampled_from(list(allowed)), min_size=1, max_size=2, unique=True)):
        x, offsets = case[name], _is_offsets(case, name)
        places = draw(st.lists(st.sampled_from(list(allowed[name])), min_size=1, max_size=2, unique=True))
        axis = -1 if name == "positions" else 0
        damage.entries[name] = [at[axis] for at in places]
        if offsets and draw(st.integers(0, 3)) == 3:
            for at in places:
                _put(x, at, draw(st.integers(0, allowed[name][at])))
            assume((x.long().diff() < 0).any() or (name == "cu_seqlens_q" and x[0].item() != 0))
            damage = damage._replace(out_of_order=True)
            continue
        for at in places:
            top, highest = allowed[name][at], torch.iinfo(x.dtype).max
            far = [n for n in extremes(x.dtype, x[at].item()) if n > top or (n < 0 and name != "slot_mapping")]
            _put(x, at, draw(st.one_of(st.sampled_from(far), st.just(top + 1), st.integers(top + 1, highest))))
            damage.victims.update([at[0] - 1, at[0]] if offsets else [at[axis]])
    return damage
