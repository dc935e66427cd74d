"""Times float8 MLA, sparse MLA and the indexer beside their peers: `python -m benchmarks.sparse [ROW ...]`."""

import argparse
import functools
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import npu_paged_ops as ops
from benchmarks import timing
from benchmarks.memory import peak_bytes
from benchmarks.problems import Call, Inputs, Problem
from benchmarks.rows import Row
from benchmarks.run import describe_machine

_F8, _PAGE, _LATENT = torch.float8_e4m3fn, 64, 512
_ROUNDED_TOLERANCE = 0.06  # for a peer that rounds Q and P to float8
LOGITS_ALONE = "DeepGEMM's logits alone"  # which is less than the row's work, so no peer


class Work(NamedTuple):
    batch: int
    queries: int  # of each sequence
    length: int
    heads: int
    token_bytes: int  # 132 is the indexer's format, 576 and 656 are float8 MLA's, and any other is bfloat16
    top_k: int = 0  # 0: dense
    page: int = _PAGE

    def for_peers(self) -> "Work":
        """FlashMLA reads only pages of 64, and lists no tokens of 576 bytes. It gets the nearest cache that it does."""
        token_bytes = 656 if self.top_k and self.token_bytes == 576 else self.token_bytes
        return self._replace(page=_PAGE, token_bytes=token_bytes)

    @property
    def counts(self) -> bool:
        """Towards a mean: its peers read the same type of cache."""
        return self.for_peers().token_bytes == self.token_bytes

    def describe(self) -> str:
        new = f", {self.queries} new" if self.queries > 1 else ""
        top = f", top {self.top_k}" if self.top_k else ""
        pages = f", pages of {self.page}" if self.page != _PAGE else ""
        return f"{self.batch} x {self.length}{new}{top}, {self.heads} heads, tokens of {self.token_bytes} bytes{pages}"


ROWS = {
    "q1": Work(64, 1, 4096, 16, 576),
    "q2": Work(64, 1, 4096, 128, 576),
    "q3": Work(64, 1, 4096, 32, 576),
    "q4": Work(32, 2, 8192, 16, 576),
    "q5": Work(64, 1, 4096, 16, 576, page=16),
    "q6": Work(64, 1, 4096, 16, 576, page=1),
    "q7": Work(64, 1, 4096, 128, 576, page=1),
    "q8": Work(32, 4, 8192, 16, 576),
    "k1": Work(64, 1, 16384, 128, 656, 2048),
    "k2": Work(64, 2, 16384, 128, 656, 2048),
    "k3": Work(64, 1, 16384, 16, 656, 2048),
    "k4": Work(32, 1, 16384, 8, 656, 2048),
    "k5": Work(1, 4096, 16384, 128, 1152, 2048),
    "k6": Work(1, 4096, 16384, 16, 1152, 2048),
    "k7": Work(64, 1, 16384, 64, 1024, 640),
    "k8": Work(64, 1, 16384, 128, 576, 2048),
    "k9": Work(64, 1, 16384, 16, 576, 2048),
    "i1": Work(64, 1, 32768, 64, 132, 2048),
    "i2": Work(1, 4096, 32768, 64, 132, 2048),
    "i3": Work(1, 1, 131072, 64, 132, 2048),
    "i4": Work(1, 8192, 131072, 64, 132, 2048),
    "i5": Work(64, 1, 8192, 64, 132, 2048),
}
ROWS |= {f"{name}b": ROWS[name]._replace(token_bytes=1152) for name in ("k1", "k2", "k3", "k4")}


