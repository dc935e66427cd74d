import pytest
import torch

from npu_paged_ops import atb
from npu_paged_ops.testing import hostile_cache
from tests import oracle
from tests.atb.common import call, cpu_and_cuda, lengths_anywhere
from tests.backend import F16, F32, only
from tests.cases import assert_only_view_changed, ints, offsets, randn, strided, whole_storage

pytestmark = cpu_and_cuda

LENGTHS = [40, 0, 19]


def source(page=16, dtype=F16, index_dtype=torch.int32):
    key, value = ((50 * torch.randn(sum(LENGTHS), 2, d)).to(dtype) for d in (32, 8))
    paged = hostile_cache(key, value, LENGTHS, page_size=page, index_dtype=index_dtype)
    return key, value, dict(zip(("key_cache", "value_cache", "block_table", "context_lens"), paged, strict=True))


@lengths_anywhere
@pytest.mark.parametrize("dtype", [F16, torch.int8])
def test_load_allocates_and_needs_no_starts(backend, where, dtype):
    key, value, arguments = source(dtype=dtype)
    loaded = call(backend, atb.npu_paged_cache_load, arguments, host=["context_lens"] * (where == "host"))
    oracle.assert_same_bits(loaded[0], key)
    oracle.assert_same_bits(loaded[1], value)


@lengths_anywhere
@pytest.mark.parametrize(
    ("page", "index_dtype"),
    [(16, torch.int32), (3, torch.int32), pytest.param(16, torch.int64, marks=only("reference")), (16, torch.uint32)],
)
def test_load_floors_starts_to_a_block(backend, where, page, index_dtype):
    key, value, arguments = source(page)
    arguments |= {"context_lens": ints([14, 0, 14]), "seq_starts": ints([page + 2, 0, page - 1], index_dtype)}
    loaded = call(backend, atb.npu_paged_cache_load, arguments, host=["context_lens", "seq_starts"] * (where == "host"))
    rows = [*range(page, page + 14), *range(40, 54)]
    oracle.assert_same_bits(loaded[0], key[rows])
    oracle.assert_same_bits(loaded[1], value[rows])


def test_load_with_offsets_fills_strided_outputs_and_returns_them(backend):
    key, value, arguments = source()
    outputs = {name: strided(torch.full((64, 2, d), 7, dtype=F16)) for name, d in (("key", 32), ("value", 8))}
    arguments |= {"context_lens": offsets(LENGTHS) + 2, "cumsum": True}
    returned = call(backend, atb.npu_paged_cache_load, arguments | outputs)
    for out, same, expected in zip(outputs.values(), returned, (key, value), strict=True):
        assert same is out
        oracle.assert_same_bits(out[2:61], expected)
        assert (out[:2] == 7).all() and (out[61:] == 7).all()


def test_load_names_the_nz_layout(backend):
    _, _, arguments = source()
    with pytest.raises(NotImplementedError, match="NZ"):
        call(backend, atb.npu_paged_cache_load, arguments | {"key": randn(59, 64), "value": randn(59, 16)})


def stores(dtype=F16, index_dtype=torch.int32):
    pools = {name: (50 * torch.randn(3, 16, 2, d)).to(dtype) for name, d in (("key_cache", 32), ("value_cache", 8))}
    rows = {name: (50 * torch.randn(4, 2, d)).to(dtype) for name, d in (("key", 32), ("value", 8))}
    return rows | pools | {"slot_indices": ints([47, -1, 0, 17], index_dtype)}


@pytest.mark.parametrize(("dtype", "index_dtype"), [(F16, torch.int32), (torch.int8, torch.int32), (F32, torch.int64)])
def test_store_skips_negative_slots(backend, dtype, index_dtype):
    arguments = stores(dtype, index_dtype)
    expected = {
        name: oracle.stored(arguments[name], arguments[f"{name}_cache"], arguments["slot_indices"])
        for name in ("key", "value")
    }
    assert call(backend, atb._npu_reshape_and_cache, arguments) is None
    for name, cache in expected.items():
        oracle.assert_same_bits(arguments[f"{name}_cache"], cache)


def test_store_of_one_cache_writes_a_strided_cache_in_place(backend):
    arguments = stores()
    key, cache, slots = arguments["key"].mT.contiguous().mT, strided(arguments["key_cache"]), arguments["slot_indices"]
    expected, before = oracle.stored(key.contiguous(), cache, slots), whole_storage(cache).clone()
    backend.call(atb._npu_reshape_and_cache_siso, key, cache, slots)
    oracle.assert_same_bits(cache, expected)
    assert_only_view_changed(cache, before)


def test_empty_store_changes_nothing(backend):
    arguments = stores()
    before = arguments["key_cache"].clone()
    empty = {name: arguments[name][:0] for name in ("key", "value", "slot_indices")}
    call(backend, atb._npu_reshape_and_cache, arguments | empty)
    assert torch.equal(arguments["key_cache"], before)


def test_store_names_the_nz_layout(backend):
    nz = {"key_cache": randn(3, 4, 16, 16), "value_cache": randn(3, 1, 16, 16)}
    with pytest.raises(NotImplementedError, match="NZ"):
        call(backend, atb._npu_reshape_and_cache, stores() | nz)


def test_slots_and_block_ids_are_range_checked(backend, monkeypatch):
    monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "1")
    arguments = stores() | {"slot_indices": ints([0, 1, 2, 48])}
    before = arguments["key_cache"].clone()
    with pytest.raises(IndexError, match=r"slot_indices\[3\]"):
        call(backend, atb._npu_reshape_and_cache, arguments)
    assert torch.equal(arguments["key_cache"], before)

    _, _, arguments = source()
    arguments["block_table"][2, 1] = 99
    with pytest.raises(IndexError, match=r"block_table\[2, 1\]"):
        call(backend, atb.npu_paged_cache_load, arguments)
