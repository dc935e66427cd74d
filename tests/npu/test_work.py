"""What an attention adapter launches: our operator, with a mask that it has, and nothing else that it could spare."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from npu_paged_ops import atb
from npu_paged_ops._adapters import _lengths
from npu_paged_ops.ops.attention import AttentionProblem
from tests import oracle
from tests.atb.common import assert_rows, paged_call
from tests.atb.test_unpaged import expected_of, flash_call, ring_call
from tests.backend import Mirror, never, only
from tests.cases import ints, nans
from tests.npu.common import Case, laid_out
from tests.npu.test_fused import CAUSAL, MLA, RULES
from tests.npu.test_overloads import ENTRIES, FUSED

pytestmark = never("interpreter")
ADAPTERS = {entry.overload: entry for entry in atb._ADAPTERS} | ENTRIES


class Work(TorchDispatchMode):
    """The operators that would take time on a device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and not any(word in func.name() for word in ("empty", "get_npu_format")):
            named = dict(zip((x.name for x in func._schema.arguments), args, strict=False), **kwargs or {})
            self.calls.append((func.name(), named))
        return func(*args, **kwargs or {})

    def names(self):
        return [name for name, _ in self.calls]

    def ours(self):
        (call,) = [call for name, call in self.calls if name.startswith("npu_paged_ops::") and "load" not in name]
        return call

    def masks(self):
        call = AttentionProblem._field_defaults | self.ours()  # a short overload leaves out the rarer options
        given = {name for name in ("window", "key_ranges", "tree_mask", "bias") if call[name] is not None}
        return given | ({"causal"} if call["causal"] else set())


def work_of(overload, arguments):
    with Work() as work:
        work.result = ADAPTERS[overload].adapter(**arguments)
    return work


@pytest.mark.parametrize(
    ("queries", "layout", "settings", "options"),
    [
        ([1, 1], "TND", {"cache": 3}, CAUSAL),
        ([1, 1], "BSH", {"cache": 3}, {}),
        ([1, 1], "BNSD_NBSD", {"cache": 4, **MLA}, {}),
        ([3, 2], "TND_NTD", {"cache": 4, **MLA}, CAUSAL | {"softmax_lse_flag": True}),
        *[([9, 1], "TND", {"cache": cache}, CAUSAL | {"softmax_lse_flag": True}) for cache in (3, None)],
        *[([9, 1], "TND", {"cache": cache}, RULES[rule][0]) for rule in RULES for cache in (3, None)],
        ([9, 1], "BSND", {}, CAUSAL),
    ],
)
@pytest.mark.parametrize("overload", [FUSED, f"{FUSED}.out"])
def test_a_layer_is_one_call_with_no_bias_and_no_copy(backend, overload, queries, layout, settings, options):
    case = Case(queries, [19, 33], layout, **settings)
    arguments = Mirror(backend.device)(
        case.arguments | options | ({} if overload == FUSED else {"out": case.outputs()})
    )
    work_of(overload, arguments)  # the first layer
    work = work_of(overload, arguments)
    call = work.ours()
    assert len(work.calls) == 1 and call.get("bias") is None
    keys = next(call[name] for name in ("key", "key_cache", "latent_cache") if name in call)
    assert keys.data_ptr() == arguments["key"].data_ptr()


@only("reference", "cuda")
def test_mla_prefill_leaves_its_rope_parts_where_they_are(backend):
    arguments = Mirror(backend.device)(Case([9, 1], [19, 33], d=128, rope=64).arguments | CAUSAL)
    work_of(FUSED, arguments)
    assert work_of(FUSED, arguments).names() == ["npu_paged_ops::varlen_attention"]


@only("cuda", "ascend")
@pytest.mark.parametrize("cache", [3, None])
def test_new_lengths_or_another_stream_take_one_copy(backend, cache):
    _lengths._uploaded.cache_clear()
    module = torch.get_device_module(backend.device)
    other = module.Stream()
    for keys, stream in (([19, 33], None), ([20, 33], None), ([20, 33], other)):
        case = Case([9, 1], keys, cache=cache)
        arguments = Mirror(backend.device)(case.arguments)
        module.synchronize()
        with module.stream(stream):
            work = work_of(FUSED, arguments)
            oracle.assert_attention(work.result[0].cpu(), case.expected())
        assert len(work.calls) == 2 and work.names()[0] == "aten::_to_copy"


