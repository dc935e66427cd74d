"""`npu_sparse_flash_attention` and `npu_lightning_indexer`."""

import itertools
import math

import pytest
import torch

from npu_paged_ops import npu
from npu_paged_ops.testing import hostile_cache
from tests import oracle
from tests.backend import never
from tests.cases import ints, nans
from tests.npu import common

pytestmark = never("ascend")  # the simulated NPU runs them under override()

LAYOUTS = list(itertools.product(["TND", "BSND"], ["PA_BSND", "TND", "BSND"]))
LATENT, ROPE, WIDTH = 32, 16, 9


class Case(common.Case):
    """A list names some blocks, which may lie past its query or its context, then -1, then one that must not count."""

    def __init__(self, layout_query, layout_kv, queries=(3, 0, 1, 4), keys=(37, 5, 20, 3), block=1):
        super().__init__(queries, keys, layout_query, kv_heads=1, d=LATENT, rope=ROPE, latent=True)
        lists = [torch.zeros(n, 1, WIDTH, dtype=torch.int32) for n in queries]
        self.picked = [torch.zeros(n, m, dtype=torch.bool) for n, m in zip(queries, keys, strict=True)]
        for entries, picked in zip(lists, self.picked, strict=True):
            for row, seen in zip(entries, picked, strict=True):
                blocks = torch.randperm(len(seen) // block + 2)[: WIDTH - 2]
                row[0, : len(blocks) + 1] = torch.cat([blocks, ints([-1])])
                seen.copy_(torch.isin(torch.arange(len(seen)) // block, blocks))
        table = None
        if layout_kv == "PA_BSND":
            cache, _, table, _ = hostile_cache(torch.cat(self.k), torch.cat(self.v), keys)
        else:
            cache = common.laid_out(self.k, layout_kv)
        key, key_rope = cache.split([LATENT, ROPE], -1)
        self.arguments = {name: self.arguments[name] for name in ("query", "query_rope")} | {
            "key": key, "value": key, "key_rope": key_rope, "block_table": table, "scale_value": common.SCALE,
            "sparse_indices": common.laid_out(lists, layout_query, fill=0), "sparse_block_size": block,
            "actual_seq_lengths_query": ints(common.totals(queries) if layout_query == "TND" else queries),
            "actual_seq_lengths_kv": ints(common.totals(keys) if layout_kv == "TND" else keys),
            "layout_query": layout_query, "layout_kv": layout_kv, "attention_mode": 2,
        }  # fmt: skip

    def check(self, backend, sees=common.causal, **options):
        arguments = self.arguments | options | {"return_softmax_lse": True}
        out, largest, total = backend.call(npu.npu_sparse_flash_attention, **arguments)
        expected = self.expected(lambda b, *at: self.picked[b] & sees(b, *at), sinks=options.get("sinks"))
        lse = expected.lse.permute(2, 0, 1) if self.layout == "TND" else expected.lse.permute(0, 3, 2, 1)
        lse = lse.nan_to_num(posinf=-math.inf)
        oracle.assert_attention((out, largest + total.log()), expected._replace(lse=lse))


@pytest.mark.parametrize(("layout_query", "layout_kv"), LAYOUTS)
@pytest.mark.parametrize(("sparse_mode", "sees", "block"), [(3, common.causal, 1), (0, common.everything, 4)])
def test_sparse_layouts_and_modes(backend, layout_query, layout_kv, sparse_mode, sees, block):
    Case(layout_query, layout_kv, block=block).check(backend, sees, sparse_mode=sparse_mode)


def test_a_sparse_block_is_cut_at_its_query_and_sinks_count(backend):
    Case("TND", "PA_BSND", [9, 2], [21, 40], block=8).check(backend, sinks=torch.randn(4))


def test_sparse_value_and_padded_lengths_may_be_left_out(backend):
    case = Case("BSND", "BSND", [2, 2], [19, 19])
    case.check(backend, value=None, actual_seq_lengths_query=None, actual_seq_lengths_kv=None)


@pytest.mark.parametrize("layout_kv", ["PA_BSND", "TND"])
def test_sparse_rows_past_the_totals_are_zero_and_statistics_are_empty_unless_asked_for(backend, layout_kv):
    case = Case("TND", layout_kv)
    arguments = dict(case.arguments)
    for name in ("query", "query_rope"):
        arguments[name] = torch.cat([arguments[name], nans(2, *arguments[name].shape[1:])])
    arguments["sparse_indices"] = torch.nn.functional.pad(arguments["sparse_indices"], (0, 0, 0, 0, 0, 2))
    out, largest, total = backend.call(npu.npu_sparse_flash_attention, **arguments)
    oracle.assert_attention(out[:-2], case.expected(lambda b, *at: case.picked[b] & common.causal(b, *at)))
    assert not out[-2:].any() and largest.shape == total.shape == (0,)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"attention_mode": 0}, NotImplementedError), ({"sparse_mode": 4}, NotImplementedError),
        ({"pre_tokens": 5}, NotImplementedError), ({"next_tokens": 0}, NotImplementedError),
        ({"sparse_block_size": 0}, ValueError), ({"layout_query": "BNSD"}, ValueError),
        ({"layout_kv": "PA_NZ"}, ValueError), ({"value": nans(1, 16, 1, LATENT)}, ValueError),
        ({"sparse_indices": ints([[0]] * 8)}, ValueError), ({"sparse_indices": torch.zeros(8, 1, 2)}, TypeError),
        ({"query_rope": nans(2, 4, ROPE)}, ValueError), ({"key_rope": nans(3, 1, ROPE)}, ValueError),
        ({"block_table": None}, ValueError), ({"block_table": ints([[0]])}, ValueError),
        ({"actual_seq_lengths_query": None}, ValueError), ({"actual_seq_lengths_kv": None}, ValueError),
        ({"actual_seq_lengths_kv": ints([3])}, ValueError), ({"scale_value": math.inf}, ValueError),
    ],
)  # fmt: skip
def test_a_bad_sparse_argument_is_named(backend, change, error):
    with pytest.raises(error, match=f"^{next(iter(change))} "):
        backend.call(npu.npu_sparse_flash_attention, **Case("TND", "PA_BSND").arguments | change)


