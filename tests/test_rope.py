"""`rope` and `rope_and_store` against the oracle."""

import pytest
import torch

from tests import oracle
from tests.backend import BF16, F8, F16, F32, never
from tests.cases import (
    Guarded,
    assert_only_view_changed,
    ints,
    nans,
    randn,
    random_bits,
    rope_tables,
    spaced,
    strided,
    whole_storage,
)

STYLES = pytest.mark.parametrize("style", ["neox", "gptj"])
DTYPES = pytest.mark.parametrize(
    ("dtype", "table_dtype"), [(F32, F32), (F16, F16), (F16, F32), (BF16, BF16), (BF16, F32)]
)


def rope_case(tokens=5, heads=3, d=32, rotary=32, dtype=F16, table_dtype=F32):
    return (
        randn(tokens, heads, d, dtype=dtype),
        torch.randint(50, (tokens,)).int(),
        *rope_tables(50, rotary, table_dtype),
    )


@STYLES
@DTYPES
def test_rope(backend, style, dtype, table_dtype):
    x, *rest = rope_case(dtype=dtype, table_dtype=table_dtype)
    before = x.clone()
    out = backend.rope(x, *rest, style=style)
    assert out.dtype == dtype
    oracle.assert_rounded(out, oracle.rope(before, *rest, style=style))
    oracle.assert_same_bits(x, before)


@STYLES
@pytest.mark.parametrize("in_place", [False, True], ids=["out", "in-place"])
@pytest.mark.parametrize(
    ("heads", "d", "rotary"),
    [(1, 2, 2), (2, 7, 6), (5, 80, 20), (33, 128, 128), (2, 576, 64), (1, 1024, 1000), (2, 8, 0)],
)
def test_rope_sizes(backend, style, in_place, heads, d, rotary):
    """Channels past the rotary ones keep their bits."""
    x, *rest = rope_case(3, heads, d, rotary)
    x[..., rotary:] = random_bits(3, heads, d)[..., rotary:]
    out = Guarded(x if in_place else nans(*x.shape))
    assert backend.rope(out.tensor if in_place else x, *rest, style=style, out=out.tensor) is out.tensor
    oracle.assert_rounded(out.tensor, oracle.rope(x, *rest, style=style))
    oracle.assert_same_bits(out.tensor[..., rotary:], x[..., rotary:])
    out.assert_intact()


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.uint32])
def test_rope_index_dtypes(backend, index_dtype):
    x, positions, cos, sin = rope_case()
    oracle.assert_rounded(backend.rope(x, positions.to(index_dtype), cos, sin), oracle.rope(x, positions, cos, sin))


@STYLES
def test_rope_takes_views(backend, style):
    """cos and sin have different strides."""
    x, positions, cos, sin = rope_case(rotary=24)
    out = strided(nans(*x.shape), pad=2)
    before = whole_storage(out).clone()
    backend.rope(strided(x), spaced(positions), strided(cos), strided(sin, pad=6), style=style, out=out)
    oracle.assert_rounded(out, oracle.rope(x, positions, cos, sin, style=style))
    assert_only_view_changed(out, before)


def test_rope_on_heads_stored_before_tokens(backend):
    x, *rest = rope_case()
    oracle.assert_rounded(backend.rope(x.transpose(0, 1).contiguous().transpose(0, 1), *rest), oracle.rope(x, *rest))


@pytest.mark.parametrize(("tokens", "heads"), [(0, 3), (4, 0)])
def test_rope_of_nothing(backend, tokens, heads):
    assert backend.rope(*rope_case(tokens, heads)).shape == (tokens, heads, 32)


@never("interpreter")
def test_rope_of_many_tokens(backend):
    case = rope_case(70000 if backend.name == "cuda" else 3000, heads=1)
    oracle.assert_rounded(backend.rope(*case), oracle.rope(*case))


