import math

import pytest
import torch

from npu_paged_ops import atb
from tests import oracle
from tests.atb.common import HEADS, SCALE, assert_rows, call, cpu_and_cuda, hiding, lengths_anywhere, triangle
from tests.backend import BF16, F16, only
from tests.cases import ints, offsets, randn

pytestmark = cpu_and_cuda


def expected_of(query, key, value, queries, keys, masks):
    """Each token is a page. `masks[b]` is added to the scores of sequence b, from its top-left corner."""
    table = offsets(keys)[:-1, None] + torch.arange(max(keys))
    bias = torch.cat([mask[:count, None, : max(keys)] for mask, count in zip(masks, queries, strict=True)])
    paged = key[:, None], value[:, None], table, ints(keys), offsets(queries)
    return oracle.paged_prefill(query, *paged, causal=False, scale=SCALE, bias=bias)


def additive(hidden):
    return hiding(hidden, torch.float32)


def flash_call(queries, keys, dtype=F16):
    query = randn(sum(queries), 4, 32, dtype=dtype)
    key, value = (randn(sum(keys), 2, 32, dtype=dtype) for _ in range(2))
    return {"query": query, "key": key, "value": value, "out": torch.full_like(query, 7)} | HEADS


@lengths_anywhere
@pytest.mark.parametrize("dtype", [F16, pytest.param(BF16, marks=only("reference"))])
@pytest.mark.parametrize("shape", [(40, 40), (3, 40, 40)])
def test_flash_attention_reads_the_top_left_of_any_mask(backend, where, dtype, shape):
    lengths, hidden = [33, 2, 17], torch.rand(shape) < 0.5
    hidden[..., 0] = False
    arguments = flash_call(lengths, lengths, dtype) | {"mask": hiding(hidden, dtype), "seq_len": ints(lengths)}
    call(backend, atb._npu_flash_attention, arguments, ["seq_len"] * (where == "host"))
    tensors = (arguments[name] for name in ("query", "key", "value"))
    assert_rows(arguments["out"], expected_of(*tensors, lengths, lengths, additive(hidden).expand(3, 40, 40)))


def test_unpad_shows_each_sequence_all_its_keys(backend):
    lengths = [33, 2, 17]
    arguments = flash_call(lengths, lengths) | {"seq_len": ints(lengths)}
    call(backend, atb._npu_flash_attention_unpad, arguments, ["seq_len"])
    tensors = (arguments[name] for name in ("query", "key", "value"))
    assert_rows(arguments["out"], expected_of(*tensors, lengths, lengths, torch.zeros(3, 40, 40)))


@only("reference")
def test_an_additive_bfloat16_mask_hides_too(backend):
    mask = additive(triangle(20)).clamp(min=-10000)
    arguments = flash_call([20], [20], BF16) | {"mask": mask.to(BF16), "seq_len": ints([20])}
    call(backend, atb._npu_flash_attention, arguments)
    tensors = (arguments[name] for name in ("query", "key", "value"))
    assert_rows(arguments["out"], expected_of(*tensors, [20], [20], [mask]))


def test_flash_attention_takes_two_lengths_and_merged_head_axes(backend):
    queries, keys, mask = [1, 1, 5], [33, 0, 17], randn(40, 40)
    arguments = flash_call(queries, keys)
    flat = {name: arguments[name].flatten(1) for name in ("query", "key", "value", "out")}
    call(backend, atb._npu_flash_attention, arguments | flat | {"mask": mask, "seq_len": ints([queries, keys])})
    tensors = (arguments[name] for name in ("query", "key", "value"))
    assert_rows(arguments["out"], expected_of(*tensors, queries, keys, [mask] * 3), unwritten=[1])


def test_flash_attention_refuses_a_mask_that_is_too_small(backend):
    arguments = flash_call([33], [33]) | {"mask": randn(32, 32), "seq_len": ints([33])}
    with pytest.raises(ValueError, match="mask must have shape"):
        call(backend, atb._npu_flash_attention, arguments)


