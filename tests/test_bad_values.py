"""Ids, slots, positions and lengths out of range: the CPU raises, and device kernels contain the damage.

These are the cases that every run must have. tests/properties draws others.
"""

import re

import pytest
import torch

from tests import oracle
from tests.backend import never
from tests.calls import OPERATORS, assert_right, assert_unchanged, snapshot, tensors_of, valid_call
from tests.cases import D, Guarded, attend, attention_case, expected_of, ints, nans

ATTENTION = ["paged_decode", "paged_prefill", "mla_decode", "sparse_mla"]
READERS = [*ATTENTION, "paged_cache_load"]
WRITERS = ["paged_cache_store", "rope_and_store"]
ROTATORS = ["rope", "rope_and_store"]
on_devices = never("reference")

# valid_call has 9 blocks of 16 tokens, tables 4 wide, lengths [37, 3, 19], 12 query rows and 50 positions.
FAULTS = [
    *[(op, "block_table", (0, 2), value, IndexError) for op in READERS for value in (-1, 9)],
    *[(op, "context_lens", 2, value, ValueError) for op in READERS for value in (-1, 65)],
    *[(op, "cu_seqlens_q", *fault, ValueError) for op in ATTENTION[1:] for fault in ((0, 1), (2, 0), (3, 13))],
    *[(op, "slot_mapping", 2, 144, IndexError) for op in WRITERS],
    *[(op, "positions", 2, value, IndexError) for op in ROTATORS for value in (-1, 50)],
]


@pytest.fixture
def checking(backend, monkeypatch):
    if backend.name != "reference":
        monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "1")
    return backend


def assert_refused(backend, operator, case, error, name):
    before = snapshot(case)
    with pytest.raises(error, match=re.escape(name)):
        getattr(backend, operator)(**case)
    assert_unchanged(case, before)


@pytest.mark.parametrize(("operator", "name", "where", "value", "error"), FAULTS)
def test_checks_raise_before_writing(checking, operator, name, where, value, error):
    case = valid_call(operator)
    case[name][where] = value
    if operator == "sparse_mla":
        case["indices"][0, 0] = 32  # so that the page at fault is used
    assert_refused(checking, operator, case, error, name)


@pytest.mark.parametrize("operator", READERS)
def test_lengths_are_checked_before_ids(checking, operator):
    case = valid_call(operator)
    case["block_table"][0, 0], case["context_lens"][2] = -1, 65
    assert_refused(checking, operator, case, ValueError, "context_lens")


@pytest.mark.parametrize(
    ("operator", "change", "error", "name"),
    [
        ("paged_decode", {"bias": torch.zeros(3, 1, 36)}, ValueError, "bias"),
        ("paged_decode", {"value_block_table": ints([[0, 1, 9]] * 3)}, IndexError, "value_block_table"),
        ("paged_decode", {"value_block_table": ints([[0, 1]] * 3)}, ValueError, "value_block_table"),
        ("paged_cache_load", {"seq_starts": ints([0, -1, 0])}, ValueError, "seq_starts"),
        ("paged_cache_load", {"seq_starts": ints([28, 0, 0])}, ValueError, "seq_starts"),
        ("paged_cache_load", {"context_lens": ints([0, 9, 8, 12]), "cumsum": True}, ValueError, "context_lens"),
        ("paged_cache_load", {"context_lens": ints([190, 191, 192, 193]), "cumsum": True}, ValueError, "context_lens"),
        ("paged_cache_load", {"key": torch.zeros(58, 2, D).half(), "value": None}, ValueError, "key"),
        ("paged_cache_store", {"slot_mapping": ints([0, 1, 2**32 - 1], torch.uint32)}, IndexError, "slot_mapping"),
    ],
)
def test_checks_cover_the_options(checking, operator, change, error, name):
    assert_refused(checking, operator, valid_call(operator) | change, error, name)


@pytest.mark.parametrize("operator", OPERATORS)
def test_checks_pass_valid_calls(checking, operator):
    case = valid_call(operator)
    assert_right(operator, snapshot(case), case, getattr(checking, operator)(**case))


@on_devices
def test_checks_can_be_switched_between_calls(backend, monkeypatch):
    case = valid_call("paged_cache_store") | {"slot_mapping": ints([144] * 3)}
    backend.paged_cache_store(**case)
    monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "1")
    assert_refused(backend, "paged_cache_store", case, IndexError, "slot_mapping")
    monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "0")
    backend.paged_cache_store(**case)


