"""The shapes, dtypes, strides and tolerances that FlashInfer, InfiniCore and torch_npu ask of their own kernels.

A GPU runs them all. Other backends run a seeded sample of the attention cases.
"""

import itertools
import random

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F16, F32, Mirror, only
from tests.cases import ints, nans, offsets, randn


def sampled(cases, *, reference, emulated, cheap):
    """Marks each case with the backends that run it. The interpreter draws from the `cheap` cases."""
    rng = random.Random(0)
    on_host = rng.sample(cases, reference)
    on_emulators = rng.sample([case for case in cases if cheap(*case)], emulated)
    for case in cases:
        others = ["reference"] * (case in on_host) + ["interpreter"] * (case in on_emulators)
        yield pytest.param(*case, marks=only("cuda", "ascend", *others))


def assert_close(actual, expected, atol, rtol):
    oracle.assert_within(actual, expected, atol + rtol * expected.abs())


XQA = list(itertools.product([1, 4, 8], [8, 16], [32, 128], [16, 64], [F16, BF16], [False, True], [None, 256]))


@pytest.mark.parametrize(
    ("kv_heads", "group", "d", "page", "dtype", "with_sinks", "window"),
    list(sampled(XQA, reference=24, emulated=5, cheap=lambda kv_heads, *_: kv_heads == 1)),
)
def test_flashinfer_xqa_decode(backend, kv_heads, group, d, page, dtype, with_sinks, window):
    """K and V have pages of their own in one HND pool. Tables and lengths are uint32."""
    batches = list(itertools.product([1, 4], [2, 15, 256, 514]))
    for batch, length in [(4, 15), (1, 514)] if backend.slow else batches:
        pages = -(-length // page)
        pool = randn(2 * batch * pages, kv_heads, page, d, dtype=dtype)
        ids = torch.randperm(len(pool)).view(batch, 2, pages)
        pool[ids[..., -1].flatten(), :, length - (pages - 1) * page :] = torch.nan
        key_table, value_table = ids.to(torch.uint32).unbind(1)
        query, scale = randn(batch, kv_heads * group, d, dtype=dtype), torch.ones(1)
        arguments = query, pool, pool, key_table, ints([length] * batch, torch.uint32)
        options = {"value_block_table": value_table, "kv_layout": "HND", "k_scale": scale, "v_scale": scale}
        options.update(window=window, sinks=2.0 + torch.arange(kv_heads * group) % 4 if with_sinks else None)

        out = backend.paged_decode(*arguments, out=nans(*query.shape, dtype=dtype), **options)
        expected = oracle.paged_decode(*arguments, **options)
        assert_close(out, expected.out, 1e-2, 1e-2)
        oracle.assert_attention(out, expected)


CONVERSATIONS = [(1, 1, 8, 16, 1), (1, 4, 8, 16, 4), (2, 8, 16, 32, 2), (4, 16, 8, 64, 3), (8, 64, 8, 16, 5)]
CONVERSATIONS += [(16, 128, 8, 16, 4)]
PREFILL = [(*shape, dtype) for shape in CONVERSATIONS for dtype in (F32, F16, BF16)]
PREFILL_TOLERANCE = {F32: 1e-5, F16: 1e-2, BF16: 2e-2}


@pytest.mark.parametrize(
    ("batch", "heads", "page", "longest_turn", "turns", "dtype"),
    list(sampled(PREFILL, reference=8, emulated=4, cheap=lambda batch, *_: batch == 1)),
)
def test_infinicore_multi_turn_prefill(backend, batch, heads, page, longest_turn, turns, dtype):
    """Each turn appends tokens to an HND cache, then attends to all so far. Indices are int64."""
    added = torch.randint(1, longest_turn + 1, (turns, batch))
    needed = -(-added.sum(0) // page)
    table = torch.zeros(batch, int(needed.max()), dtype=torch.int64)
    table[torch.arange(table.shape[1]) < needed[:, None]] = torch.randperm(int(needed.sum()))
    caches = nans(2, int(needed.sum()), heads, page, 128, dtype=dtype).unbind()
    judge = Mirror("cuda" if backend.name == "cuda" else "cpu")

    for counts, lengths in zip(added, added.cumsum(0), strict=True):
        query, key, value = randn(3, int(counts.sum()), heads, 128, dtype=dtype)
        slots = ints(
            [
                int(table[b, t // page]) * page + t % page
                for b, n in enumerate(lengths)
                for t in range(n - counts[b], n)
            ],
            torch.int64,
        )
        backend.paged_cache_store(key, value, *caches, slots, kv_layout="HND")
        arguments = query, *caches, table, lengths, offsets(counts.tolist(), torch.int64)
        out = backend.paged_prefill(*arguments, scale=128**-0.5, kv_layout="HND")
        judge.push()
        expected = oracle.paged_prefill(*judge(arguments), kv_layout="HND")
        assert expected.out.isfinite().all()
        assert_close(out, expected.out, PREFILL_TOLERANCE[dtype], PREFILL_TOLERANCE[dtype])


ROPE_TOLERANCE = {F16: (1e-3, 1e-2), BF16: (5e-3, 5e-2), F32: (1e-4, 1e-3)}


@pytest.mark.parametrize("dtype", ROPE_TOLERANCE)
@pytest.mark.parametrize("style", ["gptj", "neox"])
@pytest.mark.parametrize(
    ("shape", "x_strides", "out_strides"),
    [
        ((1, 32, 128), None, None),
        ((10, 32, 64), None, None),
        ((4, 1, 32), (64, 64, 1), None),
        ((11, 33, 128), None, (8000, 200, 1)),
        ((3, 32, 128), (8000, 200, 1), (7000, 128, 1)),
    ],
)
def test_infinicore_rope(backend, shape, x_strides, out_strides, style, dtype):
    def tensor(strides):
        return randn(*shape, dtype=dtype) if strides is None else randn(90000, dtype=dtype).as_strided(shape, strides)

    x, positions = tensor(x_strides), torch.arange(shape[0], dtype=torch.int32)
    angles = positions[:, None] * 1e5 ** -(torch.arange(0, shape[2], 2) / shape[2])
    rotation = positions, angles.cos().to(dtype), angles.sin().to(dtype)
    expected = oracle.rope(x, *rotation, style=style)
    for out in [tensor(out_strides), x] if x_strides == out_strides else [tensor(out_strides)]:
        backend.rope(x, *rotation, style=style, out=out)
        assert_close(out, expected, *ROPE_TOLERANCE[dtype])


@pytest.mark.parametrize("given", [False, True], ids=["allocating", "into-outputs"])
def test_torch_npu_mla_cache_load(backend, given):
    """The caches are the 512 and 64 channels of one tensor. torch_npu starts at the block that holds the start."""
    batch, longest = (3, 40) if backend.slow else (8, 512)
    caches = randn(1024, 16, 1, 576).split([512, 64], -1)
    table = torch.stack([torch.randperm(1024) for _ in range(batch)]).int()
    lengths, starts = torch.randint(longest + 1, (batch,)).int(), torch.randint(257, (batch,)).int() // 16 * 16
    expected = oracle.paged_cache_load(*caches, table, lengths, seq_starts=starts)
    outputs = {"key": nans(*expected[0].shape), "value": nans(*expected[1].shape)} if given else {}
    loaded = backend.paged_cache_load(*caches, table, lengths, seq_starts=starts, **outputs)
    for rows, right in zip(loaded, expected, strict=True):
        oracle.assert_same_bits(rows, right)
