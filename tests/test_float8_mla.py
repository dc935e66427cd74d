"""Float8 MLA caches and `scale_cache`, in the engines' byte formats."""

import math

import pytest
import torch

import npu_paged_ops
from tests import oracle
from tests.backend import BF16, F8, F16, F32, never, only
from tests.calls import assert_unchanged, snapshot, valid_call
from tests.cases import attend, expected_of, ints, mla_case, randn, sparse_case
from tests.test_bad_values import assert_refused

SERVED = only("reference", "cuda")  # the interpreter rounds to float8 and to bfloat16 wrongly
READ = never("ascend")  # it reads float8 well
BOTH = pytest.mark.parametrize("build", [mla_case, sparse_case])
SHAPE = {"latent": 512, "rope": 64, "dtype": BF16}
CACHES = ["latent_cache", "rope_cache"]


def scale_of(amax):
    """The least power of two, from 2^-13, that brings it within 448."""
    return next(2.0**e for e in range(-13, 128) if amax <= 448 * 2.0**e)


@SERVED
@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_the_store_gives_each_group_a_power_of_two(backend, kv_layout):
    peaks = [0, 1e-3, 448, 448 * (1 + 2**-23), 224, 1e30, -7, 3.5]
    groups = (torch.rand(2, 2, 2, 8) - 0.5) * torch.tensor(peaks).view(2, 2, 2, 1)
    groups[..., 3] = torch.tensor(peaks).view(2, 2, 2)
    key, value = torch.cat([groups.flatten(2), randn(1, 2, 16, dtype=F32)]), randn(3, 2, 4, dtype=F32)
    caches = {"key_cache": torch.ones(3, 4, 2, 16).to(F8), "value_cache": torch.ones(3, 4, 2, 4)}
    caches["scale_cache"] = torch.ones(3, 4, 2, 2)
    before, slots = snapshot(caches), ints([9, 2, -1])
    views = {name: x if kv_layout == "NHD" else x.transpose(1, 2) for name, x in caches.items()}
    backend.paged_cache_store(key, value, **views, slot_mapping=slots, kv_layout=kv_layout)

    scales = torch.tensor([scale_of(abs(x)) for x in peaks] + [1] * 4).view(3, 2, 2)
    rows = (key.double() / scales.repeat_interleave(8, 2)).to(F8), value, scales
    for (name, cache), written in zip(caches.items(), rows, strict=True):
        oracle.assert_same_bits(cache, oracle.stored(written, before[name], slots), name)


@SERVED
@BOTH
def test_tokens_of_656_bytes(backend, build):
    case = build([150, 0, 3], [3, 1, 2], **SHAPE)
    latents, ropes = (case[name].flatten(0, 1) for name in CACHES)
    latents = latents * torch.tensor([1, 0.01, 3, 0.3], dtype=BF16).repeat_interleave(128)
    pool = torch.zeros(*case["latent_cache"].shape[:3], 656, dtype=torch.uint8)
    latent, scales, rope = pool[..., :512].view(F8), pool[..., 512:528].view(F32), pool[..., 528:].view(BF16)
    backend.paged_cache_store(latents, ropes, latent, rope, torch.arange(len(latents)), scale_cache=scales)

    widened = latent.double() * scales.repeat_interleave(128, 3)
    torch.testing.assert_close(widened.flatten(0, 1), latents.double(), rtol=2**-4, atol=1e-4, equal_nan=True)
    result = attend(backend, case | {"latent_cache": latent, "rope_cache": rope, "scale_cache": scales})
    oracle.assert_attention(result, expected_of(case | {"latent_cache": widened}))


@SERVED
@BOTH
@pytest.mark.parametrize(("narrow", "k_scale"), [(CACHES, 0.3), (CACHES[:1], torch.tensor([0.3])), (CACHES, None)])
def test_k_scale_multiplies_the_float8_parts(backend, build, narrow, k_scale):
    case = build([150, 0, 3], **SHAPE)
    pool = torch.cat([case[name] for name in CACHES], 3).to(F8)
    parts = {name: x for name, x in zip(CACHES, pool.split([512, 64], 3), strict=True) if name in narrow}
    widened = {name: x.double() * (1 if k_scale is None else 0.3) for name, x in parts.items()}
    oracle.assert_attention(attend(backend, case | parts | {"k_scale": k_scale}), expected_of(case | widened))


@READ
@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("kv_heads", "groups", "size"), [(1, 4, 128), (3, 5, 7), (1, 2, 1500), (2, 40, 32)])
def test_the_store_takes_any_groups(backend, dtype, kv_heads, groups, size):
    """Every value is one that float8 holds, times its group's scale."""
    stored = torch.randint(-8, 9, (3, kv_heads, groups, size)) * 32.0
    stored[..., -1] = 448
    scales = torch.randint(-13, 5, (3, kv_heads, groups)).exp2()
    key, slots = (stored * scales[..., None]).flatten(2).to(dtype), ints([5, -1, 2])
    caches = {"key_cache": torch.ones(2, 4, *key.shape[1:]).to(F8), "scale_cache": torch.ones(2, 4, kv_heads, groups)}
    before = snapshot(caches)
    backend.paged_cache_store(key, None, value_cache=None, slot_mapping=slots, **caches)
    for (name, cache), rows in zip(caches.items(), (stored.flatten(2).to(F8), scales), strict=True):
        oracle.assert_same_bits(cache, oracle.stored(rows, before[name], slots), name)