def fused_case(tokens=6, heads=4, kv_heads=2, d=32, dv=32, rotary=32, dtype=F16, table_dtype=F32, **options):
    """Q, K and V are slices of one projection."""
    cache_dtype = options.pop("cache_dtype", dtype)
    sizes = [heads * d, kv_heads * d, kv_heads * dv]
    query, key, value = randn(tokens, sum(sizes), dtype=dtype).split(sizes, 1)
    blocks, middle = tokens // 3 + 2, (kv_heads, 3) if options.get("kv_layout") == "HND" else (3, kv_heads)
    slots = torch.randperm(blocks * 3)[:tokens].int()
    slots[1::4] = -1
    cos, sin = rope_tables(50, rotary, table_dtype)
    return {
        "query": query.unflatten(1, (heads, d)),
        "key": key.unflatten(1, (kv_heads, d)),
        "value": value.unflatten(1, (kv_heads, dv)),
        "positions": torch.randint(50, (tokens,)),
        "cos": cos,
        "sin": sin,
        "key_cache": randn(blocks, *middle, d, dtype=cache_dtype),
        "value_cache": randn(blocks, *middle, dv, dtype=cache_dtype),
        "slot_mapping": slots,
        **options,
    }


def check_fused(backend, case):
    rotation = case["positions"], case["cos"], case["sin"]
    style, layout, slots = case.get("style", "neox"), case.get("kv_layout", "NHD"), case["slot_mapping"]
    query, key = (oracle.rope(case[name], *rotation, style=style) for name in ("query", "key"))
    key_cache = oracle.stored(key, case["key_cache"], slots, scale=case.get("k_scale"), kv_layout=layout)
    if case["value"] is not None:
        value_cache = oracle.stored(
            case["value"], case["value_cache"], slots, scale=case.get("v_scale"), kv_layout=layout
        )
    before = whole_storage(case["query"]).clone()

    assert backend.rope_and_store(**case) is None
    oracle.assert_rounded(case["query"], query, "query")
    assert_only_view_changed(case["query"], before)
    if "k_scale" in case or case["key_cache"].dtype == F8:  # the rotated key may be rounded before it is scaled
        step = 2.0**-4 if case["key_cache"].dtype == F8 else oracle.ROUNDOFF[case["key"].dtype]
        floor = 2.0**-10 if case["key_cache"].dtype == F8 else 0
        allowed = (step + 1.1 * oracle.ROUNDOFF[case["key"].dtype]) * key_cache.abs() + floor + 1e-5
        oracle.assert_within(case["key_cache"], key_cache, allowed, "key_cache")
    else:
        oracle.assert_rounded(case["key_cache"], key_cache, "key_cache")
    if case["value"] is not None:
        compare = oracle.assert_rounded if value_cache.dtype == torch.float64 else oracle.assert_same_bits
        compare(case["value_cache"], value_cache, "value_cache")


@STYLES
@DTYPES
def test_rope_and_store(backend, style, dtype, table_dtype):
    check_fused(backend, fused_case(dtype=dtype, table_dtype=table_dtype, style=style))


@STYLES
@pytest.mark.parametrize(
    ("heads", "kv_heads", "d", "dv", "rotary"), [(7, 1, 20, 9, 10), (32, 8, 128, 128, 128), (2, 2, 192, 256, 64)]
)
def test_rope_and_store_sizes(backend, style, heads, kv_heads, d, dv, rotary):
    check_fused(backend, fused_case(3, heads, kv_heads, d, dv, rotary, style=style, kv_layout="HND"))


@pytest.mark.parametrize(("dtype", "cache_dtype"), [(F32, F32), (F16, F16), (F16, F8), (BF16, F8)])
def test_rope_and_store_divides_by_scales(backend, dtype, cache_dtype):
    """The first KV head's scale is small enough to saturate float8."""
    scales = {"k_scale": torch.tensor([0.003, 2.0]) if cache_dtype == F8 else torch.tensor([0.3, 2.0]), "v_scale": 0.7}
    check_fused(backend, fused_case(rotary=16, dtype=dtype, cache_dtype=cache_dtype, **scales))


def test_rope_and_store_of_keys_alone(backend):
    check_fused(backend, fused_case() | {"value": None, "value_cache": None})


def test_rope_and_store_takes_views(backend):
    case = fused_case(3, rotary=24) | {"slot_mapping": ints([4, 0, 8], torch.uint32)}
    case = {name: strided(x) if x.dim() > 1 else spaced(x) for name, x in case.items()}
    before = {name: whole_storage(case[name]).clone() for name in ("key", "value", "key_cache", "value_cache")}
    check_fused(backend, case)
    for name in ("key", "value"):
        oracle.assert_same_bits(whole_storage(case[name]), before[name], name)
        assert_only_view_changed(case[f"{name}_cache"], before[f"{name}_cache"])


def test_rope_and_store_of_nothing(backend):
    check_fused(backend, fused_case(0))


@never("interpreter")
def test_rope_and_store_of_many_tokens(backend):
    check_fused(backend, fused_case(5000))
