"""Compiles the Triton kernels for a GPU that need not be present: `python -m tests.cuda.compile_kernels 90 [CASE ...]`.

Prints a JSON line for each case. It is a program of its own because Triton either interprets or compiles in a process.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton

import npu_paged_ops as ops
from npu_paged_ops.backends.cuda.runtime import launch
from npu_paged_ops.backends.cuda.runtime.gpu import Gpu
from npu_paged_ops.ops import varlen
from npu_paged_ops.ops._operator import forget_signatures

F32, F16, BF16, F8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn
GPUS = {
    gpu.capability: gpu
    for gpu in (
        Gpu(80, 108, 163 << 10),  # A100
        Gpu(86, 84, 99 << 10),  # A40
        Gpu(89, 128, 99 << 10),  # RTX 4090
        Gpu(90, 132, 227 << 10),  # H100
        Gpu(100, 148, 227 << 10),  # B200
        Gpu(120, 170, 99 << 10),  # RTX 5090
    )
}


def indices(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


def attention(prefill, dtype, d, *, heads=8, kv_heads=2, page=16, cache=None, index=torch.int32, **options):
    k, v = (torch.empty(4, page, kv_heads, d, dtype=cache or dtype) for _ in range(2))
    args = [torch.empty(2, heads, d, dtype=dtype), k, v, indices(2, 256, dtype=index), indices(2, dtype=index)]
    if prefill:
        return ops.paged_prefill(*args, indices(3, dtype=index), **options)
    return ops.paged_decode(*args, **options)


def every_option():
    per_head, scale = torch.ones(8), torch.ones(2)
    return {
        "window": 300, "sinks": per_head, "alibi_slopes": per_head, "softcap": 30.0, "bias": torch.zeros(2, 1, 64),
        "k_scale": scale, "v_scale": scale, "value_block_table": indices(2, 4), "return_lse": True,
    }  # fmt: skip


def unpaged(d, length=2, **options):
    """K and V are laid out by head, so their strides hold the length."""
    k, v = torch.empty(2, 2, length, d, dtype=BF16).transpose(1, 2)
    ops.varlen_attention(torch.empty(2, 8, d, dtype=BF16), k, v, indices(2), **options)


def rope_apart():
    query, key = torch.empty(2, 2, 8, 192, dtype=BF16)
    options = {"q_rope": query[..., 128:], "key_rope": key[..., 128:], "out": torch.empty(2, 8, 128, dtype=BF16)}
    varlen.attend((query[..., :128], key[..., :128], key[..., :128], indices(2), indices(2)), options | {"scale": 0.1})


def masks():
    return {"key_ranges": indices(2, 2, dtype=torch.int64), "tree_mask": torch.ones(2, 64, dtype=torch.bool)}


def mrope():
    x, table, cache = torch.empty(2, 2, 128, dtype=BF16), torch.empty(8, 64), torch.empty(4, 16, 2, 128, dtype=BF16)
    ops.rope_and_store(x, x.clone(), None, indices(3, 2), table, table, cache, None, indices(2), axes=indices(64))
    ops.rope(x, indices(3, 2, dtype=torch.int64), table, table, style="gptj", axes=indices(64, dtype=torch.uint32))


def latent_caches(token_bytes, dtype=BF16):
    """The engines' formats, as views."""
    pool = torch.empty(4, 64, 1, token_bytes, dtype=torch.uint8)
    if token_bytes == 656:
        return pool[..., :512].view(F8), pool[..., 528:].view(dtype), {"scale_cache": pool[..., 512:528].view(F32)}
    if token_bytes == 576:
        return *pool.view(F8).split([512, 64], -1), {"k_scale": 0.5}
    return *pool.view(dtype).split([512, 64], -1), {}


def mla(heads=16, dtype=BF16, token_bytes=1152, scale=0.1, **options):
    *caches, scales = latent_caches(token_bytes, dtype)
    queries = torch.empty(2, heads, 576, dtype=dtype).split([512, 64], -1)
    operator = ops.sparse_mla if "indices" in options else ops.mla_decode
    operator(*queries, *caches, indices(2, 256), indices(2), scale=scale, **scales, **options)


def store_656():
    *caches, scales = latent_caches(656)
    ops.paged_cache_store(*torch.empty(2, 1, 576, dtype=BF16).split([512, 64], -1), *caches, indices(2), **scales)


def indexer(dtype, heads=64, d=128, **options):
    """Float8 is in the engines' pages of 132 bytes a token."""
    keys = torch.empty(4, 64, 1, d, dtype=dtype)
    if dtype == F8:
        pool = torch.empty(4, 64 * (d + 4), dtype=torch.uint8)
        keys = pool[:, : 64 * d].view(F8).view(keys.shape)
        options["scale_cache"] = pool[:, 64 * d :].view(F32).view(4, 64, 1, 1)
    query, weights = torch.empty(2, heads, d, dtype=dtype), torch.empty(2, heads)
    ops.lightning_indexer(query, weights, keys, indices(2, 256), indices(2), top_k=2048, **options)


