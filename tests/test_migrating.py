"""The recipes of docs/migrating.md are right, and no cache that we lay out makes CUDA compile again as lengths grow."""

import pytest
import torch

import npu_paged_ops
from npu_paged_ops import atb
from tests import oracle
from tests.atb import test_mla, test_unpaged
from tests.cases import D, attention_case, ints, randn
from tests.test_compile import PrivateCalls
from tests.test_docs import run


@pytest.fixture(scope="module")
def page():
    return run("docs/migrating.md")


def cache_constants(function):
    """What the Triton kernels take as constants of each cache: the page size, and the strides of axes longer than 1."""
    with PrivateCalls() as seen:
        function()
    caches = [x for _, args in seen.calls for x in args if isinstance(x, torch.Tensor) and x.dim() == 4]
    assert caches
    return tuple((x.shape[1:], *[n for size, n in zip(x.shape, x.stride(), strict=True) if size > 1]) for x in caches)


@pytest.mark.parametrize("recipe", ["decode_preallocated", "decode_grown", "decode_grown_by_head"])
def test_a_growing_dense_cache(backend, page, recipe):
    constants, (keys, values) = set(), randn(2, 3, 20, 2, D)
    for length in (1, 2, 17):
        query, lengths = randn(3, 4, D), ints([length] * 3)
        arguments = {
            "decode_preallocated": [keys, values, lengths],
            "decode_grown": [x[:, :length].contiguous() for x in (keys, values)],
            "decode_grown_by_head": [x[:, :length].transpose(1, 2).contiguous() for x in (keys, values)],
        }[recipe]
        out = backend.call(page[recipe], query, *arguments)
        oracle.assert_attention(out, oracle.paged_decode(query, keys, values, ints([[0], [1], [2]]), lengths))
        constants.add(cache_constants(lambda arguments=(query, *arguments): page[recipe](*arguments)))
    assert len(constants) == 1


def test_the_adapters_temporary_caches_do_not_follow_the_lengths():
    adapters = {entry.overload: entry.adapter for entry in atb._ADAPTERS}

    def calls(n):
        flash = test_unpaged.flash_call([n, 20], [n, 20]) | {"mask": randn(n, n), "seq_len": ints([n, 20])}
        adapters["_npu_flash_attention"](**flash)
        adapters["npu_ring_mla"](**test_unpaged.ring_call([5, 2], [n, 9])[0])
        speculative = {"calc_type": "calc_type_spec", "mask_type": "mask_type_spec", "qseqlen": [1, 1, 1]}
        mla = test_mla.mla_call()[1] | speculative | {"mask": randn(3, 200)}
        adapters["npu_multi_head_latent_attention"](**mla | {"context_lens": [min(n, x) for x in mla["context_lens"]]})

    assert cache_constants(lambda: calls(21)) == cache_constants(lambda: calls(60))


@pytest.mark.parametrize("library", ["FlashInfer", "FA2"])
def test_how_alibi_moves_the_others_lse(library):
    """Their term is given to the oracle as a bias."""
    case, slopes, keys, queries = attention_case([9], [3], dtype=torch.float32), torch.rand(4), 9, 3
    r, j = torch.arange(queries)[:, None, None], torch.arange(keys)
    theirs = oracle.paged_prefill(**case, bias=slopes[:, None] * (j - r if library == "FlashInfer" else j + 0 * r))
    out, lse = npu_paged_ops.paged_prefill(**case, alibi_slopes=slopes, return_lse=True)
    shift = keys - queries if library == "FlashInfer" else keys - queries + r[:, 0]
    oracle.assert_attention((out, lse + slopes * shift), theirs)
