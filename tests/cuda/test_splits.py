"""The portable prefill kernel splits a long context, whatever else is in its batch."""

import pytest
import torch

import npu_paged_ops
from npu_paged_ops.ops._operator import forget_signatures
from tests import oracle
from tests.backend import only
from tests.cases import attend, attention_case, check_attention, expected_of, ints, mla_case, varlen_case

pytestmark = only("interpreter", "cuda")


@pytest.fixture(autouse=True)
def _portable(backend, monkeypatch):
    from npu_paged_ops.backends.cuda.attention import select

    monkeypatch.setattr(select, "why_not_hopper", lambda *args: "another test")
    forget_signatures()
    yield
    forget_signatures()


@pytest.fixture
def steps(backend, monkeypatch):
    """The steps that each program of the interpreter takes, in their order."""
    from npu_paged_ops.backends.cuda.attention.portable import split_kv

    taken = []

    def counted(t, s, n, rows, span, constants, real=split_kv.attend):
        taken.append(-(-(span.stop - span.start).handle.data.item() // constants.keys))
        return real(t, s, n, rows, span, constants)

    monkeypatch.setattr(split_kv, "attend", counted)
    return taken


@only("interpreter")
def test_no_program_takes_a_long_context_alone(backend, steps):
    """The interpreter has 4 SMs, which these tiles would fill."""
    check_attention(backend, attention_case([70, 40, 4000, *[30] * 9], [70, 1, 1, *[1] * 9], heads=2, kv_heads=1))
    assert sum(steps) > 70 and max(steps) <= sum(steps) / 4
    assert steps[0] > 2 and steps[-1] <= 2  # and its pieces go first


@only("interpreter")
def test_equal_contexts_that_fill_the_gpu_stay_whole(backend, steps):
    check_attention(backend, attention_case([1100] * 4, [1] * 4, heads=2, kv_heads=1))
    assert len(steps) == 4


@pytest.mark.parametrize(
    ("build", "query_lens", "settings"),
    [
        (attention_case, [3, 2, 0, 1, 5], {"heads": 2, "kv_heads": 2, "padding": 2, "sinks": torch.ones(2)}),
        (attention_case, [3, 70, 0, 1, 5], {"heads": 2, "kv_heads": 1}),
        (attention_case, [3, 2, 0, 0, 5], {"heads": 3, "kv_heads": 1, "window": 1100, "causal": False}),
        (varlen_case, [3, 2, 0, 1, 5], {"heads": 2, "kv_heads": 1}),
        (mla_case, [3, 2, 0, 1, 5], {}),
    ],
)
def test_long_contexts_among_short_ones(backend, build, query_lens, settings):
    scale = 1 if backend.slow else 12
    check_attention(backend, build([40, 1900 * scale, 9, 1200 * scale, 5], query_lens, **settings))


def test_key_ranges_may_leave_a_listed_tile_one_piece(backend):
    case = attention_case([2000, 9], [2, 1], heads=2, kv_heads=1)
    check_attention(backend, case | {"key_ranges": ints([[1500, 1600], [1550, 1700], [0, 9]])})


def test_long_contexts_in_a_batch_of_several_scans(backend):
    lengths, query_lens = [3] * 600, [0] * 600
    for seq, length in ((5, 1500), (130, 3), (300, 3), (400, 3), (599, 1300)):
        lengths[seq], query_lens[seq] = length, 2
    check_attention(backend, attention_case(lengths, query_lens, heads=2, kv_heads=1))


@pytest.mark.parametrize("wild", [-5, 2**31 - 1])
def test_a_wild_offset_before_a_long_context_spares_the_others(backend, wild):
    case = attention_case([1200, 9, 1500, 7], [2, 1, 2, 1], heads=2, kv_heads=1)
    expected, spared = expected_of(case), [0, 1, 5]
    case["cu_seqlens_q"][2] = wild
    result = attend(backend, case)
    oracle.assert_attention(tuple(x[spared] for x in result), oracle.Attention(*[x[spared] for x in expected]))


@only("cuda")
def test_a_graph_follows_the_long_context_through_the_batch(backend):
    case = attention_case([9000] * 40, [300, *[1] * 39])
    on_gpu = {name: x.cuda() for name, x in case.items()}
    attend(backend, on_gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = npu_paged_ops.paged_prefill(**on_gpu, return_lse=True)
    for long in ([7], [0, 39], [], range(40)):
        case["context_lens"] = ints([9000 if seq in long else 300 for seq in range(40)])
        on_gpu["context_lens"].copy_(case["context_lens"])
        graph.replay()
        oracle.assert_attention(result, expected_of(case))
