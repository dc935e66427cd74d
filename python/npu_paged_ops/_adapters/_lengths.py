"""The vendor's lengths, per sequence and mostly on the host, as the device tensors that our operators read.

Arithmetic on them is NumPy's, so that it launches nothing.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from npu_paged_ops._adapters import _layouts
from npu_paged_ops.ops import _checks

Lengths = Tensor | Sequence[int] | np.ndarray

_MAX_LENGTH = (1 << 31) - 1


def refuse_capture(name: str, device: torch.device) -> None:
    if device.type != "cpu" and torch.get_device_module(device).is_current_stream_capturing():
        raise NotImplementedError(f"graph capture is not supported for this call, which reads {name} on the host")


def on_device(name: str, x: Tensor, device: torch.device) -> Tensor:
    if not x.is_cpu or device.type == "cpu":
        return x
    if torch.compiler.is_compiling():
        return x.to(device)
    refuse_capture(name, device)
    # The clone is pageable, so it is read before the call returns and the caller may reuse a pinned `x` at once.
    return x.clone().to(device, non_blocking=True)


def on_host(name: str, lengths: Lengths, device: torch.device) -> np.ndarray:
    refuse_capture(name, device)
    if isinstance(lengths, Tensor):
        _checks.index(name, lengths, "B")
        lengths = lengths.tolist()
    values = np.array(lengths, dtype=np.int64)
    if len(values) and not 0 <= values.min() <= values.max() <= _MAX_LENGTH:
        wrong = np.flatnonzero((values < 0) | (values > _MAX_LENGTH))[0]
        raise ValueError(f"{name}[{wrong}] must be in 0..{_MAX_LENGTH}, got {values[wrong]}")
    return values


def offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()])


def places(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each packed row, its sequence and its index in that sequence."""
    sequences = np.repeat(np.arange(len(lengths)), lengths)
    return sequences, np.arange(len(sequences)) - offsets(lengths)[sequences]


@functools.lru_cache(maxsize=16)
def _uploaded(data: bytes, dtype: type, shape: tuple[int, ...], device: torch.device, stream: int) -> Tensor:
    """A model's layers repeat their lengths, so only the first pays for a copy. Only its stream waits for that."""
    values: np.ndarray = np.frombuffer(data, dtype).reshape(shape)
    return torch.from_numpy(values.copy()).to(device, non_blocking=True)


class Batch:
    """The query and key counts of each sequence, on the host. Without `query_lens`, each has one query."""

    def __init__(self, query_lens: Lengths | None, key_lens: Lengths, device: torch.device) -> None:
        self.device = device
        self.key_lens = on_host("context_lens", key_lens, device)
        self.query_lens = np.ones_like(self.key_lens) if query_lens is None else on_host("seq_len", query_lens, device)
        _checks.same_size("batch size", "seq_len", len(self.query_lens), "context_lens", len(self.key_lens))
        self.size = len(self.key_lens)
        self.tokens = int(self.query_lens.sum())
        self.longest = int(self.key_lens.max(initial=0))

    def upload(self, values: np.ndarray, dtype: type = np.int32) -> Tensor:
        """The result may be shared with other calls, so nothing may write to it."""
        values = values.astype(dtype)
        if self.device.type == "cpu":
            return torch.from_numpy(values)
        stream = torch.accelerator.current_stream(self.device)
        return _uploaded(values.tobytes(), dtype, values.shape, self.device, stream.stream_id)

    def context_lens(self) -> Tensor:
        return self.upload(self.key_lens)

    def lengths(self) -> tuple[Tensor, Tensor]:
        """A prefill's `context_lens` and `cu_seqlens_q`."""
        return self._upload_both(self.key_lens, offsets(self.query_lens))

    def offsets(self) -> tuple[Tensor, Tensor]:
        """An unpaged call's `cu_seqlens_q` and `cu_seqlens_k`."""
        return self._upload_both(offsets(self.query_lens), offsets(self.key_lens))

    def _upload_both(self, first: np.ndarray, second: np.ndarray) -> tuple[Tensor, Tensor]:
        """In one copy. Both start on a multiple of 16 bytes."""
        gap = np.zeros(-len(first) % 4, np.int64)
        both = self.upload(np.concatenate([first, gap, second]))
        return both[: len(first)], both[len(first) + len(gap) :]

    def positions(self) -> np.ndarray:
        """Of each packed query, when a sequence's queries are its last tokens."""
        sequences, indices = places(self.query_lens)
        return (self.key_lens - self.query_lens)[sequences] + indices

    def rows_with_keys(self) -> Tensor | None:
        """The vendor writes no other rows. None stands for all of them."""
        if self.key_lens.all():
            return None
        return self.upload(np.repeat(self.key_lens > 0, self.query_lens), np.bool_)

    def table(self, block_table: Tensor, page: int) -> Tensor:
        """Lengths on the host cost nothing to check, so they are checked for every device."""
        _checks.index("block_table", block_table, "B, pages")
        block_table = _layouts.first_rows("block_table", block_table, self.size, "context_lens")
        pages = block_table.shape[1]
        if self.longest > pages * page:
            raise ValueError(
                f"context_lens must be at most {pages * page} (a row of block_table holds {pages} pages of {page}), "
                f"got {self.longest}"
            )
        return block_table

    def rows_of(self, block_table: Tensor, sequences: np.ndarray) -> Tensor:
        """A table in which a sequence may come several times, or not at all."""
        table = block_table.long() if block_table.dtype == torch.uint32 else block_table
        return table.index_select(0, self.upload(sequences))
