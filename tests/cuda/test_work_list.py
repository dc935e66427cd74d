"""Hopper's work list is plain Triton, so the interpreter can run it where the kernels that read it cannot run."""

import dataclasses
import itertools
import random

import pytest
import torch

from npu_paged_ops.ops.attention import AttentionProblem
from tests.backend import BF16, F8, only
from tests.cases import offsets

pytestmark = only("interpreter")
HEADS, KV_HEADS, PADDING = 8, 2, 5


def list_for(problem):
    """The entries, the joins, the plan's integers, and the rows of the tiles that attention then computes."""
    from npu_paged_ops.backends.cuda.attention.hopper import work_list
    from npu_paged_ops.backends.cuda.attention.hopper.plan import plan_hopper
    from npu_paged_ops.backends.cuda.runtime.compiler import record
    from npu_paged_ops.backends.cuda.runtime.gpu import Gpu

    plan = plan_hopper(problem, Gpu(90, 132, 227 << 10))
    n, programs, floats, *_ = plan.work(problem)
    c, attention, *_ = (kernel.constants for kernel in itertools.compress(plan.kernels, programs))
    t, scratch = {"context_lens": problem.context_lens, "cu_seqlens_q": problem.cu_seqlens_q}, torch.zeros(floats)
    pointers, strides = record(t | {"scratch": scratch, "cu_seqlens_k": None}), record(dict.fromkeys(t, (1,)))
    work_list.list_work[1,](pointers, strides, record(n), dataclasses.replace(c, dependent_launch=False))

    header = scratch[n["pieces"] * (c.dv + 2) :].view(torch.int32)
    entries = header[work_list.ENTRIES.value :].view(-1, work_list.ENTRY.value).tolist()
    joins = header[work_list.JOINS.value : work_list.ENTRIES.value].view(-1, work_list.JOIN.value).tolist()
    return [work_list.Entry(*x) for x in entries], [x[1:] for x in joins if x[-1]], n, attention.rows


def listed(lengths, query_lens, **options):
    query = torch.empty(sum(query_lens) + PADDING, HEADS, 128, dtype=BF16)
    cache, table = torch.empty(1, 256, KV_HEADS, 128, dtype=BF16), torch.empty(len(lengths), 200, dtype=torch.int32)
    options |= {"out": query, "cu_seqlens_q": offsets(query_lens, torch.int32)}
    return list_for(AttentionProblem(query, cache, cache, table, torch.tensor(lengths, dtype=torch.int32), **options))


def test_a_two_sided_window_costs_what_its_middle_tiles_do(backend):
    """The first sequence's tiles see 2,000 keys at its ends and 4,000 between, and the second's up to 3,000."""
    entries, *_ = listed([8192, 3000] * 9, [8192, 1001] * 9, window=2000, causal=False)
    assert [x.kv_len for x in entries] == [8192] * 9 + [3000] * 9 + [0]


@pytest.mark.parametrize(("long", "short"), [(4, 50), (4, 60), (11, 60)])
def test_a_few_short_sequences_do_not_leave_long_ones_a_thin_last_wave(backend, long, short):
    entries, *_ = listed([50000] * long + [1000] * short, [1] * (long + short))
    last_wave = (entries[long - 1].stop_item - 1) % 132 + 1
    assert entries[0].splits > 1 and last_wave > 66


def test_a_gathered_latent_cache_is_refused_past_2_to_the_31_tokens(backend):
    """Its slots are int32."""
    from npu_paged_ops.backends.cuda.attention.hopper.plan import plan_hopper
    from npu_paged_ops.backends.cuda.runtime.gpu import Gpu

    def planned(blocks):
        latent = torch.empty(blocks, 4, 1, 512, dtype=BF16, device="meta")
        query, lengths = torch.empty(1, 16, 512, dtype=BF16), torch.ones(1, dtype=torch.int32)
        problem = AttentionProblem(query, latent, latent, lengths[None], lengths, out=query, indices=lengths[None])
        return plan_hopper(problem, Gpu(90, 132, 227 << 10))

    planned(1 << 29)
    with pytest.raises(ValueError, match=r"latent_cache must hold at most 2\^31 tokens"):
        planned((1 << 29) + 1)


@pytest.mark.parametrize(
    ("batch", "options"), [(3, {}), (3, {"window": 9000}), (3, {"window": 9000, "causal": False}), (140, {})]
)
def test_every_tile_is_listed_once_and_no_pieces_overlap(backend, batch, options):
    r = random.Random(batch)
    lengths = [50000] + [r.choice([0, 1, 200, 700]) for _ in range(batch - 1)]
    query_lens = [3] + [r.choice([0, 1, 1, 3, 40]) for _ in range(batch - 1)]
    entries, joins, n, rows = listed(lengths, query_lens, **options)

    starts = offsets(query_lens).tolist()
    expected = list(zip(range(batch + 1), starts, [*query_lens, PADDING], [*lengths, 0], strict=True))
    assert sorted((x.seq, x.q_start, x.q_len, x.kv_len) for x in entries) == expected
    item, piece = 0, 0
    for x in entries:
        tiles = -(-x.q_len * (HEADS // KV_HEADS) // rows) * KV_HEADS
        assert (x.first_item, x.stop_item) == (item, item + tiles * x.splits)
        item = x.stop_item
        if x.splits > 1:
            assert joins.pop(0) == [x.q_start, piece, x.splits, x.q_len * HEADS] and x.first_piece == piece
            piece += x.q_len * HEADS * x.splits
    assert not joins and item <= n["most_items"] and 0 < piece <= n["pieces"]


@pytest.mark.parametrize(
    ("heads", "queries", "computed"), [(16, 2, 32), (8, 4, 32), (16, 3, 64), (32, 1, 64), (32, 2, 64), (16, 8, 128)]
)
def test_the_rows_that_a_step_of_float8_mla_computes_for_each_sequence(backend, heads, queries, computed):
    query, q_rope = torch.empty(3 * queries, heads, 576, dtype=BF16).split([512, 64], -1)
    latent, rope = torch.empty(1, 64, 1, 576, dtype=F8).split([512, 64], -1)
    paging = torch.zeros(3, 64, dtype=torch.int32), torch.full((3,), 4000, dtype=torch.int32)
    options = {"q_rope": q_rope, "rope_cache": rope, "cu_seqlens_q": offsets([queries] * 3, torch.int32)}
    entries, *_, rows = list_for(AttentionProblem(query, latent, latent, *paging, out=query, **options))
    assert [(x.stop_item - x.first_item) // x.splits * rows for x in entries if x.q_len] == [computed] * 3
