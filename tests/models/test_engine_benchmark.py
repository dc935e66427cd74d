"""benchmarks/engine.py, as docs/engine.md runs it on a CPU. The script itself checks each contender's tokens."""

import json

import pytest

from tests.atb.common import ROOT, assert_succeeded, python

pytest.importorskip("transformers")


def test_every_contender_gets_a_row(tmp_path):
    flags = "--tiny --device cpu --output engine.jsonl --batches 2 --prompt-tokens 20 --new-tokens 6 --runs 1"
    assert_succeeded(python(ROOT / "benchmarks/engine.py", *flags.split(), cwd=tmp_path))
    rows = map(json.loads, (tmp_path / "engine.jsonl").read_text().splitlines())
    assert [row["contender"] for row in rows] == ["transformers", "engine", "engine, fp8 cache"]
