"""Scores at the ends of float32's range, and weights below float16's, in every attention kernel.

Where a result depends on a huge score, that score is exact in float32: small integers times powers of two.
"""

import math
from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import pad

from npu_paged_ops.testing import hostile_cache
from tests import oracle
from tests.backend import BACKENDS, BF16, F8, F16, F32, never, only
from tests.cases import LATENT, ROPE, D, attend, expected_of, ints, offsets, randn

PAGE = 16
COPIES = 264  # of a batch, so that a GPU has a sequence for each of its programs and splits no context
HUGE = 7 * 2.0**13  # exact in every dtype but float8
SIZES = pytest.mark.parametrize("size", [pytest.param(4e8, marks=never("interpreter")), 1e37])


class Kernel(NamedTuple):
    """What decides which kernel serves a call."""

    prefill: bool
    dtype: torch.dtype
    d: int = D  # for MLA, of the rope part
    latent: int = 0
    heads: int = 4
    float8: bool = False
    batch_invariant: bool = False
    k_scale: bool = False
    sparse: bool = False
    unpaged: bool = False

    @property
    def cache_dtype(self):
        return F8 if self.float8 else self.dtype

    @property
    def value_shape(self):
        return (1, self.latent) if self.latent else (2, self.d)


KERNELS = {
    "decode-float16": Kernel(False, F16),
    "decode-bfloat16": Kernel(False, BF16),
    "decode-invariant-float16": Kernel(False, F16, batch_invariant=True),
    "decode-float8-float16": Kernel(False, F16, float8=True),
    "decode-float8-bfloat16": Kernel(False, BF16, float8=True),
    "prefill-float32": Kernel(True, F32),
    "prefill-float16": Kernel(True, F16),
    "prefill-bfloat16": Kernel(True, BF16),
    "prefill-128-float16": Kernel(True, F16, 128),
    "prefill-128-bfloat16": Kernel(True, BF16, 128),
    "prefill-256-float16": Kernel(True, F16, 256),
    "prefill-256-bfloat16": Kernel(True, BF16, 256),
    "prefill-invariant-float16": Kernel(True, F16, batch_invariant=True),
    "prefill-invariant-bfloat16": Kernel(True, BF16, batch_invariant=True),
    "prefill-k_scale-float16": Kernel(True, F16, k_scale=True),
    "prefill-float8-float16": Kernel(True, F16, float8=True),
    "prefill-float8-bfloat16": Kernel(True, BF16, float8=True),
    "mla-float16": Kernel(False, F16, ROPE, LATENT),
    "mla-several-float16": Kernel(True, F16, ROPE, LATENT),
    "mla-64-float16": Kernel(False, F16, 64, 512, heads=64),
    "mla-64-bfloat16": Kernel(False, BF16, 64, 512, heads=64),
    "mla-16-float16": Kernel(False, F16, 64, 512, heads=16),
    "mla-16-bfloat16": Kernel(False, BF16, 64, 512, heads=16),
    "mla-float8-bfloat16": Kernel(False, BF16, ROPE, LATENT, float8=True),
    "sparse-float16": Kernel(True, F16, ROPE, LATENT, sparse=True),
    "sparse-float8-bfloat16": Kernel(False, BF16, ROPE, LATENT, float8=True, sparse=True),
    "unpaged-float16": Kernel(True, F16, unpaged=True),
}
WITH_OPTIONS = ("decode-float16", "prefill-float16", "prefill-bfloat16")  # each option is one more compilation on a GPU
FLOAT16_WEIGHTS = [name for name, kernel in KERNELS.items() if kernel.dtype == F16 or kernel.float8]


def kernels(names, wide=("reference", "cuda", "ascend")):
    """Heads larger than the default exist only for the backends `wide`."""

    def param(name):
        kernel = KERNELS[name]
        marks = [never(x.name) for x in BACKENDS.values() if {kernel.dtype, kernel.cache_dtype} & set(x.lacks)]
        if kernel.d > 64 or kernel.heads > 4:
            marks.append(only(*wide))
        return pytest.param(kernel, id=name, marks=marks)

    return pytest.mark.parametrize("kernel", [param(name) for name in names])


def paged(kernel, key, value, lengths):
    """From `key` [T, channels], which all KV heads share and zeros widen, and `value` [T, Hk, Dv]."""
    key = pad(key, (0, kernel.d - key.shape[1]))[:, None].repeat(1, value.shape[1], 1)
    return hostile_cache(key.to(kernel.cache_dtype), value.to(kernel.cache_dtype), lengths, page_size=PAGE)


