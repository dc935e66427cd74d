"""Calls from several streams, threads, graphs and devices."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import npu_paged_ops
from npu_paged_ops.ops._operator import forget_signatures
from tests import oracle
from tests.backend import F16, Mirror, only
from tests.calls import OPERATORS, WRITTEN, assert_right, served_by, snapshot, tensors_of, valid_call
from tests.cases import ints


def constant_decode(value, device):
    cache = torch.full((512, 16, 1, 64), value, dtype=F16, device=device)
    table = torch.arange(512, dtype=torch.int32, device=device)[None]
    return torch.zeros(1, 1, 64, dtype=F16, device=device), cache, cache, table, ints([8192]).to(device)


@only("cuda")
@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graphs"])
def test_streams_share_no_scratch(backend, graphed):
    cases, streams = [constant_decode(value, "cuda") for value in (1, 2)], [torch.cuda.Stream() for _ in "ab"]
    outs = torch.full((2, 100, 1, 1, 64), math.nan, dtype=F16, device="cuda")
    npu_paged_ops.paged_decode(*cases[0])
    graphs = [torch.cuda.CUDAGraph() for _ in streams] if graphed else []
    for side, graph in enumerate(graphs):  # both are captured on one stream, and replayed on two
        with torch.cuda.graph(graph):
            for out in outs[side]:
                npu_paged_ops.paged_decode(*cases[side], out=out)
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # work queues up behind this, so that the streams then really overlap
    for turn in range(1 if graphed else 100):
        for side, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                if graphed:
                    graphs[side].replay()
                else:
                    npu_paged_ops.paged_decode(*cases[side], out=outs[side, turn])
    torch.cuda.synchronize()
    assert (outs[0] == 1).all() and (outs[1] == 2).all()


@only("cuda")
@pytest.mark.parametrize("operator", OPERATORS)
def test_launch_follows_the_current_stream(backend, operator):
    """The inputs become right only late on a side stream. A launch on any other stream would run before that."""
    case = valid_call(operator)
    before, mirror, function = snapshot(case), Mirror("cuda"), getattr(npu_paged_ops, operator)
    on_device = mirror(case)
    right = snapshot(on_device)
    for x in tensors_of(on_device).values():
        x.zero_()
    function(**on_device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for name, x in tensors_of(on_device).items():
            x.copy_(right[name])
        result = function(**on_device)
    torch.cuda.synchronize()
    mirror.pull()
    assert_right(operator, before, case, mirror.on_host(result))


@only("reference", "cuda", "ascend")
def test_threads_share_no_scratch(backend):
    cases = [constant_decode(value, backend.device) for value in (1, 2, 3, 4)]
    start = threading.Barrier(len(cases), timeout=60)

    def serve(case):
        start.wait()
        return torch.cat([npu_paged_ops.paged_decode(*case) for _ in range(25)]).cpu()

    with ThreadPoolExecutor(len(cases)) as pool:
        for value, outs in enumerate(pool.map(serve, cases), 1):
            oracle.assert_same_bits(outs, torch.full_like(outs, value))


def busy_calls():
    """A call of every operator, on the GPU. The contexts are long and few, so that attention uses its scratch."""
    cases = {operator: valid_call(operator, [4003, 7, 1102], width=256, blocks=330) for operator in served_by("cuda")}
    cases["rope_and_store"]["unrotated"] = cases["rope_and_store"]["query"].clone()
    return Mirror("cuda")(cases)


def step(calls):
    """Makes every call, and returns copies of all that they wrote."""
    written = []
    for operator, case in calls.items():
        arguments = dict(case)
        if "unrotated" in case:
            case["query"].copy_(arguments.pop("unrotated"))
        result = getattr(npu_paged_ops, operator)(**arguments)
        written += [case[name].clone() for name in WRITTEN[operator]] if operator in WRITTEN else result
    return written


def assert_same_steps(steps, serial):
    for written in steps:
        for x, right in zip(written, serial, strict=True):
            oracle.assert_same_bits(x, right)


@only("cuda")
def test_eight_threads_on_their_own_streams_give_the_bits_of_a_serial_run(backend):
    """They have the same shapes, so they race to make the same plans, and then share them."""
    work, start = [busy_calls() for _ in range(8)], threading.Barrier(8, timeout=60)
    serial = [step(calls) for calls in work]
    torch.cuda.synchronize()
    forget_signatures()

    def serve(calls):
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            steps = [step(calls)]
            torch.cuda._sleep(100_000_000)  # work queues up behind this, so that the streams then really overlap
            return steps + [step(calls) for _ in range(10)]

    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(serve, work))
    torch.cuda.synchronize()
    for steps, right in zip(threaded, serial, strict=True):
        assert_same_steps(steps, right)


@only("cuda")
def test_two_graphs_replayed_at_once_give_the_bits_of_a_serial_run(backend):
    work, graphs, replayed = [busy_calls() for _ in "ab"], [torch.cuda.CUDAGraph() for _ in "ab"], []
    serial = [step(calls) for calls in work]
    for graph, calls in zip(graphs, work, strict=True):
        with torch.cuda.graph(graph):
            replayed.append([step(calls) for _ in range(10)])
    torch.cuda.synchronize()
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            for _ in range(10):
                graph.replay()
    torch.cuda.synchronize()
    for steps, right in zip(replayed, serial, strict=True):
        assert_same_steps(steps, right)


@only("cuda", "ascend")
@pytest.mark.parametrize("operator", OPERATORS)
def test_launch_follows_the_tensors_device(backend, operator):
    devices = torch.get_device_module(backend.device)
    if devices.device_count() < 2:
        pytest.skip("needs two devices")
    case = valid_call(operator)
    before, mirror = snapshot(case), Mirror(f"{backend.device}:1")
    with devices.device(0):
        result = getattr(npu_paged_ops, operator)(**mirror(case))
        assert devices.current_device() == 0
    mirror.pull()
    assert_right(operator, before, case, mirror.on_host(result))
