"""A written tensor that shares memory with another argument is refused. Views of one pool that lie apart are served."""

import pytest
import torch

import npu_paged_ops
from npu_paged_ops import atb
from tests import oracle
from tests.backend import F16, Mirror, never
from tests.calls import WRITTEN, assert_right, assert_unchanged, full_call, snapshot, tensors_of, valid_call
from tests.cases import D, ints, randn, rope_tables


def in_one_pool(first, second, shared_bytes):
    """Copies of both, of which the second begins `shared_bytes` before the first one ends."""
    start = first.nbytes - shared_bytes
    pool = torch.zeros(start + second.nbytes, dtype=torch.uint8)
    return [pool[at : at + x.nbytes].view(x.dtype).view(x.shape).copy_(x) for x, at in ((first, 0), (second, start))]


def assert_refused(backend, operator, case, *names):
    before = snapshot(case)
    with pytest.raises(ValueError, match="must not share memory") as caught:
        getattr(backend, operator)(**case)
    assert set(names) <= set(str(caught.value).replace(",", "").split()), caught.value
    assert_unchanged(case, before)


@never("cuda")  # which would compile for each new alignment; the tests below run there
@pytest.mark.parametrize("operator", WRITTEN)
def test_every_output_against_every_other_tensor(backend, operator):
    """The good call comes first: the verdict on a signature must not be kept for other addresses."""
    case = full_call(operator)
    getattr(backend, operator)(**snapshot(case))
    for written in WRITTEN[operator]:
        for other in tensors_of(case).keys() - {written}:
            if {written, other} != {"key_cache", "value_cache"}:
                for pair in (written, other), (other, written):
                    views = dict(zip(pair, in_one_pool(case[pair[0]], case[pair[1]], shared_bytes=4), strict=True))
                    views[other].copy_(case[other])  # indices stay valid
                    assert_refused(backend, operator, case | views, *pair)


def test_neighbours_that_only_touch(backend):
    for pair in ("x", "out"), ("out", "x"):
        case = valid_call("rope")
        case.update(zip(pair, in_one_pool(*[case[name] for name in pair], shared_bytes=0), strict=True))
        assert_right("rope", snapshot(case), case, backend.rope(**case))


@pytest.mark.parametrize("operator", ["paged_decode", "paged_prefill", "mla_decode"])
def test_attention_is_never_in_place(backend, operator):
    case, query = valid_call(operator), "q_nope" if operator == "mla_decode" else "query"
    assert_refused(backend, operator, case | {"out": case[query]}, "out", query)


def test_rope_is_in_place_only_on_the_same_elements_in_the_same_order(backend):
    case, pool = valid_call("rope", [1, 2, 3, 4]), randn(5, 4, D)
    for out in pool[1:], pool[:4].transpose(0, 1):
        assert_refused(backend, "rope", case | {"x": pool[:4], "out": out}, "out", "x")
    before = snapshot(case | {"x": pool[:4]})
    del before["out"]
    oracle.assert_rounded(backend.rope(**case | {"x": pool[:4], "out": pool[:4]}), oracle.rope(**before))


def test_heads_of_one_projection_that_interleave(backend):
    """The address ranges meet either way. Only the second pair has a head in common."""
    case, qk = valid_call("rope_and_store"), randn(3, 6, D)
    apart = case | {"query": qk[:, :4], "key": qk[:, 4:]}
    assert_right("rope_and_store", snapshot(apart), apart, backend.rope_and_store(**apart))
    assert_refused(backend, "rope_and_store", case | {"query": qk[:, :4], "key": qk[:, 3:5]}, "query", "key")


@pytest.mark.parametrize("operator", ["paged_cache_store", "rope_and_store"])
def test_one_cache_for_keys_and_values(backend, operator):
    case = valid_call(operator)
    assert_refused(backend, operator, case | {"value_cache": case["key_cache"]}, "key_cache", "value_cache")


def test_blocks_of_keys_and_values_that_alternate_in_one_pool(backend):
    pool, (key, value) = torch.zeros(4, 16, 2, D, dtype=F16), randn(2, 2, 2, D)
    backend.paged_cache_store(key, value, pool[:-1], pool[1:], ints([5, 2 * 16]))
    oracle.assert_same_bits(pool[[0, 2, 1, 3], [5, 0, 5, 0]], torch.cat([key, value]))


@pytest.mark.parametrize("operator", ["paged_cache_store", "rope_and_store"])
def test_caches_that_share_blocks_without_alternating(backend, operator):
    case = valid_call(operator)
    pool = torch.cat([case["key_cache"], case["key_cache"][:2]])
    assert_refused(
        backend, operator, case | {"key_cache": pool[:-2], "value_cache": pool[2:]}, "key_cache", "value_cache"
    )


def test_slots_that_collide_in_alternating_blocks():
    """Slot 21's key would lie on slot 5's value."""
    pool, (key, value) = torch.zeros(4, 16, 2, D, dtype=F16), randn(2, 2, 2, D)
    with pytest.raises(ValueError, match=r"slot_mapping\[1\] must be in every other block"):
        npu_paged_ops.paged_cache_store(key, value, pool[:-1], pool[1:], ints([5, 21]))
    assert not pool.any()


@pytest.mark.parametrize("strides", [(40 * D, D // 2, 1), (D, 2 * D, 1), (3 * D, 3 * D // 2, 1), (D // 2, 40 * D, 1)])
def test_an_output_that_overlaps_itself(backend, strides):
    """However much room another axis leaves."""
    case = valid_call("rope")
    case["out"] = torch.zeros(200 * D, dtype=F16).as_strided(case["x"].shape, strides)
    assert_refused(backend, "rope", case, "out")


def test_an_output_whose_axes_interleave(backend):
    case = valid_call("rope")
    case["out"] = torch.zeros(200 * D, dtype=F16).as_strided(case["x"].shape, (2 * D, 3 * D, 1))
    assert_right("rope", snapshot(case), case, backend.rope(**case))


def test_the_vendors_rope_on_a_query_and_key_that_overlap():
    qk, table = randn(3, 6 * D), torch.cat(rope_tables(3, D, F16), 1)
    before = qk.clone()
    with pytest.raises(ValueError, match="key is written, so it must not share memory with query"):
        atb._npu_rotary_embedding(torch.arange(3), qk[:, : 4 * D], qk[:, 3 * D : 5 * D], D, table, True)
    oracle.assert_same_bits(qk, before)


def test_a_compiled_call_is_refused_too(backend):
    case = Mirror(backend.device)(valid_call("paged_decode"))
    compiled = torch.compile(npu_paged_ops.paged_decode, backend="eager", fullgraph=True)
    with backend.active(), pytest.raises(ValueError, match="must not share memory with query"):
        compiled(**case | {"out": case["query"]})
