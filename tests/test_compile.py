"""The operators under `torch.library.opcheck` and `torch.compile`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import npu_paged_ops
from benchmarks.memory import peak_bytes
from tests import oracle
from tests.backend import F8, F16, Mirror, never
from tests.calls import OPERATORS, assert_right, assert_unchanged, snapshot, valid_call
from tests.cases import attention_case, expected_of, ints, offsets, randn, rope_tables

pytestmark = never("interpreter")
MASKS = {"key_ranges": ints([[1, 30]] * 12), "tree_mask": torch.eye(12, dtype=torch.bool)}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class PrivateCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "npu_paged_ops":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def private_call(backend, operator, case):
    """The one private operator that a public function calls, and its arguments."""
    with PrivateCalls() as seen:
        getattr(npu_paged_ops, operator)(**Mirror(backend.device)(case))
    (call,) = seen.calls
    return call


def every_option(rows):
    options = {"scale": 0.3, "window": 20, "softcap": 9.0, "sinks": torch.randn(4), "alibi_slopes": torch.rand(4)}
    options.update(bias=torch.randn(rows, 1, 64), k_scale=torch.rand(2), v_scale=2.0)
    return options | {"batch_invariant": True, "return_lse": True}


@pytest.mark.parametrize(
    ("operator", "options"),
    [
        *[pytest.param(operator, {}, id=operator) for operator in OPERATORS],
        pytest.param("paged_prefill", every_option(12), id="paged_prefill-options"),
        pytest.param("paged_prefill", MASKS, id="paged_prefill-masks"),
        pytest.param("mla_decode", {"return_lse": True}, id="mla_decode-lse"),
        pytest.param("paged_cache_store", {"value": None, "value_cache": None, "k_scale": 2.0}, id="keys-alone"),
    ],
)
def test_opcheck(backend, operator, options):
    torch.library.opcheck(*private_call(backend, operator, valid_call(operator) | options))


@pytest.mark.parametrize("operator", ["paged_cache_store", "rope_and_store", "paged_decode", "paged_prefill"])
@never("ascend")
def test_opcheck_with_float8_caches(backend, operator):
    """Without opcheck's schema test, whose own comparison has no float8 kernel."""
    case = {name: x.to(F8) if name.endswith("_cache") else x for name, x in valid_call(operator).items()}
    overload, args = private_call(backend, operator, case | {"k_scale": torch.rand(2), "v_scale": 0.5})
    torch.library.opcheck(
        overload, args, test_utils=("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    )


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_compiles_to_one_graph(backend, operator, dynamic):
    compiled = torch.compile(getattr(npu_paged_ops, operator), backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for lengths in ([37, 3, 19], [2, 0, 50, 7, 1])[: 1 + dynamic]:
        case = valid_call(operator, lengths)
        assert_right(operator, snapshot(case), case, backend.call(compiled, **case))


def test_allocating_attention_with_every_option_compiles(backend):
    case = attention_case([37, 3, 19], [4, 3, 5], window=20) | every_option(12)
    result = backend.call(torch.compile(npu_paged_ops.paged_prefill, backend="aot_eager", fullgraph=True), **case)
    del case["return_lse"]
    oracle.assert_attention(result, expected_of(case))


@never("ascend")
def test_float8_store_and_decode_compile(backend):
    def step(query, key, value, key_cache, value_cache, slots, table, lengths):
        npu_paged_ops.paged_cache_store(key, value, key_cache, value_cache, slots, k_scale=0.5)
        return npu_paged_ops.paged_decode(query, key_cache, value_cache, table, lengths, k_scale=0.5)

    query, key, value = randn(3, 1, 2, 32)
    caches, paging = [randn(1, 16, 2, 32, dtype=F8) for _ in "kv"], (ints([[0]]), ints([6]))
    key_cache = oracle.stored(key, caches[0], ints([5]), scale=0.5)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    out = backend.call(compiled, query, key, value, *caches, ints([5]), *paging)
    oracle.assert_rounded(caches[0], key_cache)
    oracle.assert_attention(out, oracle.paged_decode(query, *caches, *paging, k_scale=0.5))


@pytest.mark.parametrize("cumsum", [False, True])
@torch._dynamo.config.patch(capture_scalar_outputs=torch.__version__ < "2.10")  # later, fullgraph implies it
def test_allocating_load_compiles(backend, cumsum):
    paged = list(valid_call("paged_cache_load").values())[:4]
    compiled = torch.compile(npu_paged_ops.paged_cache_load, backend="aot_eager", fullgraph=True)
    loaded = backend.call(compiled, *paged[:3], offsets(paged[3].tolist()) if cumsum else paged[3], cumsum=cumsum)
    for rows, right in zip(loaded, oracle.paged_cache_load(*paged), strict=True):
        oracle.assert_same_bits(rows, right)


def test_compiling_refuses_bad_shapes(backend):
    case = valid_call("paged_decode") | {"context_lens": ints([1, 2])}
    with pytest.raises(Exception, match="context_lens must have the batch size of block_table"):
        backend.call(torch.compile(npu_paged_ops.paged_decode, backend="aot_eager", fullgraph=True), **case)


def separate_layer(qkv, pool, rotation, slots, table, lengths):
    (query, key, value), caches = qkv.unbind(1), pool.unbind(1)
    npu_paged_ops.rope(query, *rotation, out=query)
    npu_paged_ops.rope(qkv[:, 1], *rotation, out=qkv[:, 1])
    npu_paged_ops.paged_cache_store(key, value, *caches, slots)
    return npu_paged_ops.paged_decode(query, *caches, table, lengths)


def fused_layer(qkv, pool, rotation, slots, table, lengths):
    (query, key, value), caches = qkv.unbind(1), pool.unbind(1)
    npu_paged_ops.rope_and_store(query, key, value, *rotation, *caches, slots)
    return npu_paged_ops.paged_decode(query, *caches, table, lengths)


def layer_inputs(batch, blocks):
    table, lengths = torch.randperm(blocks)[: 2 * batch].view(batch, 2), torch.randint(17, 33, (batch,))
    case = {"qkv": randn(batch, 3, 4, 32), "pool": torch.randn(blocks, 2, 16, 4, 32, dtype=F16)}
    case.update(rotation=(lengths - 1, *rope_tables(40, 32)), slots=table[:, 1] * 16 + lengths - 17)
    return case | {"table": table, "lengths": lengths}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("layer", [separate_layer, fused_layer])
@never("ascend")  # Inductor needs triton-ascend there
def test_inductor_writes_views_in_place(backend, layer, dynamic):
    """The compiled layer equals the eager one, keeps the offsets of the views it writes, and clones no cache."""
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    for batch, blocks in [(5, 600), (7, 900)][: 1 + dynamic]:
        case = layer_inputs(batch, blocks)
        eager = snapshot(case)
        oracle.assert_same_bits(backend.call(compiled, **case), backend.call(layer, **eager))
        assert_unchanged(case, eager)
    on_device = Mirror(backend.device)(case)
    compiled(**on_device)
    assert peak_bytes(backend.device, lambda: compiled(**on_device)) < case["pool"].nbytes / 4


def mixed_step(qkv, out, gathered, caches, rotation, table, lengths):
    """The rows after a batch's prompts: every written view starts at an offset that depends on a token count."""
    prompts = len(qkv) - len(lengths)
    query, key = qkv[prompts:, :2], qkv[prompts:, 2:]
    npu_paged_ops.rope(key, *rotation, out=key)
    npu_paged_ops.rope_and_store(query, key, None, *rotation, caches[0], None, table[:, 0] * 16)
    npu_paged_ops.paged_decode(query, *caches, table, lengths, out=out[prompts:].view(-1, 2, 32))
    npu_paged_ops.paged_cache_load(*caches, table, lengths, key=gathered[0], value=gathered[1])


@never("ascend")
def test_inductor_writes_views_whose_offsets_follow_the_batch(backend):
    compiled = torch.compile(mixed_step, fullgraph=True, dynamic=True)
    for tokens, batch in [(9, 3), (12, 5)]:
        table, lengths = torch.randperm(20)[: 2 * batch].view(batch, 2), torch.randint(17, 33, (batch,))
        case = {"qkv": randn(tokens, 4, 32), "out": randn(tokens, 64), "gathered": randn(2, 33 * batch, 2, 32)}
        case.update(caches=[randn(20, 16, 2, 32) for _ in "kv"], rotation=(lengths - 1, *rope_tables(40, 32)))
        case.update(table=table, lengths=lengths)
        eager = snapshot(case)
        backend.call(compiled, **case)
        backend.call(mixed_step, **eager)
        assert_unchanged(case, eager)