@SERVED
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_value_that_is_not_finite_spoils_its_group_alone(backend, bad):
    key, cache, scales = torch.ones(1, 1, 32), torch.zeros(1, 1, 1, 32).to(F8), torch.zeros(1, 1, 1, 2)
    key[0, 0, 3] = bad
    backend.paged_cache_store(key, None, cache, None, ints([0]), scale_cache=scales)
    first, second = cache.float().view(2, 16) * scales.view(2, 1)
    assert first.isnan().all() and (second == 1).all()


@READ
@BOTH
@pytest.mark.parametrize(
    ("latent", "rope", "groups", "narrow_rope", "query_lens", "dtype"),
    [(256, 16, 2, False, None, F16), (192, 32, 1, True, [3, 1, 2], F16), (60, 6, 3, False, [3, 1, 2], F32),
     (128, 16, 4, True, None, BF16)],
)  # fmt: skip
def test_scales_of_any_groups(backend, build, latent, rope, groups, narrow_rope, query_lens, dtype):
    case = build([150, 0, 3], query_lens, latent=latent, rope=rope, dtype=dtype)
    narrow = {name: case[name].to(F8) for name in CACHES[: 1 + narrow_rope]}
    scales = torch.randint(-3, 2, (*case["latent_cache"].shape[:3], groups)).exp2()
    scales[case["latent_cache"][..., 0].isnan()] = math.nan
    widened = {name: x.double() for name, x in narrow.items()}
    widened["latent_cache"] *= scales.repeat_interleave(latent // groups, 3)
    oracle.assert_attention(attend(backend, case | narrow | {"scale_cache": scales}), expected_of(case | widened))


@READ
@BOTH
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(
    ("narrow", "k_scale", "query_lens"),
    [(CACHES, torch.tensor(-0.5), [3, 1, 2]), (CACHES[:1], 0.25, None), (CACHES[1:], 2.0, [3, 1, 2])],
)
def test_k_scale_on_contexts_that_are_split(backend, build, dtype, narrow, k_scale, query_lens):
    case = build([1200, 0, 3], query_lens, latent=128, dtype=dtype, **({"top_k": 600} if build is sparse_case else {}))
    parts = {name: case[name].to(F8) for name in narrow}
    widened = {name: x.double() * k_scale for name, x in parts.items()}
    oracle.assert_attention(attend(backend, case | parts | {"k_scale": k_scale}), expected_of(case | widened))


@SERVED
@pytest.mark.parametrize("heads", [16, 128])
def test_scales_that_are_not_powers_of_two_cost_under_half_a_percent(backend, heads):
    case = mla_case([3000, 700], heads=heads, **SHAPE)
    latent, scales = case["latent_cache"].to(F8), torch.rand(*case["latent_cache"].shape[:3], 4) + 0.5
    expected = expected_of(case | {"latent_cache": latent.double() * scales.repeat_interleave(128, 3)}).out
    out, _ = attend(backend, case | {"latent_cache": latent, "scale_cache": scales})
    assert (out - expected).norm() < 0.005 * expected.norm()


@SERVED
def test_the_indexers_pages_of_132_bytes_a_token(backend):
    pool, keys = torch.zeros(3, 64 * 132, dtype=torch.uint8), randn(150, 1, 128) * torch.rand(150, 1, 1).half()
    caches = {"key_cache": pool[:, :8192].view(F8).view(3, 64, 1, 128)}
    caches["scale_cache"] = pool[:, 8192:].view(F32).view(3, 64, 1, 1)
    backend.paged_cache_store(keys, None, value_cache=None, slot_mapping=torch.arange(150), **caches)
    assert pool[1, 8192 + 4 * 6 :][:4].view(F32).item() == scale_of(keys[70].abs().max().item())
    call = {"query": torch.randn(1, 8, 128).to(F8), "weights": torch.randn(1, 8), **caches}
    call |= {"block_table": ints([[0, 1, 2]]), "context_lens": ints([150])}
    oracle.assert_picked(backend.lightning_indexer(**call, top_k=20), oracle.indexer_logits(**call))


def scaled_call(operator):
    case = valid_call(operator)
    name = "key_cache" if "key_cache" in case else "latent_cache"
    return case | {name: case[name].to(F8), "scale_cache": torch.ones(*case[name].shape[:3], 2)}, name


@only("ascend")
@pytest.mark.parametrize("name", ["paged_cache_store", "mla_decode", "sparse_mla"])
def test_ascend_refuses_them(backend, name):
    assert_refused(backend, name, scaled_call(name)[0], NotImplementedError, "lacks")


@pytest.mark.parametrize("operator", ["paged_cache_store", "mla_decode", "sparse_mla"])
def test_refusals_name_the_argument(operator):
    case, name = scaled_call(operator)
    scales, wide = case["scale_cache"], {name: case[name].half()}
    faults = [
        ({"k_scale": 2.0}, ValueError, "scale_cache"), (wide, TypeError, "scale_cache"),
        ({"scale_cache": scales.half()}, TypeError, "scale_cache"),
        ({"scale_cache": scales[1:]}, ValueError, "scale_cache"),
        ({"scale_cache": scales.new_ones(*scales.shape[:3], 3)}, ValueError, "equal groups"),
        ({"scale_cache": None, "k_scale": math.inf}, ValueError, "k_scale"),
        ({"scale_cache": None, "k_scale": torch.ones(3)}, ValueError, "k_scale"),
    ]  # fmt: skip
    if "mla" in operator:
        faults.append((wide | {"scale_cache": None, "k_scale": 2.0}, ValueError, "k_scale must be None"))
    for change, error, words in faults:
        before = snapshot(case | change)
        with pytest.raises(error, match=words):
            getattr(npu_paged_ops, operator)(**case | change)
        assert_unchanged(case | change, before)
