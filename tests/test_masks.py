"""`key_ranges` and `tree_mask` against the oracle."""

import math

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F8, F16, F32, never, only
from tests.cases import attend, attention_case, check_attention, expected_of, ints, randn, spaced, varlen_case
from tests.test_bad_values import assert_refused, attend_guarded

BUILDERS = pytest.mark.parametrize("build", [attention_case, varlen_case], ids=["paged", "unpaged"])
ONE_HEAD = {"heads": 1, "kv_heads": 1}


def chunks(positions, size):
    first = positions // size * size
    return torch.stack([first, first + size], 1)


def random_tree(count, width):
    """Each node sees itself and its ancestors. The spare columns are noise."""
    mask = torch.rand(count, width) < 0.5
    mask[:, :count] = torch.eye(count, dtype=torch.bool)
    for node in range(1, count):
        mask[node, :count] |= mask[torch.randint(node, ()), :count]
    return mask


@BUILDERS
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (F16, {}),
        (F16, {"causal": False, "sinks": torch.tensor([0.0, -1, 2, -math.inf])}),
        (F32, {"causal": False, "window": 20, "softcap": 2.0}),
        (BF16, {"window": 70, "batch_invariant": True}),
    ],
    ids=["causal", "sinks", "two-sided", "invariant"],
)
def test_ranges_in_no_order(backend, build, dtype, options):
    case = build([150, 0, 9, 70], [20, 2, 12, 1], dtype=dtype, padding=2, **options)
    check_attention(backend, case | {"key_ranges": torch.randint(-20, 170, (37, 2)).int()})


@pytest.mark.parametrize("odd_row", [0, 5, 11])
@pytest.mark.parametrize("odd_range", [(0, 3), (290, 300), (130, 140), (200, 100)])
def test_any_one_row_of_a_tile_may_differ(backend, odd_row, odd_range):
    """The others share whole KV tiles, which a kernel scores without a mask."""
    ranges = ints([[60, 260]] * 12)
    ranges[odd_row] = ints(odd_range)
    check_attention(backend, attention_case([300], [12], **ONE_HEAD, causal=False, key_ranges=ranges))


@BUILDERS
def test_ranges_give_top_left_causality(backend, build):
    case = build([40], [7], **ONE_HEAD, causal=False)
    ranges = torch.stack([torch.zeros(7), torch.arange(1, 8)], 1).long()
    hidden = torch.full((7, 1, 40), -math.inf).masked_fill(torch.arange(40) <= torch.arange(7)[:, None, None], 0)
    oracle.assert_attention(attend(backend, case, key_ranges=ranges), expected_of(case | {"bias": hidden}))


@BUILDERS
@pytest.mark.parametrize(
    ("ranges", "dtype"),
    [
        ([[-(2**31), 2**31 - 1], [2**31 - 1, -(2**31)], [-5, -1], [3, 2**31 - 1]], torch.int32),
        ([[-(2**63), 2**63 - 1], [2**32 + 1, 2**32 + 9], [5 - 2**32, 9], [0, 2**32 + 1]], torch.int64),
        ([[0, 2**32 - 1], [2**31, 2**32 - 1], [2**32 - 1, 9], [3, 2**31]], torch.uint32),
    ],
)
def test_wild_ranges_are_cut_to_the_context(backend, build, ranges, dtype):
    case = build([37, 19], [4, 4], causal=False, key_ranges=ints(ranges * 2, dtype))
    expected = expected_of(case)
    oracle.assert_attention(attend_guarded(backend, case), expected)


