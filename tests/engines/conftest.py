"""These tests need an engine. `make test-engines` installs one into an environment of its own."""

import importlib.util

if importlib.util.find_spec("vllm_ascend") is None:
    collect_ignore_glob = ["test_vllm_ascend.py"]
