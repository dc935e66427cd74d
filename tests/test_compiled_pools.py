"""A compiled or exported function serves any views of a pool: it writes those that it is given, and copies none.

Most of these fail if PyTorch changes one of the internals that `ops/_compile` leans on.
"""

import contextlib
import functools
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch.export import Dim
from torch.utils._pytree import tree_flatten, tree_unflatten

import npu_paged_ops as ops
from benchmarks.memory import peak_bytes
from npu_paged_ops import atb, npu
from tests import oracle
from tests.atb import test_tracing
from tests.backend import F8, F16, Mirror, never, only
from tests.calls import WRITTEN, assert_right, snapshot, valid_call
from tests.cases import D, ints, randn, rope_tables
from tests.npu import test_overloads

pytestmark = never("interpreter")

LAYERS = [*range(3, 10), 0, 1, 2]  # more than Dynamo compiles for one function, and the first is at no offset of 0


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def graphs():
    return counters["stats"]["unique_graphs"]


def store(key, slots, key_cache, value_cache):
    ops.paged_cache_store(key, -key, key_cache, value_cache, slots)


def vendors_store(key, slots, key_cache, value_cache):
    atb._npu_reshape_and_cache(key, -key, key_cache, value_cache, slots)


VENDORS_STORE = pytest.param(vendors_store, marks=never("ascend"))  # there it is torch_npu's, which takes no strides


def split_inside(function, axis):
    return lambda key, slots, layer: function(key, slots, *layer.unbind(axis))


def new_pool(axis, blocks=4):
    """Each layer has K and V along `axis`: 0 as in the README, 1 as FlashInfer does."""
    return randn(len(LAYERS), *((2, blocks) if axis == 0 else (blocks, 2)), 16, 2, D)


def check_layers(backend, function, pool, axis, pick=None, layers=LAYERS, mode=contextlib.nullcontext):
    """`function(key, slots, *pick(layer))` must store key and -key in each layer that it is called for."""
    keys, slots, expected = randn(len(pool), 3, 2, D), ints([1, 40, 18]), pool.clone()
    pick = pick or (lambda layer: layer.unbind(axis))

    def serve(pool, keys, slots):
        with mode():
            copy = pool.clone()  # an inference tensor, in that mode
            for layer in layers:
                function(keys[layer].clone(), slots, *pick(copy[layer]))
            pool.copy_(copy)

    backend.call(serve, pool, keys, slots)
    for layer in layers:
        for cache, rows in zip(expected[layer].unbind(axis), (keys[layer], -keys[layer]), strict=True):
            cache.copy_(oracle.stored(rows, cache, slots))
    oracle.assert_same_bits(pool, expected)


@pytest.mark.parametrize("dynamic", [False, True, None])
@pytest.mark.parametrize("inside", [False, True], ids=["views", "split inside"])
@pytest.mark.parametrize("function", [store, VENDORS_STORE])
def test_one_graph_serves_every_layer(backend, function, inside, dynamic):
    function, pick = (split_inside(function, 1), lambda layer: [layer]) if inside else (function, None)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    check_layers(backend, compiled, new_pool(1), 1, pick)
    assert graphs() <= (2 if dynamic else 1)  # Dynamo sets an offset of 0 apart
    check_layers(backend, compiled, new_pool(1, blocks=5), 1, pick)


@pytest.mark.parametrize("inside", [False, True], ids=["views", "split inside"])
def test_every_layer_in_inference_mode(backend, inside):
    function, pick = (split_inside(store, 1), lambda layer: [layer]) if inside else (store, None)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    check_layers(backend, compiled, new_pool(1), 1, pick, mode=torch.inference_mode)


class Subclass(torch.Tensor):
    pass


class Weight(torch.nn.Parameter):
    pass


