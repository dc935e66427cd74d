"""`paged_cache_load` and `paged_cache_store` against the oracle."""

import random

import pytest
import torch

from npu_paged_ops.testing import hostile_cache
from tests import oracle
from tests.backend import BF16, F8, F16, F32, never
from tests.cases import (
    Guarded,
    assert_only_view_changed,
    ints,
    offsets,
    randn,
    random_bits,
    spaced,
    strided,
    whole_storage,
)

STORED = pytest.mark.parametrize("dtype", [F32, F16, BF16, torch.int8, F8])
LAYOUTS = pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
INDICES = pytest.mark.parametrize("index_dtype", [torch.int64, torch.uint32])
SIZES = pytest.mark.parametrize(
    ("kv_heads", "d", "dv", "page"), [(1, 1, 1, 1), (3, 20, 7, 3), (1, 512, 64, 16), (8, 128, 128, 64), (2, 1000, 8, 5)]
)
LENGTHS = [19, 0, 1, 16]


def load_case(lengths=LENGTHS, kv_heads=2, d=32, dv=16, dtype=F16, **settings):
    """The packed tokens, and the arguments that load them."""
    rows = [random_bits(sum(lengths), kv_heads, size, dtype=dtype) for size in (d, dv)]
    return rows, hostile_cache(*rows, lengths, **settings)


def assert_same_pair(actual, expected):
    for name, a, b in zip(("key", "value"), actual, expected, strict=True):
        oracle.assert_same_bits(a, b, name)


@STORED
@LAYOUTS
def test_load_copies_bits(backend, dtype, kv_layout):
    rows, paged = load_case(dtype=dtype, kv_layout=kv_layout)
    assert_same_pair(backend.paged_cache_load(*paged, kv_layout=kv_layout), rows)


@SIZES
def test_load_sizes(backend, kv_heads, d, dv, page):
    rows, paged = load_case([7, 0, 4], kv_heads, d, dv, page_size=page)
    assert_same_pair(backend.paged_cache_load(*paged), rows)


@INDICES
def test_load_index_dtypes(backend, index_dtype):
    _, (*paged, _) = load_case(index_dtype=index_dtype)
    starts, lengths = ints([17, 0, 0, 3], index_dtype), [2, 0, 1, 9]
    expected = oracle.paged_cache_load(*paged, ints(lengths), seq_starts=starts)
    assert_same_pair(backend.paged_cache_load(*paged, ints(lengths, index_dtype), seq_starts=starts), expected)
    result = backend.paged_cache_load(*paged, offsets(lengths, index_dtype), seq_starts=starts, cumsum=True)
    assert_same_pair(result, expected)


def test_load_starts_at_the_exact_token(backend):
    """Earlier pages are freed, and the start of an empty sequence means nothing."""
    (key, value), (*paged, _) = load_case([50, 0, 20], first_tokens=[21, 0, 16])
    result = backend.paged_cache_load(*paged, ints([29, 0, 4]), seq_starts=ints([21, 10**9, 16]))
    kept = [*range(21, 50), *range(66, 70)]
    assert_same_pair(result, (key[kept], value[kept]))


@pytest.mark.parametrize(("cumsum", "first_row"), [(False, 0), (True, 0), (True, 3)])
def test_load_keeps_the_other_rows_of_given_outputs(backend, cumsum, first_row):
    rows, (*paged, lengths) = load_case()
    outputs = [Guarded(random_bits(45, *x.shape[1:])) for x in rows]
    expected = [out.tensor.clone() for out in outputs]
    for whole, part in zip(expected, rows, strict=True):
        whole[first_row : first_row + 36] = part
    lengths = offsets(LENGTHS) + first_row if cumsum else lengths
    key, value = backend.paged_cache_load(
        *paged, lengths, cumsum=cumsum, key=outputs[0].tensor, value=outputs[1].tensor
    )
    assert key is outputs[0].tensor and value is outputs[1].tensor
    assert_same_pair((key, value), expected)
    for out in outputs:
        out.assert_intact()


def test_load_allocates_up_to_the_last_offset(backend):
    rows, (*paged, _) = load_case()
    result = backend.paged_cache_load(*paged, offsets(LENGTHS) + 2, cumsum=True)
    assert_same_pair([x[2:] for x in result], rows)


@pytest.mark.parametrize("given", ["key", "value"])
def test_load_allocates_the_output_not_given(backend, given):
    rows, paged = load_case()
    assert_same_pair(backend.paged_cache_load(*paged, **{given: torch.zeros_like(rows[given == "value"])}), rows)


