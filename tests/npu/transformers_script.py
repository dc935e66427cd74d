"""transformers' flash attention for an NPU, against its eager one. `test_launcher.py` runs it through the stand-in."""

from unittest import mock

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.integrations import npu_flash_attention

torch.manual_seed(0)
sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
config = LlamaConfig(**sizes, vocab_size=99, num_key_value_heads=2, initializer_range=0.08)
model = LlamaForCausalLM(config).eval().requires_grad_(False).half().npu()
ids = torch.randint(99, (2, 21), device="npu")
spy = mock.patch.object(npu_flash_attention, "npu_fusion_attention", wraps=npu_flash_attention.npu_fusion_attention)

for padding, layout in ((0, "BSND"), (6, "TND")):
    mask, logits = torch.ones_like(ids), []
    mask[0, :padding] = 0
    for implementation in ("eager", "flash_attention_2"):
        model.set_attn_implementation(implementation)
        with spy as operator:
            prompt = model(ids[:, :-1], attention_mask=mask[:, :-1])
            step = model(ids[:, -1:], attention_mask=mask, past_key_values=prompt.past_key_values)
        logits.append(torch.cat([prompt.logits, step.logits], 1)[mask.bool()])
    assert [call.kwargs.get("input_layout") or call.args[4] for call in operator.mock_calls] == [layout] * 4
    torch.testing.assert_close(*logits, rtol=0, atol=2e-2)  # of logits up to 5, after two layers in float16
