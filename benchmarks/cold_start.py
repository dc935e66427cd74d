"""What one model's first step waits for the compiler, with an empty cache: `python -m benchmarks.cold_start`."""

import json
import os
import tempfile
import time

import torch

import npu_paged_ops as ops


def main() -> None:
    """The model has Llama 3 8B's heads."""
    query, key, value = torch.randn(16, 48, 128, dtype=torch.bfloat16, device="cuda").split([32, 8, 8], 1)
    (key_cache, value_cache), slots = key.new_zeros(2, 4, 16, 8, 128), torch.arange(16, device="cuda")
    table, lengths, offsets = (torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([[0]], [16], [0, 16]))
    torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        start = time.perf_counter()
        ops.paged_cache_store(key, value, key_cache, value_cache, slots)
        ops.paged_prefill(query, key_cache, value_cache, table, lengths, offsets)
        ops.paged_decode(query[-1:], key_cache, value_cache, table, lengths)
        torch.cuda.synchronize()
        print(json.dumps({"seconds": round(time.perf_counter() - start, 1), "device": torch.cuda.get_device_name()}))


if __name__ == "__main__":
    main()
