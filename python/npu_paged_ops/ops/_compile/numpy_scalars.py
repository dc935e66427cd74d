"""Dynamo traces a NumPy scalar as a 0-dim array of unknown value. As an option, it should act like a Python number."""

from typing import Any

import numpy as np
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, _get_closure_vars
from torch._dynamo.variables import ConstantVariable

from npu_paged_ops.ops._compile.guard import name_of


def constant(x: Any) -> Any:
    """The Python number, if `x` is a scalar that the compiled function was given or found. Otherwise `x`."""
    comptime(_replace_x)
    return x


def _replace_x(context: ComptimeContext) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    source = tracer.symbolic_locals["x"].source
    if source is None:
        return
    scope = {"L": tracer.output.local_scope, "G": tracer.output.global_scope}
    value = eval(name_of(source), {**_get_closure_vars(), **scope})
    if isinstance(value, np.generic):
        match = GuardBuilder.ID_MATCH if isinstance(value, np.bool_) else GuardBuilder.EQUALS_MATCH
        tracer.output.guards.add(source.make_guard(match))
        tracer.symbolic_locals["x"] = ConstantVariable.create(value.item())