def case_of(kernel, query, keys, values, table, lengths, **options):
    """`query` is [B, queries, H, channels], which zeros widen. MLA's latent is only the value."""
    case = {"block_table": table, "context_lens": lengths, "batch_invariant": kernel.batch_invariant}
    if kernel.prefill:
        case["cu_seqlens_q"] = offsets([query.shape[1]] * len(query))
    if kernel.k_scale:
        case["k_scale"] = torch.ones(2)
    query = pad(query.flatten(0, 1), (0, kernel.d - query.shape[3])).to(kernel.dtype)
    if kernel.unpaged:
        key, value = oracle.paged_cache_load(keys, values, table, lengths)
        case = {"query": query, "key": key, "value": value, "cu_seqlens_q": case["cu_seqlens_q"], "causal": True}
        return case | {"cu_seqlens_k": offsets(lengths.tolist())} | options
    if kernel.sparse:  # each query lists the keys up to its own
        queries, positions = len(query) // len(lengths), torch.arange(int(lengths.max()))
        own = (lengths[:, None] + torch.arange(-queries, 0)).view(-1, 1)
        case["indices"] = positions.where(positions <= own, -1).int()
        del case["batch_invariant"]
    if kernel.latent:
        q_nope = query.new_zeros(*query.shape[:2], kernel.latent)
        return case | {"q_nope": q_nope, "q_rope": query, "latent_cache": values, "rope_cache": keys} | options
    return case | {"query": query, "key_cache": keys, "value_cache": values} | options


def results(backend, case):
    """`(out, lse)` of the batch. A GPU splits its contexts, so there also of the first and last of many copies."""
    out, lse = attend(backend, case)
    yield out, lse
    if backend.name == "cuda" and "block_table" in case:  # the copies share their pages
        by_row = case.keys() & {"query", "q_nope", "q_rope", "block_table", "context_lens", "indices"}
        many = {name: torch.cat([case[name]] * COPIES) for name in by_row}
        if "cu_seqlens_q" in case:
            many["cu_seqlens_q"] = offsets(case["cu_seqlens_q"].diff().tolist() * COPIES)
        outs, lses = attend(backend, case | many)
        yield outs[: len(out)], lses[: len(out)]
        yield outs[-len(out) :], lses[-len(out) :]


def check(backend, case):
    expected = expected_of(case)
    for result in results(backend, case):
        oracle.assert_attention(result, expected)


def cycle(values, *shape):
    return torch.tensor(values)[torch.arange(math.prod(shape)) % len(values)].view(shape)


def random_case(backend, kernel, fill):
    """Four sequences whose scores are small integers, until `fill(query, key)` sets channel 0 of both.

    Their contexts take several steps and, but in the interpreter, are long enough to be split.
    """
    length, queries = {"interpreter": (150, 5), "cuda": (1100, 70)}.get(backend.name, (600, 10))
    query = torch.randint(-1, 2, (4, queries if kernel.prefill else 1, kernel.heads, 16)).float()
    key = torch.randint(-1, 2, (4, length, 16)).float()
    fill(query, key)
    cache = paged(kernel, key.flatten(0, 1), torch.randn(4 * length, *kernel.value_shape), [length] * 4)
    return case_of(kernel, query, *cache)


def huge_case(backend, kernel, size, **options):
    """Some keys score about `size` in some rows, minus that in others, and 0 in the rest. Also returns that score.

    They are all keys of the first sequence, the oldest of the second, the newest of the third, and scattered ones of
    the last. Every other one scores half as much.
    """
    largest = 448.0 if kernel.float8 else HUGE

    def fill(query, key):
        query[..., 0] = cycle([HUGE, -HUGE, 0.0], *query.shape[:3])
        key[..., 0] = 0
        for huge in (key[0], key[1, :5], key[2, -3:], key[3, 40::97]):
            huge[:] = 0
            huge[:, 0] = cycle([largest, largest / 2], len(huge))

    scale = 2.0 ** round(math.log2(size / (HUGE * largest)))
    return random_case(backend, kernel, fill) | {"scale": scale} | options, scale * HUGE * largest


@kernels(KERNELS)
def test_equal_huge_scores_give_the_value(backend, kernel):
    """Whatever the scores round to."""
    for size in (300.0, 7000.0) if kernel.dtype == F16 else (20000.0, 1e18):
        query = cycle([size, -size], 1, 16 if kernel.prefill else 1, kernel.heads, 1).repeat(1, 1, 1, kernel.d)
        key = torch.full((16, kernel.d), min(size, torch.finfo(kernel.cache_dtype).max))
        cache = paged(kernel, key, torch.ones(16, *kernel.value_shape), [16])
        case = case_of(kernel, query, *cache, scale=kernel.d**-0.5)
        out, lse = attend(backend, case)
        expected = expected_of(case).lse
        oracle.assert_within(out, torch.ones(out.shape).double(), 1e-6, "out")
        oracle.assert_within(lse, expected, kernel.d * oracle.ROUNDOFF[F32] * expected.abs(), "lse")


@kernels(KERNELS)
@SIZES
def test_huge_scores_in_some_rows_and_keys(backend, kernel, size):
    check(backend, huge_case(backend, kernel, size)[0])


@kernels([*WITH_OPTIONS, "prefill-invariant-float16", "mla-64-float16"])
def test_small_differences_between_huge_scores(backend, kernel):
    def fill(query, key):
        query[..., 0], key[..., 0] = cycle([2048.0, -2048.0], *query.shape[:3]), 2048

    check(backend, random_case(backend, kernel, fill) | {"scale": 0.25})


