"""The example engine on an NPU gives the tokens that transformers gives on the CPU."""

import json

import pytest

from examples import generate
from tests.models.test_engine import FAMILIES
from tests.models.test_generate import PROMPTS, flags, save
from tests.models.tiny import greedy, random_model

pytestmark = pytest.mark.ascend


@pytest.mark.parametrize("family", ["llama", "qwen2-sliding", "qwen3-tied-sliding"])
def test_generates_the_right_tokens(family, tmp_path, capsys):
    model_type, settings = FAMILIES[family]
    model = random_model(model_type, **settings)
    save(tmp_path, model)
    capsys.readouterr()
    generate.main([*flags(tmp_path, device="npu", tokens=12), "--step-tokens=24", "--json"])
    rows = json.loads(capsys.readouterr().out)
    assert len(rows) == len(PROMPTS)
    assert [row["output_ids"] for row in rows] == greedy(model, [row["prompt_ids"] for row in rows], 12)