@pytest.mark.parametrize("length", [-1, 65, 2**31 - 1])
def test_allocating_load_raises_on_bad_lengths_everywhere(backend, length):
    case = valid_call("paged_cache_load") | {"key": None, "value": None}
    case["context_lens"][1] = length
    assert_refused(backend, "paged_cache_load", case, ValueError, "context_lens")


def run_guarded(run, case):
    """Puts every tensor between bands wider than a block. A stray write shows in them, and a stray read gives NaN."""
    guards = {name: Guarded(x, band=4096) for name, x in tensors_of(case).items()}
    case.update({name: guard.tensor for name, guard in guards.items()})
    result = run(**case)
    for guard in guards.values():
        guard.assert_intact()
    return result


def attend_guarded(backend, case):
    return run_guarded(lambda **arguments: attend(backend, arguments), case)


def full_rows(operator):
    """A call whose table holds valid ids throughout."""
    case = valid_call(operator)
    case["block_table"] = torch.randint(9, case["block_table"].shape).int()
    return case


def expected_without_out(case, **change):
    return expected_of({name: x for name, x in case.items() if name != "out"} | change)


def assert_last_sequence_right(case, result, expected):
    """And no row has read a guard band."""
    rows = slice(*case["cu_seqlens_q"][2:].tolist()) if "cu_seqlens_q" in case else slice(2, 3)
    oracle.assert_attention(tuple(x[rows] for x in result), oracle.Attention(*[x[rows] for x in expected]))
    assert not result[0].isnan().any()


@on_devices
@pytest.mark.parametrize("operator", ATTENTION)
@pytest.mark.parametrize(
    ("ids", "dtype"), [([-1, 9, 2**31 - 1, -(2**31)], torch.int32), ([2**40, -(2**62), 9, 2**32 + 9], torch.int64)]
)
def test_attention_with_bad_ids_stays_inside_the_cache(backend, operator, ids, dtype):
    case = full_rows(operator)
    expected = expected_without_out(case)
    case["block_table"] = table = case["block_table"].to(dtype)
    table[0, :3], table[1, 0] = ints(ids[:3], dtype), ids[3]
    assert_last_sequence_right(case, attend_guarded(backend, case), expected)


@on_devices
@pytest.mark.parametrize("operator", ATTENTION)
@pytest.mark.parametrize(
    ("lengths", "dtype"), [([65, -1, 2**31 - 1], torch.int32), ([2**32 + 1, 5 - 2**32, 2**62], torch.int64)]
)
def test_attention_clamps_lengths_to_the_table(backend, operator, lengths, dtype):
    case = full_rows(operator) | {"context_lens": ints(lengths, dtype)}
    oracle.assert_attention(attend_guarded(backend, case), expected_without_out(case, context_lens=ints([64, 0, 64])))


@on_devices
def test_attention_reads_no_further_than_the_bias(backend):
    case = full_rows("paged_decode") | {"context_lens": ints([19, 3, 64]), "bias": torch.randn(3, 1, 20)}
    out, _ = attend_guarded(backend, case)
    expected = expected_without_out(case, context_lens=ints([19, 3, 0]))
    oracle.assert_attention(out[:2], oracle.Attention(*[x[:2] for x in expected]))
    assert not out.isnan().any()


@on_devices
@pytest.mark.parametrize("operator", ATTENTION[1:])
@pytest.mark.parametrize(("entry", "value"), [(0, -1), (1, 2**31 - 1), (2, -(2**31)), (3, 13), (3, -5)])
def test_a_bad_query_offset_spoils_only_the_sequences_beside_it(backend, operator, entry, value):
    case = full_rows(operator)
    expected, bounds = expected_without_out(case), [0, *case["cu_seqlens_q"].tolist(), 12]
    case["cu_seqlens_q"][entry] = value
    out, _ = attend_guarded(backend, case)
    assert not out.isnan().any()
    rows = [*range(bounds[entry]), *range(bounds[entry + 2], 12)]
    oracle.assert_attention(out[rows], oracle.Attention(*[x[rows] for x in expected]))


@on_devices
def test_a_long_run_of_bad_query_offsets_hides_no_sequence_after_it(backend):
    """A kernel may find a tile's sequence by probing some of the offsets, and then those near the best probe."""
    case = attention_case([3] * 140, [2] + [0] * 136 + [2, 0, 2], heads=1, kv_heads=1)
    expected = expected_of(case)
    case["cu_seqlens_q"][2:137] = -1
    oracle.assert_attention(attend(backend, case, out=nans(6, 1, D)), expected)


