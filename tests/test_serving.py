"""What a server relies on: graph replay, no host sync and no late compilation."""

import concurrent.futures
import multiprocessing
import threading

import pytest
import torch

import npu_paged_ops
from npu_paged_ops.ops._operator import forget_signatures
from tests.backend import BF16, F8, Mirror, only
from tests.calls import OPERATORS, assert_right, snapshot, tensors_of, valid_call
from tests.cases import D, attention_case, ints, nans, wide_mla_case

ATTENTION = ["paged_decode", "paged_prefill", "mla_decode"]


def check_replays(operator, cases):
    """Captures the first case, then replays each, copied into the captured tensors."""
    function, held = getattr(npu_paged_ops, operator), snapshot(cases[0])
    mirror = Mirror("cuda")
    on_device = mirror(held)
    function(**on_device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(**on_device)
    for case in [*cases[1:], cases[0]]:
        for name, x in tensors_of(held).items():
            x.copy_(case[name])
        mirror.push()
        graph.replay()
        mirror.pull()
        assert_right(operator, case, held, mirror.on_host(result))


def changing_batches(operator, **settings):
    """Captured on short contexts, a graph must serve long and empty ones too."""
    batches = [1, 2, 3], [4095, 0, 17], [0, 0, 0], [701, 1302, 2003]
    return [valid_call(operator, lengths, width=256, blocks=270, **settings) for lengths in batches]


@only("cuda")
@pytest.mark.parametrize("operator", OPERATORS)
def test_graph_replays_after_lengths_and_tables_change(backend, operator):
    options = {"return_lse": True} if operator in ATTENTION else {}
    check_replays(operator, [case | options for case in changing_batches(operator)])


@only("cuda")
@pytest.mark.parametrize("operator", ATTENTION[:2])
@pytest.mark.parametrize("variant", ["float8", "masks", "batch-invariant"])
def test_graph_replays_with_options(backend, operator, variant):
    cases = changing_batches(operator)
    for case in cases:
        if variant == "float8":
            case.update({name: case[name].to(F8) for name in ("key_cache", "value_cache")})
            case.update(k_scale=torch.rand(2), v_scale=torch.rand(()))
        elif variant == "masks":
            case.update(bias=torch.randn(len(case["query"]), 1, 4096), sinks=torch.randn(4), window=1000)
        else:
            case.update(batch_invariant=True)
    check_replays(operator, cases)


@only("cuda")
def test_graph_replays_mla_with_one_query_a_sequence(backend):
    cases = changing_batches("mla_decode")
    for case in cases:
        case.update({name: case[name][:3] for name in ("q_nope", "q_rope", "out")}, cu_seqlens_q=None)
    check_replays("mla_decode", cases)


@only("cuda")
@pytest.mark.parametrize("heads", [8, 40])
def test_graph_replays_float8_mla_after_its_queries_move(backend, heads):
    case = wide_mla_case([4095, 1302, 2003], [1, 2, 3], heads=heads, cache_dtype=F8)
    case["out"] = nans(6, heads, 512, dtype=BF16)
    batches = ([2, 2, 2], [0, 2, 4, 6]), ([4095, 0, 17], [0, 5, 5, 6])
    changed = [case | {"context_lens": ints(lengths), "cu_seqlens_q": ints(offsets)} for lengths, offsets in batches]
    check_replays("mla_decode", [*changed, case])


@only("cuda")
def test_graph_writes_padded_batch_rows(backend):
    case = valid_call("paged_decode", [3, 9]) | {"return_lse": True}
    check_replays("paged_decode", [case, case | {"context_lens": ints([3, 0]), "out": nans(2, 4, D)}])


@only("cuda")
def test_graph_can_be_captured_with_checks_on(backend, monkeypatch):
    monkeypatch.setenv("NPU_PAGED_OPS_CHECK", "1")
    check_replays("paged_decode", [valid_call("paged_decode"), valid_call("paged_decode", [1, 60, 0])])


@only("cuda")
@pytest.mark.parametrize("operator", OPERATORS)
def test_no_host_sync(backend, operator):
    case = valid_call(operator, [2001, 3, 19], width=128, blocks=140)
    before, mirror = snapshot(case), Mirror("cuda")
    on_device = mirror(case)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = getattr(npu_paged_ops, operator)(**on_device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    mirror.pull()
    assert_right(operator, before, case, mirror.on_host(result))


def forget_kernels():
    from npu_paged_ops.backends.cuda.runtime import compiler

    compiler._compile.cache_clear()
    forget_signatures()


def at_odd_offset(x):
    """An index tensor as a server slices it from a larger one."""
    larger = torch.zeros([size + 3 for size in x.shape], dtype=x.dtype)
    return larger[(slice(1, -2),) * x.dim()].copy_(x)


@only("cuda")
@pytest.mark.parametrize("d", [44, D])  # a Hopper GPU takes its own kernels for the second
@pytest.mark.parametrize("operator", OPERATORS)
def test_first_call_compiles_all_that_later_batches_need(backend, operator, d, monkeypatch):
    import triton

    forget_kernels()
    compilations, compile_kernel = [], triton.compile

    def counted(*args, **kwargs):
        compilations.append(args)
        return compile_kernel(*args, **kwargs)

    def serve(lengths, width, sliced=False):
        blocks = sum(-(-n // 16) for n in lengths) + 2
        case = valid_call(operator, lengths, width=width, blocks=blocks, dtype=BF16, d=d)
        if sliced:
            case.update({name: at_odd_offset(x) for name, x in tensors_of(case).items() if x.dtype == torch.int32})
        assert_right(operator, snapshot(case), case, getattr(backend, operator)(**case))

    monkeypatch.setattr(triton, "compile", counted)
    serve([21, 7], 2)
    assert compilations, "the count misses compilations"
    compilations.clear()
    for batch in (1, 3, 16, 17):
        for width in (1, 16, 17):
            for sliced in (False, True):
                serve([16 * width - 1 - b % 5 for b in range(batch)], width, sliced)
    serve([9001], 600)
    serve([3] * 200, 1)
    serve([1] * 1100, 1)
    if operator == "paged_prefill":
        for lengths, query_lens in ([700], [700]), ([5000, 9], [1, 1]), ([5000, 300], [16, 300]):
            backend.paged_prefill(**attention_case(lengths, query_lens, dtype=BF16, d=d))
    assert not compilations


@only("cuda", "interpreter")
def test_compiling_leaves_the_start_method_open(backend, monkeypatch):
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    forget_signatures()
    backend.paged_decode(**valid_call("paged_decode"))
    assert multiprocessing.get_start_method(allow_none=True) is None


@only("cuda")
def test_one_threads_compilation_holds_up_no_other(backend, monkeypatch):
    import triton

    compiling, others_done, compile_kernel = threading.Event(), threading.Event(), triton.compile

    def held_up(source, *args):
        if "rope" in source.name:
            compiling.set()
            assert others_done.wait(120), "the other thread waited for this compilation"
        return compile_kernel(source, *args)

    def serve(operator, lengths):
        case = valid_call(operator, lengths)
        assert_right(operator, snapshot(case), case, getattr(backend, operator)(**case))

    forget_kernels()
    serve("paged_decode", [3, 9])
    monkeypatch.setattr(triton, "compile", held_up)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        slow = pool.submit(serve, "rope", [3, 9])
        assert compiling.wait(120)
        serve("paged_decode", [3, 9, 5])  # a new size
        serve("merge_attention", [3, 9])  # and a compilation of its own
        others_done.set()
        slow.result()
