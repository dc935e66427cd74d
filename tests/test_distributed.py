"""merge_across_ranks in real processes, against attention over the whole context in one."""

import datetime
import math
import os
import sys

import pytest
import torch
import torch.distributed as dist

import npu_paged_ops as ops
from npu_paged_ops.distributed import merge_across_ranks
from npu_paged_ops.testing import SupportedDevices
from tests import oracle

RANKS, PAGE, PAGES, HEADS, KV_HEADS, SIZE = 2, 4, 8, 4, 2, 32
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Of each sequence's tokens, rank 0 holds the first `older`, and rank 1 the rest.
CASES = {
    "decode": {"lens": [29, 8, 5, 0], "older": [12, 8, 0, 0]},
    "bfloat16": {"lens": [29, 8, 5, 0], "older": [12, 8, 0, 0], "dtype": torch.bfloat16},
    "float16": {"lens": [29, 9], "older": [12, 4], "dtype": torch.float16},
    "rank_0_has_no_tokens": {"lens": [29, 3], "older": [0, 0]},
    "rank_1_has_no_tokens": {"lens": [28, 4], "older": [28, 4]},
    "sinks": {"lens": [29, 8, 5, 0], "older": [12, 8, 0, 0], "sinks": True},
    "sinks_on_the_rank_with_no_tokens": {"lens": [29, 3], "older": [0, 0], "sinks": True},
    "prefill": {"lens": [30, 9, 6], "older": [16, 8, 0], "offsets": [0, 7, 8, 14], "sinks": True},
    "no_sequences": {"lens": [], "older": []},
}


def whole(lens, older, dtype=torch.float32, offsets=None, sinks=False):
    """The arguments of `paged_prefill` on one process, the same on every call. Then the sinks."""
    generator = torch.Generator().manual_seed(0)
    offsets = offsets or list(range(len(lens) + 1))
    query = torch.randn(offsets[-1], HEADS, SIZE, generator=generator).to(dtype)
    keys, values = torch.randn(2, 4 * PAGES, PAGE, KV_HEADS, SIZE, generator=generator).to(dtype)
    table = torch.randperm(4 * PAGES, generator=generator).view(4, PAGES)[: len(lens)]
    arguments = query, keys, values, table, torch.tensor(lens, dtype=torch.int64), torch.tensor(offsets)
    return arguments, torch.randn(HEADS, generator=generator) + 2 if sinks else None


def part(rank, case):
    """One rank's attention. The pages of the other are NaN here."""
    (query, keys, values, table, lens, offsets), sinks = whole(**case)
    older = torch.tensor(case["older"], dtype=torch.int64)
    is_older = torch.arange(PAGES) < older[:, None] // PAGE
    for cache in (keys, values):
        cache[table[is_older if rank else ~is_older]] = math.nan
    if rank == 0:
        lens = older
    else:
        table = table.gather(1, (torch.arange(PAGES) + older[:, None] // PAGE) % PAGES)
        lens, sinks = lens - older, None
    if "offsets" in case:
        return ops.paged_prefill(
            query, keys, values, table, lens, offsets, causal=rank == 1, sinks=sinks, return_lse=True
        )
    return ops.paged_decode(query, keys, values, table, lens, sinks=sinks, return_lse=True)


def strided_part_with_a_nan_empty_row(device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    out, lse = torch.randn(HEADS, 3, SIZE, generator=generator), torch.randn(HEADS, 3, generator=generator)
    out[:, 1], lse[:, 1] = math.nan, -math.inf
    return out.to(device, dtype).transpose(0, 1), lse.to(device).T


def assert_unchanged_but_for_the_empty_row(merged, out, lse):
    torch.testing.assert_close(merged, (out.nan_to_num(0.0), lse))


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=RANKS, rank=rank)
    results = {}
    for name, case in CASES.items():
        mine = part(rank, case)
        before = [x.clone() for x in mine]
        results[name] = ops.distributed.merge_across_ranks(*mine)
        torch.testing.assert_close(mine, before, rtol=0, atol=0)

    out, lse = strided_part_with_a_nan_empty_row()
    empty = torch.full_like(out, math.nan), torch.full_like(lse, -math.inf)
    results["strided"] = merge_across_ranks(*(empty if rank else (out, lse)))

    last_alone = dist.new_group([1])
    try:
        results["subgroup"] = merge_across_ranks(out, lse, group=last_alone)
    except ValueError as error:
        results["subgroup"] = str(error)
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each rank got."""
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(worker, (folder,), nprocs=RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_get_the_attention_of_one_process_with_the_same_bits(ranks, name):
    arguments, sinks = whole(**CASES[name])
    first, second = (results[name] for results in ranks)
    assert first[0].dtype == arguments[0].dtype
    oracle.assert_attention(first, oracle.paged_prefill(*arguments, sinks=sinks))
    for mine, theirs in zip(first, second, strict=True):
        oracle.assert_same_bits(mine, theirs)


def test_strided_parts_work_and_empty_rows_are_ignored(ranks):
    for results in ranks:
        assert_unchanged_but_for_the_empty_row(results["strided"], *strided_part_with_a_nan_empty_row())


def test_a_group_merges_its_own_ranks_and_refuses_others(ranks):
    assert ranks[0]["subgroup"] == "group must include the calling process, of rank 0"
    assert_unchanged_but_for_the_empty_row(ranks[1]["subgroup"], *strided_part_with_a_nan_empty_row())


OUT, LSE = torch.zeros(2, 3, 8), torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("out", "lse", "error", "message"),
    [
        (OUT, None, TypeError, "lse must be a tensor"),
        (OUT.double(), LSE, TypeError, "out must be float32, float16 or bfloat16"),
        (OUT, LSE.half(), TypeError, "lse must be float32"),
        (OUT[0], LSE, ValueError, "out must have shape"),
        (OUT, LSE.T, ValueError, "lse must have shape"),
        (OUT, LSE.to("meta"), ValueError, "lse must be on the device of out"),
        (OUT.clone().requires_grad_(), LSE, RuntimeError, "out requires grad"),
        (OUT, LSE, RuntimeError, "needs a process group"),
    ],
)
def test_bad_calls_are_refused_before_any_communication(out, lse, error, message):
    with pytest.raises(error, match=message):
        merge_across_ranks(out, lse)


@pytest.mark.cuda
@SupportedDevices(["CUDA"])
def test_one_rank_over_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        for dtype in (torch.float32, torch.bfloat16):
            out, lse = strided_part_with_a_nan_empty_row("cuda", dtype)
            assert_unchanged_but_for_the_empty_row(merge_across_ranks(out, lse), out, lse)
    finally:
        dist.destroy_process_group()
