"""Faults that users of other paged kernels have met, each with its right value worked out by hand.

Those about compilation, graphs, streams and devices are in test_compile.py, test_serving.py and test_streams.py.
"""

import math

import pytest
import torch

from npu_paged_ops.testing import hostile_cache
from tests import oracle
from tests.backend import F16, F32, never
from tests.cases import attend, attention_case, check_attention, ints, nans, offsets, randn, rope_tables

ONE_TO_EIGHT = torch.arange(1.0, 9.0, dtype=F16)
QUARTER_TURN = torch.zeros(1, 2, dtype=F16), torch.ones(1, 2, dtype=F16)  # cos and sin, for 4 rotary channels
TURNED = {"gptj": [-2, 1, -4, 3, 5, 6, 7, 8], "neox": [-3, -4, 1, 2, 5, 6, 7, 8]}


def ramp(length, queries=1, d=64, dtype=F16, key=0.0, **settings):
    """A zero query, and a cache whose V[t] is t: the output is the mean of the visible positions."""
    value = torch.arange(length, dtype=dtype)[:, None, None].expand(-1, 1, d)
    paged = hostile_cache(torch.full_like(value, key), value, [length], **settings)
    return torch.zeros(queries, 1, d, dtype=dtype), *paged


def assert_rows(out, values, tolerance=0.0):
    """Every element of row i is values[i]."""
    expected = torch.tensor(values, dtype=torch.float64).view(-1, *[1] * (out.dim() - 1)).expand(out.shape)
    oracle.assert_within(out, expected, tolerance * expected.abs())


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_tail_of_the_last_page_is_not_multiplied_by_zero(backend, poison):
    query, key_cache, value_cache, *rest = ramp(3)
    caches = [x.nan_to_num(poison) for x in (key_cache, value_cache)]
    assert_rows(backend.paged_decode(query, *caches, *rest), [1.0])
    assert_rows(backend.paged_prefill(query, *caches, *rest, offsets([1])), [1.0])


def test_pages_left_of_the_window_may_be_freed(backend):
    query, *caches, table, lengths = ramp(40, first_tokens=[36])
    table[0, :2] = -1
    assert_rows(backend.paged_decode(query, *caches, table, lengths, window=4), [37.5])
    assert_rows(backend.paged_prefill(query, *caches, table, lengths, offsets([1]), window=4), [37.5])


def test_load_does_not_run_into_the_next_table_row(backend):
    cache = torch.arange(1, 65, dtype=F16).view(4, 16, 1, 1).repeat(1, 1, 1, 64)
    key, value = torch.zeros(2, 2, 1, 64, dtype=F16)
    arguments = cache, cache, ints([[0, 1], [2, 3]]), ints([1, 1])
    if backend.name == "reference":
        with pytest.raises(ValueError, match="seq_starts"):
            backend.paged_cache_load(*arguments, seq_starts=ints([32, 0]), key=key, value=value)
    else:
        backend.paged_cache_load(*arguments, seq_starts=ints([32, 0]), key=key, value=value)
        for rows in (key, value):
            assert (rows[0] <= 32).all() and (rows[1] == 33).all()


def test_unaligned_start_is_exact(backend):
    _, *paged, _ = ramp(32)
    assert_rows(backend.paged_cache_load(*paged, ints([14]), seq_starts=ints([5]))[1], range(5, 19))


def test_offsets_beyond_32_bits(backend):
    """Block 131072 starts at element 2^31. Only the pages touched cost a host any memory."""
    block = 131072
    key_cache, value_cache = (torch.empty(block + 1, 16, 8, 128, dtype=F16, device=backend.device) for _ in "kv")
    key, value, query = randn(3, 16, 8, 128)
    table, lengths, slots = ints([[block]]), ints([16]), torch.arange(16, dtype=torch.int32) + block * 16
    caches, low = (key_cache, value_cache), (key[None], value[None], ints([[0]]), lengths)

    backend.paged_cache_store(key, value, *caches, slots)
    loaded = backend.paged_cache_load(*caches, table, lengths)
    for rows, cache, copy in zip((key, value), caches, loaded, strict=True):
        oracle.assert_same_bits(cache[block].cpu(), rows)
        oracle.assert_same_bits(copy, rows)
    oracle.assert_attention(
        backend.paged_decode(query[:1], *caches, table, lengths), oracle.paged_decode(query[:1], *low)
    )
    oracle.assert_attention(
        backend.paged_prefill(query, *caches, table, lengths, offsets([16])),
        oracle.paged_prefill(query, *low, offsets([16])),
    )

    rotation = torch.arange(16), *rope_tables(16, 128)
    backend.rope_and_store(query, value, key, *rotation, *caches, slots)
    oracle.assert_rounded(key_cache[block].cpu(), oracle.rope(value, *rotation))
    oracle.assert_same_bits(value_cache[block].cpu(), key)


