"""Lets a compiled graph serve a call only if its inputs lie to each other as the graph needs."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.utils import counters

from npu_paged_ops.ops._overlap import Layout, share_memory

_View = tuple[int, Any, Any, tuple[int, ...]]  # item size, storage offset, shape and strides

_MOVING: set[Any] = set()  # Dynamo's ids of the frames whose merged inputs have been seen in a second place


def name_of(source: Any) -> str:
    """Python code that finds the value, such as L['key_cache']."""
    return source.make_guard(None).name


def groups(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, the first that has its storage."""
    firsts: dict[UntypedStorage, int] = {}
    return [firsts.setdefault(x.untyped_storage(), i) for i, x in enumerate(tensors)]


def place(x: Tensor) -> list[Any]:
    """What PyTorch makes a merged input from."""
    if x.is_inference():
        return [x.storage_offset(), x.untyped_storage().nbytes()]
    base = x._base
    return [x.storage_offset(), *(() if base is None else (base.storage_offset(), *base.shape, *base.stride()))]


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The indices of those that have an element in common with another."""
    members: dict[UntypedStorage, list[int]] = {}
    for i, x in enumerate(tensors):
        members.setdefault(x.untyped_storage(), []).append(i)
    found: set[int] = set()
    for group in members.values():
        if len(group) > 1:
            views = [(x.itemsize, x.storage_offset(), x.shape, x.stride()) for x in map(tensors.__getitem__, group)]
            found.update([group[i] for i in _overlapping_views(tuple(views))])
    return found


@functools.lru_cache(maxsize=1024)
def _overlapping_views(views: tuple[_View, ...]) -> tuple[int, ...]:
    spans = []
    for i, (itemsize, offset, shape, strides) in enumerate(views):
        layout = Layout.of(shape, strides, itemsize)
        if 0 not in shape:
            spans.append((i, layout, offset * itemsize, offset * itemsize + layout.width(0)))
    found: set[int] = set()
    for (i, a, a_start, a_stop), (j, b, b_start, b_stop) in itertools.combinations(spans, 2):
        if a_start < b_stop and b_start < a_stop and share_memory(a, b, a_start - b_start):
            found |= {i, j}
    return tuple(found)


def _aot_runs() -> int:
    return sum(counters["aot_autograd"].values())


@dataclasses.dataclass
class Guard:
    """Indices count the inputs that `names` find."""

    names: list[str]
    apart: set[int]  # these share no element with another input
    groups: list[int]  # empty unless PyTorch merges some inputs
    places: dict[int, list[int | None]]  # of the merged ones; None where the graph has a symbol
    _frame: Any = None
    _earlier_aot_runs: int = dataclasses.field(default_factory=_aot_runs)

    def install(self, output: Any, source: Any, fullgraph: bool) -> None:
        """Past its limit, Dynamo runs a function eagerly. With `fullgraph` it raises instead, and gives no cause."""
        compile_id: Any = torch._guards.CompileContext.current_compile_id()
        self._frame, limit = compile_id.frame_id, torch._dynamo.config.recompile_limit
        if compile_id.frame_compile_id == 0:  # ids start again after `torch.compiler.reset`
            _MOVING.discard(self._frame)
        if self.places and fullgraph and self._frame in _MOVING and compile_id.frame_compile_id + 1 >= limit:
            raise ValueError(f"{self._advice}. It has reached torch._dynamo.config.recompile_limit, {limit}")
        output.guards.add(source.make_guard(functools.partial(_build, wanted=self)))

    @property
    def _advice(self) -> str:
        return (
            f"{' and '.join(self.names[i] for i in self.places)} share memory that is written, so each place that they "
            "have in their pool needs its own graph. Pass the layer's pool, and split it inside the compiled function"
        )

    @functools.cached_property
    def _needed(self) -> bool:
        """Only AOTAutograd merges inputs. This is first read just after the backend has compiled the graph."""
        return _aot_runs() != self._earlier_aot_runs

    def _holds(self, *tensors: Tensor) -> bool:
        if not overlapping(tensors).isdisjoint(self.apart) or (self.groups and groups(tensors) != self.groups):
            return False
        for i, traced in self.places.items():
            if any(b is not None and a != b for a, b in itertools.zip_longest(place(tensors[i]), traced, fillvalue=-1)):
                _MOVING.add(self._frame)
                return False
        return True


def _build(builder: Any, _: Any, wanted: Guard) -> None:
    if wanted._needed:
        code = f"___lie_as_traced({', '.join(map(builder.arg_ref, wanted.names))})"
        reason = wanted._advice if wanted.places else "the inputs share memory in another way"
        scope = {**_get_closure_vars(), "___lie_as_traced": wanted._holds}
        builder.add_python_lambda_leaf_guard_to_root([code], [f"{code}  # {reason}"], scope)
