"""`npu_fused_infer_attention_score` and its v2."""

import numpy as np
import pytest
import torch

from npu_paged_ops import npu
from tests import oracle
from tests.atb.common import cpu_and_cuda
from tests.backend import BF16, F16
from tests.cases import LATENT, ROPE, ints, nans, randn, strided
from tests.npu.common import TRIANGLE, Case, as_v2, causal, everything, laid_out

pytestmark = cpu_and_cuda
V1, V2 = npu.npu_fused_infer_attention_score, npu.npu_fused_infer_attention_score_v2
CAUSAL = {"atten_mask": TRIANGLE, "sparse_mode": 3}
QUERIES, KEYS = [5, 1, 7, 2, 0], [37, 20, 1, 0, 4]  # engines pad with more queries than keys, and split off no keys
MLA = {"kv_heads": 1, "d": LATENT, "rope": ROPE, "latent": True}


def band(before, after):
    def sees(b, i, j, n, m):
        return (i + m - n - before <= j) & (j <= i + m - n + after)

    return {"atten_mask": TRIANGLE.bool()[None], "sparse_mode": 4, "pre_tokens": before, "next_tokens": after}, sees


RULES = {
    "none": ({"pre_tokens": 1, "next_tokens": 0}, everything),
    "top left": ({"atten_mask": TRIANGLE[None, None], "sparse_mode": 2}, lambda b, i, j, n, m: j <= i),
    "bottom right": (CAUSAL, causal),
    "window": band(3, 0),
    "both ways": band(3, 3),
    "unbounded": band(2**31 - 1, 2**31 - 1),
    "lopsided": band(9, 2),
    "behind": band(9, -2),
}
each_rule = pytest.mark.parametrize(("options", "sees"), RULES.values(), ids=RULES)


def check(backend, case, sees=everything, added=None, **options):
    result = backend.call(V1, **case.arguments | options, softmax_lse_flag=True)
    oracle.assert_attention(tuple(result), case.expected(sees, added=added))
    assert result[0].is_contiguous() and result[1].is_contiguous()


@each_rule
@pytest.mark.parametrize(("layout", "cache"), [("TND", None), ("TND", 3), ("BSND", None), ("BNSD", 4)])
def test_modes(backend, layout, cache, options, sees):
    check(backend, Case(QUERIES, KEYS, layout, cache=cache), sees, **options)


@pytest.mark.parametrize("cache", [None, 3, 4])
@pytest.mark.parametrize("queries", [[3, 2], [1, 1]])
@pytest.mark.parametrize(
    "layout", ["BSH", "BSND", "BNSD", "TND", "BNSD_NBSD", "BSND_NBSD", "TND_NTD", "NTD_TND", "BNSD_BSND", "BSH_BNSD"]
)
def test_layouts(backend, layout, queries, cache):
    check(backend, Case(queries, [19, 33], layout, cache=cache, dtype=BF16), causal, **CAUSAL)


@each_rule
@pytest.mark.parametrize(("layout", "cache"), [("TND_NTD", 4), ("BSND", 3)])
def test_mla_with_draft_tokens(backend, layout, cache, options, sees):
    check(backend, Case(QUERIES, KEYS, layout, cache=cache, **MLA), sees, **options)


@pytest.mark.parametrize("layout", ["BNSD_NBSD", "BSND_NBSD", "BSND"])
def test_mla_decode(backend, layout):
    check(backend, Case([1, 1, 1], [37, 0, 16], layout, cache=4, **MLA))


@pytest.mark.parametrize("sizes", [{"d": 128, "rope": 64}, {"d": 192, "dv": 128}])
@pytest.mark.parametrize("cache", [None, 4])
def test_mla_prefill(backend, sizes, cache):
    check(backend, Case([5, 20], [5, 33], cache=cache, kv_heads=4, **sizes), causal, **CAUSAL)


@pytest.mark.parametrize(("d", "rope"), [(128, 64), (32, 16)])
def test_mla_prefill_on_views_of_its_projections(backend, d, rope):
    """One rope key serves all heads, and the other parts share their rows."""
    case = Case([5, 150, 0, 1], [5, 290, 3, 70], kv_heads=4, d=d, rope=rope)
    for k in case.k:
        k[:, 1:, d:] = k[:, :1, d:]
    query, key = torch.cat(case.q), torch.cat(case.k)
    case.arguments |= {"query": query[..., :d], "query_rope": query[..., d:], "key": key[..., :d]}
    case.arguments["key_rope"] = key[:, :1, d:].contiguous().expand(-1, 4, -1)
    check(backend, case, causal, **CAUSAL)


