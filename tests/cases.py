"""Inputs for the operator tests, built on the CPU."""

import itertools
import math

import torch

from npu_paged_ops.testing import hostile_cache
from tests import oracle
from tests.backend import BF16, F16

# The default head sizes: on a GPU those that its Hopper kernels take, elsewhere small ones that emulate quickly.
D, LATENT, ROPE = (64, 512, 64) if torch.cuda.is_available() else (32, 64, 16)
GUARD = 64  # elements; it keeps a guarded tensor aligned


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=torch.int64).to(dtype)


def offsets(lengths, dtype=torch.int32):
    return ints([0, *itertools.accumulate(lengths)], dtype)


def randn(*shape, dtype=F16):
    return torch.randn(shape).to(dtype)


def random_bits(*shape, dtype=F16):
    """Every pattern, NaNs with payloads and subnormals included."""
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def nans(*shape, dtype=F16):
    return torch.full(shape, math.nan, dtype=dtype)


def rope_tables(rows, rotary, dtype=torch.float32):
    angles = torch.rand(rows, rotary // 2) * 2 * math.pi
    return angles.cos().to(dtype), angles.sin().to(dtype)


def attention_case(
    context_lens, query_lens=None, *, heads=4, kv_heads=2, d=D, dv=None, page=16, dtype=F16, cache_dtype=None,
    index_dtype=torch.int32, width=None, padding=0, **options,
):  # fmt: skip
    """Arguments, by name, of `paged_decode` or, with `query_lens`, of `paged_prefill`. The cache is hostile.

    `padding` adds query rows that belong to no sequence.
    """
    counts = [1] * len(context_lens) if query_lens is None else query_lens
    window = options.get("window") or max(context_lens, default=0)
    firsts = [n - count - window + 1 if count else n for n, count in zip(context_lens, counts, strict=True)]
    key, value = (randn(sum(context_lens), kv_heads, size, dtype=cache_dtype or dtype) for size in (d, dv or d))
    paged = hostile_cache(
        key, value, context_lens, page_size=page, first_tokens=firsts, table_width=width, index_dtype=index_dtype,
        kv_layout=options.get("kv_layout", "NHD"),
    )  # fmt: skip
    case = {"query": torch.cat([randn(sum(counts), heads, d, dtype=dtype), nans(padding, heads, d, dtype=dtype)])}
    case.update(zip(("key_cache", "value_cache", "block_table", "context_lens"), paged, strict=True))
    if query_lens is not None:
        case["cu_seqlens_q"] = offsets(query_lens, index_dtype)
    return case | options


def varlen_case(
    key_lens, query_lens, *, heads=4, kv_heads=2, d=D, dv=None, dtype=F16, index_dtype=torch.int32, padding=0, **options
):
    """Arguments, by name, of `varlen_attention`. A row of NaN follows the keys, and `padding` such rows the queries."""

    def rows(lengths, spare, *shape):
        return torch.cat([randn(sum(lengths), *shape, dtype=dtype), nans(spare, *shape, dtype=dtype)])

    case = {"query": rows(query_lens, padding, heads, d)}
    case.update(key=rows(key_lens, 1, kv_heads, d), value=rows(key_lens, 1, kv_heads, dv or d))
    case.update(cu_seqlens_q=offsets(query_lens, index_dtype), cu_seqlens_k=offsets(key_lens, index_dtype))
    return case | options


def mla_case(context_lens, query_lens=None, *, latent=LATENT, rope=ROPE, **settings):
    """Arguments, by name, of `mla_decode`. Its two caches are halves of one tensor, as are its two queries."""
    case = attention_case(context_lens, query_lens, kv_heads=1, d=latent + rope, dv=1, **settings)
    del case["value_cache"]
    case["q_nope"], case["q_rope"] = case.pop("query").split([latent, rope], -1)
    case["latent_cache"], case["rope_cache"] = case.pop("key_cache").split([latent, rope], -1)
    return {"scale": (latent + rope) ** -0.5} | case


def sparse_case(context_lens, query_lens=None, *, top_k=24, rope=ROPE, **settings):
    """Arguments, by name, of `sparse_mla`. The lists are unsorted, and have repeats and entries beside the context."""
    case = mla_case(context_lens, query_lens, rope=rope, **settings)
    lengths = ints(context_lens).repeat_interleave(1 if query_lens is None else ints(query_lens))
    lengths = torch.cat([lengths, ints([9] * settings.get("padding", 0))])[:, None]
    indices = (torch.rand(len(lengths), top_k) * 1.25 - 0.125) * (lengths + 1)
    case["indices"] = indices.floor().to(case["block_table"].dtype)
    return case if rope else case | {"q_rope": None, "rope_cache": None}


def operator_of(case):
    if "indices" in case:
        return "sparse_mla"
    if "key" in case:
        return "varlen_attention"
    return "mla_decode" if "q_nope" in case else "paged_prefill" if "cu_seqlens_q" in case else "paged_decode"


def attend(backend, case, **extra):
    """`(out, lse)` from the operator that the case is for."""
    return getattr(backend, operator_of(case))(**case, return_lse=True, **extra)


def expected_of(case):
    return getattr(oracle, operator_of(case))(**case)


def check_attention(backend, case):
    """Every element of `out` must be written and right, and none beside it. Returns `(out, lse)`."""
    expected = expected_of(case)
    out = Guarded(nans(*expected.out.shape, dtype=case.get("query", case.get("q_nope")).dtype))
    result = attend(backend, case, out=out.tensor)
    assert result[0] is out.tensor
    oracle.assert_attention(result, expected)
    out.assert_intact()
    return result


class Guarded:
    """`tensor` is a copy of `x` with `band` elements on each side, NaN where its dtype has one."""

    def __init__(self, x, band=GUARD):
        self._band = band
        self._all = torch.full((x.numel() + 2 * band,), math.nan if x.is_floating_point() else 99, dtype=x.dtype)
        self._expected = self._all[:band].clone()
        self.tensor = self._all[band:-band].view(x.shape).copy_(x)

    def assert_intact(self):
        oracle.assert_same_bits(self._all[: self._band], self._expected, "the memory before the tensor")
        oracle.assert_same_bits(self._all[-self._band :], self._expected, "the memory after the tensor")


def strided(x, pad=3):
    """The same values inside a larger tensor: every stride but the last is odd for its shape, and so is the offset."""
    poison = math.nan if x.is_floating_point() else 2**31 - 1 if x.itemsize > 1 else -128
    pool = torch.full([size + pad for size in x.shape], poison, dtype=torch.float64).to(x.dtype)
    return pool[tuple(slice(1, 1 + size) for size in x.shape)].copy_(x)


def spaced(x):
    """The same values with a last stride of 2, which index tensors and per-head vectors may have."""
    return strided(x[..., None], pad=1)[..., 0]


def whole_storage(x):
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())


def assert_only_view_changed(view, storage_before):
    """`storage_before` is a clone of `whole_storage(view)`."""
    oracle.bits(storage_before).as_strided(view.shape, view.stride(), view.storage_offset()).copy_(oracle.bits(view))
    oracle.assert_same_bits(whole_storage(view), storage_before, "the memory around the view")


def wide_mla_case(*args, **settings):
    return mla_case(*args, **{"latent": 512, "rope": 64, "dtype": BF16, **settings})
