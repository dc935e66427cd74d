import pytest
import torch

from npu_paged_ops import atb
from tests import oracle
from tests.atb.common import cpu_and_cuda
from tests.backend import BF16, F16, F32
from tests.cases import ints, randn, rope_tables

pytestmark = cpu_and_cuda

R = 32
POSITIONS = ints([9, 0, 3, 3, 7, 1], torch.int64)


def check(backend, query, key, *, neox=True, head_size=R, table_dtype=F16, positions=POSITIONS):
    cos, sin = rope_tables(10, R, table_dtype)
    style = "neox" if neox else "gptj"
    expected = [oracle.rope(x.reshape(6, -1, R), POSITIONS, cos, sin, style=style) for x in (query, key)]
    backend.call(atb._npu_rotary_embedding, positions, query, key, head_size, torch.cat([cos, sin], 1), neox)
    for x, rotated in zip((query, key), expected, strict=True):
        oracle.assert_rounded(x.reshape(6, -1, R), rotated)


@pytest.mark.parametrize("neox", [True, False])
def test_each_call_rotates_in_place_by_its_own_table(backend, neox):
    for _ in range(2):
        check(backend, randn(6, 4 * R), randn(6, 2 * R), neox=neox)


def test_float32_table_serves_bfloat16(backend):
    check(backend, randn(6, 2 * R, dtype=BF16), randn(6, 2 * R, dtype=BF16), table_dtype=F32)


def test_heads_are_as_wide_as_the_table_whatever_head_size_says(backend):
    check(backend, randn(6, 4 * R), randn(6, 2 * R), head_size=2 * R)


@pytest.mark.parametrize("tokens", [(6,), (2, 3)])
def test_heads_may_have_their_own_axis(backend, tokens):
    check(backend, randn(*tokens, 4, R), randn(*tokens, 2, R), positions=POSITIONS.view(tokens))


def test_layouts_with_no_view_by_head_are_written_too(backend):
    check(backend, randn(3, 2, 4, R).transpose(0, 1), randn(2 * R, 6).T)


@pytest.mark.parametrize("order", ["qkv", "qvk", "kqv"])
def test_slices_of_a_fused_projection_leave_the_value_alone(backend, order):
    parts = dict(zip(order, randn(6, 6 * R).chunk(3, dim=1), strict=True))
    value = parts["v"].clone()
    check(backend, parts["q"], parts["k"])
    assert torch.equal(parts["v"], value)


@pytest.mark.parametrize(
    ("key", "error"),
    [(randn(6, R, dtype=BF16), TypeError), (randn(5, R), ValueError), (randn(6, R + 2), ValueError),
     (randn(1, R).expand(6, R), ValueError), (randn(6, 1, 2 * R), ValueError)],
)  # fmt: skip
def test_a_bad_key_is_named_before_the_query_is_rotated(backend, key, error):
    query = randn(6, 4 * R)
    before = query.clone()
    with pytest.raises(error, match=r"^key "):
        backend.call(atb._npu_rotary_embedding, POSITIONS, query, key, R, randn(10, R), True)
    assert torch.equal(query, before)
