"""The plugin under torch_npu: graphs, streams, threads, and what it refuses."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import npu_paged_ops
from tests.ascend.common import ROOT
from tests.atb.common import assert_succeeded, python
from tests.backend import F8, F16, Mirror
from tests.calls import OPERATORS, assert_right, assert_unchanged, snapshot, tensors_of, valid_call
from tests.cases import ints

pytestmark = pytest.mark.ascend


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_graph_replays_after_lengths_and_tables_change(operator):
    """It is captured on short contexts, and must then cut long ones. Capture also fails if anything syncs."""
    batches = [1, 2, 3], [4095, 0, 17], [0, 0, 0], [701, 1302, 2003]
    cases = [valid_call(operator, lengths, width=256, blocks=270) for lengths in batches]
    function, held, mirror = getattr(npu_paged_ops, operator), snapshot(cases[0]), Mirror("npu")
    on_device, graph = mirror(held), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = function(**on_device)
    mirror.pull()
    assert_unchanged(held, cases[0])
    for case in reversed(cases):
        for name, x in tensors_of(held).items():
            x.copy_(case[name])
        mirror.push()
        graph.replay()
        mirror.pull()
        assert_right(operator, case, held, mirror.on_host(result))


def constant_decode(value):
    cache, table = torch.full((128, 16, 1, 64), value, dtype=F16), ints([list(range(128))])
    return [x.npu() for x in (torch.zeros(1, 1, 64, dtype=F16), cache, cache, table, ints([2048]))]


def test_streams_and_threads_share_no_workspace():
    start = threading.Barrier(2, timeout=60)

    def serve(value):
        case, outs = constant_decode(value), torch.full((20, 1, 1, 64), math.nan, dtype=F16).npu()
        torch.npu.synchronize()
        start.wait()
        with torch.npu.stream(torch.npu.Stream()):
            for out in outs:
                npu_paged_ops.paged_decode(*case, out=out)
            torch.npu.current_stream().synchronize()
        return outs.cpu().unique().tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(serve, (1, 2))) == [[1], [2]]


def test_queued_calls_outlive_their_python_tensors():
    outs = [npu_paged_ops.paged_decode(*constant_decode(value)) for value in range(20)]
    torch.npu.empty_cache()
    assert [out.cpu().unique().tolist() for out in outs] == [[value] for value in range(20)]


def test_queued_calls_share_one_workspace():
    case, out = constant_decode(1), torch.empty(1, 1, 64, dtype=F16).npu()

    def peak(calls):
        torch.npu.synchronize()
        torch.npu.reset_peak_memory_stats()
        before = torch.npu.memory_allocated()
        for _ in range(calls):
            npu_paged_ops.paged_decode(*case, out=out)
        return torch.npu.max_memory_allocated() - before

    assert 0 < peak(1) == peak(32)


@pytest.mark.parametrize("queue", ["0", "2"])
def test_other_modes_of_the_task_queue(queue):
    script = f"""
import npu_paged_ops
from {__name__} import constant_decode
assert npu_paged_ops.paged_decode(*constant_decode(3)).cpu().unique().tolist() == [3]
"""
    assert_succeeded(python("-c", script, path=[ROOT], TASK_QUEUE_ENABLE=queue))


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf])
def test_a_bad_lse_spoils_only_its_own_row_of_a_merge(npu, bad):
    ones, zeros = torch.ones(1, 2, 8), torch.zeros(1, 2)
    out, lse = npu.merge_attention(ones, torch.tensor([[bad, 0]]), 3 * ones, zeros)
    assert out[0, 0].isnan().all() and not lse[0, 0].isfinite()
    assert out[0, 1].tolist() == pytest.approx([2] * 8) and lse[0, 1].item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("operator", ["paged_cache_load", "paged_cache_store", "paged_decode", "rope_and_store"])
def test_float8_is_refused_by_name(npu, operator):
    case = valid_call(operator)
    names = ["value_cache", "value"] if operator == "paged_cache_load" else ["value_cache"]
    case |= {name: case[name].to(F8) for name in names}
    before = snapshot(case)
    with pytest.raises(NotImplementedError, match="value_cache is float8_e4m3fn"):
        getattr(npu, operator)(**case)
    assert_unchanged(case, before)


def test_a_cache_in_the_nz_format_is_refused_by_name():
    import torch_npu

    torch_npu.npu.config.allow_internal_format = True
    query, cache, _, table, lengths = constant_decode(1)
    fractal = torch_npu.empty_with_format(cache.shape, dtype=F16, device="npu", acl_format=29)
    with pytest.raises(NotImplementedError, match="value_cache must be in the plain NPU format"):
        npu_paged_ops.paged_decode(query, cache, fractal, table, lengths)


def test_without_the_extension_the_error_says_how_to_build_it(tmp_path):
    script = """
import torch, npu_paged_ops
part = torch.empty(1, 1, 8, device="npu"), torch.empty(1, 1, device="npu")
npu_paged_ops.merge_attention(*part, *part)
"""
    process = python("-c", script, _NPU_PAGED_OPS_PLUGIN_DIR=str(tmp_path))
    assert "RuntimeError: NPU tensors need the Ascend extension" in process.stderr
    assert "pip install --no-build-isolation" in process.stderr
