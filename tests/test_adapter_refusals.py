"""Whichever argument of an adapter is spoiled, a call that raises has written nothing."""

import contextlib
import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_paged_ops import atb, flash_attn, npu
from tests import oracle
from tests.atb import test_tracing
from tests.atb.test_messages import spoiled
from tests.cases import D, ints, randn, rope_tables
from tests.npu import test_cache, test_overloads
from tests.test_flash_attn import small_kvcache_call


def calls():
    """Each as a function, and what makes its arguments. The last ones are the modes that write in several steps."""
    found = {}
    for module, sample in ((atb, test_tracing.sample), (npu, test_overloads.sample)):
        for entry in module._ADAPTERS:
            if entry.written and "quant" not in entry.name:
                found[entry.overload] = entry.operator(), functools.partial(sample, entry.overload)

    def mode(name, changes):
        function, arguments = found[name]
        return function, lambda: arguments() | changes

    cos, sin = rope_tables(8, D)
    merging = {"calc_type": "calc_type_default", "pre_out": randn(7, 4, 32), "prev_lse": torch.ones(4, 7)}
    nz = {name: randn(3, 2, 16, 16) for name in ("key_cache", "value_cache")}
    nz |= {"key": randn(2, 2, 16), "value": randn(2, 2, 16), "slot_mapping": ints([17, 3])}
    return found | {
        "ring-merge": mode("npu_ring_mla.out", merging),
        "scatter-nz": (npu.npu_scatter_pa_kv_cache, lambda: nz),
        "mla-store-nz": (npu.npu_kv_rmsnorm_rope_cache, lambda: test_cache.mla_store_call() | {"cache_mode": "PA_NZ"}),
        "kvcache": (flash_attn.flash_attn_with_kvcache, lambda: small_kvcache_call() | {"softmax_scale": 0.2}),
        "kvcache-rotary": (
            flash_attn.flash_attn_with_kvcache,
            lambda: small_kvcache_call() | {"rotary_cos": cos, "rotary_sin": sin, "alibi_slopes": torch.ones(2)},
        ),
    }


CALLS = calls()


def variants(x, others):
    if isinstance(x, list) and isinstance(x[0], torch.Tensor):
        for i, part in enumerate(x):
            yield from ([*x[:i], bad, *x[i + 1 :]] for bad in variants(part, others))
        return
    yield from spoiled(x)
    if isinstance(x, torch.Tensor):
        yield x[..., :1].clone().expand_as(x)
        yield x.repeat_interleave(2, -1)[..., ::2]
        for other in others:  # in the memory of another argument
            if other is not x and other.dtype == x.dtype:
                with contextlib.suppress(RuntimeError):  # which is too small
                    yield other.as_strided(x.shape, x.stride())


@pytest.mark.parametrize("name", CALLS)
def test_a_refused_call_writes_nothing(name):
    function, make = CALLS[name]
    arguments, refusals = tree_map_only(torch.Tensor, torch.clone, make()), 0
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    originals = [x.clone() for x in tensors]
    function(**arguments)
    for argument, x in arguments.items():
        for bad in variants(x, tensors):
            for tensor, original in zip(tensors, originals, strict=True):
                tensor.copy_(original)
            given = [x for x in tree_leaves([tensors, bad]) if isinstance(x, torch.Tensor)]
            before = [x.clone() for x in given]
            try:
                function(**arguments | {argument: bad})
            except (ValueError, TypeError, IndexError, RuntimeError) as error:
                refusals += 1
                for now, then in zip(given, before, strict=True):
                    oracle.assert_same_bits(now, then, f"a tensor, after a bad {argument} ({error}),")
    assert refusals >= 10
