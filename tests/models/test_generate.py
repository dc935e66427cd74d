"""examples/generate.py from its command line."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import npu_paged_ops
from examples import generate
from tests.models.tiny import greedy, random_model, transformers

PROMPTS = ["A paged cache keeps keys and values in blocks.", "A paged cache keeps keys and values apart.", "héllo 世界"]
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"


def save(folder, model, chat_template=None):
    """With a tokenizer that has a token for each byte, and puts <s> before plain text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>", "yes", "no"]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return tokenizer


def flags(model, prompts=PROMPTS, device="cpu", tokens=20):
    common = [f"--model={model}", f"--device={device}", "--dtype=float32", f"--max-new-tokens={tokens}"]
    return common + [f"--prompt={prompt}" for prompt in prompts]


def run(capsys, *argv):
    capsys.readouterr()
    generate.main(list(argv))
    return capsys.readouterr()


def rows_of(tokenizer, prompt_ids, output_ids):
    return [
        {"prompt_ids": prompt, "output_ids": output, "text": tokenizer.decode(output, skip_special_tokens=True)}
        for prompt, output in zip(prompt_ids, output_ids, strict=True)
    ]


def test_pretrained_model_from_another_directory(tmp_path):
    name, questions = "HuggingFaceTB/SmolLM2-135M-Instruct", ["What is the capital of France?", "Why is the sky blue?"]
    paths = [str(Path(npu_paged_ops.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    process = subprocess.run(
        [sys.executable, generate.__file__, *flags(name, questions, tokens=16)[1:], "--step-tokens=24", "--json"],
        cwd=tmp_path, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, capture_output=True, text=True,
    )  # fmt: skip
    assert process.returncode == 0, process.stderr

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompt_ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    expected = greedy(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompt_ids, 16)
    assert json.loads(process.stdout) == rows_of(tokenizer, prompt_ids, expected)
    assert expected[0][-1] == tokenizer.eos_token_id and len(expected[1]) == 16  # both ways to end


def test_stop_tokens_and_repetition_penalty_come_from_the_generation_config(device, tmp_path, capsys):
    model = random_model("llama")
    tokenizer = save(tmp_path, model)
    prompt_ids = tokenizer(PROMPTS)["input_ids"]
    unpenalised = greedy(model, prompt_ids, 20)
    model.generation_config.repetition_penalty = 1.5
    endless = greedy(model, prompt_ids, 20)
    model.generation_config.eos_token_id = [endless[0][15], endless[2][9]]
    model.save_pretrained(tmp_path)
    expected = greedy(model, prompt_ids, 20)
    assert len(expected[0]) <= 16 and len(expected[2]) <= 10
    assert any(ids != plain[: len(ids)] for ids, plain in zip(expected, unpenalised, strict=True))

    printed = run(capsys, *flags(tmp_path, device=device), "--step-tokens=24", "--json").out
    assert json.loads(printed) == rows_of(tokenizer, prompt_ids, expected)


def test_a_chat_template_supplies_all_the_special_tokens(tmp_path, capsys):
    tokenizer = save(tmp_path, random_model("llama"), TEMPLATE)
    (row,) = json.loads(run(capsys, *flags(tmp_path, ["hi"]), "--json").out)
    assert tokenizer.convert_ids_to_tokens(row["prompt_ids"]) == ["<s>", "h", "i", "</s>", "<s>"]


def test_streaming_prints_the_same_text_and_then_the_speed(tmp_path, capsys):
    save(tmp_path, random_model("llama"))
    rows = json.loads(run(capsys, *flags(tmp_path, tokens=60), "--json").out)
    answers = "".join(f">>> {prompt}\n{row['text']}\n\n" for prompt, row in zip(PROMPTS, rows, strict=True))
    assert re.search(r"[\x80-\ufffc]", "".join(row["text"] for row in rows))  # a character made of several tokens
    printed = run(capsys, *flags(tmp_path, tokens=60)).out
    assert printed.startswith(answers)
    assert re.fullmatch(r"180 tokens in \S+ s on cpu: \S+ tokens/s \(32 of .*\)\n", printed[len(answers) :])


@pytest.mark.parametrize(("flag", "dtype"), [("auto", torch.float16), ("fp8", torch.float8_e4m3fn)])
def test_kv_dtype_picks_the_cache(tmp_path, flag, dtype):
    save(tmp_path, random_model("llama"))
    args = generate.argument_parser().parse_args([*flags(tmp_path), "--dtype=float16", f"--kv-dtype={flag}"])
    engine, _, sequences = generate.start(args, args.prompt)
    engine.drain()
    assert engine.cache.dtype == dtype
    assert [len(sequence.output_ids) for sequence in sequences] == [20, 20, 20]


def test_generation_settings_that_the_engine_lacks_are_reported(tmp_path, capsys):
    model = random_model("llama")
    model.generation_config.no_repeat_ngram_size = 2
    save(tmp_path, model)
    printed = run(capsys, *flags(tmp_path), "--json")
    assert "no_repeat_ngram_size" in printed.err and len(json.loads(printed.out)) == 3


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 64, "long_factor": [2.0] * 64}


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gpt2", {}, "unsupported model type 'gpt2': this engine runs llama, qwen2, qwen3"),
        ("llama", {"hidden_act": "gelu"}, "unsupported activation 'gelu'"),
        ("llama", {"rope_parameters": LONGROPE}, "unsupported RoPE type 'longrope'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "unsupported quantized weights"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_read(tmp_path, model_type, settings, message):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=message):
        generate.main(flags(tmp_path))


def test_a_folder_without_a_model_and_an_overlong_request_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="no such folder"):
        generate.main(flags(tmp_path / "missing"))
    with pytest.raises(SystemExit, match="error: cannot run"):
        generate.main(flags(tmp_path))
    save(tmp_path, random_model("llama"))
    with pytest.raises(SystemExit, match="may take 303 tokens; the model has 256"):
        generate.main(flags(tmp_path, ["hi"], tokens=300))


@pytest.mark.parametrize(
    "flag",
    ["--device=tpu", "--device=cuda:99", "--device=npu:99", "--device=cuda:x", "--dtype=int8", "--kv-dtype=int4",
     "--max-new-tokens=0", "--max-new-tokens=-3", "--max-batch=many", "--step-tokens=0"],
)  # fmt: skip
def test_a_bad_flag_is_named(tmp_path, capsys, flag):
    with pytest.raises(SystemExit) as stop:
        generate.main([f"--model={tmp_path}", flag])
    assert stop.value.code == 2
    assert f"argument {flag.partition('=')[0]}:" in capsys.readouterr().err