def test_pages_outside_all_ranges_may_be_freed(backend, monkeypatch):
    monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "1")
    case = attention_case([200], [3], key_ranges=ints([[90, 100], [0, 0], [70, 75]]))
    table = case["block_table"][0]
    for j in (*range(70), *range(100, 200)):
        case["key_cache"][table[j // 16], j % 16] = case["value_cache"][table[j // 16], j % 16] = math.nan
    table[:4], table[7:] = -1, 2**31 - 1
    assert check_attention(backend, case)[0].isfinite().all()
    for column in (4, 6):
        spoiled = case | {"block_table": case["block_table"].index_fill(1, torch.tensor(column), -1)}
        assert_refused(backend, "paged_prefill", spoiled, IndexError, f"block_table[0, {column}]")


@pytest.mark.parametrize("mask", ["key_ranges", "tree_mask"])
def test_masks_on_a_split_context(backend, mask):
    length = 1200 if backend.slow else 20000
    masks = {"key_ranges": ints([[700, length], [70, 90], [0, 0]]), "tree_mask": random_tree(3, 3)}
    check_attention(backend, attention_case([length], [3], **ONE_HEAD, **{mask: masks[mask]}))


@never("interpreter")
@BUILDERS
def test_chunks_of_a_long_prompt(backend, build):
    ranges = chunks(torch.arange(100, 1400), 300)
    ranges[200:1100] = 0  # whole tiles of rows that see nothing
    check_attention(backend, build([1400], [1300], heads=2, kv_heads=1, key_ranges=ranges))


@only("interpreter")
@BUILDERS
def test_hidden_tiles_are_not_scored(backend, build, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    products, dot = [], InterpreterBuilder.create_dot
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *args: products.append(1) or dot(*args))

    def steps(ranges):
        products.clear()
        check_attention(backend, build([512], [len(ranges)], **ONE_HEAD, causal=False, key_ranges=ranges))
        return len(products) // 2

    assert steps(ints([[0, 512]])) == 8  # of 64 keys
    assert steps(ints([[260, 300], [0, 0], [200, 210], [512, 0]])) == 2
    assert steps(ints([[9, 9]])) == 0
    assert steps(chunks(torch.arange(256), 128)) == 4  # two tiles of queries


def test_invariant_bits_do_not_depend_on_the_other_rows_ranges(backend):
    case = attention_case([300], [3], **ONE_HEAD, batch_invariant=True)
    if backend.name == "reference":  # whose promise covers only other sequences
        case = attention_case([300, 200], [1, 2], **ONE_HEAD, batch_invariant=True)
    results = [attend(backend, case, key_ranges=ints([[70, 200], *[other] * 2])) for other in ([0, 300], [80, 81])]
    for a, b in zip(*results, strict=True):
        oracle.assert_same_bits(a[0], b[0])


@pytest.mark.parametrize(
    ("lengths", "counts", "width", "dtype"),
    [
        ([70, 5, 133], [9, 5, 7], 9, F16),  # trees that straddle KV tiles, and one with no older key
        ([70, 40, 3], [6, 7, 5], 6, F32),  # one sequence is too long for it, and one has more queries than keys
        ([200], [128], 128, F16),
        ([300, 64], [30, 1], 64, BF16),
        ([20], [3], 0, F16),
    ],
)
@pytest.mark.parametrize("causal", [True, False])
def test_tree_mask(backend, lengths, counts, width, dtype, causal):
    case = attention_case(lengths, counts, heads=2, kv_heads=1, dtype=dtype, padding=1, causal=causal)
    check_attention(backend, case | {"tree_mask": torch.rand(sum(counts) + 1, width) < 0.5})


def test_a_node_of_a_tree_gets_what_its_own_path_would(backend):
    tree, case = random_tree(8, 11), varlen_case([38], [8], **ONE_HEAD)
    paged = {"key_cache": case["key"][:, None], "value_cache": case["value"][:, None], "context_lens": ints([38])}
    paged |= {"block_table": torch.arange(38)[None], "query": case["query"], "cu_seqlens_q": case["cu_seqlens_q"]}
    out = backend.paged_prefill(**paged, tree_mask=tree)
    for node in range(8):
        path = torch.cat([torch.ones(30, dtype=torch.bool), tree[node, :8]]).nonzero()[:, 0]
        alone = case["query"][node, None], case["key"][path], case["value"][path], ints([0, 1]), ints([0, len(path)])
        oracle.assert_attention(out[node, None], oracle.varlen_attention(*alone))


@pytest.mark.parametrize("cache_dtype", [F16, F8])
def test_every_rule_at_once_from_strided_masks(backend, cache_dtype):
    case = attention_case([90, 12], [10, 12], cache_dtype=cache_dtype, window=60, k_scale=0.5, bias=randn(22, 1, 90))
    ranges = torch.stack([torch.randint(-30, 50, (22,)), torch.randint(5, 130, (22,))])
    check_attention(backend, case | {"key_ranges": spaced(ranges).T, "tree_mask": (torch.rand(12, 44) < 0.7).T[::2]})
    check_attention(backend, case | {"key_ranges": ints([[3, 85]]).expand(22, 2)})
