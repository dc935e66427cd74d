"""The workloads, by name. Unless a row says otherwise: bfloat16, shuffled pages, 32 heads on 8 KV heads of size 128."""

import operator
import random
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    kind: str  # decode, prefill, mla, load, store, rope or rope_and_store
    lengths: tuple[int, ...]  # tokens of each sequence
    query_lens: tuple[int, ...] | None = None  # None: one each
    heads: int = 32
    kv_heads: int = 8
    d: int = 128
    dv: int = 128
    pages: tuple[int, ...] = (16, 128)
    dtype: torch.dtype = torch.bfloat16
    window: int | None = None
    sinks: bool = False
    softcap: float | None = None
    lse: bool = False
    lead: float = 0  # how far each sequence's first key outscores the others
    slope: float = 0  # how far each key outscores the next
    kv_layout: str = "NHD"
    table_tokens: int = 0  # what a row of the block table holds, if more than the longest sequence
    float8: bool = False
    batch_invariant: bool = False
    causal: bool = True
    unpaged: bool = False  # whole prompts, through `varlen_attention`
    tree: bool = False  # each sequence's queries are the nodes of a random tree
    shared: bool = False  # the first length is a prefix of all the other sequences
    option: str = ""  # int64, scales, ranges, alibi or bias; or apart, for one prefill call and one decode call
    portable: bool = False  # keep a Hopper GPU on the kernels that other GPUs take
    atb: bool = False  # also time the `atb` name
    npu: bool = False  # and `npu_fused_infer_attention_score`


def _ragged(count: int, longest: int, seed: int = 0) -> tuple[int, ...]:
    generator = random.Random(seed)
    return tuple(generator.randint(1, longest) for _ in range(count))


_MLA = Row("m1", "64 x 4096, 16 heads", "mla", (4096,) * 64, heads=16, kv_heads=1, d=576, dv=512, pages=(64, 128))

_NEW, _PREFIXES = _ragged(12, 1500), _ragged(12, 6000, seed=1)
_PROMPTS = _ragged(5, 4000)
_OPTIONS = Row("o0", "2 x 4096", "prefill", (4096,) * 2, (4096,) * 2, pages=(16,))

