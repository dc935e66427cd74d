"""RoPE, and the operators that are plain PyTorch."""

import math

import pytest
import torch

from npu_paged_ops import atb, npu
from tests import oracle
from tests.atb.common import cpu_and_cuda
from tests.backend import BF16, F16, F32, only
from tests.cases import ints, randn, rope_tables, strided

pytestmark = cpu_and_cuda
each_dtype = pytest.mark.parametrize("dtype", [F32, F16, BF16])


def turn(x, cos, sin, mode):
    """The turn as a matrix."""
    size = x.shape[-1]
    matrix = torch.zeros(size, size, dtype=torch.float64)
    for pair in range(size // 2):
        a, b = (pair, pair + size // 2) if mode == "half" else (2 * pair, 2 * pair + 1)
        matrix[b, a], matrix[a, b] = -1, 1
    return x.double() * cos.double() + x.double() @ matrix * sin.double()


def rms_norm(x, gamma, epsilon):
    reciprocal = (x.double().norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + epsilon) ** -0.5
    return x.double() * reciprocal * gamma.double(), reciprocal


@each_dtype
@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rope_on_gathered_tables(backend, mode, dtype):
    query, key = strided(randn(2, 3, 4, 16, dtype=dtype)), randn(2, 3, 2, 16, dtype=dtype)
    tables = randn(2, 2, 3, 1, 16, dtype=dtype).unbind()
    expected = [turn(x, *tables, mode) for x in (query, key)]
    oracle.assert_rounded(backend.call(npu.npu_rotary_mul, query, *tables, mode), expected[0])
    reordered = query[..., [*range(0, 16, 2), *range(1, 16, 2)]]
    oracle.assert_rounded(backend.call(npu.npu_interleave_rope, query, *tables), turn(reordered, *tables, "half"))
    results = backend.call(npu.npu_apply_rotary_pos_emb, query, key, *tables, rotary_mode=mode)
    for x, right in zip((query, key, *results), expected * 2, strict=True):
        oracle.assert_rounded(x, right)


def test_a_key_that_does_not_fit_leaves_the_query_unturned(backend):
    query, table = torch.ones(1, 3, 4, 16), torch.zeros(1, 3, 1, 16)
    with pytest.raises(ValueError, match="cos must broadcast to key"):
        backend.call(npu.npu_apply_rotary_pos_emb, query, torch.ones(1, 2, 4, 16), table, table)
    assert query.all()


@pytest.mark.parametrize(("mode", "style"), [("half", "neox"), ("interleave", "gptj"), ("interleaved", "gptj")])
@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({}, None),
        ({"mrope_section": [0, 0, 0]}, None),
        ({"mrope_section": [2, 3, 3]}, [0, 0, 1, 1, 1, 2, 2, 2]),
        ({"mrope_section": [2, 2, 3, 1]}, [0, 0, 1, 1, 2, 2, 2, 3]),
        ({"mrope_section": [4, 3, 1], "cache_mode": "interleave"}, [0, 1, 2, 0, 1, 0, 0, 1]),
    ],
)
def test_mrope(backend, mode, style, options, axes):
    qkv, tables = randn(5, 8 * 32), rope_tables(50, 16, F16)
    tensors, before = qkv.split([128, 64, 64], 1)[:2], qkv.clone()
    positions = torch.randint(50, (5,) if axes is None else (max(axes) + 1, 5))
    results = backend.call(npu.npu_mrope, positions, *tensors, torch.cat(tables, 1), 32, rotary_mode=mode, **options)
    if axes is not None:
        tables = [torch.stack([x[positions[axis], f] for f, axis in enumerate(axes)], 1) for x in tables]
        positions = torch.arange(5)
    for result, x in zip(results, tensors, strict=True):
        oracle.assert_rounded(result, oracle.rope(x.view(5, -1, 32), positions, *tables, style=style).flatten(1))
    assert torch.equal(qkv, before)


@only("reference")
def test_a_negative_position_does_not_count_from_the_end(backend):
    with pytest.raises(IndexError, match=r"positions\[1, 0\]"):
        npu.npu_mrope(ints([[0], [-1], [0]]), randn(1, 8), randn(1, 8), randn(9, 8), 8, mrope_section=[2, 1, 1])


@each_dtype
def test_norms_and_swiglu(backend, dtype):
    x, residual, gamma = randn(3, 2, 32, dtype=dtype) * 200, randn(3, 2, 32, dtype=dtype), randn(32, dtype=dtype)
    for result, right in zip(backend.call(npu.npu_rms_norm, x, gamma, 9.0), rms_norm(x, gamma, 9.0), strict=True):
        oracle.assert_rounded(result, right)
    y, reciprocal, total = backend.call(npu.npu_add_rms_norm, x, residual, gamma)
    oracle.assert_rounded(total, x.double() + residual.double())
    oracle.assert_rounded(y, rms_norm(total, gamma, 1e-6)[0])
    assert (y.dtype, reciprocal.dtype, reciprocal.shape) == (dtype, F32, (3, 2, 1))
    gate, up = residual.double().split(1, 1)
    oracle.assert_rounded(backend.call(npu.npu_swiglu, residual, 1), gate / (1 + (-gate).exp()) * up)


def test_products(backend):
    x, weight = torch.randint(-4, 5, (3, 2, 8)).half(), torch.randint(-4, 5, (2, 8, 5)).half()
    expected = torch.einsum("mbk,bkn->mbn", x.double(), weight.double()).half()
    assert torch.equal(backend.call(npu.npu_transpose_batchmatmul, x, weight, perm_x1=(1, 0, 2)), expected)
    assert torch.equal(backend.call(npu.npu_transpose_batchmatmul, x.transpose(0, 1), weight), expected)
    total = torch.ones(3, 5)
    backend.call(atb._npu_matmul_add_fp32, x[:, 0].T, weight[0], total)
    assert torch.equal(total, expected[:, 0].float() + 1)


@pytest.mark.parametrize(
    ("p", "k", "kept"),
    [(None, [1, 3], [[2], [0, 2, 3]]), ([0.75, 0.0], None, [[0, 2], [2]]), ([0.6, 1.0], [2, 2], [[2], [0, 2]])],
)
def test_top_k_then_top_p(backend, p, k, kept):
    logits = torch.tensor([[0.3, 0.05, 0.5, 0.15]] * 2).log()
    result = backend.call(npu.npu_top_k_top_p, logits, p and torch.tensor(p), k and ints(k))
    expected = [[x if token in own else -math.inf for token, x in enumerate(logits[0].tolist())] for own in kept]
    assert result.tolist() == expected


X, WHOLE = torch.ones(1, 8), torch.ones(1, 8, dtype=torch.int32)
FAULTS = [
    (TypeError, "^gamma", npu.npu_rms_norm, (X, WHOLE[0])),
    (TypeError, "^r2", npu.npu_rotary_mul, (X, X, WHOLE)),
    (TypeError, "^logits", npu.npu_top_k_top_p, (WHOLE, None, ints([1]))),
    (TypeError, "^p ", npu.npu_top_k_top_p, (X, ints([5]), torch.tensor([1]))),
    (ValueError, "^cos_sin_cache must have at most head_size", npu.npu_mrope, (ints([0]), X, X, X, 4)),
    (ValueError, "^positions .* mrope_section", npu.npu_mrope, (ints([[0]] * 3), X, X, X, 8)),
]


@pytest.mark.parametrize(("error", "words", "operator", "arguments"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_a_fault_is_named_as_the_schema_names_it(backend, error, words, operator, arguments):
    with pytest.raises(error, match=words):
        backend.call(operator, *arguments)
