"""Sizes far past the other tests'. Inputs are made on the GPU, and the oracle judges samples of the result there."""

import pytest
import torch

import npu_paged_ops as ops
from benchmarks.memory import peak_bytes
from tests import oracle
from tests.backend import BF16, only
from tests.cases import offsets

pytestmark = only("cuda")

MAX_SCRATCH, MAX_INVARIANT_SCRATCH, MAX_INDEXER_SCRATCH = 80 << 20, 1 << 30, 256 << 20


@pytest.fixture(autouse=True)
def _start(backend, gpu_memory):
    torch.cuda.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, dtype=BF16, device="cuda")


def paged(lengths, page=16, kv_heads=2, d=128, spare_blocks=0):
    """Caches, a table of shuffled pages, and the lengths. The sequences have the last blocks."""
    lengths = torch.as_tensor(lengths, device="cuda").int()
    counts = -(-lengths // page)
    used, total = torch.arange(int(counts.max()), device="cuda") < counts[:, None], int(counts.sum())
    table = torch.full(used.shape, -1, dtype=torch.int32, device="cuda")
    table[used] = spare_blocks + torch.randperm(total, dtype=torch.int32, device="cuda")
    caches = [torch.empty(spare_blocks + total, page, kv_heads, d, dtype=BF16, device="cuda") for _ in "kv"]
    for cache in caches:
        cache[spare_blocks:].normal_()
    return *caches, table, lengths


def attend(operator, query, *arguments, scratch=MAX_SCRATCH, **options):
    """`(out, lse)`, from a call whose scratch stays within what the docs state."""
    out, results = torch.full_like(query, torch.nan), []
    peak = peak_bytes("cuda", lambda: results.extend(operator(query, *arguments, out=out, return_lse=True, **options)))
    assert peak - results[1].nbytes <= scratch
    assert out.isfinite().all()
    return results


def assert_rows_right(result, rows, expected):
    oracle.assert_attention(tuple(x[rows] for x in result), expected)


# A flat softmax over so many keys would average any mistake away. With this scale, a few hundred keys decide each row.
SHARP = {"scale": 0.3}


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}], ids=["plain", "invariant"])
def test_a_context_of_a_million_tokens(options):
    case, query, options = paged([2**20 + 3]), randn(4, 8, 128), options | SHARP
    expected = oracle.paged_prefill(query, *case, offsets([4]), **options)
    oracle.assert_attention(tuple(attend(ops.paged_prefill, query, *case, offsets([4]).cuda(), **options)), expected)
    last = oracle.Attention(*[x[3:] for x in expected])
    oracle.assert_attention(tuple(attend(ops.paged_decode, query[3:], *case, **options)), last)
    for rows, right in zip(ops.paged_cache_load(*case), oracle.paged_cache_load(*case), strict=True):
        oracle.assert_same_bits(rows, right)


@pytest.mark.parametrize("heads", [16, 64])
def test_mla_on_a_million_tokens(heads):
    cache, _, *paging = paged([2**20 + 3], page=64, kv_heads=1, d=576)
    arguments = *randn(1, heads, 576).split([512, 64], -1), *cache.split([512, 64], -1), *paging
    result = attend(ops.mla_decode, *arguments, scale=0.15)
    oracle.assert_attention(tuple(result), oracle.mla_decode(*arguments, scale=0.15))


def test_a_hundred_thousand_sequences():
    batch = 100_000
    lengths = torch.randint(0, 60, (batch,))
    lengths[::9973] = 3000
    *caches, table, lengths = case = paged(lengths)
    sample = torch.tensor([0, 127, 128, 9973, 65535, 65536, batch - 1, *torch.randint(batch, (150,)).tolist()]).cuda()
    sampled = *caches, table[sample], lengths[sample]

    query = randn(batch, 8, 128)
    assert_rows_right(attend(ops.paged_decode, query, *case), sample, oracle.paged_decode(query[sample], *sampled))
    result = attend(ops.paged_decode, query, *case, scratch=MAX_INVARIANT_SCRATCH, batch_invariant=True)
    assert_rows_right(result, sample, oracle.paged_decode(query[sample], *sampled))

    query, rows = randn(2 * batch, 8, 128), torch.stack([2 * sample, 2 * sample + 1], 1).flatten()
    result = attend(ops.paged_prefill, query, *case, offsets([2] * batch).cuda())
    assert_rows_right(result, rows, oracle.paged_prefill(query[rows], *sampled, offsets([2] * len(sample))))

    starts = lengths.cumsum(0) - lengths
    rows = torch.cat([starts[b] + torch.arange(lengths[b], device="cuda") for b in sample.tolist()])
    for loaded, right in zip(ops.paged_cache_load(*case), oracle.paged_cache_load(*sampled), strict=True):
        oracle.assert_same_bits(loaded[rows], right)


