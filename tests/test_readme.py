"""The README's example runs, and computes what it says."""

import re
from pathlib import Path

import torch


def test_example():
    (code,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    q, k, v = (names[name].transpose(0, 1).double() for name in ("query", "key", "value"))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(names["out"], expected.transpose(0, 1).float())
    torch.testing.assert_close(names["last"], names["out"][-1:])
