"""Which kernel serves a call."""

import re
import warnings

import pytest
import torch

from tests.backend import BF16, F8, F16, F32, only
from tests.cases import attention_case, check_attention, operator_of, sparse_case, strided, varlen_case, wide_mla_case

pytestmark = only("cuda")


def prefill_case(**settings):
    return attention_case([40, 7], [3, 7], **{"d": 128, **settings})


@pytest.mark.parametrize(
    ("build", "on_hopper", "elsewhere"),
    [
        (prefill_case, "prefill", "attend_tiles"),
        (lambda: prefill_case(d=64, window=9, softcap=30.0, sinks=torch.ones(4)), "prefill", "attend_tiles"),
        (lambda: prefill_case(d=80), "prefill", "attend_tiles"),
        (lambda: prefill_case(page=4), "prefill", "attend_tiles"),
        (lambda: prefill_case(d=576), "attend_tiles", "attend_tiles"),
        (lambda: prefill_case(dtype=F32), "attend_tiles", "attend_tiles"),
        (lambda: prefill_case(cache_dtype=F8), "prefill", "attend_tiles"),
        (lambda: prefill_case(batch_invariant=True), "prefill", "attend_tiles"),
        (lambda: prefill_case() | {"query": strided(prefill_case()["query"])}, "attend_tiles", "attend_tiles"),
        (lambda: prefill_case(key_ranges=torch.ones(10, 2).int()), "prefill", "attend_tiles"),
        (lambda: prefill_case(tree_mask=torch.ones(10, 7).bool()), "prefill", "attend_tiles"),
        (lambda: varlen_case([40, 7], [3, 7], d=128), "prefill", "attend_tiles"),
        (lambda: attention_case([40, 7], d=128), "attend_shares", "attend_shares"),
        (lambda: wide_mla_case([40, 7], heads=32), "mla_few_heads", "attend_shares"),
        (lambda: wide_mla_case([40, 7], heads=64), "mla", "attend_shares"),
        (lambda: wide_mla_case([40, 7], heads=16, cache_dtype=F8), "mla_float8", "attend_shares"),
        (lambda: sparse_case([40, 7], heads=16, latent=512, rope=64), "mla_few_heads", "attend_lists"),
        (lambda: sparse_case([40, 7], heads=40, latent=512, rope=64), "mla", "attend_lists"),
        (lambda: wide_mla_case([40, 7], [2, 2], heads=16), "mla", "attend_tiles"),
    ],
)
def test_which_kernel_a_call_takes(backend, launched, expects_hopper, build, on_hopper, elsewhere):
    case = build()
    getattr(backend, operator_of(case))(**case)
    assert (on_hopper if expects_hopper else elsewhere) in launched


def test_a_hopper_gpu_warns_once_of_a_triton_that_it_does_not_know(backend, launched, expects_hopper, monkeypatch):
    from npu_paged_ops.backends.cuda.attention import select
    from npu_paged_ops.backends.cuda.runtime import compiler

    monkeypatch.setattr(compiler, "RELEASE", "99.0")
    select._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_attention(backend, prefill_case(dtype=F32))  # which no Hopper kernel would have served
        assert not caught
        for dtype in (F16, BF16):
            check_attention(backend, prefill_case(dtype=dtype))
    compiler.load.cache_clear()
    compiler._compile.cache_clear()
    assert "attend_tiles" in launched and "prefill" not in launched
    assert ["Triton 3.6 to 3.9, not 99.0" in str(warning.message) for warning in caught] == [True] * expects_hopper


def test_check_names_each_kernel_and_why_not_a_faster_one(backend, expects_hopper, check):
    cases = re.findall(r" ok\n +served by (.*)\n(?: +the faster Hopper kernel needs (.*))?", check("cuda:0")[1])
    reasons = {kernel: why for kernels, why in cases for kernel in kernels.split(", ")}
    assert {"attend_shares", "npo_rope"} <= reasons.keys()
    assert ({"prefill", "mla"} <= reasons.keys()) == expects_hopper
    assert not reasons["prefill"] if expects_hopper else reasons["attend_tiles"]
