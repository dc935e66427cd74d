"""What the `backend` fixture gives: the public operators, taking and returning CPU tensors wherever they run."""

import contextlib
import dataclasses
import functools

import pytest
import torch
from torch.utils._pytree import tree_map_only

import npu_paged_ops

F32, F16, BF16, F8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn

only = pytest.mark.only  # only("cuda", ...) on a test or a parameter: it exists for these backends alone
never = pytest.mark.never  # the converse


class Mirror:
    """Copies of CPU tensors on a device, with the same strides, offsets and aliasing.

    Whole storages travel, by plain copies, so guard bands go along and no kernel of PyTorch's is needed.
    """

    def __init__(self, device):
        self.device = device
        self._storages = {}  # address -> (host bytes, device bytes)
        self._pairs = []  # (host tensor, device tensor)

    def __call__(self, tree):
        return tree if self.device == "cpu" else tree_map_only(torch.Tensor, self._move, tree)

    def _move(self, x):
        if not x.is_cpu:
            return x
        for host, moved in self._pairs:
            if host is x:
                return moved
        storage = x.untyped_storage()
        if storage.nbytes() == 0:
            moved = torch.empty(x.shape, dtype=x.dtype, device=self.device)
        else:
            if storage.data_ptr() not in self._storages:
                raw = torch.empty(0, dtype=torch.uint8).set_(storage)
                self._storages[storage.data_ptr()] = raw, raw.to(self.device)
            raw = self._storages[storage.data_ptr()][1]
            moved = raw.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
        self._pairs.append((x, moved.requires_grad_(x.requires_grad)))
        return moved

    def push(self):
        for host, moved in self._storages.values():
            moved.copy_(host)

    def pull(self):
        for host, moved in self._storages.values():
            host.copy_(moved)

    def on_host(self, tree):
        """A tensor that was moved comes back as its original."""

        def fetch(x):
            originals = [host for host, moved in self._pairs if moved is x]
            return originals[0] if originals else x.cpu()

        return tree_map_only(torch.Tensor, fetch, tree)


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    device: str
    gate: str  # its name for SupportedDevices
    lacks: tuple[torch.dtype | str, ...] = ()  # dtypes, and names of operators

    @property
    def slow(self):
        """It is interpreted in Python, so cases must be small."""
        return self.name == "interpreter"

    def active(self):
        return npu_paged_ops.use_backend("triton") if self.name == "interpreter" else contextlib.nullcontext()

    def call(self, function, *args, **kwargs):
        """Runs `function` on this backend. Whatever it writes, even before raising, shows in the CPU tensors."""
        mirror = Mirror(self.device)
        args, kwargs = mirror((args, kwargs))
        try:
            with self.active():
                return mirror.on_host(function(*args, **kwargs))
        finally:
            mirror.pull()

    def __getattr__(self, name):
        if name not in npu_paged_ops.__all__:
            raise AttributeError(name)
        return functools.partial(self.call, getattr(npu_paged_ops, name))


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("reference", "cpu", "CPU"),
        Backend("interpreter", "cpu", "CPU", lacks=(BF16, F8)),  # it rounds to these dtypes wrongly
        Backend("cuda", "cuda", "CUDA"),
        Backend("ascend", "npu", "Ascend910B", lacks=(F8, "lightning_indexer")),
    )
}
