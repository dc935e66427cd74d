"""The workloads, by name. Unless a row says otherwise: bfloat16, shuffled pages, 32 heads on 8 KV heads of size 128."""

import operator
import random
from dataclasses import dataclass, replace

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
    portable: bool = False  # keep a Hopper GPU on the kernels that other GPUs take
    atb: bool = False  # also time the `atb` name


def _ragged(count: int, longest: int, seed: int = 0) -> tuple[int, ...]:
    generator = random.Random(seed)
    return tuple(generator.randint(1, longest) for _ in range(count))


_MLA = Row("m1", "64 x 4096, 16 heads", "mla", (4096,) * 64, heads=16, kv_heads=1, d=576, dv=512, pages=(64, 128))

_NEW, _PREFIXES = _ragged(12, 1500), _ragged(12, 6000, seed=1)
_PROMPTS = _ragged(5, 4000)
_OPTIONS = Row("o0", "2 x 4096", "prefill", (4096,) * 2, (4096,) * 2, pages=(16,))

_PEER_ROWS = [
    Row("d1", "1 x 32768", "decode", (32768,)),
    Row("d2", "8 x 4096", "decode", (4096,) * 8),
    Row("d3", "64 x 4096", "decode", (4096,) * 64, atb=True),
    Row("d4", "256 x 1024", "decode", (1024,) * 256),
    Row("d5", "63 x 512 and 1 x 65536", "decode", (512,) * 63 + (65536,)),
    Row("d6", "32 x 8192, 64 heads", "decode", (8192,) * 32, heads=64),
    Row("d7", "64 x 4096, 64 heads of 64, window 128, sinks", "decode", (4096,) * 64, None, 64, 8, 64, 64,
        window=128, sinks=True),
    Row("d8", "1 x 512", "decode", (512,)),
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
    Row("p1", "1 x 8192", "prefill", (8192,), (8192,)),
    Row("p2", "8 x 1024", "prefill", (1024,) * 8, (1024,) * 8),
    Row("p3", "4 x (512 new of 16384)", "prefill", (16384,) * 4, (512,) * 4),
    Row("p4", "1 x 2048 with 63 decodes of 4096", "prefill", (2048,) + (4096,) * 63, (2048,) + (1,) * 63),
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
# What our own options gain or cost. These have no peers: compare them with the row that they are named after.
ROWS["d3-fp8"] = replace(ROWS["d3"], name="d3-fp8", work="d3 on a float8 cache", float8=True, atb=False)
for _name in ("d1", "d2", "d3", "d5", "m1", "p1", "y4"):
    ROWS[f"{_name}-inv"] = replace(
        ROWS[_name], name=f"{_name}-inv", work=f"{_name}, batch invariant", batch_invariant=True, atb=False
    )
for _name in ("p1", "p2", "p3"):
    ROWS[f"{_name}-portable"] = replace(ROWS[_name], name=f"{_name}-portable", portable=True)

CPU_ROWS = {
    "d2": ROWS["d2"],
    "p0": Row("p0", "1 x 2048", "prefill", (2048,), (2048,)),
}
