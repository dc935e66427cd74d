"""A program for vllm-ascend that knows nothing of this package. It answers the job in one JSON file with another."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    sampling = SamplingParams(temperature=0, max_tokens=job["tokens"], detokenize=False)
    outputs = LLM(**job["engine"]).generate([{"prompt_token_ids": prompt} for prompt in job["prompts"]], sampling)
    Path(sys.argv[2]).write_text(json.dumps([list(output.outputs[0].token_ids) for output in outputs]))
