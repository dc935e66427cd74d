"""Which changes to a call must leave a sequence's bits alone."""

import itertools

import numpy as np
import pytest
import torch

from npu_paged_ops.ops._operator import forget_signatures
from tests import oracle
from tests.backend import BF16, F8, F16, F32, never, only
from tests.cases import attend, attention_case, check_attention, ints, mla_case, offsets

QUERIES = ("query", "q_nope", "q_rope")


@pytest.fixture(autouse=True)
def _products_like_a_gpu(backend, monkeypatch):
    """The interpreter multiplies with BLAS, where, unlike on a GPU, a row's rounding depends on its place."""

    def matmul(a, b, dtype=None):
        return (a.astype(np.float64)[:, :, None] * b).sum(1).astype(dtype or a.dtype)

    if backend.name == "interpreter":
        monkeypatch.setattr(np, "matmul", matmul)


def assert_same_rows(result, expected, rows=slice(None)):
    for name, part, whole in zip(("out", "lse"), result, expected, strict=True):
        oracle.assert_same_bits(part, whole[rows], name)


def sub_batch(case, seqs, width):
    """Those sequences, in that order, in a table of that width; and the rows that their queries had."""
    starts = case["cu_seqlens_q"].tolist() if "cu_seqlens_q" in case else range(len(case["block_table"]) + 1)
    rows = [row for b in seqs for row in range(starts[b], starts[b + 1])]
    table = torch.nn.functional.pad(case["block_table"][seqs], (0, width), value=-1)[:, :width].contiguous()
    part = {name: case[name][rows] for name in QUERIES if name in case}
    part.update(block_table=table, context_lens=case["context_lens"][seqs])
    if "cu_seqlens_q" in case:
        part["cu_seqlens_q"] = offsets([starts[b + 1] - starts[b] for b in seqs])
    return case | part, rows


@pytest.mark.parametrize("query_lens", [None, [3, 9]], ids=["decode", "prefill"])
def test_repeated_calls_give_the_same_bits(backend, query_lens):
    case = attention_case([600 if backend.slow else 9000, 40], query_lens, heads=2, kv_heads=1)
    first = attend(backend, case)
    for _ in range(1 if backend.slow else 10):
        assert_same_rows(attend(backend, case), first)


@pytest.mark.parametrize("several", [False, True], ids=["one-query", "several"])
@pytest.mark.parametrize(
    ("build", "dtype", "settings"),
    [
        pytest.param(attention_case, F32, {"heads": 2, "kv_heads": 1}, id="plain"),
        pytest.param(mla_case, F16, {}, id="mla", marks=never("interpreter")),
        pytest.param(attention_case, BF16, {"heads": 8, "d": 128}, id="llama", marks=never("interpreter")),
        pytest.param(
            attention_case, F16, {"window": 700, "sinks": torch.ones(4), "cache_dtype": F8}, id="options",
            marks=only("reference", "cuda"),
        ),
    ],
)  # fmt: skip
def test_bits_do_not_depend_on_the_batch(backend, several, build, dtype, settings):
    lengths = [40, 560, 0] if backend.slow else [40, 5000, 0, 1100, *range(1, 400, 3)]
    query_lens = [7, 3, 1, 150, *[1, 2] * 100][: len(lengths)] if several else None
    case = build(lengths, query_lens, dtype=dtype, batch_invariant=True, **settings)
    whole = check_attention(backend, case)
    pages = -(-max(lengths) // 16)
    choices = [([1], pages), ([0], 3), ([2, 1, 0], 4 * pages)]
    for seqs, width in choices if backend.slow else [*choices, ([3], 69), ([3, 1] * 10, pages)]:
        part, rows = sub_batch(case, seqs, width)
        assert_same_rows(attend(backend, part), whole, rows)


@only("interpreter", "cuda")
@pytest.mark.parametrize("mla", [False, True], ids=["attention", "mla"])
def test_a_batch_that_is_served_in_slices_keeps_its_bits(backend, monkeypatch, mla):
    from npu_paged_ops.backends.cuda.runtime import launch

    lengths = [40, 530, 0, 7, 20]
    if mla:
        case = mla_case(lengths, None, batch_invariant=True)
    else:
        case = attention_case(lengths, None, heads=2, kv_heads=1, batch_invariant=True, bias=torch.randn(5, 1, 530))
        case["value_block_table"] = case["block_table"].clone()
    whole = check_attention(backend, case)

    sizes, run = [], launch.Launcher.run
    monkeypatch.setattr(
        launch.Launcher, "run", lambda *args: sizes.append(args[1].work.integers["batch"]) or run(*args)
    )
    monkeypatch.setattr(launch, "MAX_SCRATCH_FLOATS", 5 * whole[0][0].numel())  # two pieces of two sequences
    forget_signatures()
    assert_same_rows(attend(backend, case), whole)
    forget_signatures()
    assert sizes == [2, 2, 1]


@only("cuda", "interpreter")
@pytest.mark.parametrize(
    ("dtype", "window"), [(F16, None), (F32, 50), (BF16, None), pytest.param(F16, 300, marks=only("cuda"))]
)
def test_bits_do_not_depend_on_how_a_prompt_is_chunked(backend, dtype, window):
    cuts = [0, 1, 70, 73, 140] if backend.slow else [0, 1, 70, 73, 512, 1500, 2999, 3000]
    shape = {"heads": 2, "kv_heads": 1} if backend.slow else {"heads": 8, "d": 128}
    case = attention_case(cuts[-1:], cuts[-1:], dtype=dtype, window=window, batch_invariant=True, **shape)
    whole = attend(backend, case)
    for start, stop in itertools.pairwise(cuts):
        chunk = {"query": case["query"][start:stop], "context_lens": ints([stop])}
        result = attend(backend, case | chunk | {"cu_seqlens_q": offsets([stop - start])})
        assert_same_rows(result, whole, slice(start, stop))