@pytest.mark.parametrize("shape", [(9, 48), (1, 9, 48), (2, 9, 48), (1, 1, 9, 48), (2, 1, 9, 48)])
@pytest.mark.parametrize(("layout", "settings"), [("TND", {}), ("BNSD", {"cache": 4, **MLA})])
def test_a_full_mask_hides_where_it_is_not_zero(backend, layout, settings, shape):
    mask = torch.randint(-1, 2, shape, dtype=torch.int8)
    planes, case = mask.view(-1, 9, 48).expand(2, -1, -1), Case([4, 7], [37, 20], layout, **settings)
    check(backend, case, lambda b, i, j, n, m: planes[b, i, j] == 0, atten_mask=mask)


def test_mode_0_adds_a_band_to_its_mask_and_mode_1_does_not(backend):
    case, options = Case([6, 7], [9, 20]), {"atten_mask": torch.zeros(7, 20).bool(), "pre_tokens": 2, "next_tokens": 1}
    check(backend, case, lambda b, i, j, n, m: (i - 2 <= j) & (j <= i + 1), **options)
    check(backend, case, **options, sparse_mode=1)


@pytest.mark.parametrize("shape", [(2, 48), (2, 1, 48), (2, 1, 1, 48)])
def test_one_padded_query_takes_a_full_mask_in_any_mode(backend, shape):
    case, mask = Case([1, 1], [37, 20], "BSND", cache=3), torch.rand(shape) < 0.5
    options, sees = band(3, 0)
    check(backend, case, lambda b, i, j, n, m: ~mask.view(2, 48)[b, j], **options | {"atten_mask": mask})
    check(backend, case, **options | {"atten_mask": None})
    check(backend, case, sees, **options)


@pytest.mark.parametrize("cache", [None, 4])
@pytest.mark.parametrize("mode", [0, 1])
def test_one_padded_query_with_rope_takes_its_own_row_of_a_mask(backend, cache, mode):
    case, mask = Case([1, 1], [37, 20], "BNSD", cache=cache, **MLA), torch.rand(2, 48) < 0.5
    check(backend, case, lambda b, i, j, n, m: ~mask[b, j], atten_mask=mask, sparse_mode=mode)


def test_pse_shift_is_added_beside_a_mask(backend):
    case, shift = Case([4, 7], [9, 20], "BNSD"), randn(1, 4, 7, 20)
    mask = torch.rand(7, 20) < 0.3
    check(backend, case, causal, shift.expand(2, -1, -1, -1), pse_shift=shift, **CAUSAL)
    check(
        backend, case, lambda b, i, j, n, m: ~mask[i, j], shift.expand(2, -1, -1, -1), pse_shift=shift, atten_mask=mask
    )


def test_keys_padded_on_the_left(backend):
    case, mask = Case([3, 3], [9, 20], "BSND"), torch.rand(3, 25) < 0.3
    for name, sequences in (("key", case.k), ("value", case.v)):
        shifted = [torch.cat([nans(23 - len(x), *x.shape[1:]), x]) for x in sequences]
        case.arguments[name] = laid_out(shifted, "BSND", padded_to=25)
    padding = {"kv_padding_size": ints([2], torch.int64)}
    check(backend, case, causal, **padding, **CAUSAL)
    check(backend, case, lambda b, i, j, n, m: ~mask[i, j + 23 - m], **padding, atten_mask=mask)


@each_rule
def test_padded_keys_that_all_sequences_fill(backend, options, sees):
    check(backend, Case([4, 4], [20, 20], "BSND"), sees, **options)


def test_a_mask_narrower_than_the_padded_keys(backend):
    case, mask = Case([3, 2], [9, 20], "BSND"), torch.rand(3, 20) < 0.3
    case.arguments |= {"key": laid_out(case.k, "BSND", padded_to=25), "value": laid_out(case.v, "BSND", padded_to=25)}
    check(backend, case, lambda b, i, j, n, m: ~mask[i, j], atten_mask=mask)


@pytest.mark.parametrize(
    "lengths", [None, [], [20], [20, 20, 7], (20, 20), np.array([20, 20]), ints([20, 20])], ids=repr
)
def test_every_way_to_give_padded_lengths(backend, lengths):
    case = Case([1, 1], [20, 20], "BSH")
    del case.arguments["actual_seq_lengths_kv"]
    options = {"actual_seq_lengths": [20, 40], "scale": np.float64(0.2)}
    out, lse = backend.call(lambda **call: V1(**call, actual_seq_lengths_kv=lengths), **case.arguments | options)
    oracle.assert_attention(out, case.expected())
    assert lse.shape == (0,)


