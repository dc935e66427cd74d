"""The lightning indexer. `score_keys` writes logits to the scratch, and `pick_keys` selects from them.

The scratch is bounded, so a large call takes several rounds of both. A round has a chunk of the queries and a segment
of their keys. The scratch holds a row of logits for each query of the chunk, and then, as int64, each one's state and
pool of `top_k.py`, which carry over from a segment to the next.
"""

from dataclasses import dataclass, replace

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from npu_paged_ops.ops.indexer import IndexerCall

from . import top_k
from .attention.portable.loaders import block_ids, page_places
from .attention.portable.parts import Parts, load_parts, parts_of
from .attention.portable.sequences import find_query
from .common import Numbers, Pointers, Strides, at, at2
from .runtime.compiler import KernelTooLarge
from .runtime.gpu import Gpu
from .runtime.plan import Kernel, Plan, Work, is_aligned, plan
from .settings import cdiv, power_of_2_above, power_of_2_below

MAX_SCRATCH_FLOATS = 1 << 26  # 256 MiB
_LEAST_SEGMENT = 1 << 17  # keys. Shorter ones would let a round take more queries than it needs to fill the GPU
_LEAST_PIECE = tl.constexpr(512)  # keys of one program
_STATE = tl.constexpr(2)  # fields
_BLOCK = tl.constexpr(2048)  # of a list, as it is written


@dataclass(frozen=True)
class _Constants:
    page: int
    heads: int
    key: Parts
    band: int  # heads in a product
    queries: int  # in a tile. Their heads are the columns of its products
    products: int  # 1, or 2 that take every other query, and the same registers in turn
    keys: int  # in a KV tile: the product's rows, so that a thread sums over heads in its own registers
    stages: int
    best_first: bool
    dependent_launch: bool
    aligned: bool = True  # KV tiles start at multiples of their size


