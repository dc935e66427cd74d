"""flash-attn's names, against the oracle with each mask written out as a bias."""

import inspect
import math

import numpy as np
import pytest
import torch

from npu_paged_ops import flash_attn
from npu_paged_ops.ops import _operator
from tests import oracle
from tests.calls import assert_unchanged, snapshot
from tests.cases import D, attention_case, ints, offsets, randn, rope_tables, spaced
from tests.test_compiled_pools import Calling

SIDES = pytest.mark.parametrize(
    ("causal", "window_size"),
    [
        (False, (-1, -1)), (True, (-1, -1)), (True, (4, 9)), (False, (3, 3)), (False, (0, 0)),
        *[(False, sides) for sides in ((5, 1), (-1, 2), (2, -1))],
    ],
    ids=str,
)  # fmt: skip


def expected_of(queries, keys, values, causal=False, window_size=(-1, -1), **options):
    """Each of the three is a list of one [S, H, D] tensor a sequence."""
    left, right = (math.inf if side < 0 else side for side in window_size)
    parts = []
    for q, k, v in zip(queries, keys, values, strict=True):
        ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None, None]
        bias = torch.where((ahead >= -left) & (ahead <= (0 if causal else right)), 0, -math.inf)
        bounds = offsets([len(q)]), offsets([len(k)])
        parts.append(oracle.varlen_attention(q, k, v, *bounds, causal=False, bias=bias, **options))
    return oracle.Attention(*map(torch.cat, zip(*parts, strict=True)))


def assert_batch(result, q, expected):
    out, lse = result[:2]
    assert out.shape[:3] == q.shape[:3] and lse.shape == (q.shape[0], q.shape[2], q.shape[1]) and lse.is_contiguous()
    oracle.assert_attention((out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)), expected)


@SIDES
def test_func(backend, causal, window_size):
    q, (k, v) = randn(2, 7, 2, D), randn(2, 19, 2, 1, D).unbind(2)
    result = backend.call(flash_attn.flash_attn_func, q, k, v, 0.0, None, causal, window_size, return_attn_probs=True)
    assert_batch(result, q, expected_of(q, k, v, causal, window_size))
    assert result[2].numel() == 0


def test_func_with_options_as_callers_hold_them(backend):
    q, (k, v), slopes = spaced(randn(2, 9, 2, D)), randn(2, 2, 2, 5, D).transpose(2, 3), torch.rand(2)
    options = {"softmax_scale": np.float32(0.25), "softcap": 2, "alibi_slopes": slopes.expand(2, 2)}
    out = backend.call(flash_attn.flash_attn_func, q, k, v, window_size=torch.tensor([1, 2]), **options)
    expected = expected_of(q, k, v, window_size=(1, 2), scale=0.25, softcap=2.0, alibi_slopes=slopes)
    oracle.assert_attention(out.flatten(0, 1), expected)


@SIDES
@pytest.mark.parametrize("paged", [False, True])
def test_varlen_func(backend, causal, window_size, paged):
    lengths, counts = [21, 4, 3], [6, 0, 8]
    case = attention_case(lengths, counts, heads=2, kv_heads=1)
    q, *caches, table = list(case.values())[:4]
    rows = oracle.paged_cache_load(*caches, table, ints(lengths))
    out, lse, _ = backend.call(
        flash_attn.flash_attn_varlen_func, q, *(caches if paged else rows), offsets(counts), offsets(lengths), 8, 21,
        causal=causal, window_size=window_size, return_attn_probs=True, block_table=table if paged else None,
    )  # fmt: skip
    expected = expected_of(q.split(counts), *[x.split(lengths) for x in rows], causal, window_size)
    oracle.assert_attention((out, lse.T), expected)


