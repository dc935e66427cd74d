"""Rewrites a kernel's PTX, so that L2 first evicts what is read only once. Triton 3.6 has no way to ask for that.

A cache that is read once then leaves queries, tables and partial results in L2, which gains up to 6%.
"""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from triton.compiler import make_backend
from triton.runtime.cache import get_cache_manager

WANTED = os.environ.get("NPU_PAGED_OPS_L2_HINTS") != "0"


def add(compiled: Any, flag: int, target: Any, options: dict[str, Any]) -> None:
    """To every asynchronous copy. They apply if the parameter numbered `flag` is set."""
    if "ptx" not in compiled.asm:  # TRITON_STORE_BINARY_ONLY
        return
    policy = (
        ".reg .b32 flag, to; .reg .pred once; .reg .b64 first, policy; "
        f"ld.param.b32 flag, [{compiled.name}_param_{flag}]; setp.ne.b32 once, flag, 0; "
        "createpolicy.fractional.L2::evict_first.b64 first, 1.0; "
        "createpolicy.fractional.L2::evict_normal.b64 policy, 1.0; selp.b64 policy, first, policy, once;"
    )
    ptx = re.sub(
        r"(@!?%p\d+ )?(cp\.async\.bulk\.tensor\S+) ([^;]+);",
        rf"{{ {policy} \1\2.L2::cache_hint \3, policy; }}",
        compiled.asm["ptx"],
    )
    # Given a hint and an address with a part that the whole warp shares, the ptxas of Triton 3.6 emits an illegal
    # instruction. The maximum hides that part, and changes no address: Hopper reserves the first KiB of shared memory.
    ptx = re.sub(
        r"(@!?%p\d+ )?(cp\.async\.cg\.shared\.global) \[ (%r\d+) \+ 0 \]([^;]+);",
        rf"{{ {policy} max.u32 to, \3, 16; \1\2.L2::cache_hint [to]\4, policy; }}",
        ptx,
    )
    store = get_cache_manager(hashlib.sha256((compiled.hash + ptx).encode()).hexdigest())
    path = store.get_file("hinted.cubin")
    if path is None:
        backend = make_backend(target)
        path = store.put(backend.make_cubin(ptx, {}, backend.parse_options(options), target.arch), "hinted.cubin")
    compiled.asm["ptx"] = ptx
    compiled.asm["cubin"] = compiled.kernel = Path(path).read_bytes()
