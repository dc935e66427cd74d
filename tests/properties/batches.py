"""Valid calls of a model, as arguments by name. Nothing that is drawn here makes a GPU compile again."""

import itertools
import math
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from npu_paged_ops.testing import hostile_cache
from tests import oracle
from tests.cases import attention_case, ints, mla_case, nans, randn, random_bits, rope_tables, varlen_case
from tests.properties.layouts import placed, placed_together, scattered, some_layout


class Limits(NamedTuple):
    """About the most that a call may have, so that it and its oracle stay quick."""

    elements: int  # in the caches, or in the queries
    keys: int  # tokens times KV heads
    rows: int  # tokens times query heads
    scores: int


LIMITS = {
    "reference": Limits(300_000, 3000, 1500, 150_000),
    "interpreter": Limits(40_000, 600, 100, 10_000),
    "cuda": Limits(2_500_000, 20_000, 6000, 2_000_000),
    "ascend": Limits(500_000, 3000, 1500, 200_000),
}
_TILE_EDGES = [size + step for size in (16, 64, 128, 512, 1024) for step in (-1, 0, 1)]


def extremes(dtype, near=0):
    """The ends of each index type that `dtype` can hold, and values that would pass for `near` if cut to 32 bits."""
    values = [-1, 2**30, 2**31 - 1, -(2**31), 2**31, 2**32 - 1, near + 2**32, near - 2**32, 2**62, 2**63 - 1, -(2**63)]
    return [value for value in values if torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max]