def check_kvcache(backend, layout, queries=3, new=3, rotary=None, leftpad=None, **masks):
    """Sequences of 14 and 5 tokens, whose caches hold NaN wherever they have none."""
    lengths, firsts, q = [14, 5], leftpad or [0, 0], randn(2, queries, 2, D)
    tables = {"paged": [[4, 1, 3], [0, 5, 2]], "dense": [[0], [1]], "indexed": [[2], [0]]}
    table, page = ints(tables[layout]), 8 if layout == "paged" else 24
    caches, old, fresh = torch.full((2, 6, page, 1, D), math.nan).half(), randn(2, 2, 14, 1, D), randn(2, 2, new, 1, D)

    def places(b, start, stop):
        j = torch.arange(start, stop)
        return slice(None), table[b, j // page].long(), j % page

    for b in range(2):
        caches[places(b, firsts[b], lengths[b])] = old[:, b, firsts[b] : lengths[b]]
    case = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "cache_seqlens": ints(lengths), **masks}
    case |= {"paged": {"block_table": table}, "dense": {}, "indexed": {"cache_batch_idx": table[:, 0]}}[layout]
    case |= {"k": fresh[0], "v": fresh[1]} if new else {}
    case |= {"cache_leftpad": ints(leftpad)} if leftpad else {}
    wanted, turned = caches.double(), list(q)
    for b in range(2):
        rows = fresh[:, b].double()
        if rotary:
            if b == 0:
                cos, sin = rope_tables(24, D // 2)
                case |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": rotary == "gptj"}
            rows[0] = oracle.rope(rows[0], lengths[b] + torch.arange(new), cos, sin, style=rotary)
            turned[b] = oracle.rope(
                q[b], lengths[b] + torch.arange(queries) * bool(masks), cos, sin, style=rotary
            ).half()
        wanted[places(b, lengths[b], lengths[b] + new)] = rows

    before = snapshot(case)
    result = backend.call(flash_attn.flash_attn_with_kvcache, **case, return_softmax_lse=True)
    assert_unchanged(case, before, but=["k_cache", "v_cache"])
    oracle.assert_rounded(caches, wanted, "the caches")
    keys, values = zip(*[caches[places(b, firsts[b], lengths[b] + new)] for b in range(2)], strict=True)
    assert_batch(result, q, expected_of(turned, keys, values, **masks))


@SIDES
@pytest.mark.parametrize("queries", [1, 4])
def test_kvcache_masks(backend, causal, window_size, queries):
    check_kvcache(backend, "paged", queries, new=0, causal=causal, window_size=window_size)


@pytest.mark.parametrize("layout", ["paged", "dense", "indexed"])
def test_kvcache_appends(backend, layout):
    check_kvcache(backend, layout, queries=2, causal=True)


@pytest.mark.parametrize(
    ("style", "masks"), [("gptj", {}), ("neox", {"causal": True}), ("neox", {"window_size": (2, 2)})]
)
def test_kvcache_rotates(backend, style, masks):
    check_kvcache(backend, "paged", rotary=style, **masks)


@pytest.mark.parametrize(("queries", "masks"), [(1, {}), (3, {"causal": True}), (3, {"window_size": (9, 1)})])
def test_kvcache_skips_padding_on_the_left(backend, queries, masks):
    check_kvcache(backend, "indexed", queries, rotary="neox", leftpad=[10, 2], **masks)


@pytest.mark.parametrize("length", [None, 7, np.int64(7), torch.tensor(7)], ids=repr)
def test_kvcache_with_one_length_for_all(length):
    q, (k, v) = randn(2, 2, 2, D), randn(2, 2, 9, 1, D)
    out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, cache_batch_idx=ints([0, 1]))
    oracle.assert_attention(out.flatten(0, 1), expected_of(q, k[:, :length], v[:, :length]))


def test_a_cache_that_grows_needs_no_new_kernel(backend):
    """Only a new family of signatures compiles. The cache has a row to spare."""
    _operator.forget_signatures()
    for length in range(5, 9):
        q, (k, v), masks = randn(2, 1, 2, D), randn(2, 3, length, 1, D), {"window_size": (5, 0)}
        result = backend.call(flash_attn.flash_attn_with_kvcache, q, k, v, **masks, return_softmax_lse=True)
        assert_batch(result, q, expected_of(q, k[:2], v[:2], **masks))
    assert sum(signatures._family_count for signatures in _operator._SIGNATURES) == 1


@pytest.mark.parametrize("function", ["flash_attn_func", "flash_attn_with_kvcache"])
@pytest.mark.parametrize("queries", [1, 3])
def test_slopes_for_each_sequence(backend, function, queries):
    q, (k, v), slopes = randn(3, queries, 2, D), randn(2, 3, 9, 1, D), torch.rand(3, 2)
    lengths = {} if function == "flash_attn_func" else {"cache_seqlens": 9}
    out = backend.call(getattr(flash_attn, function), q, k, v, alibi_slopes=slopes, **lengths)
    for b in range(3):
        oracle.assert_attention(out[b], expected_of([q[b]], [k[b]], [v[b]], alibi_slopes=slopes[b]))
    with pytest.raises(ValueError, match="alibi_slopes"):
        getattr(flash_attn, function)(q, k, v, alibi_slopes=slopes[:2], **lengths)


def small_kvcache_call():
    case = {name: randn(2, 1, 2, D) for name in "qkv"} | {name: randn(2, 8, 2, D) for name in ("k_cache", "v_cache")}
    return case | {"cache_seqlens": ints([3, 5])}


@pytest.mark.parametrize("length", [8, -2, 2**31 - 1])
def test_a_full_cache_does_not_spill_into_the_next_sequence(backend, length):
    case = small_kvcache_call() | {"cache_seqlens": ints([length, 5])}
    before = snapshot(case)
    if backend.name == "reference":
        with pytest.raises(ValueError):
            flash_attn.flash_attn_with_kvcache(**case)
    else:
        backend.call(flash_attn.flash_attn_with_kvcache, **case)
        before["k_cache"][1, 5], before["v_cache"][1, 5] = case["k"][1, 0], case["v"][1, 0]
    assert_unchanged(case, before)