_PEER_ROWS = [
    Row("d1", "1 x 32768", "decode", (32768,)),
    Row("d2", "8 x 4096", "decode", (4096,) * 8, npu=True),
    Row("d3", "64 x 4096", "decode", (4096,) * 64, atb=True, npu=True),
    Row("d4", "256 x 1024", "decode", (1024,) * 256),
    Row("d5", "63 x 512 and 1 x 65536", "decode", (512,) * 63 + (65536,)),
    Row("d6", "32 x 8192, 64 heads", "decode", (8192,) * 32, heads=64),
    Row("d7", "64 x 4096, 64 heads of 64, window 128, sinks", "decode", (4096,) * 64, None, 64, 8, 64, 64,
        window=128, sinks=True),
    Row("d8", "1 x 512", "decode", (512,), npu=True),
    Row("x1", "48 ragged, up to 8192", "decode", _ragged(48, 8192)),
    Row("x2", "24 ragged, up to 6000, 28 heads on 4", "decode", _ragged(24, 6000), heads=28, kv_heads=4),
    Row("x3", "40 x 5000, 8 heads on 1", "decode", (5000,) * 40, heads=8, kv_heads=1),
    Row("x4", "20 x 3000, 16 heads of 256 on 4", "decode", (3000,) * 20, heads=16, kv_heads=4, d=256, dv=256),
    Row("x5", "12 ragged, up to 3000, in a table for 131072", "decode", _ragged(12, 3000), table_tokens=131072),
    _MLA,
    replace(_MLA, name="m2", work="64 x 4096, 128 heads", heads=128),
    replace(_MLA, name="m3", work="48 ragged, up to 8192, 32 heads", lengths=_ragged(48, 8192), heads=32),
    replace(_MLA, name="m4", work="40 x (2 new of 5000), 16 heads", lengths=(5000,) * 40, query_lens=(2,) * 40),
    replace(_MLA, name="m5", work="24 ragged with 2 new, up to 6000, 128 heads", lengths=_ragged(24, 6000),
            query_lens=(2,) * 24, heads=128),
    *(replace(_MLA, name=f"n{i + 1}", work=f"32 ragged, up to 12000, {heads} heads", lengths=_ragged(32, 12000, seed=2),
              heads=heads, pages=(64,)) for i, heads in enumerate((8, 16, 20, 32, 48, 64, 96, 128))),
    Row("p1", "1 x 8192", "prefill", (8192,), (8192,)),
    Row("p2", "8 x 1024", "prefill", (1024,) * 8, (1024,) * 8, npu=True),
    Row("p3", "4 x (512 new of 16384)", "prefill", (16384,) * 4, (512,) * 4),
    Row("p4", "1 x 2048 with 63 decodes of 4096", "prefill", (2048,) + (4096,) * 63, (2048,) + (1,) * 63, npu=True),
    Row("y1", "12 ragged, up to 1500 new after up to 6000", "prefill", tuple(map(operator.add, _NEW, _PREFIXES)), _NEW),
    Row("y2", "5 ragged, up to 4000, 28 heads on 4", "prefill", _PROMPTS, _PROMPTS, heads=28, kv_heads=4),
    Row("y3", "3 x 3000, 64 heads of 64", "prefill", (3000,) * 3, (3000,) * 3, heads=64, d=64, dv=64),
    Row("y4", "4 new of 32768", "prefill", (32768,), (4,)),
    Row("y5", "40 ragged with 4 new, up to 8192", "prefill", _ragged(40, 8192), (4,) * 40),
    Row("y6", "2 x 3000, 16 heads of 256", "prefill", (3000,) * 2, (3000,) * 2, heads=16, d=256, dv=256),
    _OPTIONS,
    replace(_OPTIONS, name="o1", work="o0 with a window of 1024", window=1024),
    replace(_OPTIONS, name="o2", work="o0 with sinks", sinks=True),
    replace(_OPTIONS, name="o3", work="o0 with a soft cap of 50", softcap=50.0),
    replace(_OPTIONS, name="o4", work="o0 with the LSE", lse=True),
    replace(_OPTIONS, name="o5", work="o0 in float16", dtype=torch.float16),
    replace(_OPTIONS, name="o6", work="o0 on HND caches", kv_layout="HND"),
    replace(_OPTIONS, name="o7", work="o0 with key 0 leading by 90", lead=90),
    replace(_OPTIONS, name="o8", work="o0 with each key leading the next by 0.4", slope=0.4),
    Row("g1", "32 x 4096 tokens of 512 + 64, float16", "load", (4096,) * 32, kv_heads=1, d=512, dv=64, pages=(16,),
        dtype=torch.float16, atb=True),
    Row("g2", "32 x 2048 tokens", "load", (2048,) * 32),
    Row("w1", "8192 tokens", "store", (8192,), atb=True),
    Row("r1", "8192 tokens x 40 heads, in place", "rope", (8192,), pages=(16,), atb=True),
    Row("r2", "32 tokens x 40 heads, in place", "rope", (32,), pages=(16,)),
    Row("f1", "32 tokens", "rope_and_store", (32,), pages=(16,)),
]  # fmt: skip

ROWS = {row.name: row for row in _PEER_ROWS}


def _add(name: str, base: str, change: str, **fields: Any) -> None:
    """A row that is another but for `fields`. A name with a dash has no peers: it shows what an option costs."""
    ROWS[name] = replace(ROWS[base], name=name, work=base + change, **{"atb": False, "npu": False, **fields})


def _batch(lengths: tuple[int, ...], query_lens: tuple[int, ...], work: str, **fields: Any) -> Row:
    return Row("", work, "prefill", lengths, query_lens, pages=(16,), **fields)


def _heads(heads: int, kv_heads: int, d: int, dv: int | None = None) -> dict[str, Any]:
    return {"heads": heads, "kv_heads": kv_heads, "d": d, "dv": dv or d}


