"""`vllm serve` on a real model, with this package as pip installs it, answers OpenAI's client on the loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import torch
import transformers
from huggingface_hub import hf_hub_download

from tests.atb.common import ROOT
from tests.engines import cpu_platform

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = "config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
QUESTIONS = "What is the capital of France?", "Explain a hash table. " * 12  # the second is prefilled in chunks
TOKENS = 12


@contextlib.contextmanager
def serving(model, installed, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        Path(sys.executable).with_name("vllm"), "serve", model, "--attention-backend", "CUSTOM", "--host", "127.0.0.1",
        "--port", str(port), "--dtype", "float32", "--enforce-eager", "--max-model-len", "256", "--max-num-seqs", "2",
        "--max-num-batched-tokens", "64", "--kv-cache-memory-bytes", str(1 << 26),
    ]  # fmt: skip
    path = os.pathsep.join(map(str, [installed, folder, ROOT]))  # the checkout's package is in ROOT/python
    environment = os.environ | cpu_platform.environment(folder) | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    log = folder / "log.txt"
    with log.open("w") as file:
        server = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", http_client=direct)
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def test_chats_get_transformers_tokens(installed, tmp_path):
    (folder,) = {os.path.dirname(hf_hub_download(MODEL, name)) for name in FILES}
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with serving(folder, installed, tmp_path) as client:
        options = {"model": folder, "temperature": 0, "max_tokens": TOKENS}
        answers = [client.chat.completions.create(messages=chat, **options).choices[0].message for chat in chats]

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for chat, answer in zip(chats, answers, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=TOKENS)[0, prompt["input_ids"].shape[1] :]
        assert answer.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert "Paris" in answers[0].content
