"""A cube core's load takes source strides of at most 65535 elements."""

import pytest
import torch

from tests.backend import BF16, F32
from tests.cases import attention_case, check_attention

pytestmark = pytest.mark.ascend


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_strides_too_long_for_one_cube_load(npu, dtype):
    case = attention_case([40, 9], [3, 2], heads=4, kv_heads=2, page=4, dtype=dtype)
    for name in ("query", "key_cache", "value_cache"):
        x = case[name]
        pool = torch.empty(x.shape[1], max(70000, x[:, 0].numel()), dtype=dtype)[:, : x[:, 0].numel()]
        case[name] = pool.unflatten(1, x[:, 0].shape).transpose(0, 1).copy_(x)
    check_attention(npu, case)