_LONG_PROMPTS, _IMAGES = (5200, 77, 3900, 600, 2700, 1100, 1800, 300), (784, 6400, 1296, 4096, 1600, 2304)
_VISION: dict[str, Any] = {"unpaged": True, "causal": False}
ROWS |= {name: replace(row, name=name) for name, row in {
    "u1": _batch((8192,), (8192,), "1 x 8192", unpaged=True),
    "u2": _batch(_LONG_PROMPTS, _LONG_PROMPTS, "8 prompts of 77 to 5200", unpaged=True, npu=True),
    "v1": _batch(_IMAGES, _IMAGES, "6 images of 784 to 6400, 16 heads of 72", **_heads(16, 16, 72), **_VISION),
    "v3": _batch((64,) * 256, (64,) * 256, "256 windows of 64, 16 heads of 80", **_heads(16, 16, 80), **_VISION),
    "v4": _batch((577,) * 32, (577,) * 32, "32 images of 577, 16 heads of 64", **_heads(16, 16, 64), **_VISION),
    "t1": _batch((4096,) * 64, (4,) * 64, "64 x (4 new of 4096)"),
    "t2": _batch((4112,) * 32, (16,) * 32, "32 x (a tree of 16 after 4096)", tree=True),
    "t3": _batch((4112,) * 4, (16,) * 4, "4 x (a tree of 16 after 4096)", tree=True),
    "t4": _batch(tuple(n + 40 for n in _PREFIXES), (40,) * 12, "12 x (a tree of 40 after up to 6000)", tree=True),
    "c1": Row("", "64 x (8192 shared + 256)", "decode", (8192,) + (256,) * 64, pages=(16,), shared=True),
    "c2": Row("", "24 x (20000 shared + up to 900)", "decode", (20000, *_ragged(24, 900)), pages=(16,), shared=True),
    "l1": _batch((512,) + (1024,) * 31 + (131072,), (512,) + (1,) * 32, "1 x 512, decodes: 31 of 1024, 1 of 131072"),
    "l5": _batch((3000, 50000, *_PREFIXES), (200, 3) + (1,) * 12, "200 new of 3000, 3 of 50000, 12 ragged decodes"),
}.items()}  # fmt: skip
_FLOAT8: dict[str, Any] = {"float8": True, "pages": (64,)}
_add("e1", "d3", " in float8", float8=True, pages=(16, 64))
for _name, _base in {"e2": "d2", "e3": "d1", "e4": "t1", "e5": "p1", "e6": "p2", "e7": "p3", "e9": "y1"}.items():
    _add(_name, _base, " in float8", **_FLOAT8)
_add("e8", "e1", ", 16 heads of 256 on 2", **_FLOAT8, **_heads(16, 2, 256))
_add("e10", "x2", " in float8, heads of 96", **_FLOAT8, d=96, dv=96)
_add("e11", "y2", " in float8, heads of 80", **_FLOAT8, d=80, dv=80)
_add("e12", "y2", " in float8, heads of 112", **_FLOAT8, d=112, dv=112)
_add("u3", "u1", ", 16 heads of 192 and 128 on 16", **_heads(16, 16, 192, 128))
_add("u4", "u2", ", 16 heads of 192 and 128 on 16", npu=True, **_heads(16, 16, 192, 128))
_add("u5", "y2", ", unpaged", unpaged=True, pages=(16,))
_add("v2", "v1", " with heads of 80", d=80, dv=80)
for _decode, _prefill, _page, _change, _sizes in (
    ("h1", "h2", 128, " with heads of 96", _heads(32, 8, 96)),
    ("h3", "h4", 16, ", 16 heads of 256 on 2", _heads(16, 2, 256)),
    ("h5", "h6", 16, ", 16 heads of 512 on 2", _heads(16, 2, 512)),
):
    _add(_decode, "d3", _change, pages=(16,), **_sizes)
    _add(_prefill, "p1", _change, pages=(_page,), **_sizes)
_add("h7", "d3", ", 64 heads of 192 and 128 on 4", pages=(16,), **_heads(64, 4, 192, 128))
_add("h8", "p1", ", 32 heads of 192 and 128 on 2", pages=(128,), **_heads(32, 2, 192, 128))
_add("h9", "y1", " with heads of 112", pages=(16,), d=112, dv=112)
for _name, _base, _page in ("s1", "d3", 1), ("s2", "p1", 1), ("s3", "p3", 1), ("s4", "y1", 4), ("l4", "l1", 1):
    _add(_name, _base, f" on pages of {_page}", pages=(_page,))
_add("l2", "l1", " in float8", float8=True)
_add("l3", "l1", " with heads of 96", d=96, dv=96)

_add("d3-int64", "d3", " with an int64 block table", option="int64")
_add("o0-scales", "o0", " with tensor scales", option="scales")
_add("o0-ranges", "o0", " with key ranges that hide nothing more", option="ranges")
_add("o0-alibi", "o0", " with ALiBi", option="alibi")
_add("o0-bias", "o0", " with a bias of one head", option="bias")
_add("t2-bias", "t2", " with a bias of one head for the tree", option="bias", tree=False)
for _name in ("d1", "d2", "d3", "d5", "m1", "o0", "y4"):
    _add(f"{_name}-inv", _name, ", batch invariant", batch_invariant=True)
for _name in ("p1", "p2", "p3", "l1"):
    _add(f"{_name}-portable", _name, "", portable=True)
_add("l1-apart", "l1", " as a prefill and a decode", option="apart", portable=True)

CPU_ROWS = {
    "d2": ROWS["d2"],
    "p0": Row("p0", "1 x 2048", "prefill", (2048,), (2048,)),
}