@never("ascend")
@pytest.mark.parametrize(
    "wrap", [lambda x: x.as_subclass(Subclass), lambda x: Weight(x, False)], ids=["tensor", "weight"]
)
@pytest.mark.parametrize(("inside", "compiler"), [(False, "aot_eager"), (False, "inductor"), (True, "inductor")])
def test_caches_of_a_subclass(backend, wrap, inside, compiler):
    compiled = torch.compile(split_inside(store, 1) if inside else store, backend=compiler, fullgraph=True)
    check_layers(backend, compiled, new_pool(1), 1, lambda x: map(wrap, [x] if inside else x.unbind(1)), [1, 2, 0])


class Layer(torch.nn.Module):
    def __init__(self, holder, caches):
        super().__init__()
        self.holder = holder
        if holder == "list":
            self.caches = list(caches)
        for name, cache in zip(("key_cache", "value_cache"), caches, strict=True):
            if holder == "buffer":
                self.register_buffer(name, cache)
            else:
                setattr(self, name, torch.nn.Parameter(cache) if holder == "parameter" else cache)
            if holder == "static address":
                torch._dynamo.mark_static_address(cache, guard=False)

    def forward(self, key, slots):
        store(key, slots, *(self.caches if self.holder == "list" else (self.key_cache, self.value_cache)))


@never("ascend")
def test_caches_whose_identity_is_guarded(backend):
    """Dynamo makes them attributes of the graph. Each layer compiles, and Inductor's cache must tell them apart."""

    def marked(layer):
        caches = layer.unbind(1)
        for cache in caches:
            torch._dynamo.mark_static_address(cache, guard=True)
        return caches

    check_layers(backend, torch.compile(store, fullgraph=True), new_pool(1), 1, marked, layers=[1, 2])


@pytest.mark.parametrize("holder", ["attribute", "buffer", "list", "parameter", "static address"])
def test_layers_that_hold_their_caches(backend, holder):
    def through_a_module(key, slots, *caches):
        torch.compile(Layer(holder, caches), backend="aot_eager", fullgraph=True)(key, slots)

    check_layers(backend, through_a_module, new_pool(1), 1, mode=torch.no_grad)


@only("cuda")
@pytest.mark.cached
def test_inductors_cuda_graphs_write_the_layer_that_replays(backend):
    def through_a_module(key, slots, *caches):
        compiled = torch.compile(Layer("buffer", caches), mode="reduce-overhead", fullgraph=True)
        for factor in (3, 2, 1):  # a warm-up, a capture and a replay
            compiled(key * factor, slots)

    check_layers(backend, through_a_module, new_pool(1), 1, layers=[1, 0, 2], mode=torch.no_grad)


def fused_store(key, slots, key_cache, value_cache):
    cos = key.new_ones(1, 4)  # a turn by 0
    ops.rope_and_store(key.clone(), key, -key, slots * 0, cos, cos * 0, key_cache, value_cache, slots)


@pytest.mark.parametrize(
    ("function", "axis", "inside", "dynamic"),
    [(store, 1, False, False), (store, 0, False, True), (fused_store, 0, False, False),
     (vendors_store, 0, False, False), (store, 0, True, True)],
)  # fmt: skip
@never("ascend")
def test_inductor_writes_every_layer_and_copies_none(backend, function, axis, inside, dynamic):
    pick = (lambda layer: [layer]) if inside else (lambda layer: layer.unbind(axis))
    compiled = torch.compile(split_inside(function, axis) if inside else function, fullgraph=True, dynamic=dynamic)
    pool = new_pool(axis, blocks=100)
    check_layers(backend, compiled, pool, axis, pick)
    layer = pool.to(backend.device)[1]
    call = functools.partial(compiled, *Mirror(backend.device)([randn(3, 2, D), ints([0, 1, 2])]), *pick(layer))
    call()
    assert peak_bytes(backend.device, call) < layer.nbytes / 4


