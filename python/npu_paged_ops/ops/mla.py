"""Multi-head latent attention with absorbed weights, as DeepSeek's models decode."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops import _arguments, _checks, _limits, _numbers
from npu_paged_ops.ops._arguments import Real, Scale
from npu_paged_ops.ops._checks import surely
from npu_paged_ops.ops._operator import Operator
from npu_paged_ops.ops._signatures import Axes
from npu_paged_ops.ops.attention import AttentionProblem, check_values


def mla_decode(
    q_nope: Tensor,  # [T, H, R]
    q_rope: Tensor,  # [T, H, E]
    latent_cache: Tensor,  # [N, P, 1, R]
    rope_cache: Tensor,  # [N, P, 1, E]
    block_table: Tensor,  # [B, pages]
    context_lens: Tensor,  # [B]
    *,
    scale: Real,
    cu_seqlens_q: Tensor | None = None,  # [B + 1]
    out: Tensor | None = None,  # [T, H, R]
    return_lse: bool = False,
    batch_invariant: bool = False,
    k_scale: Scale = None,
    scale_cache: Tensor | None = None,  # [N, P, 1, G]
) -> Any:
    """Attention whose score is `scale * (q_nope.latent + q_rope.rope)` and whose value is the latent.

    Each sequence has one query, or with `cu_seqlens_q` any number, which are its last tokens and causal. Returns
    `out`, or `(out, lse)`. Empty rows, the LSE and `batch_invariant` are as in `paged_prefill`.

    Either cache may be float8_e4m3fn. `k_scale`, a float or a tensor of one value, multiplies whichever is. Or
    `scale_cache` has a scale for each of G equal groups of a float8 latent's channels, as `paged_cache_store` writes.
    """
    tensors = q_nope, q_rope, latent_cache, rope_cache, block_table, context_lens
    optional = {"cu_seqlens_q": cu_seqlens_q, "scale_cache": scale_cache, "out": out}
    _arguments.tensors(
        {} if _arguments.all_fit(*tensors) else dict(zip(MlaCall._fields, tensors, strict=False)), optional
    )
    k_tensor, k_number = _arguments.scale("k_scale", k_scale, q_nope)
    out = _limits.new_output("q_nope", q_nope, q_nope.shape) if out is None else out
    return_lse = _arguments.flag("return_lse", return_lse)
    lse = _limits.new_output("q_nope", q_nope, q_nope.shape[:2], torch.float32) if return_lse else None
    (_TRACED if torch.compiler.is_compiling() else _EAGER)(
        q_nope, q_rope, latent_cache, rope_cache, block_table, context_lens, cu_seqlens_q, k_tensor, scale_cache, out,
        lse, k_number, _arguments.real("scale", scale), _arguments.flag("batch_invariant", batch_invariant),
    )  # fmt: skip
    return out if lse is None else (out, lse)


class MlaCall(NamedTuple):
    q_nope: Tensor
    q_rope: Tensor
    latent_cache: Tensor
    rope_cache: Tensor
    block_table: Tensor
    context_lens: Tensor
    cu_seqlens_q: Tensor | None  # None: one query a sequence
    k_scale: Tensor | None
    scale_cache: Tensor | None
    out: Tensor
    lse: Tensor | None
    k_scale_number: float | None
    scale: float
    batch_invariant: bool

    @property
    def problem(self) -> AttentionProblem:
        """Without the scales, which belong to reading the caches."""
        fields = self._asdict()
        del fields["k_scale"], fields["k_scale_number"], fields["scale_cache"]
        query, latent = fields.pop("q_nope"), fields.pop("latent_cache")
        return AttentionProblem(query=query, key_cache=latent, value_cache=latent, **fields)


def check_latent_attention(call: Any) -> None:
    """Of an `MlaCall`, or of a `SparseMlaCall`, which may have no rope part."""
    q_nope = call.q_nope
    _checks.dtype("q_nope", q_nope, _checks.DATA_DTYPES)
    _checks.not_bytes(latent_cache=call.latent_cache, rope_cache=call.rope_cache)
    _checks.same_dtype("latent_cache", call.latent_cache, "q_nope", q_nope, also=_checks.FLOAT8)
    _checks.data("q_nope", q_nope, "T, H, R")
    latent = _checks.shared_cache("latent_cache", call.latent_cache)
    _checks.same_size("head size", "q_nope", q_nope.shape[2], "latent_cache", latent)
    rope = 0 if call.rope_cache is None else _check_rope_part(call)
    if surely(latent + rope > _checks.MAX_HEAD_SIZE):
        raise ValueError(
            f"latent_cache and rope_cache must have at most {_checks.MAX_HEAD_SIZE} channels together, "
            f"got {latent} + {rope}"
        )
    _checks.sequences("q_nope", q_nope, call.block_table, call.context_lens, call.cu_seqlens_q)
    _checks.finite("scale", call.scale)
    _check_scales(call)
    _checks.attention_outputs(call.out, call.lse, "q_nope", q_nope, "latent_cache", latent)


def _check_rope_part(call: Any) -> int:
    """Returns E."""
    _checks.same_dtype("q_rope", call.q_rope, "q_nope", call.q_nope)
    _checks.same_dtype("rope_cache", call.rope_cache, "q_nope", call.q_nope, also=_checks.FLOAT8)
    _checks.data("q_rope", call.q_rope, "T, H, E")
    rope = _checks.cache("rope_cache", call.rope_cache, "NHD")[3]
    _checks.shape("rope_cache", call.rope_cache, (*call.latent_cache.shape[:3], rope), "latent_cache")
    _checks.shape("q_rope", call.q_rope, (*call.q_nope.shape[:2], rope), "q_nope and rope_cache")
    return rope


def _check_scales(call: Any) -> None:
    if call.k_scale is not None or call.k_scale_number is not None:
        if call.scale_cache is not None:
            raise ValueError("scale_cache must not be given together with k_scale")
        if not any(x is not None and x.dtype == _checks.FLOAT8 for x in (call.latent_cache, call.rope_cache)):
            raise ValueError(f"k_scale must be None unless a cache is float8, got {call.latent_cache.dtype} caches")
        _checks.scale("k_scale", call.k_scale, call.k_scale_number, 1)
    elif call.scale_cache is not None:
        _checks.scale_cache(call.scale_cache, "latent_cache", call.latent_cache)


def _axes(call: MlaCall) -> Axes:
    tokens, sequences = ["q_nope", "q_rope", "out", "lse"], ["block_table", "context_lens", "cu_seqlens_q"]
    rows = [tokens + sequences] if call.cu_seqlens_q is None else [tokens, sequences]
    return Axes([*rows, ["latent_cache", "rope_cache", "scale_cache"]], ["block_table"])


_OPERATOR = Operator(
    "mla_decode(Tensor q_nope, Tensor q_rope, Tensor latent_cache, Tensor rope_cache, Tensor block_table, "
    "Tensor context_lens, Tensor? cu_seqlens_q, Tensor? k_scale, Tensor? scale_cache, Tensor(a!) out, "
    "Tensor(b!)? lse, float? k_scale_number, float scale, bool batch_invariant) -> ()",
    MlaCall,
    check_latent_attention,
    lambda call: check_values(call.problem),
    _axes,
).overload
_TRACED, _EAGER = _numbers.traced(_OPERATOR), _OPERATOR.op