def test_rows_beyond_32_bits(backend):
    """The same for tensors other than caches: the third row of each starts at element 2^31."""
    pool = torch.empty(2**31 + 256, dtype=F16, device=backend.device)
    x, out = (pool.as_strided((3, 1, 64), (2**30, 64, 1), offset) for offset in (0, 128))
    case = attention_case([20, 3, 9], heads=1, kv_heads=1, d=64)
    x.copy_(case["query"])
    backend.paged_decode(**case | {"query": x}, out=out)
    oracle.assert_attention(out.cpu(), oracle.paged_decode(**case))
    rotation = torch.arange(3), *rope_tables(3, 64)
    backend.rope(x, *rotation, out=out)
    oracle.assert_rounded(out.cpu(), oracle.rope(case["query"], *rotation))


@pytest.mark.parametrize("query_lens", [None, [1, 1]], ids=["decode", "prefill"])
def test_padded_batch_row_is_written(backend, query_lens):
    out, lse = attend(backend, attention_case([3, 0], query_lens, heads=1, kv_heads=1, d=64), out=nans(2, 1, 64))
    assert (out[1] == 0).all() and lse[1] == -math.inf


def test_slot_minus_one_does_not_index_from_the_end(backend):
    caches = torch.full((2, 1, 16, 1, 64), 7.0, dtype=F16)
    backend.paged_cache_store(*torch.ones(2, 2, 1, 64, dtype=F16), *caches, ints([0, -1]))
    for cache in caches:
        assert_rows(cache[0], [1] + [7] * 15)


def test_two_empty_parts_merge_to_an_empty_one(backend):
    empty = torch.zeros(1, 1, 64, dtype=F16), torch.full((1, 1), -math.inf)
    out, lse = backend.merge_attention(*empty, *empty)
    assert (out == 0).all() and lse == -math.inf


def test_window_counts_the_query_itself(backend):
    assert_rows(backend.paged_decode(*ramp(3), window=2), [1.5])
    assert_rows(backend.paged_decode(*ramp(302), window=300), [151.5])  # a long window takes another Triton kernel
    assert_rows(backend.paged_prefill(*ramp(3, queries=3), offsets([3]), window=2), [0.0, 0.5, 1.5])


def test_causal_mask_is_aligned_bottom_right(backend):
    assert_rows(backend.paged_prefill(*ramp(5, queries=2), offsets([2])), [1.5, 2.0])


@pytest.mark.parametrize("width", [64, 1000])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_sink_counts_once_however_the_context_is_split(backend, width, batch_invariant):
    query, key_cache, value_cache, *rest = ramp(1024, table_width=width)
    options = {"sinks": torch.tensor([math.log(1024)]), "batch_invariant": batch_invariant}
    case = query, key_cache, torch.ones_like(value_cache), *rest
    assert_rows(backend.paged_decode(*case, **options), [0.5])
    if not batch_invariant:  # such a prefill is never split
        assert_rows(backend.paged_prefill(*case, offsets([1]), **options), [0.5])


def test_lse_is_a_natural_logarithm(backend):
    assert_rows(backend.paged_decode(*ramp(8), return_lse=True)[1], [math.log(8)], 1e-6)
    query, *paged = ramp(8, key=1.0)  # scores of 1, since a peak of 0 is the same in any base
    assert_rows(backend.paged_decode(query + 0.125, *paged, return_lse=True)[1], [1 + math.log(8)], 1e-6)
    assert_rows(backend.paged_prefill(query + 0.125, *paged, offsets([1]), return_lse=True)[1], [1 + math.log(8)], 1e-6)


@never("interpreter")
def test_row_alone_and_among_63_others(backend):
    lengths = [61 * b for b in range(64)]
    lengths[40] = 4096
    case = attention_case(lengths, heads=1, kv_heads=1, d=64, batch_invariant=True)
    alone = case | {name: case[name][40:41] for name in ("query", "block_table", "context_lens")}
    for part, whole in zip(attend(backend, alone), attend(backend, case), strict=True):
        oracle.assert_same_bits(part, whole[40:41])


@pytest.mark.parametrize("query_lens", [None, [4, 10]], ids=["decode", "prefill"])
def test_odd_sizes(backend, query_lens):
    check_attention(backend, attention_case([50, 10], query_lens, heads=7, kv_heads=1, d=80, page=3))


