"""Small, randomly initialised transformers models, and their own greedy tokens."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY = 260
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 256,
    "bos_token_id": None, "eos_token_id": None, "pad_token_id": None,
}  # fmt: skip


def random_model(model_type, **settings):
    """In float32 on the CPU, with eager attention. The weights are large enough for attention to pick its keys."""
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.eval().requires_grad_(False).named_parameters()):
        if weight.dim() == 1:  # norms, biases and sinks start as constants, which would hide a mix-up
            weight.normal_(1.0 if "norm" in name else 0.0, 0.3, generator=generator)
        else:
            weight.normal_(0.0, 1.3 * weight.shape[-1] ** -0.5, generator=generator)
    return model


def random_prompts(*lengths):
    return [torch.randint(VOCABULARY, (length,)).tolist() for length in lengths]


def greedy(model, prompts, max_new_tokens):
    """What `generate` adds to each prompt, run alone."""
    outputs = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_new_tokens)
        outputs.append(whole[0, len(prompt) :].tolist())
    return outputs