@pytest.mark.parametrize("inside", [False, True], ids=["views", "split inside"])
@never("ascend")
def test_a_float8_pool_held_as_bytes(backend, inside):
    def split(layer):
        return layer.view(F8).unbind(1)

    function = (lambda key, slots, layer: store(key, slots, *split(layer))) if inside else store
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    pool, key = torch.zeros(3, 4, 2, 16, 2, D, dtype=torch.uint8), torch.ones(1, 2, D, dtype=F16)

    def serve(pool, key, slots):
        for layer in (1, 0, 2):
            compiled(key * (layer + 1), slots, *([pool[layer]] if inside else split(pool[layer])))

    backend.call(serve, pool, key, ints([17]))
    assert pool.view(F8).float().sum((1, 3, 4, 5)).tolist() == [[2 * D * n, -2 * D * n] for n in (1, 2, 3)]


@pytest.mark.parametrize("inside", [False, True], ids=["views", "split inside"])
@pytest.mark.parametrize("operator", WRITTEN)
def test_every_written_tensor_at_other_offsets(backend, operator, inside):
    """Each lies in a pool of its own, interleaved with another input, which the function reads afterwards."""
    names = WRITTEN[operator]

    def function(others, parts):
        pairs = [part.unbind(1) for part in parts] if inside else parts
        getattr(ops, operator)(**others, **{name: pair[1] for name, pair in zip(names, pairs, strict=True)})
        return [pair[0].clone() for pair in pairs]

    def serve(others, pools, layer):
        return compiled(others, [pool[layer] if inside else pool[layer].unbind(1) for pool in pools])

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for layer in (1, 0, 2):
        case = valid_call(operator)
        pools = [randn(3, len(case[name]), 2, *case[name].shape[1:]).to(case[name].dtype) for name in names]
        case.update({name: pool[layer, :, 1] for name, pool in zip(names, pools, strict=True)})
        before, untouched = snapshot(case), [pool.clone() for pool in pools]
        read = backend.call(serve, {name: x for name, x in case.items() if name not in names}, pools, layer)
        assert_right(operator, before, case, case.get("out"))
        for pool, old, neighbour in zip(pools, untouched, read, strict=True):
            oracle.assert_same_bits(neighbour, old[layer, :, 0])
            old[layer, :, 1] = pool[layer, :, 1]
            oracle.assert_same_bits(pool, old)


WRITERS = [  # PyTorch cannot compile those that return a marked argument
    *((x, test_tracing.sample) for x in atb._ADAPTERS if x.overload in test_tracing.WORKING and not x.returns),
    *((x, test_overloads.sample) for x in npu._ADAPTERS if x.unmarked or not x.returns),
]


