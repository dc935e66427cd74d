"""Seeded shapes for the corners of the Ascend tiling: tiles of every kind, cuts, and rows wider than a buffer."""

import random

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F16, F32
from tests.calls import assert_right, snapshot
from tests.cases import attention_case, check_attention, ints, mla_case, randn, random_bits, rope_tables, strided

pytestmark = pytest.mark.ascend

HEAD_SIZES = [1, 7, 8, 16, 24, 40, 64, 72, 128, 136, 200, 256, 272, 512, 569, 576]


def start(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def sequences(r, heads):
    lengths = [r.choice([0, 1, 15, 127, 128, 129, 512, 513, r.randint(1, 1500)]) for _ in range(r.randint(1, 4))]
    longest = max(400 // heads, 2)
    return lengths, r.choice([None, [r.choice([0, 1, 1, 2, 3, r.randint(1, longest)]) for _ in lengths]])


def common_settings(r):
    return {
        "page": r.choice([1, 3, 16, 24, 128, 200]),
        "dtype": r.choice([F16, BF16, F32]),
        "index_dtype": r.choice([torch.int32, torch.int64, torch.uint32]),
        "batch_invariant": r.random() < 0.2,
    }


@pytest.mark.parametrize("seed", range(120))
def test_attention(npu, seed):
    r = start(seed)
    kv_heads, group = r.choice([1, 1, 2, 3]), r.choice([1, 1, 2, 3, 4, 7, 16, 33, 65, 130])
    heads, (lengths, query_lens) = kv_heads * group, sequences(r, kv_heads * group)
    options = {
        "window": r.choice([1, 5, 130, 600]),
        "softcap": r.choice([0.5, 30.0, 1e6]),
        "sinks": torch.randn(heads),
        "alibi_slopes": torch.rand(heads) / 8,
        "k_scale": torch.rand(kv_heads) + 0.5,
        "v_scale": r.choice([0.3, torch.rand(kv_heads)]),
        "kv_layout": "HND",
    }
    options = {name: value for name, value in options.items() if r.random() < 0.3}
    if query_lens is not None:
        options |= {"padding": r.choice([0, 0, 3]), "causal": "window" in options or r.random() < 0.8}
    d, dv = r.choice(HEAD_SIZES), r.choice([None, r.choice(HEAD_SIZES)])
    case = attention_case(
        lengths, query_lens, heads=heads, kv_heads=kv_heads, d=d, dv=dv, **common_settings(r), **options
    )
    if r.random() < 0.3:
        shape = len(case["query"]), r.choice([1, heads]), max(lengths) + 1
        case["bias"] = randn(*shape, dtype=r.choice([F32, case["query"].dtype]))
        case["bias"].masked_fill_(torch.rand(shape) < 0.1, -torch.inf)
    if r.random() < 0.3:
        case |= {name: strided(case[name]) for name in ("query", "key_cache", "value_cache")}
    check_attention(npu, case)


@pytest.mark.parametrize("seed", range(30))
def test_mla(npu, seed):
    r = start(seed)
    heads, (latent, rope) = r.choice([1, 5, 16, 70, 128]), r.choice([(512, 64), (569, 7), (1, 575), (20, 4), (130, 33)])
    check_attention(npu, mla_case(*sequences(r, heads), heads=heads, latent=latent, rope=rope, **common_settings(r)))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_strides_too_long_for_one_cube_load(npu, dtype):
    case = attention_case([40, 9], [3, 2], heads=4, kv_heads=2, page=4, dtype=dtype)
    for name in ("query", "key_cache", "value_cache"):
        x = case[name]
        pool = torch.empty(x.shape[1], max(70000, x[:, 0].numel()), dtype=dtype)[:, : x[:, 0].numel()]
        case[name] = pool.unflatten(1, x[:, 0].shape).transpose(0, 1).copy_(x)
    check_attention(npu, case)


def row_shape(r):
    """Tokens, heads and a head size."""
    size = r.choice([2, 6, 32, 50, 64, 128, 1022, 1024, 1026, 2100, 9000, 23000])
    heads = r.choice([1, 2, 3] if size > 1000 else [1, 2, 8, 40, 150, 600])
    return r.randint(1, min(max(400000 // (heads * size), 2), 3000)), heads, size


def some_layout(r, x):
    return r.choice([x, strided(x), x.transpose(-2, -3).contiguous().transpose(-2, -3)])


def paging(r, tokens):
    """The first axes of a cache, and slots in runs as a prefill has them."""
    page = r.choice([1, 5, 16, 128])
    blocks = -(-tokens // page) + 1
    table = torch.randperm(blocks)
    return (blocks, page), table, (table[:, None] * page + torch.arange(page)).flatten()[:tokens]


@pytest.mark.parametrize("seed", range(30))
def test_store_then_load(npu, seed):
    r = start(seed)
    (tokens, heads, size), dtype = row_shape(r), r.choice([torch.int8, BF16, F32])
    pages, table, slots = paging(r, tokens)
    rows = [some_layout(r, random_bits(tokens, heads, d, dtype=dtype)) for d in (size, size // 2)]
    caches = [some_layout(r, random_bits(*pages, *x.shape[1:], dtype=dtype)) for x in rows]
    expected = [oracle.stored(x, cache, slots) for x, cache in zip(rows, caches, strict=True)]
    npu.paged_cache_store(*rows, *caches, slots)
    first = r.randrange(tokens)
    outs = {name: some_layout(r, torch.zeros_like(x[first:])) for name, x in zip(("key", "value"), rows, strict=True)}
    npu.paged_cache_load(*caches, table[None], ints([tokens - first]), seq_starts=ints([first]), **outs)
    for x, cache, after, loaded in zip(rows, caches, expected, outs.values(), strict=True):
        oracle.assert_same_bits(cache, after.view(dtype))
        oracle.assert_same_bits(loaded, x[first:])


@pytest.mark.parametrize("seed", range(60))
def test_rope_alone_and_fused(npu, seed):
    r = start(seed)
    (tokens, heads, size), dtype = row_shape(r), r.choice([F16, BF16, F32])
    cos, sin = rope_tables(50, r.choice([size, size, size // 2, 2]), r.choice([dtype, F32]))
    positions = r.choice([torch.arange(tokens) % 50, torch.randint(50, (tokens,))])
    tables = {"positions": positions, "cos": cos, "sin": sin, "style": r.choice(["neox", "gptj"])}
    query, key, value = (some_layout(r, randn(tokens, heads, size, dtype=dtype)) for _ in "qkv")

    case = {"x": key, "out": some_layout(r, torch.zeros_like(key)), **tables}
    assert_right("rope", snapshot(case), case, npu.rope(**case))

    pages, _, slots = paging(r, tokens)
    slots[torch.rand(tokens) < 0.1] = -1
    caches = [some_layout(r, randn(*pages, heads, size, dtype=dtype)) for _ in "kv"]
    scales = r.choice([(None, None), (torch.rand(heads) + 0.5, 0.7)])
    stored = [oracle.stored(x, cache, slots, scale=scale) for x, cache, scale in zip(
        (case["out"], value), caches, scales, strict=True
    )]  # fmt: skip
    rotated = oracle.rope(query, **tables)
    npu.rope_and_store(
        query, key, value, key_cache=caches[0], value_cache=caches[1], slot_mapping=slots, k_scale=scales[0],
        v_scale=scales[1], **tables,
    )  # fmt: skip
    oracle.assert_rounded(query, rotated)
    for cache, after in zip(caches, stored, strict=True):
        (oracle.assert_same_bits if scales[1] is None else oracle.assert_rounded)(cache, after)


@pytest.mark.parametrize("seed", range(20))
def test_merge(npu, seed):
    r = start(seed)
    shape, dtype = row_shape(r), r.choice([F16, BF16, F32])
    parts = []
    for _ in "ab":
        empty = torch.rand(shape[:2]) < 0.2
        lse = (4 * torch.randn(shape[:2])).masked_fill(empty, -torch.inf)
        out = randn(*shape, dtype=dtype).masked_fill(empty[..., None], torch.nan)
        parts += [some_layout(r, out), r.choice([lse, lse.T.contiguous().T])]
    oracle.assert_attention(npu.merge_attention(*parts), oracle.merge_attention(*parts))