@on_devices
@pytest.mark.parametrize(("entry", "value"), [(0, -1), (1, 2**31 - 1), (2, -(2**31)), (3, 193)])
def test_a_bad_load_offset_spoils_only_the_sequences_beside_it(backend, entry, value):
    case = full_rows("paged_cache_load")
    expected, bounds = oracle.paged_cache_load(*list(case.values())[:4]), [0, 0, 37, 40, 59, 59]
    case.update(context_lens=ints(bounds[1:-1]), cumsum=True)
    case["context_lens"][entry] = value
    rows = [*range(bounds[entry]), *range(bounds[entry + 2], 59)]
    for loaded, right in zip(run_guarded(backend.paged_cache_load, case), expected, strict=True):
        oracle.assert_same_bits(loaded[rows], right[rows])
        assert not loaded.isnan().any()


@on_devices
@pytest.mark.parametrize(("bad", "dtype"), [(-1, torch.int32), (9, torch.int32), (2**32, torch.int64)])
def test_load_writes_zeros_for_bad_ids(backend, bad, dtype):
    case = full_rows("paged_cache_load")
    expected = oracle.paged_cache_load(*list(case.values())[:4])
    case["block_table"] = case["block_table"].to(dtype)
    case["block_table"][0, 1] = bad
    for rows, right in zip(run_guarded(backend.paged_cache_load, case), expected, strict=True):
        right[16:32] = 0
        oracle.assert_same_bits(rows[:59], right)


@on_devices
@pytest.mark.parametrize(
    "change",
    [
        {"context_lens": ints([37, 3, 2**31 - 1])},
        {"context_lens": ints([37, 3, -7])},
        {"context_lens": ints([37, 3, 64])},
        {"seq_starts": ints([0, 0, -20])},
        {"seq_starts": ints([0, 0, 2**31 - 1])},
    ],
    ids=["huge", "negative", "outputs-too-short", "negative-start", "huge-start"],
)
def test_load_with_a_bad_last_sequence_keeps_the_others_right(backend, change):
    case = full_rows("paged_cache_load")
    expected = oracle.paged_cache_load(*list(case.values())[:4])
    case.update(change, key=case["key"][:60], value=case["value"][:60])
    for rows, right in zip(run_guarded(backend.paged_cache_load, case), expected, strict=True):
        oracle.assert_same_bits(rows[:40], right[:40])
        assert not rows.isnan().any()


@on_devices
@pytest.mark.parametrize("operator", WRITERS)
@pytest.mark.parametrize(
    ("slots", "dtype"),
    [([144, 2**31 - 1], torch.int32), ([2**32 + 1, 2**62], torch.int64), ([2**31, 2**32 - 1], torch.uint32)],
)
def test_bad_slots_are_skipped(backend, operator, slots, dtype):
    case = valid_call(operator) | {"slot_mapping": ints([slots[0], 143, slots[1]], dtype)}
    before = snapshot(case) | {"slot_mapping": ints([-1, 143, -1])}
    run_guarded(getattr(backend, operator), case)
    assert_right(operator, before, case | {"slot_mapping": before["slot_mapping"]}, None)


@on_devices
@pytest.mark.parametrize("operator", ROTATORS)
@pytest.mark.parametrize(("bad", "dtype"), [([-1, 50], torch.int32), ([2**32 + 1, -(2**62)], torch.int64)])
def test_bad_positions_skip_their_stores(backend, operator, bad, dtype):
    case = valid_call(operator) | {"positions": ints([bad[0], 49, bad[1]], dtype)}
    before, rotation = snapshot(case), (ints([49]), case["cos"], case["sin"])
    run_guarded(getattr(backend, operator), case)
    source, target = ("x", "out") if operator == "rope" else ("query", "query")
    oracle.assert_rounded(case[target][1:2], oracle.rope(before[source][1:2], *rotation))
    oracle.assert_same_bits(case[target][::2], before[target][::2])
    if operator == "rope_and_store":
        key = oracle.rope(case["key"][1:2], *rotation)
        oracle.assert_rounded(case["key_cache"], oracle.stored(key, before["key_cache"], case["slot_mapping"][1:2]))