@kernels(WITH_OPTIONS)
@SIZES
def test_huge_scores_with_sinks(backend, kernel, size):
    case, top = huge_case(backend, kernel, size)
    check(backend, case | {"sinks": torch.tensor([2 * top, -2 * top, 0.5, -0.75 * top])})


@kernels(WITH_OPTIONS)
@SIZES
def test_a_sink_that_equals_huge_scores_counts_as_one_key(backend, kernel, size):
    """The keys' LSE has rounded their number away, so the sink cannot be weighed against that."""
    case, top = huge_case(backend, kernel, size)
    check(backend, case | {"sinks": torch.tensor([top, -top / 2, top, top])})


@kernels(WITH_OPTIONS)
@SIZES
def test_huge_scores_in_and_left_of_a_window(backend, kernel, size):
    """The oldest keys leave it one by one, over a sequence's last queries."""
    case, _ = huge_case(backend, kernel, size)
    check(backend, case | {"window": int(case["context_lens"][0]) - 7})


@kernels(WITH_OPTIONS)
@pytest.mark.parametrize(("size", "softcap"), [(4e8, 30.0), (1e37, 30.0), (1e25, 1e30), (1e37, 1e38)])
def test_huge_scores_under_a_soft_cap(backend, kernel, size, softcap):
    check(backend, huge_case(backend, kernel, size, softcap=softcap)[0])


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("size", [5e8, 1e37, torch.finfo(F32).max])
def test_merge_of_huge_lses(backend, dtype, size):
    rows = [  # two LSEs, and the first part's share
        (size, size, 0.5), (-size, -size, 0.5), (size, -size, 1), (-size, -size / 2, 0), (size, size / 2, 1),
        (0, size, 0), (0, -size, 1), (-size, -math.inf, 1), (-math.inf, size, 0),
    ]  # fmt: skip
    lse_a, lse_b, share = torch.tensor(rows).T[..., None].repeat(1, 1, 3)
    out_a, out_b = randn(2, len(rows), 3, 32, dtype=dtype)
    a, b = out_a.double() * share[..., None], out_b.double() * (1 - share[..., None])
    expected = oracle.Attention(a + b, torch.logaddexp(lse_a.double(), lse_b.double()), a.abs() + b.abs())
    oracle.assert_attention(backend.merge_attention(out_a, lse_a, out_b, lse_b), expected)


def check_small_weights(backend, kernel, place, base=0.0, sinks=None):
    """One key scores `base` plus 10 to 25, by row, and has a small value. All the others score `base`.

    Those are alike, so their weights all round the same way, and one page serves for nearly all of them.
    """
    length, least = (1024, 0.0002) if backend.slow else (1 << 17, 0.002)  # fewer keys show only beside a smaller value
    queries = 4 if kernel.prefill else 1
    position = {"first": 0, "middle": length // 2 + 21, "last": length - queries}[place]
    leads = cycle([18.0, 10, 16, 25, 17, 12, 20, 14, 19, 22, 15], 1, queries, kernel.heads)
    query = torch.stack([leads, torch.full_like(leads, base / 256)], -1)

    key = torch.tensor([0.0, 256.0]).repeat(2 * PAGE, 1)
    value = (0.5 + torch.rand(kernel.value_shape)).repeat(2 * PAGE, 1, 1)
    leader = PAGE + position % PAGE
    key[leader, 0], value[leader] = 1, cycle([0.02, least], *kernel.value_shape)
    keys, values, pages, _ = paged(kernel, key, value, [2 * PAGE])
    table = pages[:, (torch.arange(length // PAGE) == position // PAGE).long()]
    options = {} if sinks is None else {"sinks": sinks}
    case = case_of(kernel, query, keys, values, table, ints([length]), scale=1.0, **options)

    value = value.to(kernel.cache_dtype).double().repeat_interleave(kernel.heads // value.shape[1], 1)
    leader_weight, others = leads[0].double().exp(), torch.arange(length - queries, length)[:, None]
    total = leader_weight + others + (0 if sinks is None else (sinks.double() - base).exp())
    expected = (leader_weight[..., None] * value[leader] + others[..., None] * value[0]) / total[..., None]
    for out, lse in results(backend, case):
        oracle.assert_within(out, expected, 0.005 * expected, "out")
        oracle.assert_within(lse, base + total.log(), 0.005 + 1e-6 * abs(base), "lse")


@kernels(FLOAT16_WEIGHTS, wide=["cuda"])
@pytest.mark.parametrize("place", ["first", "middle", pytest.param("last", marks=never("interpreter"))])
def test_small_weights_add_up(backend, kernel, place):
    check_small_weights(backend, kernel, place)


@kernels(["decode-float16", "prefill-float16"])
def test_small_weights_add_up_beside_a_sink(backend, kernel):
    check_small_weights(backend, kernel, "first", sinks=torch.tensor([16.0, 11.0, -math.inf, 15.0]))


@kernels(["decode-float16", "prefill-float16"])
def test_small_weights_add_up_among_huge_scores(backend, kernel):
    check_small_weights(backend, kernel, "first", base=2.0**23)