class _Batch(Problem):
    """Equal sequences. Only `sample` of the queries are judged, which takes in the first and the last."""

    def __init__(self, name: str, work: Work, device: str) -> None:
        super().__init__(Row(name, str(work), "mla", (work.length,) * work.batch), work.page, device)
        self.work, self.count = work, work.batch * work.queries
        tokens = torch.arange(self.count, device=device)
        self.seqs, self.seen = tokens // work.queries, tokens % work.queries + (work.length - work.queries + 1)
        self.sample = sorted({(self.count - 1) * i // 15 for i in range(16)})
        self.options: dict[str, Any] = {}
        if work.queries > 1:
            self.options["cu_seqlens_q"] = self.integers(range(0, self.count + 1, work.queries))

    def seen_slots(self, token: int) -> Tensor:
        return self.slots.view(self.work.batch, -1)[self.seqs[token], : self.seen[token]]


class Latent(_Batch):
    tolerance = 0.005

    def __init__(self, name: str, work: Work, device: str) -> None:
        super().__init__(name, work, device)
        self.d = _LATENT if work.token_bytes == 2 * _LATENT else 576
        self.scale, self.k_scale = self.d**-0.5, torch.full((1,), 1 / 32, device=device)
        self.bytes_read = work.batch * min(work.length, work.queries * work.top_k or work.length) * work.token_bytes
        if work.top_k:
            hidden = torch.arange(work.length, device=device) >= self.seen[:, None]
            self.indices = (torch.rand(hidden.shape, device=device) - 2 * hidden).topk(work.top_k).indices.int()
            self.listed_slots = self.slots.view(work.batch, -1)[self.seqs[:, None], self.indices].int()

    def views(self, pool: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The latent, the rope part and the scales."""
        if self.work.token_bytes == 656:
            scales = {"scale_cache": pool[..., 512:528].view(torch.float32)}
            return pool[..., :512].view(_F8), pool[..., 528:].view(torch.bfloat16), scales
        narrow = self.work.token_bytes == 576
        data = pool.view(_F8 if narrow else torch.bfloat16)
        return data[..., :_LATENT], data[..., _LATENT:], {"k_scale": self.k_scale} if narrow else {}

    def inputs(self) -> Inputs:
        pool = torch.empty(self.blocks, self.page, 1, self.work.token_bytes, dtype=torch.uint8, device=self.device)
        *parts, scales = self.views(pool)
        for part in parts:
            part.copy_(self.random(*part.shape) * (32 if part.dtype == _F8 else 1))
        if "scale_cache" in scales:
            scales["scale_cache"].random_(-6, -4).exp2_()
        shape = self.count, self.work.heads
        return Inputs(q=self.random(*shape, self.d), out=self.random(*shape, _LATENT), pool=pool)

    def expected(self, x: Inputs) -> tuple[Tensor, ...]:
        outs = []
        for token in self.sample:
            slots = self.listed_slots[token] if self.work.top_k else self.seen_slots(token)
            latent, rope, scales = self.views(x.pool.flatten(0, 2)[slots])
            latent = latent.float()
            if "scale_cache" in scales:
                latent *= scales["scale_cache"].repeat_interleave(128, 1)
            keys = torch.cat([latent, rope.float()], 1) * scales.get("k_scale", 1)
            outs.append((x.q[token].float() @ keys.T * self.scale).softmax(1) @ keys[:, :_LATENT])
        return (torch.stack(outs),)

    def observed(self, x: Inputs, result: Any) -> tuple[Tensor, ...]:
        """A peer may have padded the heads."""
        return (result.reshape(self.count, -1, _LATENT)[self.sample, : self.work.heads],)

    def ours(self, x: Inputs) -> Any:
        latent, rope, options = self.views(x.pool)
        options |= self.options | {"scale": self.scale, "out": x.out}
        q_nope, q_rope, paging = x.q[..., :_LATENT], x.q[..., _LATENT:], (self.table, self.lengths)
        if not self.work.top_k:
            return ops.mla_decode(q_nope, q_rope, latent, rope, *paging, **options)
        if self.d == _LATENT:
            return ops.sparse_mla(q_nope, None, latent, None, *paging, self.indices, **options)
        return ops.sparse_mla(q_nope, q_rope, latent, rope, *paging, self.indices, **options)


class Indexer(_Batch):
    """Judged by the picked logits, in order: rounding may swap two that nearly tie."""

    tolerance = 1e-4

    def __init__(self, name: str, work: Work, device: str) -> None:
        super().__init__(name, work, device)
        self.bytes_read = self.tokens * 132 + self.count * work.heads * 128

    def views(self, pool: Tensor) -> tuple[Tensor, Tensor]:
        keys, scales = pool.split([_PAGE * 128, _PAGE * 4], 1)
        return keys.view(_F8).view(-1, _PAGE, 1, 128), scales.view(torch.float32).view(-1, _PAGE, 1, 1)

    def inputs(self) -> Inputs:
        pool = torch.empty(self.blocks, _PAGE * 132, dtype=torch.uint8, device=self.device)
        keys, scales = self.views(pool)
        keys.copy_(self.random(*keys.shape))
        scales.uniform_(0.5, 1)
        q, weights = self.random(self.count, self.work.heads, 128).to(_F8), self.random(self.count, self.work.heads)
        out = self.lengths.new_empty(self.count, self.work.top_k)
        return Inputs(q=q, weights=weights.float(), pool=pool, out=out)

    def packed(self, x: Inputs, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, scales = self.views(x.pool)
        return keys.view(torch.uint8).flatten(0, 2)[slots].view(_F8), scales.flatten()[slots]

    def _logits(self, x: Inputs, token: int) -> Tensor:
        keys, scales = self.packed(x, self.seen_slots(token))
        return x.weights[token] @ (x.q[token].float() @ keys.float().T).relu() * scales

    def expected(self, x: Inputs) -> tuple[Tensor, ...]:
        return (torch.stack([self._logits(x, token).topk(self.work.top_k).values for token in self.sample]),)

    def observed(self, x: Inputs, result: Any) -> tuple[Tensor, ...]:
        """A peer's raw logits, which nothing masks, are selected from here."""
        rows = []
        for token in self.sample:
            logits, picks = self._logits(x, token), result[token]
            if picks.is_floating_point():
                picks = picks[: len(logits)].topk(self.work.top_k).indices
            rows.append(logits[picks].sort(descending=True).values)
        return (torch.stack(rows),)

    def ours(self, x: Inputs) -> Any:
        keys, scales = self.views(x.pool)
        options: dict[str, Any] = self.options | {"top_k": self.work.top_k, "scale_cache": scales, "out": x.out}
        return ops.lightning_indexer(x.q, x.weights, keys, self.table, self.lengths, **options)


def _untimed(prepare: Callable[[Inputs], Any]) -> Callable[[Inputs], Any]:
    """What a peer needs made of an input, which the first call on that input makes."""

    def made(x: Inputs) -> Any:
        if not hasattr(x, prepare.__name__):
            setattr(x, prepare.__name__, prepare(x))
        return getattr(x, prepare.__name__)

    return made


def flash_mla_dense(p: Latent) -> Call:
    import vllm

    torch.ops.load_library(Path(vllm.__path__[0]) / "_flashmla_extension_C.abi3.so")
    kernels = torch.ops._flashmla_extension_C
    plan = kernels.get_mla_decoding_metadata_dense_fp8(p.lengths, p.work.queries * p.work.heads, 1)
    causal = p.work.queries > 1

    @_untimed
    def rounded(x: Inputs) -> Tensor:
        return (x.q / p.k_scale).to(_F8).unflatten(0, (p.work.batch, -1))

    return lambda x: kernels.fwd_kvcache_mla_fp8(
        rounded(x), x.pool.view(_F8), _LATENT, p.lengths, p.table, p.scale, causal, *plan, p.k_scale, p.k_scale
    )[0]


def flash_mla_sparse_decode(p: Latent) -> Call:
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

    plan, slots = get_mla_metadata()[0], p.listed_slots.unflatten(0, (p.work.batch, -1))

    @_untimed
    def padded(x: Inputs) -> Tensor:
        return torch.nn.functional.pad(x.q, (0, 0, 0, -p.work.heads % 64)).unflatten(0, (p.work.batch, -1))

    return lambda x: flash_mla_with_kvcache(
        padded(x), x.pool, None, None, _LATENT, plan, softmax_scale=p.scale, is_fp8_kvcache=True, indices=slots
    )[0]


def flash_mla_sparse_prefill(p: Latent) -> Call:
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

    return lambda x: flash_mla_sparse_fwd(
        x.q, x.pool.view(torch.bfloat16).flatten(0, 1), p.listed_slots[:, None], p.scale, out=x.out
    )[0]


def flashinfer_sparse(p: Latent) -> Call:
    from flashinfer.mla import sparse_mla_decode_sm90

    lengths = p.lengths.clamp(max=p.work.top_k)
    workspace = torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")
    return lambda x: sparse_mla_decode_sm90(
        x.q[:, None], x.pool[:, :, 0], p.listed_slots[:, None], lengths, workspace, sm_scale=p.scale,
        backend="specialized",
    )  # fmt: skip


def flash_attention_3(p: Latent, splits: int) -> Call:
    """Each query is a sequence, and its list a table of pages of one token."""
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

    k, offsets, lengths = p.work.top_k, p.integers(range(p.count + 1)), p.integers([p.work.top_k] * p.count)
    plan = get_scheduler_metadata(
        p.count, 1, k, p.work.heads, 1, p.d - _LATENT, lengths, headdim_v=_LATENT, cu_seqlens_q=offsets, page_size=1,
        num_splits=splits,
    )  # fmt: skip

    def call(x: Inputs) -> Tensor:
        latent, rope, _ = p.views(x.pool.flatten(0, 1)[:, None])
        flash_attn_varlen_func(
            x.q[..., _LATENT:], rope, latent, 1, offsets, k, seqused_k=lengths, q_v=x.q[..., :_LATENT],
            block_table=p.listed_slots, softmax_scale=p.scale, out=x.out, scheduler_metadata=plan, num_splits=splits,
            fa_version=3,
        )  # fmt: skip
        return x.out

    return call


def deep_gemm_logits(p: Indexer) -> Call:
    import deep_gemm

    seen = p.seen.int()
    if p.work.queries == 1:
        plan = deep_gemm.get_paged_mqa_logits_metadata(seen[:, None], _PAGE, deep_gemm.get_num_sms())
        return lambda x: deep_gemm.fp8_fp4_paged_mqa_logits(
            (x.q[:, None], None), x.pool.view(-1, _PAGE, 1, 132), x.weights, seen[:, None], p.table, plan, p.work.length
        )
    starts = torch.zeros_like(seen)

    @_untimed
    def unpaged(x: Inputs) -> tuple[Tensor, Tensor]:
        return p.packed(x, p.slots)

    return lambda x: deep_gemm.fp8_fp4_mqa_logits((x.q, None), unpaged(x), x.weights, starts, seen, p.work.length)


def deep_gemm_and_topk(p: Indexer) -> Call:
    """The logits are what is judged: masking those that a prompt's query does not see is left out of the time."""
    score = deep_gemm_logits(p)

    def call(x: Inputs) -> Tensor:
        logits = score(x)
        logits.topk(p.work.top_k, sorted=False)
        return logits

    return call


def _peers(work: Work) -> dict[str, Callable[[Any], Call]]:
    """Those that read the same type of cache."""
    if work.token_bytes == 132:
        return {"DeepGEMM, then torch.topk": deep_gemm_and_topk, LOGITS_ALONE: deep_gemm_logits}
    if work.token_bytes == 576:
        return {"FlashMLA": flash_mla_dense}
    if work.token_bytes == 656:
        return {"FlashMLA": flash_mla_sparse_decode} | ({"FlashInfer": flashinfer_sparse} if work.heads == 8 else {})
    splits = (0, 1) if work.token_bytes == 1152 else ()
    fa3 = {f"FA3, num_splits={n}": functools.partial(flash_attention_3, splits=n) for n in splits}
    return {"FlashMLA": flash_mla_sparse_prefill, **fa3}


def build(name: str, work: Work) -> Problem:
    torch.manual_seed(0)
    return (Indexer if work.token_bytes == 132 else Latent)(name, work, "cuda")


def _time_row(name: str, work: Work) -> dict[str, Any]:
    """Our own failure ends the run. A peer that is missing, refuses the row or is wrong is noted."""
    p = build(name, work)
    copies = p.copies()
    p.check(p.ours)
    record: dict[str, Any] = {"row": name, **work._asdict(), "absent": {}}
    record["scratch_bytes"] = peak_bytes("cuda", lambda: p.ours(copies[0]))
    record["us"] = {"ours": round(timing.device_time(p.ours, copies), 2)}
    note = ""
    if work != work.for_peers():
        note = f" on pages of {_PAGE}" if work.counts else " on tokens of 656 bytes"
        p = build(name, work := work.for_peers())
        copies = p.copies()
    for peer, make_call in _peers(work).items():
        try:
            call = make_call(p)
            p.tolerance = _ROUNDED_TOLERANCE if work.token_bytes == 576 else 0.01
            p.check(call)
            for x in copies:
                call(x)
            record["us"][peer + note] = round(timing.device_time(call, copies), 2)
        except Exception as error:
            record["absent"][peer] = f"{type(error).__name__}: {error}".splitlines()[0][:150]
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="default: all")
    parser.add_argument("--output", type=Path, default=Path("build/sparse.jsonl"), help="the raw rows")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in ROWS]:
        parser.error(f"no rows {unknown}; there are {list(ROWS)}")
    print(setup := describe_machine("cuda"))
    print(f"{'row':5}{'ours, us':>12}{'scratch, MB':>13}{'best peer':>12}{'ratio':>8}")
    ratios = []
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with args.output.open("w") as raw, torch.inference_mode():
        for name in args.rows or ROWS:
            record = _time_row(name, ROWS[name])
            times = record["us"]
            line = f"{name:5}{times['ours']:12.1f}{record['scratch_bytes'] / 1e6:13.1f}"
            if peer := min(times.keys() - {"ours", LOGITS_ALONE}, key=times.__getitem__, default=None):
                ratio = times[peer] / times["ours"]
                line += f"{times[peer]:12.1f}{ratio:8.3f}  {peer}"
                if ROWS[name].counts:
                    ratios.append(ratio)
            if LOGITS_ALONE in times:
                line += f"  ({times['ours'] / times[LOGITS_ALONE]:.2f} times {LOGITS_ALONE})"
            absent = itertools.starmap("      not timed: {}: {}".format, record["absent"].items())
            print(line, *absent, sep="\n", flush=True)
            print(json.dumps(record | setup), file=raw, flush=True)
            torch.cuda.empty_cache()
    if ratios:
        print(f"geometric mean of the ratios: {statistics.geometric_mean(ratios):.3f}")
    print(f"raw rows: {args.output}")


if __name__ == "__main__":
    main()