# What query i of a context's last tokens sees, and the options that must say so.
MASKS = {
    "triangle": (lambda i, j: j <= i, {"causal"}),
    "window": (lambda i, j: (j <= i) & (j > i - 5), {"causal", "window"}),
    "nothing hidden": (lambda i, j: j + i >= 0, set()),
    "chunks": (lambda i, j: j // 8 == i // 8, {"key_ranges"}),
    "a hole": (lambda i, j: (j <= i) & (j != 1), {"bias"}),
}
each_mask = pytest.mark.parametrize(("sees", "masks"), MASKS.values(), ids=MASKS)
LENGTHS, PLACES = [33, 2, 17], torch.arange(40)


def through(backend, overload, arguments):
    return backend.call(work_of, overload, arguments)


@each_mask
def test_a_full_mask_becomes_the_option_that_says_the_same(backend, sees, masks):
    case = Case(LENGTHS, LENGTHS)
    work = through(backend, FUSED, case.arguments | {"atten_mask": ~sees(PLACES[:, None], PLACES)})
    oracle.assert_attention(work.result[0].cpu(), case.expected(lambda b, i, j, n, m: sees(i, j)))
    assert work.masks() == masks


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_a_decodes_mask_becomes_a_window_and_freed_pages_are_not_read(backend, layout):
    keys = [40, 2, 17]
    case, ends = Case([1] * 3, keys, layout, cache=3), torch.tensor(keys)[:, None, None]
    for name in ("key", "value"):
        case.arguments[name][case.arguments["block_table"][0, :2]] = math.nan
    work = through(backend, FUSED, case.arguments | {"atten_mask": (ends - 4 > PLACES) | (ends <= PLACES)})
    oracle.assert_attention(work.result[0].cpu(), case.expected(lambda b, i, j, n, m: j >= m - 4))
    assert work.masks() == {"causal", "window"}


def test_a_row_that_is_all_hidden_takes_no_bias(backend):
    case, mask = Case([9], [9], "BNSD"), (PLACES[:, None] < PLACES) | (PLACES < 3)  # padded on the left
    work = through(backend, FUSED, case.arguments | {"atten_mask": mask, "softmax_lse_flag": True})
    oracle.assert_attention(tuple(x.cpu() for x in work.result), case.expected(lambda b, i, j, n, m: ~mask[i, j]))
    assert work.masks() == {"key_ranges"}


def test_nor_do_keys_padded_on_the_left(backend):
    case, mask = Case([3, 3], [9, 20], "BSND"), (PLACES[:3, None] + 20 < PLACES) | (PLACES < 5)
    for name, sequences in (("key", case.k), ("value", case.v)):
        shifted = [torch.cat([nans(23 - len(x), *x.shape[1:]), x]) for x in sequences]
        case.arguments[name] = laid_out(shifted, "BSND", padded_to=25)
    work = through(backend, FUSED, case.arguments | {"atten_mask": mask, "kv_padding_size": ints([2], torch.int64)})
    oracle.assert_attention(work.result[0].cpu(), case.expected(lambda b, i, j, n, m: ~mask[i, j + 23 - m]))
    assert work.masks() == {"key_ranges"}


@pytest.mark.parametrize(("layout", "settings"), [("TND", {}), ("BSND", {}), ("TND_NTD", MLA)])
@pytest.mark.parametrize(("older", "masks"), [(0, {"tree_mask"}), (1, {"bias"})], ids=["a tree", "and an older key"])
def test_a_mask_among_draft_tokens_becomes_a_tree(backend, layout, settings, older, masks):
    queries, keys = [4, 1, 3, 2], [33, 20, 3, 17]
    case, mask = Case(queries, keys, layout, cache=3, **settings), torch.zeros(4, 4, 40, dtype=torch.bool)
    siblings = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]) == 0
    for plane, n, m in zip(mask, queries, keys, strict=True):
        plane[:n, m - n : m], plane[n:] = siblings[:n, :n], True
    mask[0, 1, 28], mask[2, 1] = older, True
    work = through(backend, FUSED, case.arguments | {"atten_mask": mask, "softmax_lse_flag": True})
    oracle.assert_attention(tuple(x.cpu() for x in work.result), case.expected(lambda b, i, j, n, m: ~mask[b, i, j]))
    assert work.masks() == masks


@each_mask
@pytest.mark.parametrize("hiding", [-math.inf, -10000.0])
def test_so_does_that_of_flash_attention(backend, sees, masks, hiding):
    mask, arguments = torch.where(sees(PLACES[:, None], PLACES), 0, hiding), flash_call(LENGTHS, LENGTHS)
    work = through(backend, "_npu_flash_attention", arguments | {"mask": mask, "seq_len": ints(LENGTHS)})
    tensors = (arguments[name] for name in ("query", "key", "value"))
    assert_rows(arguments["out"], expected_of(*tensors, LENGTHS, LENGTHS, [mask] * 3))
    assert work.masks() == masks and "npu_paged_ops::varlen_attention" in work.names()


@each_mask
def test_and_that_of_splitfuse(backend, sees, masks):
    case, vendor = paged_call([33, 20], [7, 1])
    mask = torch.where(sees(torch.tensor([*range(26, 33), 19])[:, None], PLACES), 0, -10000.0)
    work = through(backend, "_npu_paged_attention_splitfuse", vendor | {"mask": mask})
    assert_rows(vendor["out"], oracle.paged_prefill(**case, causal=False, bias=mask[:, None]))
    assert work.masks() == masks


@pytest.mark.parametrize("shown", [slice(0, 0), slice(25, 30)], ids=["no key", "keys of no sequence"])
def test_a_finite_mask_on_all_of_a_querys_keys_stays_a_bias(backend, shown):
    """It shifts all scores alike, so the query still sees its keys."""
    _, vendor = paged_call([33, 20], [2, 1])
    mask = torch.zeros(3, 33)
    mask[2] = -10000
    mask[2, shown] = 0
    work = through(backend, "_npu_paged_attention_splitfuse", vendor | {"mask": mask})
    assert work.masks() == {"bias"} and vendor["out"][2].any()


@pytest.mark.parametrize(("keys", "masks"), [([5, 2], {"causal"}), ([33, 1], {"key_ranges"})])
def test_ring_mla_is_causal_from_the_top_left_with_no_bias(backend, keys, masks):
    arguments, expected = ring_call([5, 2], keys, causal=True)
    work = through(backend, "npu_ring_mla", arguments)
    oracle.assert_attention((work.result[0].cpu(), work.result[1].cpu().T), expected)
    assert work.masks() == masks
