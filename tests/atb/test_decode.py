import pytest
import torch

from npu_paged_ops import atb
from tests import oracle
from tests.atb.common import assert_rows, call, cpu_and_cuda, lengths_anywhere, paged_call
from tests.backend import BF16, F16, F32, only
from tests.cases import D, assert_only_view_changed, ints, randn, spaced, strided, whole_storage

pytestmark = cpu_and_cuda

LENGTHS = [37, 1, 16]


def decode(backend, arguments, where="host", function=atb._npu_paged_attention):
    return call(backend, function, arguments, host=["context_lens"] * (where == "host"))


@lengths_anywhere
def test_a_length_of_0_leaves_its_row_unwritten(backend, where):
    case, vendor = paged_call([37, 0, 16])
    assert decode(backend, vendor, where) is None
    assert_rows(vendor["out"], oracle.paged_decode(**case), unwritten=[1])


@lengths_anywhere
def test_the_batch_is_as_long_as_the_lengths(backend, where):
    case, vendor = paged_call(LENGTHS)
    decode(backend, vendor | {"context_lens": ints(LENGTHS[:2])}, where)
    assert_rows(vendor["out"], oracle.paged_decode(**case), unwritten=[2])


@only("reference")
def test_the_vendors_limits_on_dtypes_and_sizes_are_gone(backend):
    case, vendor = paged_call(LENGTHS, dtype=F32, index_dtype=torch.int64, page=3, d=20, dv=6, kv_heads=4)
    decode(backend, vendor | {"num_kv_heads": 0})
    assert_rows(vendor["out"], oracle.paged_decode(**case))


@only("reference")
@pytest.mark.parametrize("layout", [strided, spaced])
def test_strided_tensors_are_read_and_written_where_they_lie(backend, layout):
    case, vendor = paged_call(LENGTHS)
    vendor |= {name: layout(vendor[name]) for name in ("query", "out")} | {"key_cache": strided(vendor["key_cache"])}
    before = whole_storage(vendor["out"]).clone()
    decode(backend, vendor)
    assert_rows(vendor["out"], oracle.paged_decode(**case))
    assert_only_view_changed(vendor["out"], before)


def test_the_workspace_is_accepted(backend):
    case, vendor = paged_call(LENGTHS)
    workspace = decode(backend, vendor, function=atb._npu_paged_attention_get_workspace)
    assert workspace.dtype == torch.uint8 and (vendor["out"] == 7).all()
    decode(backend, vendor | {"workspace": workspace})
    assert_rows(vendor["out"], oracle.paged_decode(**case))


@lengths_anywhere
def test_mla_takes_the_first_channels_of_the_key_as_the_value(backend, where):
    case, vendor = paged_call(LENGTHS, kv_heads=1, d=80, dv=64)
    del vendor["value_cache"]
    decode(backend, vendor | {"num_kv_heads": 1, "mla_vheadsize": 64}, where, atb._npu_paged_attention_mla)
    assert_rows(vendor["out"], oracle.paged_decode(**case | {"value_cache": case["key_cache"][..., :64]}))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 4, 1, 40), F16), ((3, 1, 1, 40), F16), ((4, 1, 40), F16),
     pytest.param((3, 4, 1, 40), BF16, marks=only("reference"))],
)  # fmt: skip
def test_v2_adds_its_mask(backend, shape, dtype):
    case, vendor = paged_call(LENGTHS, dtype=dtype)
    mask = 2 * randn(*shape, dtype=dtype)
    returned = decode(backend, vendor | {"mask": mask, "mask_type": 2}, function=atb._npu_paged_attention_v2)
    assert returned is vendor["out"]
    assert_rows(returned, oracle.paged_decode(**case, bias=mask.expand(3, 4, 1, 40)[:, :, 0]))


def test_v2_ignores_the_mask_by_default_and_takes_a_list(backend):
    case, vendor = paged_call(LENGTHS)
    vendor |= {"mask": randn(3, 4, 1, 40), "context_lens": LENGTHS}
    workspace = call(backend, atb._npu_paged_attention_v2_get_workspace, vendor)
    call(backend, atb._npu_paged_attention_v2, vendor | {"workspace": workspace})
    assert_rows(vendor["out"], oracle.paged_decode(**case))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"num_heads": 8}, ValueError, "query .* num_heads"),
        ({"num_kv_heads": 0}, ValueError, "key_cache .* num_kv_heads"),
        ({"scale_value": float("nan")}, ValueError, "scale_value"),
        ({"context_lens": [1, -1, 1]}, ValueError, r"context_lens\[1\]"),
        ({"context_lens": [1, 65, 1]}, ValueError, "context_lens .* block_table"),
        ({"context_lens": [1] * 4}, ValueError, "block_table .* context_lens"),
        ({"value_cache": None}, ValueError, "value_cache"),
        ({"mask_type": 1}, ValueError, "mask_type"),
        ({"mask_type": 2}, ValueError, "mask"),
        ({"mask_type": 2, "mask": randn(3, 4, 1, 36)}, ValueError, "mask"),
        ({"mask_type": 2, "mask": randn(3, 4, 1, 40, dtype=BF16)}, TypeError, "mask .* query"),
        ({"query": randn(3, 4, 32, dtype=BF16)}, TypeError, "key_cache .* query"),
        ({"query": randn(2, 4, 32)}, ValueError, "query .* context_lens"),
        ({"key_cache": randn(7, 2 * D // 16, 16, 16)}, NotImplementedError, "NZ"),
        ({"key_cache": torch.zeros(7, 16, 2, 32, dtype=torch.int8)}, NotImplementedError, "int8"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(backend, change, error, words):
    _, vendor = paged_call(LENGTHS)
    with pytest.raises(error, match=words):
        call(backend, atb._npu_paged_attention_v2, vendor | {"context_lens": LENGTHS} | change)
    assert (vendor["out"] == 7).all()


def test_int8_attention_is_named(backend):
    _, vendor = paged_call(LENGTHS)
    vendor |= {"quant_type": 3, "outdata_type": 1, "k_descale": torch.ones(4), "v_descale": torch.ones(4)}
    with pytest.raises(NotImplementedError, match="int8"):
        decode(backend, vendor, function=atb._npu_paged_attention_quant)


@only("reference")
def test_an_input_that_requires_grad_is_refused(backend):
    case, vendor = paged_call(LENGTHS)
    vendor["query"] = vendor["query"].flatten(1).requires_grad_()
    with pytest.raises(RuntimeError, match="query requires grad"):
        decode(backend, vendor)
    with torch.no_grad():
        decode(backend, vendor)
    assert_rows(vendor["out"], oracle.paged_decode(**case))
