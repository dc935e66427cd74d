"""What the adapters' tests share. Shapes vary little, because a GPU compiles a kernel for each."""

import functools
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import npu_paged_ops
from tests import oracle
from tests.backend import BF16, never, only
from tests.cases import attention_case, ints

ROOT = Path(__file__).parents[2]
SCALE = 0.2
HEADS = {"num_heads": 4, "num_kv_heads": 2, "scale_value": SCALE}

# On an NPU these names run the vendor's kernels. The interpreter would only repeat the tests of our own kernels.
cpu_and_cuda = never("interpreter", "ascend")
lengths_anywhere = pytest.mark.parametrize("where", ["host", pytest.param("device", marks=only("cuda"))])


def call(backend, function, arguments, host=()):
    """The arguments named in `host` stay on the host."""
    kept = {name: arguments[name] for name in host}
    return backend.call(functools.partial(function, **kept), **{k: x for k, x in arguments.items() if k not in kept})


def paged_call(context_lens, query_lens=None, **settings):
    """Our function's arguments, and the vendor's for the same attention, with an `out` full of 7s."""
    case = attention_case(context_lens, query_lens, scale=SCALE, **settings)
    vendor = {name: case[name] for name in ("query", "key_cache", "value_cache", "block_table", "context_lens")}
    query = case["query"]
    vendor["out"] = query.new_full((*query.shape[:2], case["value_cache"].shape[3]), 7)
    if query_lens is not None:
        vendor["seq_len"] = ints(query_lens)
    return case, vendor | HEADS


def assert_rows(out, expected, unwritten=()):
    """The rows `unwritten` still hold 7s, and the others are right."""
    written = [row for row in range(len(out)) if row not in unwritten]
    oracle.assert_attention(out[written], oracle.Attention(*(x[written] for x in expected)))
    assert (out[list(unwritten)] == 7).all()


def hiding(hidden, dtype):
    """A mask in the convention of the vendor's flash operators, where 1 hides in bfloat16."""
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, 1 if dtype == BF16 else -math.inf)


def triangle(size):
    return torch.ones(size, size, dtype=torch.bool).triu(1)


def python(*arguments, path=(), cwd=None, timeout=280, **environment):
    """Another process, which finds this package and whatever is in `path`."""
    folders = [*path, Path(npu_paged_ops.__file__).parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **environment}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout, check=False
    )


def assert_succeeded(process):
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-6000:]


def copy_checkout(folder):
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*.so", "build", "dist")
    return shutil.copytree(ROOT, folder, ignore=litter)


def pip_install(source, folder):
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    assert_succeeded(python("-m", "pip", "install", *offline, "--target", folder, source, ASCEND_HOME_PATH=""))