def elementwise(cache, **scales):
    x, kv, table = torch.empty(2, 8, 128, dtype=BF16), torch.empty(2, 2, 128, dtype=BF16), torch.empty(8, 48)
    caches = torch.empty(2, 4, 16, 2, 128, dtype=cache)
    ops.paged_cache_store(kv, kv, *caches, indices(2), **scales)
    ops.rope_and_store(x, kv, kv, indices(2), table, table, *caches, indices(2), style="gptj", **scales)


def copies(dtype):
    caches, (key, value) = torch.empty(2, 4, 16, 2, 128, dtype=dtype), torch.empty(2, 2, 2, 128, dtype=dtype)
    ops.paged_cache_load(*caches, indices(2, 4), indices(2), seq_starts=indices(2), key=key, value=value)
    ops.paged_cache_store(key, value, *caches, indices(2))


def rope_and_merge():
    x, table, lse = torch.empty(2, 8, 128, dtype=F16), torch.empty(8, 64), torch.empty(2, 8)
    ops.rope(x, indices(2, dtype=torch.int64), table, table)
    ops.merge_attention(x, lse, x, lse)


CASES = {
    "decode": lambda: attention(False, BF16, 128),
    "prefill": lambda: attention(True, BF16, 128),
    "prefill portable": lambda: attention(True, BF16, 128, alibi_slopes=torch.ones(8), scale=-1.0),
    "decode float32 576": lambda: attention(False, F32, 576),
    "prefill float32 576": lambda: attention(True, F32, 576),
    "decode options": lambda: attention(
        False, F16, 80, page=3, index=torch.uint32, batch_invariant=True, **every_option()
    ),
    "prefill options": lambda: attention(
        True, F16, 64, index=torch.int64, window=300, sinks=torch.ones(8), softcap=30.0, return_lse=True
    ),
    "prefill masked": lambda: attention(True, BF16, 128, **masks()),
    "prefill unpaged": lambda: unpaged(72, causal=False),
    "prefill unpaged, longer": lambda: unpaged(72, length=4099, causal=False),
    "mla": mla,
    "mla of 128 heads": lambda: mla(heads=128),
    "mla of several queries": lambda: mla(dtype=F16, cu_seqlens_q=indices(3, dtype=torch.uint32), return_lse=True),
    "decode float8": lambda: attention(False, BF16, 128, cache=F8, k_scale=0.5, index=torch.int64),
    "store float8": lambda: elementwise(F8, k_scale=0.5, v_scale=torch.ones(2)),
    "mla float8 of 576 bytes": lambda: mla(token_bytes=576),
    "mla sparse": lambda: mla(heads=128, indices=indices(2, 2048), cu_seqlens_q=indices(3), sinks=torch.ones(128)),
    "store float8 of 656 bytes": store_656,
    "indexer": lambda: indexer(BF16, cu_seqlens_q=indices(3)),
    "copy float8": lambda: copies(F8),
    "store": lambda: elementwise(BF16),
    "rope and merge": rope_and_merge,
    "mrope": mrope,
}
SM_90_CASES = {  # each takes code or settings that no case above does
    "decode int64": lambda: attention(False, BF16, 128, index=torch.int64),
    "mla portable of 576 bytes": lambda: mla(token_bytes=576, scale=-0.1),
    "mla portable of 656 bytes": lambda: mla(token_bytes=656, scale=-0.1, indices=indices(2, 2048, dtype=torch.int64)),
    "mla sparse float8 of 128 heads": lambda: mla(
        128, token_bytes=656, indices=indices(2, 2048), cu_seqlens_q=indices(3)
    ),
    "mla sparse, one query each": lambda: mla(128, indices=indices(2, 2048)),
    "mla sparse of 32 heads": lambda: mla(32, indices=indices(2, 2048), cu_seqlens_q=indices(3)),
    "mla scaled of 32 heads": lambda: mla(32, token_bytes=656),
    "mla float8 of 32 heads": lambda: mla(32, token_bytes=576),
    "mla float8 of several queries": lambda: mla(token_bytes=576, cu_seqlens_q=indices(3)),
    "mla float8 of wide steps": lambda: mla(32, token_bytes=576, cu_seqlens_q=indices(3)),
    "mla float8 listed": lambda: mla(32, token_bytes=576, indices=indices(2, 2048)),
    "mla float8 of 128 heads": lambda: mla(128, token_bytes=576),
    "indexer float8": lambda: indexer(F8, cu_seqlens_q=indices(3)),
    "prefill rope apart": rope_apart,
    "prefill 64": lambda: attention(True, BF16, 64),
    "prefill 256 capped": lambda: attention(True, BF16, 256, softcap=30.0),
    "prefill two-sided": lambda: attention(True, BF16, 128, window=300, causal=False),
    "prefill float8": lambda: attention(True, BF16, 128, cache=F8, k_scale=torch.ones(2)),
    "prefill float8 80": lambda: attention(True, BF16, 80, cache=F8),
    "prefill float8 256": lambda: attention(True, BF16, 256, cache=F8),
    "prefill 512 gathered": lambda: attention(True, BF16, 512, page=1, batch_invariant=True),
    "prefill biased": lambda: attention(True, BF16, 128, bias=torch.zeros(2, 1, 64, dtype=BF16)),
    "prefill portable ranges": lambda: attention(True, BF16, 128, key_ranges=indices(2, 2), scale=-1.0),
    "prefill portable invariant": lambda: attention(True, BF16, 128, batch_invariant=True, scale=-1.0),
}


