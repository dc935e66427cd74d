"""Our `atb` names on the same problems, with lengths on the device, to show what the adapters cost."""

from typing import Any

from benchmarks.problems import Call, Inputs


def build(p: Any) -> Call:
    from npu_paged_ops import atb

    row = p.row

    def decode(x: Inputs) -> Any:
        atb._npu_paged_attention(x.q, x.k_cache, x.v_cache, row.kv_heads, row.heads, p.scale, p.table, p.lengths, x.out)
        return x.out

    def rope(x: Inputs) -> Any:
        atb._npu_rotary_embedding(p.positions, x.q.flatten(1), x.k.flatten(1), row.d, p.cos_sin, True)
        return x.q, x.k

    starts, slots = p.lengths * 0, p.slots.int()
    calls: dict[str, Call] = {
        "decode": decode,
        "rope": rope,
        "store": lambda x: atb._npu_reshape_and_cache(x.k, x.v, x.k_cache, x.v_cache, slots),
        "load": lambda x: atb.npu_paged_cache_load(
            x.k_cache, x.v_cache, p.table, p.lengths, seq_starts=starts, key=x.k, value=x.v
        ),
    }
    return calls[row.kind]