def test_a_length_of_minus_one_pads_a_decode_batch(backend):
    """As transformers' continuous batching does, with a row of -1 in the table."""
    case = small_kvcache_call() | {"cache_seqlens": ints([-1, 5]), "block_table": ints([[-1], [1]])}
    before = snapshot(case)
    out = backend.call(flash_attn.flash_attn_with_kvcache, **case)
    before["k_cache"][1, 5], before["v_cache"][1, 5] = case["k"][1, 0], case["v"][1, 0]
    assert_unchanged(case, before)
    oracle.assert_attention(out[1], expected_of(case["q"][1:], before["k_cache"][1:, :6], before["v_cache"][1:, :6]))
    assert not out[0].any()


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"window_size": 3}, ValueError),
        ({"window_size": (1.0, 2)}, TypeError),
        ({"v": None}, ValueError),
        ({"v": randn(1, 2, 2, D)}, ValueError),
        ({"k_cache": randn(1, 8, 2, D), "v_cache": randn(1, 8, 2, D)}, ValueError),
        ({"cache_seqlens": None}, ValueError),
        ({"cache_seqlens": ints([3])}, ValueError),
        ({"cache_leftpad": torch.zeros(2)}, TypeError),
        ({"rotary_cos": torch.zeros(8, 4)}, ValueError),
        ({"cache_batch_idx": ints([0, 1]), "block_table": ints([[0], [1]])}, ValueError),
    ],
)
def test_refusals_name_the_argument(change, error):
    case = small_kvcache_call() | change
    before = snapshot(case)
    with pytest.raises(error, match=rf"\b{next(iter(change))}\b"):
        flash_attn.flash_attn_with_kvcache(**case)
    assert_unchanged(case, before)


@pytest.mark.parametrize("queries", [1, 2])
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda q: {"q": torch.cat([q, q[:, :, :1]], 2)}, ValueError, "query must have a multiple"),
        (lambda q: {"q": q[..., :8]}, ValueError, "query must have the head size"),
        (lambda q: {"q": q.float()}, TypeError, "dtype of query"),
        (lambda q: {"softmax_scale": math.inf}, ValueError, "scale"),
        (lambda q: {"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes"),
        (lambda q: {"alibi_slopes": torch.ones(3, 2)}, ValueError, "alibi_slopes"),
        (lambda q: {"alibi_slopes": torch.ones(2, requires_grad=True)}, RuntimeError, "alibi_slopes"),
    ],
)
def test_nothing_is_appended_for_an_attention_that_is_refused(backend, queries, change, error, words):
    case = small_kvcache_call() | {"q": randn(2, queries, 2, D)}
    case |= change(case["q"])
    before = snapshot(case)
    with pytest.raises(error, match=words):
        backend.call(flash_attn.flash_attn_with_kvcache, **case)
    assert_unchanged(case, before)


def test_nor_for_a_bad_page_that_only_attention_reads(backend, monkeypatch):
    monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "1")
    case = small_kvcache_call() | {"cache_seqlens": ints([9, 5]), "block_table": ints([[7, 0], [1, 1]])}
    before = snapshot(case)
    with pytest.raises(IndexError, match="block_table"):
        backend.call(flash_attn.flash_attn_with_kvcache, **case)
    assert_unchanged(case, before)


def test_an_append_compiles():
    case = small_kvcache_call()
    compiled = snapshot(case)
    out = torch.compile(flash_attn.flash_attn_with_kvcache, backend="aot_eager", fullgraph=True)(**compiled)
    oracle.assert_same_bits(out, flash_attn.flash_attn_with_kvcache(**case))
    assert_unchanged(compiled, case)


def test_an_append_exports_with_any_block_count():
    def paged(blocks):
        caches = {name: randn(blocks, 8, 2, D) for name in ("k_cache", "v_cache")}
        return small_kvcache_call() | caches | {"block_table": ints([[blocks - 1], [0]])}

    case, blocks = paged(7), torch.export.Dim("blocks", min=2)
    shapes = {name: {0: blocks} if name.endswith("_cache") else None for name in case}
    program = torch.export.export(Calling(flash_attn.flash_attn_with_kvcache), (paged(4),), dynamic_shapes=[shapes])
    exported = snapshot(case)
    oracle.assert_same_bits(program.module()(exported), flash_attn.flash_attn_with_kvcache(**case))
    assert_unchanged(exported, case)


def test_dropout_and_gradients_are_refused():
    q = randn(1, 2, 1, D)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn.flash_attn_func(q, q, q, 0.1)
    with pytest.raises(RuntimeError, match=r"^k\b"):
        flash_attn.flash_attn_func(q, q.clone().requires_grad_(), q)


def test_signatures_are_those_of_flash_attn_2():
    def text(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))

    masks = "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0"
    options = f"dropout_p=0.0, {masks}, alibi_slopes=None, deterministic=False, return_attn_probs=False"
    assert text(flash_attn.flash_attn_func) == f"(q, k, v, {options})"
    assert text(flash_attn.flash_attn_varlen_func) == (
        f"(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, {options}, block_table=None)"
    )
    assert text(flash_attn.flash_attn_with_kvcache) == (
        "(q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        f"cache_batch_idx=None, cache_leftpad=None, block_table=None, {masks}, rotary_interleaved=True, "
        "alibi_slopes=None, num_splits=0, return_softmax_lse=False)"
    )