class Batch:
    """Has a method for each operator. With `outputs`, a call is given every output that it can take."""

    def __init__(self, draw, model, limits, outputs=False):
        self.draw, self.m, self.limits, self.outputs = draw, model, limits, outputs
        # The fewest sequences or tokens. An empty tensor is always aligned, so only an aligned model may have one.
        self.least = self.pick([1, 1, 1, 0]) if all(model.aligned.values()) else 1

    def pick(self, options):
        return self.draw(st.sampled_from(options))

    def _count(self, most, edges=()):
        """Small, on an edge, or anything up to `most`."""
        most = max(most, 1)
        kinds = [st.integers(0, most), st.integers(most // 2, most), st.integers(0, min(most, 20))]
        return self.draw(st.one_of(*kinds, st.sampled_from([n for n in (1, 0, *edges) if n <= most])))

    def _tokens(self, heads, size):
        return max(self._count(min(self.limits.rows // heads, self.limits.elements // (4 * heads * size))), self.least)

    def _lengths(self):
        """The lengths of a few sequences, and how often they repeat: kernels scan a batch 128 sequences at a time."""
        m, limits = self.m, self.limits
        tokens = min(limits.keys // m.kv_heads, limits.elements // (m.kv_heads * (m.d + m.dv)))
        room = max(min(tokens // m.page, limits.rows // m.heads), 3)
        count = min(self.pick([2, 3, 3, 4, 4, 5, 6, 7, 1, self.least]), room)
        copies = min(self.pick([1, 1, 1, 1, 1, 5, 45]), room // max(count, 1))
        left, lengths = tokens // copies, []
        for _ in range(count):
            lengths.append(self._count(left, [m.page - 1, m.page, m.page + 1, *_TILE_EDGES]))
            left -= lengths[-1]
        return self.draw(st.permutations(lengths)), copies

    def _query_lens(self, lengths, copies):
        m, limits, counts = self.m, self.limits, []
        rows = min(limits.rows, limits.elements // (m.d + m.dv)) // (m.heads * copies)
        for length in lengths:
            keys = max(lengths) if "bias" in m.extras else length
            most = min(rows - sum(counts), limits.scores // (m.heads * copies * len(lengths) * max(keys, 1)))
            counts.append(self._count(most, [2, 3, length]))
        return counts * copies

    def _width(self, lengths):
        spare = self.pick([1, 0, 3, self.limits.keys // (4 * self.m.page * self.m.kv_heads)])
        return -(-max(lengths, default=0) // self.m.page) + spare

    def _rows(self, name, x):
        return placed(x, some_layout(self.pick, x.dim(), self.m.aligned[name]))

    def _fused(self, name, xs, axis):
        return placed_together(xs, axis, some_layout(self.pick, xs[0].dim(), self.m.aligned[name]))

    def _gives(self, *names):
        return self.outputs or not all(self.m.aligned[name] for name in names) or self.pick([True, False])

    def _index(self, name, x):
        return scattered(self.pick, x.to(self.m.index_dtypes[name]))

    def _table(self, name, table, blocks):
        wild = ints([blocks, *extremes(self.m.index_dtypes[name], blocks)], torch.int64)
        used = (table >= 0) & (table < blocks)
        return self._index(name, torch.where(used, table, wild[torch.randint(len(wild), table.shape)]))

    def _caches(self, k, v):
        axis, layouts = self.m.cache_joint, self.m.cache_layouts
        if axis is not None and k.dtype == v.dtype and (axis == 3 or k.shape == v.shape):
            return placed_together([k, v], axis, layouts[0])
        return placed(k, layouts[0]), placed(v, layouts[1])

    def _scales(self):
        scales = {}
        for name in ("k_scale", "v_scale"):
            kind = self.m.extras.get(name)
            if kind == "number":
                scales[name] = self.pick([0.7, 1.0, 1.3, 0.003])
            elif kind is not None:
                values = scattered(self.pick, torch.rand(1 if kind == "one" else self.m.kv_heads) + 0.3)
                scales[name] = values[0] if kind == "one" and self.pick([False, True]) else values
        return scales

    def _attention(self, build, **settings):
        m = self.m
        lengths, copies = self._lengths()
        query_lens = self._query_lens(lengths, copies) if m.ragged else None
        padding = max(self.pick([0, 0, 1, 3]), self.least - sum(query_lens)) if m.ragged else 0
        if build is not varlen_case:
            settings.update(page=m.page, width=self._width(lengths))
        case = build(
            lengths * copies, query_lens, heads=m.heads, dtype=m.dtype, index_dtype=torch.int64, padding=padding,
            **settings, **m.options,
        )  # fmt: skip
        indices = "context_lens", "cu_seqlens_q", "cu_seqlens_k"
        return case | {name: self._index(name, case[name]) for name in indices if name in case}

    def _key_ranges(self, tokens, longest):
        """Anywhere, or nearly shared, so that tiles need no mask. Some are wild."""
        ranges = torch.randint(longest + 3, (tokens, 2))
        if self.pick([True, False]):
            ranges = ranges % 5 + ints([longest // 5, longest * 4 // 5])
        wild = ints(extremes(self.m.index_dtypes["key_ranges"], 5), torch.int64)
        spoiled = torch.rand(tokens, 2) < self.pick([0.0, 0.1])
        return self._index("key_ranges", torch.where(spoiled, wild[torch.randint(len(wild), (tokens, 2))], ranges))

    def paged_prefill(self):
        m = self.m
        case = self._attention(attention_case, kv_heads=m.kv_heads, d=m.d, dv=m.dv)
        k, v = (case[name].to(dtype) for name, dtype in zip(("key_cache", "value_cache"), m.cache_dtypes, strict=True))
        table = case["block_table"]
        if "value_block_table" in m.extras:
            moved = torch.randperm(len(v) + (2 if m.cache_joint is None else 0))
            pool = nans(len(moved), *v.shape[1:], dtype=v.dtype)
            oracle.bits(pool)[moved[: len(v)]] = oracle.bits(v)
            ids = torch.where((table >= 0) & (table < len(v)), moved[table.clamp(0, len(v) - 1)], -1)
            ids = torch.nn.functional.pad(ids, (0, self.pick([0, 2])), value=-1)
            v, case["value_block_table"] = pool, self._table("value_block_table", ids, len(pool))
        case["key_cache"], case["value_cache"] = self._caches(k, v)
        case |= {"query": self._rows("query", case["query"]), "block_table": self._table("block_table", table, len(k))}
        return case | self._options(len(case["query"]), case["context_lens"].tolist())

    paged_decode = paged_prefill

    def varlen_attention(self):
        m = self.m
        case = self._attention(varlen_case, kv_heads=m.kv_heads, d=m.d, dv=m.dv)
        case |= {name: self._rows(name, case[name]) for name in ("query", "key", "value")}
        return case | self._options(len(case["query"]), case["cu_seqlens_k"].long().diff().tolist())

    def _options(self, tokens, lengths):
        m, case, longest = self.m, {}, max(lengths, default=0)
        if "key_ranges" in m.extras:
            case["key_ranges"] = self._key_ranges(tokens, longest)
        if "tree_mask" in m.extras:
            case["tree_mask"] = scattered(self.pick, torch.rand(tokens, self.pick([128, 20, 3, 1])) < 0.6)
        if "scale" in m.extras:
            case["scale"] = m.extras["scale"] * m.d**-0.5
        if "sinks" in m.extras:
            case["sinks"] = scattered(self.pick, 3 * torch.randn(m.heads))
        if "alibi_slopes" in m.extras:
            case["alibi_slopes"] = scattered(self.pick, torch.rand(m.heads) / 16)
        if "bias" in m.extras:
            keys = longest + self.pick([0, 1, 9])
            bias = randn(tokens, self.pick([1, m.heads]), keys, dtype=m.extras["bias"])
            bias.masked_fill_(torch.rand(bias.shape) < self.pick([0.1, 0.0, 0.9]), -math.inf)
            case["bias"] = placed(bias, some_layout(self.pick, 3, self.pick([True, False])))
        if self._gives("out"):
            case["out"] = self._rows("out", nans(tokens, m.heads, m.dv, dtype=m.dtype))
        return case | self._scales()

    def mla_decode(self):
        m = self.m
        case = self._attention(mla_case, latent=m.d, rope=m.dv)
        case["block_table"] = self._table("block_table", case["block_table"], len(case["latent_cache"]))
        latent, rope = case["latent_cache"], case["rope_cache"]
        case["latent_cache"], case["rope_cache"] = self._caches(*map(torch.Tensor.to, (latent, rope), m.cache_dtypes))
        if groups := m.extras.get("scale_cache"):  # powers of two, as the store writes them
            scales = torch.randint(-3, 2, (*latent.shape[:3], groups)).exp2()
            case["scale_cache"] = placed(scales.masked_fill(latent[..., :1].isnan(), math.nan), m.cache_layouts[1])
        q = case["q_nope"], case["q_rope"]
        case["q_nope"], case["q_rope"] = self._fused("query", q, 2) if m.fused else [self._rows("query", x) for x in q]
        if self._gives("out"):
            case["out"] = self._rows("out", nans(*q[0].shape, dtype=m.dtype))
        return case | self._scales()

    def sparse_mla(self):
        """The table's entries are wild wherever no list leads."""
        m, case = self.m, self.mla_decode()
        lengths, table, rows = case["context_lens"].tolist(), case["block_table"].long(), len(case["q_nope"])
        offsets = case["cu_seqlens_q"].tolist() if m.ragged else range(rows + 1)
        width = self._count(min(self.limits.scores // (m.heads * max(rows, 1)), 1100), _TILE_EDGES)
        indices, used = torch.zeros(rows, width, dtype=torch.int64), torch.zeros(table.shape, dtype=torch.bool)
        for b, (start, stop) in enumerate(itertools.pairwise(offsets)):
            keys = torch.randint(-1, lengths[b] + 2, (stop - start, width))
            indices[start:stop] = keys.sort().values if self.pick([False, True]) else keys
            positions = torch.arange(lengths[b] - (stop - start), lengths[b])[:, None]
            used[b, keys[(keys >= 0) & (keys <= positions)] // m.page] = True
        case["block_table"] = self._table("block_table", table.where(used, -1), len(case["latent_cache"]))
        if "sinks" in m.extras:
            case["sinks"] = scattered(self.pick, 3 * torch.randn(m.heads))
        return case | {"indices": self._index("indices", indices)}

    def lightning_indexer(self):
        """Whole numbers make every logit exact, and many of them equal."""
        m, whole = self.m, self.pick([False, True])
        case = self._attention(attention_case, kv_heads=1, d=m.d, dv=m.dv)
        del case["value_cache"]
        query, keys = case["query"].float(), case["key_cache"].float()
        if whole or m.whole_products:
            query, keys = query.round(), keys.round()

        def factors(rows):
            """Of either sign, and NaN beside the rows that are."""
            x = 2 * torch.randn(rows.shape[:-1])
            return (x.round() if whole else x).masked_fill(rows[..., 0].isnan(), math.nan)

        case["query"] = self._rows("query", query.to(m.dtype))
        case["weights"] = scattered(self.pick, factors(query).to(m.weights_dtype))
        case["key_cache"] = placed(keys.to(m.dtype), m.cache_layouts[0])
        case["block_table"] = self._table("block_table", case["block_table"], len(keys))
        if "scale_cache" in m.extras:
            case["scale_cache"] = placed(factors(keys)[..., None], m.cache_layouts[1])
        # Logits matter only to a query that sees more than top_k keys, so most lists are short.
        longest = max(case["context_lens"].tolist(), default=0)
        most = min(self.pick([longest // 2, longest // 8, longest + 40]), self.limits.elements // max(len(query), 1))
        case["top_k"] = max(self._count(most, [*_TILE_EDGES, 2048, longest]), self.pick([1, 1, 2, 5, 0]))
        if self._gives("out"):
            case["out"] = scattered(self.pick, torch.full((len(query), case["top_k"]), -7, dtype=torch.int32))
        return case

    def _token_bits(self, *shape):
        sizes = zip((self.m.d, self.m.dv), self.m.cache_dtypes, strict=True)
        return [random_bits(*shape, size, dtype=dtype) for size, dtype in sizes]

    def paged_cache_load(self):
        m = self.m
        stops, copies = self._lengths()
        starts = [self.draw(st.integers(0, stop)) if m.starts else 0 for stop in stops] * copies
        stops = stops * copies
        lengths = [stop - start for start, stop in zip(starts, stops, strict=True)]
        k, v, table, _ = hostile_cache(
            *self._token_bits(sum(stops), m.kv_heads), stops, page_size=m.page, first_tokens=starts,
            table_width=self._width(stops), index_dtype=torch.int64, kv_layout=m.options.get("kv_layout", "NHD"),
        )  # fmt: skip
        first = self.pick([0, 2]) if "cumsum" in m.options else 0
        counts = list(itertools.accumulate(lengths, initial=first)) if "cumsum" in m.options else lengths
        case = dict(zip(("key_cache", "value_cache"), self._caches(k, v), strict=True))
        case["block_table"] = self._table("block_table", table, len(k))
        case["context_lens"] = self._index("context_lens", ints(counts))
        if m.starts:
            case["seq_starts"] = self._index("seq_starts", ints(starts))
        rows = max(first + sum(lengths) + self.pick([0, 1, 5]), self.least)
        for name, x in zip(("key", "value"), self._token_bits(rows, m.kv_heads), strict=True):
            if self._gives(name):
                case[name] = self._rows(name, x)
        return case | m.options

    def _slots(self, tokens, blocks):
        """In runs, as a prefill has them, or anywhere. Negative ones are skipped."""
        page, dtype = self.m.page, self.m.index_dtypes["slot_mapping"]
        slots = (torch.randperm(blocks)[:, None] * page + torch.arange(page)).flatten()
        slots = self.pick([slots, slots.flip(0), torch.randperm(len(slots))])[:tokens]
        if dtype.is_signed:
            skipped = self.pick([value for value in extremes(dtype) if value < 0])
            slots[torch.rand(tokens) < self.pick([0.0, 0.2])] = skipped
        return self._index("slot_mapping", slots)

    def _store(self, tokens, query=None):
        """Rows that are only copied hold any bits."""
        m, rows = self.m, {} if query is None else {"query": query}
        for name, size, cache_dtype in zip(("key", "value"), (m.d, m.dv), m.cache_dtypes, strict=True):
            rotated = name == "key" and query is not None
            copied = cache_dtype == m.dtype and f"{name[0]}_scale" not in m.extras and not rotated
            rows[name] = (random_bits if copied else randn)(tokens, m.kv_heads, size, dtype=m.dtype)
        if m.fused and m.d == m.dv:
            case = dict(zip(rows, self._fused("key", list(rows.values()), 1), strict=True))
        else:
            case = {name: self._rows(name, x) for name, x in rows.items()}
        blocks = max(-(-tokens // m.page) + self.pick([0, 1]), 2)  # a single block has no stride, and compiles anew
        axes = (m.kv_heads, m.page) if "kv_layout" in m.options else (m.page, m.kv_heads)
        case["key_cache"], case["value_cache"] = self._caches(*self._token_bits(blocks, *axes))
        if not m.has_value:
            case["value"] = case["value_cache"] = None
        return case | {"slot_mapping": self._slots(tokens, blocks)} | self._scales() | m.options

    def paged_cache_store(self):
        return self._store(self._tokens(self.m.kv_heads, self.m.d))

    def _rotation(self, tokens):
        m, rows = self.m, self.pick([9, 1, 50])
        tables = rope_tables(rows, 2 * m.half, m.table_dtype)
        cos, sin = self._fused("tables", tables, 1) if m.fused else [self._rows("tables", x) for x in tables]
        positions = self.pick([torch.randint(rows, (tokens,)), torch.arange(tokens) % rows])
        case = {"cos": cos, "sin": sin}
        if count := m.extras.get("axes"):
            positions = torch.randint(rows, (count, tokens))
            case["axes"] = self._index("axes", torch.randint(count, (m.half,)))
        return case | {"positions": self._index("positions", positions)}

    def rope(self):
        m, tokens = self.m, self._tokens(self.m.heads, self.m.d)
        case = {"x": self._rows("query", randn(tokens, m.heads, m.d, dtype=m.dtype))}
        if m.in_place:
            case["out"] = case["x"]
        elif self._gives("out"):
            case["out"] = self._rows("out", randn(tokens, m.heads, m.d, dtype=m.dtype))
        return case | self._rotation(tokens) | m.options

    def rope_and_store(self):
        m = self.m
        tokens = self._tokens(m.heads + m.kv_heads, m.d)
        return self._store(tokens, query=randn(tokens, m.heads, m.d, dtype=m.dtype)) | self._rotation(tokens)

    def merge_attention(self):
        m, case = self.m, {}
        shape = self._tokens(m.heads, m.d), m.heads
        for part, name in (("a", "key"), ("b", "value")):
            empty = torch.rand(shape) < self.pick([0.2, 0.0, 1.0])
            out = randn(*shape, m.d, dtype=m.dtype).masked_fill(empty[..., None], math.nan)
            lse = (self.pick([4.0, 0.1, 200.0]) * torch.randn(shape)).masked_fill(empty, -math.inf)
            case |= {f"out_{part}": self._rows(name, out), f"lse_{part}": scattered(self.pick, lse)}
        return case