def compile_case(case, gpu):
    """The kernels that the case would launch."""
    kernels = []
    forget_signatures()
    with (
        mock.patch.object(launch.gpu, "describe", lambda device: gpu),
        mock.patch.object(launch.Launcher, "run", lambda launcher, *args: kernels.extend(launcher.plan.compiled)),
        ops.use_backend("triton"),
    ):
        case()
    return kernels


def barrier_spread(kernel):
    """The bytes from the first mbarrier to the end of shared memory. Triton puts the smallest allocations last."""
    ptx = kernel.asm["ptx"]
    sums = [
        re.search(rf"add\.s32\s+{name}, %r\d+, (\d+);", ptx) for name in re.findall(r"mbarrier\.init\S* \[(%r\d+)", ptx)
    ]
    return max((kernel.metadata.shared - (int(found[1]) if found else 0) for found in sums), default=0)


def arrivals(ptx):
    """For each thread that arrives at an mbarrier for its warps, the last product or store since they met, or None."""
    since, found = None, []
    meeting = r"bar\.sync\s+\d+, (?:64|128)|bar\.red|bar\.warp\.sync"
    for instruction in re.findall(rf"{meeting}|wgmma\.wait_group\S* \d|st\.shared|stmatrix|\smbarrier\.arrive", ptx):
        if "arrive" in instruction:
            found.append(since)
        else:
            since = None if instruction.startswith("bar") else instruction
    return found


def touches_memory_early(ptx):
    """Whether global memory is used before the wait for the kernels launched earlier."""
    return bool(re.search(r"\s(ld|st|atom|red|cp\.async)\S*\.global", ptx.partition("griddepcontrol.wait")[0]))


def copied_bytes(kernel):
    """By all the 16-byte asynchronous copies in its code, each once in every thread."""
    return 16 * kernel.asm["ptx"].count("cp.async.cg") * 32 * kernel.metadata.num_warps


def dump(kernel, what):
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        env = {"NVDISASM_PATH": tools.nvdisasm.path.rpartition("/")[0]}
        return subprocess.check_output([tools.cuobjdump.path, what, file.name], env=env, text=True)


def describe_gluon(kernel):
    from npu_paged_ops.backends.cuda.runtime.gluon import PTXAS_13

    sass = dump(kernel, "-sass")
    return {
        "barrier_spread": barrier_spread(kernel),
        "arrivals": arrivals(kernel.asm["ptx"]),
        "written_for_its_assembler": PTXAS_13.value == (b"release 13." in kernel.asm["cubin"]),
        "products_a_wait": sass.count("HGMMA") / sass.count("WARPGROUP.DEPBAR"),
    }


def main():
    gpu = GPUS[int(sys.argv[1])]
    cases = CASES | SM_90_CASES if gpu.capability == 90 else CASES
    for name in sys.argv[2:] or cases:
        try:
            kernels = compile_case(cases[name], gpu)
        except NotImplementedError as error:
            print(json.dumps({"case": name, "refused": str(error)}))
            continue
        ptx = "".join(kernel.asm["ptx"] for kernel in kernels)
        report = {
            "case": name,
            "kernels": [kernel.name for kernel in kernels],
            "hashes": [kernel.hash for kernel in kernels],
            "spare_shared_bytes": gpu.shared_bytes - max(kernel.metadata.shared for kernel in kernels),
            "tensor_columns": max(kernel.metadata.tmem_size or 0 for kernel in kernels),
            "spilled_bytes": max(int(re.search(r"STACK:(\d+)", dump(kernel, "-res-usage"))[1]) for kernel in kernels),
            "early": [kernel.name for kernel in kernels if touches_memory_early(kernel.asm["ptx"])],
            "tensor_cores": "mma" in ptx,
            "copies_in_flight": max(map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", ptx)), default=0),
            "copied_bytes": max(copied_bytes(kernel) for kernel in kernels),
            "hinted": "L2::cache_hint" in ptx,
            "tf32": "tf32" in ptx,
            "wide_loads": bool(re.search(r"cp\.async\.cg|cp\.async\.bulk|ld\.global\.v4", ptx)),
        }
        if hopper := [kernel for kernel in kernels if kernel.name.startswith(("prefill", "mla"))]:
            report |= describe_gluon(hopper[0])  # a second is the wide `mla_float8`, as in "mla float8 of wide steps"
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