def test_load_takes_views(backend):
    rows, (key_cache, value_cache, table, lengths) = load_case()
    key, value = (strided(torch.zeros_like(x)) for x in rows)
    before = [whole_storage(x).clone() for x in (key, value)]
    backend.paged_cache_load(
        strided(key_cache), strided(value_cache), spaced(table), spaced(lengths), seq_starts=ints([0]).expand(4),
        key=key, value=value,
    )  # fmt: skip
    assert_same_pair((key, value), rows)
    assert_only_view_changed(key, before[0])
    assert_only_view_changed(value, before[1])


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=["no-batch", "no-tokens"])
def test_load_of_nothing(backend, lengths):
    rows, paged = load_case(lengths)
    assert_same_pair(backend.paged_cache_load(*paged), rows)
    assert_same_pair(backend.paged_cache_load(*paged[:3], offsets(lengths), cumsum=True), rows)


@never("interpreter")
def test_load_of_large_and_skewed_batches(backend):
    rng = random.Random(0)
    for batch in (1, 129, 1025, 3000):
        lengths = [rng.choice([0, 1, rng.randrange(40)]) for _ in range(batch)]
        lengths[rng.randrange(batch)] = 5000
        rows, paged = load_case(lengths)
        assert_same_pair(backend.paged_cache_load(*paged), rows)
        assert_same_pair(backend.paged_cache_load(*paged[:3], offsets(lengths), cumsum=True), rows)


def store_case(tokens=11, kv_heads=2, d=32, dv=16, page=4, dtype=F16, kv_layout="NHD", fill=random_bits):
    """Distinct shuffled slots, a few of them negative."""
    blocks = tokens // page + 2
    middle = (page, kv_heads) if kv_layout == "NHD" else (kv_heads, page)
    slots = torch.randperm(blocks * page)[:tokens].int()
    slots[1::5], slots[3::7] = -1, -(2**31)
    return {
        "key": fill(tokens, kv_heads, d, dtype=dtype),
        "value": fill(tokens, kv_heads, dv, dtype=dtype),
        "key_cache": fill(blocks, *middle, d, dtype=dtype),
        "value_cache": fill(blocks, *middle, dv, dtype=dtype),
        "slot_mapping": slots,
        "kv_layout": kv_layout,
    }


def check_store(backend, case):
    expected = {
        name: oracle.stored(
            case[name], case[f"{name}_cache"], case["slot_mapping"], scale=case.get(scale), kv_layout=case["kv_layout"]
        )
        for name, scale in (("key", "k_scale"), ("value", "v_scale"))
        if case[name] is not None
    }
    assert backend.paged_cache_store(**case) is None
    for name, after in expected.items():
        compare = oracle.assert_rounded if after.dtype == torch.float64 else oracle.assert_same_bits
        compare(case[f"{name}_cache"], after, f"{name}_cache")


@STORED
@LAYOUTS
def test_store_copies_bits(backend, dtype, kv_layout):
    check_store(backend, store_case(dtype=dtype, kv_layout=kv_layout))


@SIZES
def test_store_sizes(backend, kv_heads, d, dv, page):
    check_store(backend, store_case(5, kv_heads, d, dv, page))


@INDICES
def test_store_index_dtypes(backend, index_dtype):
    slots = [7, 0, 3] if index_dtype == torch.uint32 else [7, 1 - 2**32, 3]  # its low half is slot 1
    check_store(backend, store_case(3) | {"slot_mapping": ints(slots, index_dtype)})


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize(
    "scales",
    [
        {"k_scale": 0.3, "v_scale": -7.0},
        {"k_scale": torch.tensor(0.3)},
        {"k_scale": torch.tensor([3.0]), "v_scale": spaced(torch.tensor([0.1, 5.0]))},
    ],
    ids=["numbers", "key-only", "per-head"],
)
def test_store_divides_by_scales(backend, dtype, scales):
    check_store(backend, store_case(dtype=dtype, fill=randn) | scales)


def test_store_of_keys_alone(backend):
    check_store(backend, store_case() | {"value": None, "value_cache": None})


def test_store_of_nothing(backend):
    check_store(backend, store_case(0))


def test_store_takes_views(backend):
    case = store_case()
    case.update({name: strided(case[name]) for name in ("key", "value", "key_cache", "value_cache")})
    before = {name: whole_storage(case[name]).clone() for name in ("key_cache", "value_cache")}
    check_store(backend, case | {"slot_mapping": spaced(case["slot_mapping"])})
    for name, storage in before.items():
        assert_only_view_changed(case[name], storage)


def test_store_into_halves_of_one_tensor(backend):
    case = store_case()
    case["key_cache"], case["value_cache"] = random_bits(4, 4, 2, 48).split([32, 16], -1)
    check_store(backend, case)


def test_repeated_slot_spoils_no_other(backend):
    case = store_case(4) | {"slot_mapping": ints([5, 2, 5, 6])}
    expected = oracle.stored(case["key"], case["key_cache"], case["slot_mapping"]).flatten(0, 1)
    backend.paged_cache_store(**case)
    others = torch.arange(len(expected)) != 5
    oracle.assert_same_bits(case["key_cache"].flatten(0, 1)[others], expected[others])


@never("interpreter")
def test_store_of_many_tokens(backend):
    check_store(backend, store_case(70000 if backend.name == "cuda" else 3000, page=16))