@pytest.mark.parametrize("window", [None, 4096])
def test_a_prefill_of_128k_tokens(window):
    tokens, options = 1 << 17, SHARP | {"window": window}
    *paging, lengths = paged([tokens])
    query = randn(tokens, 8, 128)
    result = attend(ops.paged_prefill, query, *paging, lengths, offsets([tokens]).cuda(), **options)
    for stop in (40, 5000, 65556, 100_001, tokens):  # earlier queries are the last ones of a shorter context
        rows = slice(stop - 40, stop)
        expected = oracle.paged_prefill(query[rows], *paging, torch.tensor([stop]), offsets([40]), **options)
        assert_rows_right(result, rows, expected)


def test_a_cache_past_2_to_the_31_elements():
    """The sequences' blocks lie on both sides of that element."""
    *caches, table, _ = case = paged([9000, 300, 2100], spare_blocks=2**31 // (16 * 2 * 128) - 300)
    assert caches[0].numel() > 2**31
    tokens = torch.arange(9000, device="cuda")
    key, value, query = randn(9000, 2, 128), randn(9000, 2, 128), randn(204, 8, 128)
    ops.paged_cache_store(key, value, *caches, table[0, tokens // 16] * 16 + tokens % 16)
    loaded, in_cache = ops.paged_cache_load(*case), oracle.paged_cache_load(*case)
    for stored, rows, right in zip((key, value), loaded, in_cache, strict=True):
        oracle.assert_same_bits(right[:9000], stored)
        oracle.assert_same_bits(rows, right)

    result = attend(ops.paged_decode, query[:3], *case, **SHARP)
    oracle.assert_attention(tuple(result), oracle.paged_decode(query[:3], *case, **SHARP))
    result = attend(ops.paged_prefill, query, *case, offsets([3, 200, 1]).cuda(), **SHARP)
    oracle.assert_attention(tuple(result), oracle.paged_prefill(query, *case, offsets([3, 200, 1]), **SHARP))


@pytest.mark.parametrize(
    ("queries", "keys", "spare_pages"), [(8192, 1 << 17, 0), (3, 2**20 + 3, 0), (70, 9000, 1 << 20)]
)
def test_the_indexer_on_many_queries_long_contexts_and_wide_tables(queries, keys, spare_pages):
    """Small integers make every logit exact."""
    cache, _, table, lengths = paged([keys], page=64, kv_heads=1)
    cache, table = cache.round(), torch.nn.functional.pad(table, (0, spare_pages), value=-1)
    query, weights = randn(queries, 64, 128).round(), randn(queries, 64).round()
    out = torch.full((queries, 2048), -7, dtype=torch.int32, device="cuda")
    options = {"top_k": 2048, "cu_seqlens_q": offsets([queries]).cuda(), "out": out}
    peak = peak_bytes("cuda", lambda: ops.lightning_indexer(query, weights, cache, table, lengths, **options))
    assert peak <= MAX_INDEXER_SCRATCH and (out >= 0).all()
    all_keys = cache[table[0, : -(-keys // 64)]].flatten(0, 2).double()
    for t in {0, queries - 1, *torch.randint(queries, (20,)).tolist()}:
        logits = weights[t].double() @ (query[t].double() @ all_keys[: keys - queries + t + 1].T).relu()
        expected = logits.argsort(descending=True, stable=True)[:2048]
        assert torch.equal(out[t].sort().values.long(), expected.sort().values)


def test_sparse_mla_of_a_long_prompt():
    queries, keys = 8192, 1 << 17
    cache, _, table, lengths = paged([keys], page=64, kv_heads=1, d=576)
    query, indices = randn(queries, 16, 576), torch.randint(keys, (queries, 2048), dtype=torch.int32, device="cuda")
    caches, options = cache.split([512, 64], -1), {"scale": 0.15, "cu_seqlens_q": offsets([queries]).cuda()}
    result = attend(ops.sparse_mla, *query.split([512, 64], -1), *caches, table, lengths, indices, **options)
    for t in (0, 4097, queries - 1):
        rows, seen = slice(t, t + 1), torch.tensor([keys - queries + t + 1])
        expected = oracle.sparse_mla(*query[rows].split([512, 64], -1), *caches, table, seen, indices[rows], scale=0.15)
        assert_rows_right(result, rows, expected)
