"""The CUDA driver calls that a launch needs, with every argument built ahead of time."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # a CUlaunchAttributeID
_NO_INTERLEAVE, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 0, 2, 0  # of a CUtensorMap
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}  # by the bytes in a box's row
_UNSIGNED = {1: 0, 2: 1}  # its data types, by their bytes


class _Attribute(ctypes.Structure):  # CUlaunchAttribute
    _fields_ = (("id", ctypes.c_int), ("value", ctypes.c_int64 * 8))


class _Config(ctypes.Structure):  # CUlaunchConfig
    _fields_ = (
        ("programs", ctypes.c_uint),
        ("other_grid_axes", ctypes.c_uint * 2),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_DEPENDENT = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: Any, *args: Any) -> None:
    if status := function(*args):
        _raise(function, status)


def _raise(function: Any, status: int) -> None:
    message = ctypes.c_char_p()
    _library().cuGetErrorString(status, ctypes.byref(message))
    raise RuntimeError(f"CUDA error {status} in {function.__name__}: {(message.value or b'').decode()}")


class _Thread(threading.local):
    has_context = False


thread = _Thread()


def bind_context(device: int) -> None:
    """A thread that has made no CUDA call yet has no context."""
    cuda, context = _library(), ctypes.c_void_p()
    _call(cuda.cuCtxGetCurrent, ctypes.byref(context))
    if not context:
        _call(cuda.cuDevicePrimaryCtxRetain, ctypes.byref(context), device)
        _call(cuda.cuCtxSetCurrent, context)
    thread.has_context = True


class Launch:
    """A kernel, and the addresses that its parameters are read from at each launch."""

    def __init__(self, binary: tuple[int, int, int], dependent: bool, parameters: Sequence[int]) -> None:
        function, threads, shared_bytes = binary
        self.parameters = (ctypes.c_void_p * len(parameters))(*parameters)
        self._config = _Config(0, (1, 1), (threads, 1, 1), shared_bytes, None, _DEPENDENT, int(dependent))
        self._args = (ctypes.byref(self._config), ctypes.c_void_p(function), self.parameters, None)
        self._launch = _library().cuLaunchKernelEx

    def start(self, programs: int, stream: int) -> None:
        self._config.programs, self._config.stream = programs, stream
        if status := self._launch(*self._args):
            _raise(self._launch, status)


class Boxes(NamedTuple):
    """How the copy engine (TMA) cuts a tensor. Axes are in PyTorch's order."""

    shape: tuple[int, ...]  # of all but the first axis
    strides: tuple[int, ...]  # in bytes, of all but the last axis
    box: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, x: Tensor, box: tuple[int, ...]) -> "Boxes":
        """An axis of one element may have any stride, which TMA would refuse."""
        strides = [x.itemsize * x.stride(i) if i == 0 or x.shape[i] > 1 else 16 for i in range(x.dim() - 1)]
        return cls(tuple(x.shape[1:]), tuple(strides), box, x.itemsize)


@functools.lru_cache(maxsize=4096)
def tensor_map(address: int, blocks: int, boxes: Boxes) -> tuple[int, Any]:
    """A CUtensorMap's address, and the memory that holds it. Reads outside the tensor give zeros."""
    memory = ctypes.create_string_buffer(192)
    aligned = -(-ctypes.addressof(memory) // 64) * 64
    rank = len(boxes.box)
    _call(
        _library().cuTensorMapEncodeTiled, ctypes.c_void_p(aligned), _UNSIGNED[boxes.itemsize], rank,
        ctypes.c_void_p(address), (ctypes.c_uint64 * rank)(*boxes.shape[::-1], blocks),
        (ctypes.c_uint64 * rank)(*boxes.strides[::-1]), (ctypes.c_uint32 * rank)(*boxes.box[::-1]),
        (ctypes.c_uint32 * rank)(*[1] * rank), _NO_INTERLEAVE, _SWIZZLES[boxes.box[-1] * boxes.itemsize],
        _L2_PROMOTION_128B, _FILL_WITH_ZEROS,
    )  # fmt: skip
    return aligned, memory