@pytest.mark.parametrize(("layout_query", "layout_kv"), LAYOUTS)
@pytest.mark.parametrize("name", ["actual_seq_lengths_query", "actual_seq_lengths_kv"])
@pytest.mark.parametrize("length", [-1, 999])
def test_the_cpu_names_a_bad_sparse_length(layout_query, layout_kv, name, length):
    arguments = Case(layout_query, layout_kv).arguments
    arguments[name][3] = length
    with pytest.raises(ValueError, match=rf"^{name}\[3\] .* got {length}"):
        npu.npu_sparse_flash_attention(**arguments, sparse_mode=0)


def indexer_call(layout_query, layout_key, sees=common.causal):
    """The arguments, and the result. Small integers make every logit exact, and many of them equal."""
    case, top_k, weights, lists = Case(layout_query, layout_key), 6, [], []
    for b, (q, k) in enumerate(zip(case.q, case.k, strict=True)):
        n, m = len(q), len(k)
        weights.append(torch.randint(-2, 3, (n, 4, 1)).half())
        logits = (weights[b] * (q[..., :LATENT].round().double() @ k[:, 0, :LATENT].round().double().T).relu()).sum(1)
        rows = [sorted((-logits[i, j], j) for j in range(m) if sees(b, i, j, n, m)) for i in range(n)]
        lists.append(ints([([j for _, j in row] + [-1] * top_k)[:top_k] for row in rows]).view(n, 1, top_k))
    given = common.renamed(case.arguments, actual_seq_lengths_kv="actual_seq_lengths_key", layout_kv="layout_key")
    arguments = {name: x for name, x in given.items() if name.startswith(("actual", "layout", "block"))}
    arguments |= {name: given[name].round() for name in ("query", "key")}
    arguments |= {"weights": common.laid_out(weights, layout_query)[..., 0], "sparse_count": top_k}
    return arguments, common.laid_out(lists, layout_query, fill=-1)


@pytest.mark.parametrize(("layout_query", "layout_key"), LAYOUTS)
@pytest.mark.parametrize(("sparse_mode", "sees"), [(3, common.causal), (0, common.everything)])
def test_the_indexer_lists_the_best_first(layout_query, layout_key, sparse_mode, sees):
    arguments, expected = indexer_call(layout_query, layout_key, sees)
    oracle.assert_same_bits(npu.npu_lightning_indexer(**arguments, sparse_mode=sparse_mode)[0], expected)


@pytest.mark.parametrize(
    "change",
    [
        {"sparse_count": 0},
        {"sparse_count": 2**40},
        {"weights": nans(8, 3)},
        {"layout_key": "NZ"},
        {"actual_seq_lengths_key": None},
    ],
)
def test_a_bad_indexer_argument_is_named(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))} "):
        npu.npu_lightning_indexer(**indexer_call("TND", "PA_BSND")[0] | change)
