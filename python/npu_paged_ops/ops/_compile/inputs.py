"""Keeps a compiled graph that writes right for any views of a pool, and not only for those that it was traced with.

PyTorch merges inputs that share a storage into one base, at offsets that it neither guards nor puts in the key of its
disk cache. Or it keeps them apart, and then copies one before a write. So when Dynamo has finished a graph:

- Inputs that share no element are shown to the compiler at the start of storages of their own. One graph then serves
  every layer, and copies nothing.
- If some must be merged all the same, their places go into the key.
- A `Guard` holds later calls to this.
"""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.utils import get_static_address_type
from torch._functorch._aot_autograd import runtime_wrappers
from torch._ops import OperatorBase, OpOverloadPacket
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

from npu_paged_ops.ops._compile import NAMESPACES
from npu_paged_ops.ops._compile.guard import Guard, groups, name_of, overlapping, place

_PYTHON = torch.DispatchKey.Python  # of a subclass that dispatches by itself, and so has no memory of its own


def note_written(tensors: Sequence[Tensor], twin: Any) -> None:
    """Takes the fake tensors that an operator writes. Does nothing unless Dynamo is tracing for a compiler."""
    tracer = getattr(tls, "current_tx", None)
    if tracer is None or tracer.output.export or tracer.output.should_exit:
        return
    finalizer = next((f for f in tracer.output.register_finalizer_fns if isinstance(f, _Finalizer)), None)
    if finalizer is None:
        tracer.output.add_graph_finalizer(finalizer := _Finalizer(tracer.output, tracer.one_graph))
    finalizer.written.update(x.untyped_storage() for x in tensors)
    finalizer.dtypes.update(x.dtype for x in tensors)
    if twin is not None:
        finalizer.schemas.add(str(twin._schema))
        _spare_analysis(twin)


@functools.cache
def _spare_analysis(twin: Any) -> None:
    """Newer releases inspect what operators return in a graph's first run, and fail on a base that is of a subclass."""
    if mode := getattr(runtime_wrappers, "_AnalyzeCustomOpInputOutputMode", None):
        torch.library.register_torch_dispatch(twin, mode, lambda _, func, types, args, kwargs: func(*args, **kwargs))


class _Input(NamedTuple):
    node: Node  # a placeholder, or an attribute of the graph for a tensor whose identity Dynamo guards
    source: Any
    real: Tensor

    @property
    def fake(self) -> Tensor:
        return self.node.meta["example_value"]