def ring_call(queries, keys, causal=False):
    """As vllm-ascend calls it: on split views, with one rope part for all heads."""
    query, both, k_rope = randn(sum(queries), 4, 48), randn(sum(keys), 4, 64), randn(sum(keys), 1, 16).expand(-1, 4, -1)
    (q_nope, q_rope), (k_nope, value) = query.split([32, 16], 2), both.chunk(2, 2)
    arguments = {
        "q_nope": q_nope, "q_rope": q_rope, "k_nope": k_nope, "k_rope": k_rope, "value": value,
        "mask": hiding(triangle(512), F16), "seqlen": ints([queries, keys]), "head_num": 4, "kv_head_num": 4,
        "qk_scale": SCALE, "mask_type": "mask_type_triu" if causal else None,
    }  # fmt: skip
    masks = [additive(triangle(64) & causal)] * len(keys)
    return arguments, expected_of(query, torch.cat([k_nope, k_rope], 2), value, queries, keys, masks)


def ring(backend, arguments):
    return call(backend, atb.npu_ring_mla, arguments, host=["seqlen"])


@pytest.mark.parametrize("causal", [False, True])
def test_ring_mla_aligns_causality_top_left_and_ignores_pre_out_by_default(backend, causal):
    arguments, expected = ring_call([5, 20, 0, 19, 2], [33, 20, 4, 6, 0], causal)
    out, lse = ring(backend, arguments | {"pre_out": randn(46, 4, 32), "prev_lse": torch.ones(4, 46)})
    oracle.assert_attention((out, lse.T), expected)


def test_ring_mla_takes_one_length_for_queries_and_keys(backend):
    arguments, expected = ring_call([20, 3], [20, 3], causal=True)
    out, lse = ring(backend, arguments | {"seqlen": ints([20, 3])})
    oracle.assert_attention((out, lse.T), expected)


def test_ring_mla_leaves_rows_without_keys_unwritten(backend):
    arguments, expected = ring_call([5, 2], [33, 0])
    output, lse = torch.full((7, 4, 32), 7, dtype=F16), torch.full((4, 7), 7.0)
    returned = ring(backend, arguments | {"output": output, "softmax_lse": lse})
    assert returned[0] is output and returned[1] is lse
    assert_rows(output, expected, unwritten=[5, 6])
    oracle.assert_within(lse.T, expected.lse.nan_to_num(neginf=7), 1e-4)


@pytest.mark.parametrize("aliased", [False, True])
@pytest.mark.parametrize("keys", [[33, 9], [33, 0]])
def test_ring_mla_merges_the_previous_step(backend, aliased, keys):
    arguments, part = ring_call([5, 2], keys)
    pre_out, prev_lse = randn(7, 4, 32), 3 * torch.rand(4, 7)
    prev_lse[:, 0] = -math.inf
    expected = oracle.merge_attention(pre_out, prev_lse.T, part.out, part.lse)
    arguments |= {"pre_out": pre_out, "prev_lse": prev_lse, "calc_type": "calc_type_default"}
    out, lse = ring(backend, arguments | ({"output": pre_out, "softmax_lse": prev_lse} if aliased else {}))
    assert (out is pre_out and lse is prev_lse) == aliased
    # The new part is rounded to the data's dtype, as its weights were, before the two are merged.
    oracle.assert_attention((out, lse.T), expected._replace(mass=expected.mass + part.mass))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"calc_type": "calc_type_default"}, ValueError, "pre_out and prev_lse"),
        ({"calc_type": "ring"}, ValueError, "calc_type"),
        ({"softmax_lse": torch.zeros(7, 4)}, ValueError, r"softmax_lse .* \[4, 7\]"),
        ({"seqlen": ints([[5, 2], [33, 10]])}, ValueError, "k_nope .* seqlen"),
        ({"seqlen": ints([[5], [2], [3]])}, ValueError, "seqlen"),
        ({"k_rope": randn(42, 4, 8)}, ValueError, "q_rope .* k_rope"),
        ({"value": randn(42, 4, 32, dtype=BF16)}, TypeError, "value .* q_nope"),
        ({"kv_head_num": 2}, ValueError, "k_nope .* kv_head_num"),
    ],
)
def test_ring_mla_names_bad_arguments_and_writes_nothing(backend, change, error, words):
    arguments, _ = ring_call([5, 2], [33, 9])
    output = torch.full((7, 4, 32), 7, dtype=F16)
    with pytest.raises(error, match=words):
        ring(backend, arguments | {"output": output, "softmax_lse": torch.zeros(4, 7)} | change)
    assert (output == 7).all()
