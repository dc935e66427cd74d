"""A step with no sequences, or with none that has a key, is valid for every attention."""

import pytest
import torch

from npu_paged_ops import atb
from tests.atb.common import HEADS, call, cpu_and_cuda, hiding, lengths_anywhere, triangle
from tests.backend import F16
from tests.cases import ints, randn

pytestmark = [cpu_and_cuda, pytest.mark.parametrize("batch", [0, 2])]


def paged(batch):
    caches = {name: randn(1, 16, 2, 32) for name in ("key_cache", "value_cache")}
    rows = {"query": randn(batch, 4, 32), "out": torch.full((batch, 4, 32), 7, dtype=F16)}
    return caches | rows | HEADS | {"block_table": ints([0] * batch)[:, None], "context_lens": ints([0] * batch)}


@lengths_anywhere
def test_decode(backend, batch, where):
    arguments = paged(batch)
    call(backend, atb._npu_paged_attention, arguments, ["context_lens"] * (where == "host"))
    assert (arguments["out"] == 7).all()


@pytest.mark.parametrize("name", ["_npu_paged_attention_splitfuse", "_npu_flash_attention_qlens"])
def test_prefill(backend, batch, name):
    arguments = paged(batch) | {"seq_len": ints([1] * batch), "mask": hiding(triangle(128), F16)}
    call(backend, getattr(atb, name), arguments)
    assert (arguments["out"] == 7).all()


def test_unpaged(backend, batch):
    query, key, lengths = randn(batch, 4, 32), randn(0, 4, 32), ints([[1] * batch, [0] * batch])
    out = torch.full_like(query, 7)
    backend.call(atb._npu_flash_attention, query, key[:, :2], key[:, :2], randn(8, 8), lengths, 0.2, 4, 2, out)
    assert (out == 7).all()
    parts = query, query[..., :16], key, key[..., :16], key
    out, lse = backend.call(atb.npu_ring_mla, *parts, randn(8, 8), lengths, 4, 4, mask_type="mask_type_triu")
    assert torch.equal(out, torch.zeros_like(query)) and torch.equal(lse, torch.full((4, batch), -torch.inf))


def test_mla(backend, batch):
    tensors = randn(batch, 4, 64), randn(batch, 4, 16), randn(1, 16, 1, 64), randn(1, 16, 1, 16)
    table = paged(batch)["block_table"]
    out, lse = backend.call(atb.npu_multi_head_latent_attention, *tensors, table, [0] * batch, 4, 0.1, 1, True)
    assert torch.equal(out, torch.zeros_like(tensors[0])) and lse.shape == (batch, 4, 1) and lse.isneginf().all()