@pytest.mark.parametrize("inside", [False, True], ids=["views", "split inside"])
@pytest.mark.parametrize(("entry", "sample"), WRITERS, ids=[entry.overload for entry, _ in WRITERS])
def test_the_vendors_names_write_where_an_eager_call_does(entry, sample, inside):
    """What they write lies side by side in a layer's rows, as the query and the key do after a fused projection."""
    operator, arguments = entry.operator(), sample(entry.overload)
    written, tree = tree_flatten({name: arguments[name] for name in entry.written if name in arguments})
    rows = 1 if "out" in entry.written else len(written[0])  # an LSE, and a list of outputs, must be contiguous
    widths = [x.numel() // rows for x in written]

    def split(layers):
        return [layers[x.dtype].split(widths, 1)[i].view(x.shape) for i, x in enumerate(written)]

    def function(parts):
        operator(**arguments | tree_unflatten(split(parts) if inside else parts, tree))

    pools = {x.dtype: randn(3, rows, sum(widths), dtype=x.dtype) for x in written}
    expected, compiled = snapshot(pools), torch.compile(function, backend="aot_eager", fullgraph=True)
    for layer in (1, 0, 2):
        for call, these in (function, expected), (compiled, pools):
            layers = {dtype: pool[layer] for dtype, pool in these.items()}
            call(layers if inside else split(layers))
        for dtype, pool in pools.items():
            oracle.assert_same_bits(pool, expected[dtype])


def test_inductor_writes_nz_mla_caches_in_place():
    """The adapter takes its own views of them, inside a call that PyTorch is already functionalizing."""
    kv, cos, sin = (randn(2, 1, 1, size).sign() for size in (64, 32, 32))  # so that no rounding is near a tie
    gamma, slots = randn(32), torch.tensor([1, 40])

    def function(layer):
        npu.npu_kv_rmsnorm_rope_cache(kv, gamma, cos, sin, slots, *layer.unbind(), cache_mode="PA_NZ")

    pool, compiled = randn(3, 2, 100, 16, 1, 32), torch.compile(function, fullgraph=True)
    expected = pool.clone()
    for layer in (1, 0, 2):
        function(expected[layer])
        compiled(pool[layer])
    oracle.assert_same_bits(pool, expected)
    assert peak_bytes("cpu", functools.partial(compiled, pool[1])) < pool[1].nbytes / 4


@pytest.mark.parametrize("dynamic", [False, True])
@never("ascend")
def test_inductor_copies_an_input_from_its_own_offset(backend, dynamic):
    def rotate_a_clone(qk, *rotation):
        query, key = qk.clone().unbind(1)
        ops.rope(key, *rotation, out=key)
        return query + 0, key + 0

    compiled = torch.compile(rotate_a_clone, fullgraph=True, dynamic=dynamic)
    pool, rotation = randn(3, 5, 2, 4, D), (torch.arange(5), *rope_tables(5, D))
    for layer in (1, 2):
        query, key = backend.call(compiled, pool[layer], *rotation)
        oracle.assert_same_bits(query, pool[layer, :, 0])
        oracle.assert_rounded(key, oracle.rope(pool[layer, :, 1], *rotation))


def store_then_read(key, slots, key_cache, value_cache, alias):
    store(key, slots, key_cache, value_cache)
    return alias.clone()


def check_alias(backend, compiled, places, pool=None):
    """Each place is the layer that is written, and the layer whose K is read afterwards through another input."""
    pool, slots = new_pool(1) if pool is None else pool, ints([1, 40, 18])
    for written, read in places:
        key, expected = randn(3, 2, D), pool.clone()
        for cache, rows in zip(expected[written].unbind(1), (key, -key), strict=True):
            cache.copy_(oracle.stored(rows, cache, slots))

        def serve(key, slots, pool, written=written, read=read):
            return compiled(key, slots, *pool[written].unbind(1), pool[read, :, 0])

        oracle.assert_same_bits(backend.call(serve, key, slots, pool), expected[read, :, 0])
        oracle.assert_same_bits(pool, expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_read_only_alias_sees_the_write(backend, dynamic):
    compiled = torch.compile(store_then_read, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    check_alias(backend, compiled, [(1, 2), (1, 1), (2, 2), (2, 1), (1, 1)])


@pytest.mark.parametrize("dynamic", [False, True])
@never("ascend")
def test_inductor_merges_inference_tensors(backend, dynamic):
    """They have no base. The first one here starts at offset 0, and ends long before its storage does."""
    with torch.inference_mode():
        check_alias(backend, torch.compile(store_then_read, fullgraph=True, dynamic=dynamic), [(0, 0), (1, 1)])


def test_an_alias_whose_offset_is_symbolic_needs_no_graph_for_each_layer(backend):
    compiled = torch.compile(store_then_read, backend="aot_eager", fullgraph=True, dynamic=True)
    check_alias(backend, compiled, zip(LAYERS, LAYERS, strict=True))


def test_separate_tensors_after_merged_ones(backend):
    compiled = torch.compile(store_then_read, backend="aot_eager", fullgraph=True)
    check_alias(backend, compiled, [(1, 1)])
    pool, other = new_pool(1), new_pool(1)

    def serve(key, slots, pool, other):  # at the same offsets
        return compiled(key, slots, *pool[1].unbind(1), other[1, :, 0])

    oracle.assert_same_bits(backend.call(serve, randn(3, 2, D), ints([1, 40, 18]), pool, other), other[1, :, 0])


@torch._dynamo.config.patch(recompile_limit=3)
def test_aliases_in_more_places_than_dynamo_compiles_for(backend):
    places = [(layer, layer) for layer in range(5)]
    for settings in {"backend": "aot_eager"}, {"backend": "eager", "fullgraph": True}:
        check_alias(backend, torch.compile(store_then_read, **settings), places)
        torch.compiler.reset()
    compiled, pool = torch.compile(store_then_read, backend="aot_eager", fullgraph=True), new_pool(1)
    check_alias(backend, compiled, places[:2], pool)
    before = pool.clone()
    with pytest.raises(Exception, match=r"key_cache.* Pass the layer's pool, and split it inside"):
        check_alias(backend, compiled, places[2:], pool)
    oracle.assert_same_bits(pool, before)


def test_other_inputs_that_overlap(backend):
    """Those that are only read cost no graph. Those that PyTorch's own operators write are still merged rightly."""

    def function(key, slots, key_cache, value_cache, a, b, writes):
        store(key, slots, key_cache, value_cache)
        return (a.add_(1) if writes else a) + b

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for writes, layers in (False, LAYERS), (True, [1, 2]):
        counts = torch.zeros(4, device=backend.device)

        def pick(layer, counts=counts, writes=writes):
            return *layer.unbind(1), counts[:-1], counts[1:], writes

        check_layers(backend, compiled, new_pool(1), 1, pick, layers)
        assert counts.tolist() == [2 * writes] * 3 + [0]


@torch.library.custom_op("test_compiled_pools::negate", mutates_args=["x"])
def negate(x: torch.Tensor) -> None:
    x.neg_()


def test_another_librarys_write_to_a_view_keeps_its_offset(backend):
    def function(key, slots, layer):
        ops.paged_cache_store(key, key, *layer.unbind(1), slots)
        negate(layer[:, 1])

    pool = torch.zeros_like(new_pool(1))
    key, compiled = torch.ones(1, 2, D, dtype=F16), torch.compile(function, backend="aot_eager", fullgraph=True)
    backend.call(lambda key, slots, pool: compiled(key, slots, pool[1]), key, ints([5]), pool)
    assert pool.float().sum((1, 3, 4, 5))[:2].tolist() == [[0, 0], [2 * D, -2 * D]]


@only("reference")
def test_a_disk_cache_that_another_process_warmed(backend):
    """One process compiles for some places. The next asks for others, with the same code, shapes and strides.

    Both are new, since PyTorch's key holds process-wide settings that other tests may have changed here.
    """
    for places, hits in ([(1, 2), (1, 1)], 0), ([(2, 2), (1, 1), (3, 0)], 2):
        script = (
            "import torch; from tests import backend, test_compiled_pools as t;"
            f"t.check_alias(backend.BACKENDS['reference'], torch.compile(t.store_then_read), {places});"
            f"assert t.counters['aot_autograd']['autograd_cache_hit'] >= {hits}"
        )
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-c", script], check=True, env=env)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, case):
        return self.function(**case)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("operator", [name for name in WRITTEN if name != "rope"])
def test_export_with_any_block_count(backend, operator, strict):
    case, blocks = valid_call(operator), Dim("blocks")
    shapes = {name: {0: blocks} if name.endswith("_cache") else None for name in case}
    example = Mirror(backend.device)(snapshot(case))
    program = torch.export.export(Calling(getattr(ops, operator)), (example,), dynamic_shapes=[shapes], strict=strict)
    case = valid_call(operator, blocks=13)
    assert_right(operator, snapshot(case), case, backend.call(program.module(), case))


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("function", [store, vendors_store])
@never("ascend")
def test_an_exported_store_serves_any_layer_of_any_pool(backend, function, functional):
    example = {"key": randn(3, 2, D), "slots": ints([0, 1, 2]), "layer": new_pool(0, blocks=7)[0]}
    shapes = {"key": None, "slots": None, "layer": {1: Dim("blocks")}}
    module = Calling(split_inside(function, 0))
    program = torch.export.export(module, (Mirror(backend.device)(example),), dynamic_shapes=[shapes])
    run = (program.run_decompositions() if functional else program).module()
    check_layers(backend, lambda *args: run(dict(zip(example, args, strict=True))), new_pool(0), 0, lambda x: [x])