class _Finalizer:
    """Storages here are those of the fake tensors."""

    def __init__(self, output: Any, fullgraph: bool) -> None:
        self._output, self._fullgraph = output, fullgraph
        self.written: set[UntypedStorage] = set()
        self.dtypes: set[torch.dtype] = set()
        self.schemas: set[str] = set()  # that compiled code calls. A disk cache outlives a release that changes them

    def __call__(self, graph: GraphModule) -> None:
        nodes = [node for node in graph.graph.nodes if node.op in ("placeholder", "get_attr")]
        inputs = self._inputs(graph, nodes)
        tensors, storages = [x.real for x in inputs], [x.fake.untyped_storage() for x in inputs]
        shared = overlapping(tensors)
        held = _storages(set(nodes) - {x.node for x in inputs})  # by a tensor that is beyond our reach
        exposed = _storages(x for node in graph.graph.nodes if _may_see_offsets(node) for x in node.all_input_nodes)
        changed = self.written | exposed  # all that the graph may write, by whichever operator
        changed |= {x.fake.untyped_storage() for x in inputs if x.fake.is_inference() or x.fake._version}
        members = collections.Counter([*storages, *held])

        # Those that get their own storage. Inductor drops a clone, so a write may fall on its own copy of any input of
        # a written dtype, and it makes that copy rightly only from offset 0.
        free = [
            i for i, x in enumerate(tensors)
            if (storages[i] in self.written or x.dtype in self.dtypes)
            and i not in shared and x.is_leaf and not x.is_meta and storages[i] not in held
            and (type(x) is Tensor or isinstance(x, torch.nn.Parameter))  # PyTorch serves other subclasses only merged
        ]  # fmt: skip
        left = members - collections.Counter(storages[i] for i in free)
        merging = any(left[storage] > 1 for storage in changed)
        if merging:  # on PyTorch 2.11, each call then sorts all its inputs by their real storages
            free = [i for i in free if members[storages[i]] == 1]

        # PyTorch merges all the inputs in a written storage, unless they are contiguous and disjoint.
        tangled = held | {storages[i] for i, x in enumerate(tensors) if i in shared or not x.is_contiguous()}
        merged = [i for i, s in enumerate(storages) if merging and members[s] > 1 and s in tangled & self.written]
        apart = [i for i, s in enumerate(storages) if s in self.written or (s in changed and members[s] > 1)]
        places = {i: _fixed_place(inputs[i]) for i in merged}
        guard = Guard([name_of(x.source) for x in inputs], set(apart) - shared, groups(tensors) * merging, places)
        if apart:
            guard.install(self._output, inputs[0].source, self._fullgraph)
        key = free, guard.groups, places, sorted(self.schemas)
        vars(graph)["npu_paged_ops_inputs"] = repr(key)  # an attribute is part of the disk cache's key

        for i in free:
            offset = int(tensors[i].storage_offset()) if storages[i] in exposed or _is_unchecked(tensors[i]) else 0
            if members[storages[i]] > 1 or offset != tensors[i].storage_offset():
                self._replace(graph, inputs[i], _with_own_storage(tensors[i], offset))
        self._give_bases([inputs[i] for i in merged if tensors[i].is_inference() and inputs[i].node.op != "get_attr"])

    def _inputs(self, graph: GraphModule, nodes: Sequence[Node]) -> list[_Input]:
        """The dense tensors that a guard can reach. Weights are left out, to keep it quick."""
        found = []
        for node in nodes:
            if node.op == "get_attr":
                source = self._output.param_name_to_source.get(node.target)
                found.append(_Input(node, source, operator.attrgetter(str(node.target))(graph)))
            elif not (argument := node.meta["grapharg"]).pass_arg_as_tensor:
                found.append(_Input(node, argument.source, argument.example))
        guarded = {guard.originating_source for guard in self._output.guards}
        return [
            x for x in found
            if x.source in guarded and isinstance(x.real, Tensor) and not torch._C._dispatch_keys(x.real).has(_PYTHON)
            and torch._C._has_storage(x.real) and not x.real.is_nested
            and (not isinstance(x.real, torch.nn.Parameter) or x.fake.untyped_storage() in self.written)
        ]  # fmt: skip

    def _replace(self, graph: GraphModule, old: _Input, new: Tensor) -> None:
        """For a placeholder, that is only the compiler's example: a call still gets the caller's own tensor."""
        if old.node.op == "get_attr":
            return setattr(graph, str(old.node.target), new)
        old.node.meta["grapharg"]._example = new
        contexts = self._output.tracing_context.tensor_to_context
        context = contexts[new] = contexts[old.real]  # the same symbols for its sizes and strides
        if new.storage_offset() == 0:
            for symbols in context.shape_env_to_source_to_symbol_cache.values():
                symbols.pop(f"{name_of(old.source)}.storage_offset()", None)

    def _give_bases(self, inputs: Sequence[_Input]) -> None:
        """Inference tensors have none. A call takes their whole storage for one, but tracing gets its size wrong."""
        contexts, bases = self._output.tracing_context.tensor_to_context, dict[UntypedStorage, Tensor]()
        static: Any = StatelessSymbolicContext([DimDynamic.STATIC])
        for node, _, x in inputs:
            with torch.inference_mode(False):
                base = bases.setdefault(x.untyped_storage(), x.new_empty(0).set_(x.untyped_storage()))
                view = node.meta["grapharg"]._example = base.as_strided(x.shape, x.stride(), x.storage_offset())
            contexts[view] = dataclasses.replace(contexts[x], view_base_context=static)


def _fixed_place(x: _Input) -> list[int | None]:
    """Its place, with None for what the graph takes as a symbol. PyTorch cannot trace an offset that is a product."""
    for size in x.fake.shape[1:]:
        operator.index(size)
    pairs = itertools.zip_longest(place(x.real), place(x.fake))
    return [None if isinstance(traced, torch.SymInt) else number for number, traced in pairs]


def _with_own_storage(x: Tensor, offset: int) -> Tensor:
    """The same memory, and the same count of in-place changes."""
    storage = x.untyped_storage()[(x.storage_offset() - offset) * x.itemsize :]
    with torch.inference_mode(x.is_inference()):
        new = x.detach()
        new.data = x.new_empty(0).set_(storage, offset, x.shape, x.stride())
        return Tensor._make_subclass(type(x), new, x.requires_grad)


def _is_unchecked(x: Tensor) -> bool:
    """Inductor takes a module's tensors to be as aligned as their offsets say, and never looks at their addresses."""
    return x.data_ptr() % 16 != 0 and not x.is_cpu and get_static_address_type(x) is not None


def _may_see_offsets(node: Node) -> bool:
    """`as_strided` takes an offset in the storage, and PyTorch calls it for a view that another library writes."""
    is_operator = isinstance(node.target, (OperatorBase, OpOverloadPacket))
    name = str(node.target)
    return "as_strided" in name or (is_operator and name.partition(".")[0] not in ("aten", *NAMESPACES))


def _storages(nodes: Iterable[Node]) -> set[UntypedStorage]:
    values = [node.meta.get("example_value") for node in nodes]
    return {x.untyped_storage() for x in values if isinstance(x, Tensor) and torch._C._has_storage(x)}