def test_views_of_a_fused_projection_and_one_pool(backend):
    qkv, pool = randn(2, 3, 1, 64), randn(4, 2, 16, 1, 64)
    (query, key, value), caches = qkv.unbind(1), pool.unbind(1)
    slots, table, lengths = ints([3 * 16 + 4, 16]), ints([[0, 3], [1, -1]]), ints([21, 1])
    qkv_before = qkv.clone()
    pool_after = torch.stack([oracle.stored(key, caches[0], slots), oracle.stored(value, caches[1], slots)], 1)
    backend.paged_cache_store(key, value, *caches, slots)
    out = backend.paged_decode(query, *caches, table, lengths)
    oracle.assert_attention(out, oracle.paged_decode(query, *pool_after.unbind(1), table, lengths))
    oracle.assert_same_bits(pool, pool_after)
    oracle.assert_same_bits(qkv, qkv_before)


@pytest.mark.parametrize("style", TURNED)
def test_partial_rotary(backend, style):
    out = backend.rope(ONE_TO_EIGHT.view(1, 1, 8), ints([0]), *QUARTER_TURN, style=style)
    assert out.flatten().tolist() == TURNED[style]


def test_each_call_uses_its_own_rope_table(backend):
    x, (zero, one) = ONE_TO_EIGHT.view(1, 1, 8), QUARTER_TURN
    assert backend.rope(x, ints([0]), zero, one).flatten().tolist() == TURNED["neox"]
    assert torch.equal(backend.rope(x, ints([0]), one, zero), x)


@pytest.mark.parametrize("page", [16, 128])
def test_prefill_is_the_same_at_any_page_size(backend, page):
    query, key, value = randn(3, 129, 1, 64)
    one_page = key[None], value[None], ints([[0]]), ints([129])
    out = backend.paged_prefill(query, *hostile_cache(key, value, [129], page_size=page), offsets([129]))
    oracle.assert_attention(out, oracle.paged_prefill(query, *one_page, offsets([129])))


def test_scores_beyond_the_range_of_float16(backend):
    query, *paged = ramp(3, key=64.0)
    for out, lse in (
        backend.paged_decode(query + 64, *paged, scale=1.0, return_lse=True),
        backend.paged_prefill(query + 64, *paged, offsets([1]), scale=1.0, return_lse=True),
    ):
        assert_rows(out, [1.0])
        assert_rows(lse, [262144 + math.log(3)], 2.0**-22)


@never("interpreter")
def test_more_sequences_than_a_grid_axis_holds(backend):
    batch, cache = 65536, torch.ones(1, 16, 1, 64, dtype=F16)
    query, out = torch.zeros(batch, 1, 64, dtype=F16), nans(batch, 1, 64)
    paged = cache, cache, ints([[0]] * batch), ints([1] * batch)
    assert (backend.paged_decode(query, *paged, out=out) == 1).all()
    assert (backend.paged_cache_load(*paged, key=nans(batch, 1, 64), value=nans(batch, 1, 64))[1] == 1).all()
    if backend.name == "cuda":
        # On Hopper, only a batch-invariant call has a program for each sequence.
        assert (backend.paged_decode(query, *paged, out=nans(batch, 1, 64), batch_invariant=True) == 1).all()
        assert (backend.paged_prefill(query, *paged, offsets([1] * batch), out=nans(batch, 1, 64)) == 1).all()


@pytest.mark.parametrize("width", [65, 72])
def test_store_into_unaligned_rows(backend, width):
    """At a width of 72 the strides are aligned, and only the address is not."""
    pools, rows = [torch.full((1, 16, 1, width), 7.0, dtype=F16) for _ in "kv"], randn(2, 2, 1, 64)
    backend.paged_cache_store(*rows, *[pool[..., 1:65] for pool in pools], ints([0, 1]))
    for pool, stored in zip(pools, rows, strict=True):
        assert torch.equal(pool[0, :2, :, 1:65], stored)
        assert (pool[..., 0] == 7).all() and (pool[..., 65:] == 7).all() and (pool[0, 2:] == 7).all()


def test_fused_store_never_leaves_the_unrotated_key(backend):
    tokens, runs = (16, 1) if backend.slow else (4096, 20)
    for _ in range(runs):
        query, key, value = ONE_TO_EIGHT.repeat(3, tokens, 1, 1)
        key_cache, value_cache = nans(2, tokens // 16, 16, 1, 8)
        rotation, slots = (ints([0] * tokens), *QUARTER_TURN), torch.randperm(tokens)
        backend.rope_and_store(query, key, value, *rotation, key_cache, value_cache, slots, style="gptj")
        assert (key_cache == torch.tensor(TURNED["gptj"])).all()


def test_wide_float32_heads(backend):
    case = ramp(130, queries=130, d=576, dtype=F32)
    assert_rows(backend.paged_prefill(*case, offsets([130])), [i / 2 for i in range(130)], 1e-5)
    assert_rows(backend.paged_decode(case[0][:1], *case[1:]), [64.5], 1e-5)