def test_views_rows_of_no_sequence_and_no_sequences(backend):
    case = Case([5, 1], [37, 20], cache=3)
    query = strided(torch.cat([case.arguments["query"], nans(2, *case.q[0].shape[1:])]))
    out, _ = backend.call(V1, **case.arguments | CAUSAL | {"query": query})
    oracle.assert_attention(out[:6], case.expected(causal))
    assert not out[6:].any()
    empty = {"query": query[:0], "actual_seq_lengths": [], "actual_seq_lengths_kv": []}
    assert backend.call(V1, **case.arguments | CAUSAL | empty)[0].shape == (0, *query.shape[1:])


@pytest.mark.parametrize(("layout", "queries"), [("TND", [5, 1]), ("BSND", [1, 1])])
def test_v2_has_sinks(backend, layout, queries):
    case, sinks, (options, sees) = Case(queries, [37, 20], layout, cache=3), randn(4, dtype=BF16), band(3, 0)
    result = backend.call(V2, **as_v2(case.arguments), **options, learnable_sink=sinks, return_softmax_lse=True)
    oracle.assert_attention(tuple(result), case.expected(sees, sinks=sinks))


@pytest.mark.parametrize("layout", ["TND", "BNSD", "BNSD_NBSD"])
@pytest.mark.parametrize(("operator", "named"), [(V1, dict), (V2, as_v2)], ids=["v1", "v2"])
def test_out_is_filled_and_a_dummy_lse_is_left_alone(backend, operator, named, layout):
    case = Case([3, 2], [19, 33], layout, cache=3)
    out, dummy = case.outputs(), torch.full((1,), 7, dtype=F16)
    backend.call(operator.out, **named(case.arguments | {"softmax_lse_flag": True}), out=out)
    oracle.assert_attention(tuple(out), case.expected())
    backend.call(operator.out, **named(case.arguments), **CAUSAL, out=[out[0], dummy])
    oracle.assert_attention(out[0], case.expected(causal))
    assert dummy == 7


NZ, INT8 = randn(4, 2, 2, 16, 16), torch.zeros(4, 16, 64, dtype=torch.int8)
FAULTS = [
    (NotImplementedError, "NZ.* key", {"key": NZ}),
    (NotImplementedError, "int8.* key", {"key": INT8}),
    (NotImplementedError, "sparse_mode", {"sparse_mode": 9}),
    (ValueError, "input_layout", {"input_layout": "TDN"}),
    (ValueError, "num_heads", {"num_heads": 8}),
    (ValueError, "block_size", {"block_size": 128}),
    (ValueError, "atten_mask", {"sparse_mode": 3}),
    (ValueError, "atten_mask must be the compressed", {"sparse_mode": 3, "atten_mask": TRIANGLE[:64, :64]}),
    (ValueError, "atten_mask must have shape", {"atten_mask": TRIANGLE[:3, :20]}),
    (TypeError, "atten_mask", {"atten_mask": randn(3, 64)}),
    (ValueError, "actual_seq_lengths must be running totals", {"actual_seq_lengths": [3, 2]}),
    (ValueError, "actual_seq_lengths must be running totals", {"actual_seq_lengths": [3, 6]}),
    (ValueError, "actual_seq_lengths_kv", {"actual_seq_lengths_kv": None}),
    (ValueError, "actual_seq_lengths_kv", {"actual_seq_lengths_kv": [19]}),
    (ValueError, "actual_seq_lengths_kv must be at most", {"actual_seq_lengths_kv": [19, 999]}),
    (ValueError, "key_rope", {"query_rope": randn(5, 4, 16)}),
]


@pytest.mark.parametrize(("error", "words", "change"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_a_fault_is_named_before_anything_is_written(backend, error, words, change):
    case = Case([3, 2], [19, 33], cache=3)
    out = case.outputs()
    with pytest.raises(error, match=words):
        backend.call(V1.out, **case.arguments | change, softmax_lse_flag=True, out=out)
    assert out[0].isnan().all() and out[1].isnan().all()


def test_v2_names_its_own_arguments(backend):
    with pytest.raises(ValueError, match="actual_seq_kvlen must be at most"):
        backend.call(V2, **as_v2(Case([1], [19], cache=3).arguments | {"actual_seq_lengths_kv": [999]}))