def _constants(call: IndexerCall, gpu: Gpu) -> _Constants:
    _, heads, d = call.query.shape
    itemsize, key = call.query.itemsize, parts_of(d, least=32 if call.query.itemsize == 1 else 16)
    row_bytes, copied = key.width * itemsize, itemsize < 4 and is_aligned(call.key_cache)
    keys = 64 if copied else 32 if key.width <= 256 else 16
    stages = 4 if keys * row_bytes <= 8 << 10 else 2
    if (
        copied and gpu.capability == 90
    ):  # Q is in shared memory, and several programs take turns on an SM's tensor cores
        columns = min(((112 << 10) - stages * keys * row_bytes) // row_bytes, 256)
    else:  # Q is in registers, beside the products and the weights
        columns = min((16 << 10) // row_bytes, 128)
    columns = power_of_2_below(max(columns, 16))
    band = min(max(power_of_2_above(heads), 16), columns, 128)
    queries = 1 if call.cu_seqlens_q is None else columns // band
    page, products = call.key_cache.shape[1], cdiv(queries * band, 128)
    return _Constants(page, heads, key, band, queries, products, keys, stages, call.best_first, gpu.dependent_launch)


def _work(call: IndexerCall, c: _Constants, gpu: Gpu) -> Work:
    (tokens, k), (batch, width), blocks = call.out.shape, call.block_table.shape, len(call.key_cache)
    capacity = width * c.page if blocks else 0
    segments = max(cdiv(capacity, max(MAX_SCRATCH_FLOATS // max(2 * tokens, 1), _LEAST_SEGMENT)), 1)
    steps, pool = max(cdiv(capacity, segments * c.keys), 1), _STATE.value + top_k.pool_size(k, capacity)
    row_floats, all_tiles = steps * c.keys + 2 * pool, max(cdiv(tokens, c.queries), 1)
    chunks = cdiv(all_tiles, max(MAX_SCRATCH_FLOATS // (row_floats * c.queries), 1))
    tiles = cdiv(all_tiles, chunks)
    chunk = min(tiles * c.queries, tokens)
    # 16 programs an SM are several waves, which even out ragged lengths. More would cost short contexts their time.
    workers = max(min(16 * gpu.sms // tiles, cdiv(steps * c.keys, _LEAST_PIECE.value)), 1)
    integers = {"batch": batch, "tokens": tokens, "capacity": capacity, "last_block": max(blocks - 1, 0), "top_k": k}
    integers |= {"segments": segments, "steps": steps, "pool": pool, "chunk": chunk, "tiles": tiles}
    integers |= {"workers": workers, "round": 0}
    programs = [tiles * workers, chunk] if tokens and k else [0, 0]
    return Work(integers, programs, chunk * row_floats, rounds=chunks * segments)


def lightning_indexer(call: IndexerCall, gpu: Gpu) -> Plan:
    gpu.require_float8("key_cache", call.key_cache)
    return _plan(call, _constants(call, gpu), gpu)


def _plan(call: IndexerCall, c: _Constants, gpu: Gpu) -> Plan:
    registers = 168 if c.products == 2 else None  # so that an SM holds three programs
    kernels = [Kernel(score_keys, c, 4, registers), Kernel(pick_keys, c, top_k.WARPS, registers=64)]
    try:
        return plan(call, gpu, ("query", "key_cache", "scale_cache"), kernels, lambda call: _work(call, c, gpu))
    except KernelTooLarge:
        if c.keys == 16:
            raise
        return _plan(call, replace(c, keys=c.keys // 2), gpu)


@triton.jit
def _round(n: Numbers, C: tl.constexpr) -> tl.tuple:
    """Its first token and its first key, and the keys in a segment."""
    return n.round // n.segments * n.chunk, n.round % n.segments * n.steps * C.keys, n.steps * C.keys


@triton.jit
def _is_contested(n: Numbers, seen: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether the logits matter to a query that sees so many keys."""
    return seen > (0 if C.best_first else n.top_k)


@triton.jit
def _load_heads(
    t: Pointers, s: Strides, token: tl.tensor, stop: tl.tensor, first_head: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The columns of one product, by parts, and their weights."""
    columns = tl.arange(0, C.queries // C.products * C.band)
    tokens, heads = token + columns // C.band * C.products, first_head + columns % C.band
    exists = (tokens < stop) & (heads < C.heads)
    rows = load_parts(at2(t.query, s.query, tokens, heads), exists, C.key)
    q: tl.tuple = ()
    for i in tl.static_range(C.key.count):  # turned in the loop, Triton 3.9 would hold them in registers
        q += (tl.trans(rows[i]),)
    return q, tl.load(at2(t.weights, s.weights, tokens, heads), exists, 0.0).to(tl.float32)


@triton.jit
def _weighted_sums(k: tl.tuple, heads: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """[keys, queries of one product]."""
    q, weights = heads
    QUERIES: tl.constexpr = C.queries // C.products
    scores = tl.zeros([C.keys, QUERIES * C.band], tl.float32)
    for i in tl.static_range(C.key.count):
        scores = tl.dot(k[i], q[i], scores, input_precision="ieee")
    return tl.sum(tl.reshape(tl.maximum(scores, 0.0) * weights[None, :], [C.keys, QUERIES, C.band]), 2)


@triton.jit
def _score(
    t: Pointers, s: Strides, n: Numbers, seq: tl.tensor, token: tl.tensor, count: tl.tensor, low: tl.tensor,
    high: tl.tensor, first_head: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """A band of heads, for `count` queries from `token` on and the KV tiles that start in low..high-1.

    No key is masked: one that a query does not see spoils only its own logit, which is never read.
    """
    first = _load_heads(t, s, token, token + count, first_head, C)
    if C.products == 2:
        second = _load_heads(t, s, token + 1, token + count, first_head, C)
    first_token, first_key, segment = _round(n, C)
    queries = tl.arange(0, C.queries)[None, :]
    rows = t.scratch + (token - first_token + queries).to(tl.int64) * segment + tl.arange(0, C.keys)[:, None]

    ids = block_ids(t.block_table, s.block_table, seq, low, high, C)
    for step in tl.range(low, high, C.keys, num_stages=C.stages):
        start = tl.cast(step, tl.int32)
        blocks, page_rows = tl.minimum(ids, n.last_block.to(tl.uint32)), page_places(start, C)[1]
        ids = block_ids(t.block_table, s.block_table, seq, start + C.keys, high, C)
        k = load_parts(at2(t.key_cache, s.key_cache, blocks, page_rows), tl.full([C.keys], True, tl.int1), C.key)
        logits = _weighted_sums(k, first, C)
        if C.products == 2:
            logits = tl.reshape(tl.join(logits, _weighted_sums(k, second, C)), [C.keys, C.queries])
        if t.scale_cache is not None:
            logits *= tl.load(at2(t.scale_cache, s.scale_cache, blocks, page_rows))[:, None]
        if C.heads > C.band:
            logits += tl.load(rows + (start - first_key), queries < tl.where(first_head > 0, count, 0), 0.0)
        tl.store(rows + (start - first_key), tl.where(logits == 0, 0.0, logits), queries < count)  # -0.0 ties with 0.0


@triton.jit
def score_keys(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    """`n.workers` programs divide a tile's keys. Neighbours take the same keys for other queries, and share them in L2.

    A tile is consecutive tokens, of whichever sequences.
    """
    if C.dependent_launch:
        gdc_wait()
    first_token, first_key, segment = _round(n, C)
    worker, token = tl.program_id(0) // n.tiles, first_token + tl.program_id(0) % n.tiles * C.queries
    stop = tl.minimum(token + C.queries, n.tokens)
    while token < stop:
        seq, position, next_token = find_query(t, s, n, token, C)
        count = tl.minimum(next_token, stop) - token
        keys = tl.minimum(position + count - first_key, segment)
        size = tl.maximum(tl.cdiv(keys, n.workers * C.keys), _LEAST_PIECE // C.keys) * C.keys
        if _is_contested(n, position + count, C) & (worker * size < keys):
            low, high = first_key + worker * size, first_key + tl.minimum((worker + 1) * size, keys)
            for head in range(0, max(C.heads, 1), C.band):
                _score(t, s, n, seq, token, count, low, high, tl.cast(head, tl.int32), C)
                if C.heads > C.band:
                    tl.debug_barrier()
        token += count


@triton.jit
def _write_list(
    out: tl.tensor, stride: tl.tensor, n: Numbers, pool: tl.tensor, count: tl.tensor, C: tl.constexpr
) -> None:
    """The pool's positions, then -1."""
    for start in range(0, n.top_k, _BLOCK):
        places = tl.cast(start, tl.int32) + tl.arange(0, _BLOCK)
        ranks, targets = tl.load(pool + places, places < count, 0), places
        if C.best_first:
            better = places * 0
            for other in tl.range(0, count, loop_unroll_factor=8):
                better += (tl.load(pool + other) > ranks).to(tl.int32)
            targets = tl.where(places < count, better, places)
        positions = tl.where(places < count, top_k.position_of(ranks), -1)
        tl.store(out + targets.to(tl.int64) * stride, positions, places < n.top_k)


@triton.jit
def pick_keys(t: Pointers, s: Strides, n: Numbers, C: tl.constexpr) -> None:
    """A program for each query. It writes the list in the round of the last key that the query sees."""
    if C.dependent_launch:
        gdc_wait()
    first_token, first_key, segment = _round(n, C)
    row = tl.program_id(0).to(tl.int64)
    token = first_token + tl.program_id(0)
    if token >= n.tokens:
        return

    seen, out = find_query(t, s, n, token, C)[1] + 1, at(t.out, s.out, token)
    if not _is_contested(n, seen, C):
        for start in range(0, tl.where(first_key == 0, n.top_k, 0), _BLOCK):
            places = tl.cast(start, tl.int32) + tl.arange(0, _BLOCK)
            tl.store(out + places.to(tl.int64) * s.out[1], tl.where(places < seen, places, -1), places < n.top_k)
    elif seen > first_key:
        saved = (t.scratch + n.chunk.to(tl.int64) * segment).to(tl.pointer_type(tl.int64)) + row * n.pool
        pool, state = saved + _STATE, top_k.empty_pool()
        if first_key > 0:
            state = tl.load(saved).to(tl.int32), tl.load(saved + 1)
        length = tl.minimum(seen - first_key, segment)
        state = top_k.gather(pool, state, t.scratch + row * segment, first_key, length, n.top_k)
        if first_key + length < seen:
            tl.store(saved, state[0])
            tl.store(saved + 1, state[1])
        else:
            _write_list(out, s.out[1], n, pool, top_k.keep_best(pool, state, n.top_k)[0], C)
