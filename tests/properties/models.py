"""A model is all of a call that a GPU compiles for: dtypes, heads, sizes, the caches' strides, alignment and options.

Each function takes a `random.Random` and the backend. `batches` then draws the rest of a call.
"""

import math
from types import SimpleNamespace

import torch

from tests.backend import BF16, F8, F16, F32
from tests.properties.layouts import some_layout

HEAD_SIZES = [1, 7, 8, 16, 24, 40, 64, 72, 80, 128, 136, 192, 200, 256, 272, 512, 569, 576]
ROW_SIZES = [1, 2, 6, 7, 32, 50, 64, 64, 128, 128, 576, 1022, 1024, 1026, 2100]
LONG_ROWS = [9000, 23000]  # more than an NPU's buffer holds; a GPU would unroll them

_INDICES = (
    "block_table", "value_block_table", "context_lens", "cu_seqlens_q", "seq_starts", "slot_mapping", "positions",
    "cu_seqlens_k", "key_ranges", "axes",
)  # fmt: skip
_ROWS = ("query", "key", "value", "out", "tables")


def compiles(backend):
    return backend.name == "cuda"


def _dtype(r, backend, options):
    return r.choice([dtype for dtype in options if dtype not in backend.lacks])


def _common(r, backend, usual=False):
    """A usual model has what engines run, and what a Hopper GPU has its own kernels for."""
    aligned = usual or r.random() < 0.5
    return SimpleNamespace(
        dtype=_dtype(r, backend, [F16, BF16] if usual else [F16, BF16, F32]),
        page=r.choice([8, 16, 16, 24, 64, 128, 256] if usual else [1, 3, 5, 16, 16, 24, 128, 200]),
        index_dtypes={name: r.choice([torch.int32, torch.int64, torch.uint32]) for name in _INDICES},
        aligned={name: aligned or r.random() < 0.5 for name in _ROWS},
        cache_layouts=[
            some_layout(r.choice, 4, aligned or r.random() < 0.5, first_axis_outermost=compiles(backend)) for _ in "kv"
        ],
        cache_joint=r.choice([None, None, 1, 2, 3]),  # the axis on which K and V share a pool, if they can
        fused=r.random() < 0.4,  # the rows that one projection gives share a pool
        options={},  # arguments, as they are passed
        extras={},  # arguments that each batch makes for itself, and of what kind
    )


def _cache_dtypes(r, backend, dtype):
    if F8 in backend.lacks:
        return dtype, dtype
    return r.choice([(dtype, dtype)] * 5 + [(F8, F8), (F8, F8), (F8, dtype), (dtype, F8)])


def _some(r, chance, **options):
    return {name: value for name, value in options.items() if r.random() < chance}


def _scales(r, chance):
    return _some(r, chance, **{name: r.choice(["number", "one", "each"]) for name in ("k_scale", "v_scale")})


def _head_sizes(backend, dtype):
    return [size for size in HEAD_SIZES if size <= 136 or not (dtype == F32 and compiles(backend))]  # slow to build


def _attention(r, backend, ragged, usual):
    m = _common(r, backend, usual)
    m.ragged, m.kv_heads = ragged, r.choice([1, 2] if backend.slow else [1, 1, 2, 3, 8])
    m.heads = m.kv_heads * r.choice([1, 1, 2, 3, 4, 7, 8, 16] + [33, 65, 130] * (m.kv_heads < 4 and not backend.slow))
    m.options = _some(r, 0.3, window=r.choice([1, 5, 130, 300, 600, 2000]), softcap=r.choice([0.5, 30.0]))
    m.options |= _some(r, 0.3, kv_layout="HND") | _some(r, 0.7, return_lse=True)
    if ragged:
        m.options |= _some(r, 0.25, causal=False)
    m.extras = _some(r, 0.3, sinks=True, value_block_table=True, scale=r.choice([0.3, 1.5])) | _scales(r, 0.3)
    if usual:
        m.d = m.dv = r.choice([64, 128, 128, 256])
        m.cache_dtypes = m.dtype, m.dtype
        if "k_scale" in m.extras:
            m.extras["k_scale"] = "number"
        return m
    sizes = _head_sizes(backend, m.dtype)
    m.d = r.choice(sizes)
    m.dv, m.cache_dtypes = r.choice([m.d, r.choice(sizes)]), _cache_dtypes(r, backend, m.dtype)
    m.options |= _some(r, 0.25, batch_invariant=True) | _some(r, 0.05, softcap=1e6)
    m.extras |= _some(r, 0.3, alibi_slopes=True, bias=r.choice([F32, m.dtype]))
    m.extras |= _some(r, 0.1, scale=r.choice([0.0, -1.0]))
    return m


def paged_decode(r, backend):
    return _attention(r, backend, ragged=False, usual=r.random() < 0.25)


def paged_prefill(r, backend):
    usual = r.random() < 0.55
    m = _attention(r, backend, ragged=True, usual=usual)
    m.extras |= _some(r, 0.2 if usual else 0.6, key_ranges=True, tree_mask=True)
    return m


