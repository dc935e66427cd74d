"""Scatter, gather and MLA's store."""

import pytest
import torch

from npu_paged_ops import npu
from npu_paged_ops.testing import hostile_cache
from tests import oracle
from tests.atb.common import cpu_and_cuda
from tests.backend import BF16, F16
from tests.cases import ints, offsets, randn, random_bits
from tests.npu.test_layers import rms_norm, turn

pytestmark = cpu_and_cuda
SLOTS = [17, -1, 0, 47]


def scatter_call(dtype=F16):
    shapes = {"key": (4, 2, 64), "value": (4, 2, 32), "key_cache": (3, 16, 2, 64), "value_cache": (3, 16, 2, 32)}
    return {name: random_bits(*shape, dtype=dtype) for name, shape in shapes.items()} | {"slot_mapping": ints(SLOTS)}


def as_nz(cache):
    """[N, Hk, D / c, P, c]"""
    return cache.unflatten(3, (-1, 32 // cache.itemsize)).permute(0, 2, 3, 1, 4).contiguous()


@pytest.mark.parametrize("dtype", [F16, torch.int8])
@pytest.mark.parametrize(
    ("options", "arrange"),
    [({"cache_mode": "Norm"}, torch.clone), ({"cache_mode": None}, torch.clone), ({}, as_nz),
     ({"cache_mode": "PA_NZ"}, lambda x: as_nz(x).flatten(1, 2))],
)  # fmt: skip
def test_scatter_and_its_functional_twin(backend, dtype, options, arrange):
    call, names = scatter_call(dtype), ("key_cache", "value_cache")
    expected = [arrange(oracle.stored(call[name[:-6]], call[name], ints(SLOTS))) for name in names]
    call |= {name: arrange(call[name]) for name in names}
    before = call["key_cache"].clone()
    copies = backend.call(npu.npu_scatter_pa_kv_cache_functional, **call, **options)
    oracle.assert_same_bits(call["key_cache"], before)
    backend.call(npu.npu_scatter_pa_kv_cache, **call, **options)
    for name, copy, right in zip(names, copies, expected, strict=True):
        oracle.assert_same_bits(call[name], right)
        oracle.assert_same_bits(copy, right)


def test_the_default_mode_refuses_an_nd_cache_before_it_writes_the_other(backend):
    call = scatter_call()
    call["key_cache"] = as_nz(call["key_cache"])
    before = call["key_cache"].clone()
    with pytest.raises(ValueError, match=r"value_cache must .* cache_mode='Norm'"):
        backend.call(npu.npu_scatter_pa_kv_cache, **call)
    oracle.assert_same_bits(call["key_cache"], before)


@pytest.mark.parametrize("cumsum", [False, True])
def test_gather_floors_its_offsets_to_a_block(backend, cumsum):
    key, value = randn(60, 2, 32), randn(60, 2, 8)
    source = *hostile_cache(key, value, [40, 20], page_size=16)[:3], offsets([20, 3]) if cumsum else ints([20, 3])
    outputs, options = (randn(23, 2, 32), randn(23, 2, 8)), {"seq_offset": ints([21, 5]), "is_seq_lens_cumsum": cumsum}
    copies = backend.call(npu.npu_gather_pa_kv_cache_functional, *source, *outputs, **options)
    assert not torch.equal(outputs[0], copies[0])
    backend.call(npu.npu_gather_pa_kv_cache, *source, *outputs, **options)
    for result, x in zip((*outputs, *copies), (key, value) * 2, strict=True):
        oracle.assert_same_bits(result, torch.cat([x[16:36], x[40:43]]))


def mla_store_call(batch=2, tokens=2, dtype=F16):
    shapes = {
        "kv": (batch, 1, tokens, 96), "gamma": (64,), "cos": (batch, 1, tokens, 32), "sin": (batch, 1, tokens, 32),
        "k_cache": (3, 16, 1, 32), "ckv_cache": (3, 16, 1, 64),
    }  # fmt: skip
    return {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()} | {"index": ints(SLOTS, torch.int64)}


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("mode", ["PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"])
def test_mla_store_writes_its_caches_in_place(backend, mode, dtype):
    call, slots = mla_store_call(dtype=dtype), SLOTS
    if "BLK" in mode:
        call = mla_store_call(2, 18, dtype) | {"index": ints([35, 0, -1, 16], torch.int64)}
        slots = [*range(32, 48), 0, 1, *[-1] * 16, 16, 17]
    arrange = (lambda x: as_nz(x).view(x.shape)) if "NZ" in mode else torch.clone
    before = call["k_cache"], call["ckv_cache"]
    call["k_cache"], call["ckv_cache"] = map(arrange, before)
    results = backend.call(npu.npu_kv_rmsnorm_rope_cache, **call, cache_mode=mode, is_output_kv=True)
    rope = call["kv"][..., [*range(64, 96, 2), *range(65, 96, 2)]]
    oracle.assert_rounded(results[2], turn(rope, call["cos"], call["sin"], "half"))
    oracle.assert_rounded(results[3], rms_norm(call["kv"][..., :64], call["gamma"], 1e-5)[0])
    for name, cache, returned, rows in zip(("k_cache", "ckv_cache"), before, results, results[2:], strict=False):
        expected = arrange(oracle.stored(rows.reshape(len(slots), 1, -1), cache, ints(slots)))
        oracle.assert_same_bits(call[name], expected)
        oracle.assert_same_bits(returned, expected)
