"""The reference works in chunks, so a long prefill never holds its whole score matrix."""

import pytest
import torch

import npu_paged_ops
from benchmarks.memory import peak_bytes
from tests import oracle
from tests.backend import F16, only
from tests.cases import ints, offsets

LENGTH = 16384


@pytest.mark.parametrize(
    ("queries", "heads", "kv_heads"),
    [  # The whole case takes a core minutes. These two parts of it would each need 1 GiB of scores.
        pytest.param(512, 32, 8, marks=only("reference")),
        pytest.param(LENGTH, 1, 1, marks=only("reference")),
        pytest.param(LENGTH, 32, 8, marks=only("cuda")),
    ],
)
@pytest.mark.cached
def test_long_prefill_needs_little_memory(backend, queries, heads, kv_heads):
    device = backend.device
    query = torch.randn(queries, heads, 128, dtype=F16, device=device)
    caches = torch.randn(2, LENGTH // 16, 16, kv_heads, 128, dtype=F16, device=device).unbind()
    table, lengths = torch.randperm(LENGTH // 16)[None].to(device), ints([LENGTH]).to(device)
    starts, out = offsets([queries]).to(device), torch.empty_like(query)
    with npu_paged_ops.use_backend("reference"):
        peak = peak_bytes(device, lambda: npu_paged_ops.paged_prefill(query, *caches, table, lengths, starts, out=out))
    assert 0 < peak < 2**29
    oracle.assert_attention(out[-2:], oracle.paged_prefill(query[-2:], *caches, table, lengths, offsets([2])))
