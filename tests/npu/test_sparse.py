"""`npu_sparse_flash_attention`."""

import itertools
import math

import pytest
import torch

from npu_paged_ops import npu
from npu_paged_ops.testing import hostile_cache
from tests import oracle
from tests.backend import only
from tests.cases import ints, nans
from tests.npu import common

pytestmark = only("reference")  # the simulated NPU runs them under override()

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