def varlen_attention(r, backend):
    m = _attention(r, backend, ragged=True, usual=r.random() < 0.3)
    m.page = 1
    m.options.pop("kv_layout", None)
    m.extras = {name: x for name, x in m.extras.items() if name not in ("value_block_table", "k_scale", "v_scale")}
    m.extras |= _some(r, 0.5, key_ranges=True)
    return m


def mla_decode(r, backend):
    usual = r.random() < 0.65
    m = _common(r, backend, usual)
    m.ragged, m.kv_heads, m.heads = r.random() < 0.6, 1, r.choice([1, 5, 16, 40, 64, 70, 128])
    narrow = [(20, 4), (64, 16), (130, 33)]
    wide = [] if m.dtype == F32 and compiles(backend) else [(512, 64), (569, 7), (1, 575)]
    m.d, m.dv = (512, 64) if usual else r.choice(narrow + wide)  # the latent and the rope
    m.cache_joint = r.choice([None, 3])
    m.options = _some(r, 0.7, return_lse=True) | _some(r, 0 if usual else 0.3, batch_invariant=True)
    float8 = F8 not in backend.lacks and r.random() < 0.45
    m.cache_dtypes = r.choice([(F8, F8)] * 3 + [(F8, m.dtype)] * 2 + [(m.dtype, F8)]) if float8 else (m.dtype, m.dtype)
    if m.cache_dtypes[0] == F8 and r.random() < 0.35:
        m.extras["scale_cache"] = math.gcd(m.d, 4)  # groups
    elif float8:
        m.extras |= _some(r, 0.7, k_scale=r.choice(["number", "one"]))
    return m


def sparse_mla(r, backend):
    m = mla_decode(r, backend)
    m.options.pop("batch_invariant", None)
    m.index_dtypes["indices"] = r.choice([torch.int32, torch.int64, torch.uint32])
    m.extras |= _some(r, 0.4, sinks=True)
    return m


def lightning_indexer(r, backend):
    usual = r.random() < 0.5
    m = _common(r, backend, usual)
    m.dtype = _dtype(r, backend, [m.dtype, F8])
    m.ragged, m.kv_heads, m.dv = r.random() < 0.6, 1, 1  # there are no values
    m.heads = r.choice([5, 16, 20] if backend.slow else [32, 64] if usual else [1, 3, 16, 20, 64, 130, 300])
    m.d = 128 if usual else r.choice(_head_sizes(backend, m.dtype))
    m.weights_dtype = r.choice([F32, F32, m.dtype])
    m.extras = _some(r, 0.8 * (m.dtype == F8), scale_cache=True)
    # Hopper's tensor cores add float8 products in fewer bits than float32 has. Sums of small integers lose nothing.
    m.whole_products = m.dtype == F8 and backend.name == "cuda"
    return m


def _rows(r, backend):
    m = _common(r, backend)
    m.d = r.choice(ROW_SIZES + LONG_ROWS * (backend.name in ("reference", "ascend")))
    m.dv = r.choice([m.d, m.d, m.d // 2 + 1])
    counts = [1, 2, 3] if m.d > 500 else [1, 2, 3, 8, 40] + [150, 600] * (not backend.slow)
    m.heads, m.kv_heads = r.choice(counts), r.choice(counts)
    m.page = min(m.page, max(200_000 // (m.kv_heads * m.d), 1))
    return m


def paged_cache_load(r, backend):
    m = _rows(r, backend)
    m.cache_dtypes = _cache_dtypes(r, backend, r.choice([m.dtype, m.dtype, torch.int8]))
    m.options, m.starts = _some(r, 0.5, cumsum=True, kv_layout="HND"), r.random() < 0.6
    return m


def _store(r, backend):
    m = _rows(r, backend)
    m.cache_dtypes, m.options = _cache_dtypes(r, backend, m.dtype), _some(r, 0.4, kv_layout="HND")
    m.extras, m.has_value = _scales(r, 0.4), r.random() < 0.85
    if not m.has_value:
        m.extras.pop("v_scale", None)
    return m


def paged_cache_store(r, backend):
    m = _store(r, backend)
    if r.random() < 0.3:
        m.dtype = _dtype(r, backend, [torch.int8, F8])
        m.cache_dtypes, m.extras = (m.dtype, m.dtype), {}
    return m


def _rotating(r, backend, m):
    m.half = r.choice([m.d // 2, m.d // 2, m.d // 4, min(m.d // 2, 1)])
    m.table_dtype = r.choice([m.dtype, F32])
    m.options["style"] = r.choice(["neox", "gptj"])
    m.extras |= _some(r, 0.4, axes=r.choice([3, 3, 1, 4]))
    return m


def rope(r, backend):
    m = _rotating(r, backend, _rows(r, backend))
    m.in_place = r.random() < 0.3
    return m


def rope_and_store(r, backend):
    return _rotating(r, backend, _store(r, backend))


def merge_attention(r, backend):
    return _rows(r, backend)
