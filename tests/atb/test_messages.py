"""An error from our operators reaches the caller with the vendor's names for the arguments.

The table's `names` are replaced word for word in the message. So these tests fail when a check renames an argument, or
mentions one that the table does not translate.
"""

import contextlib
import inspect
import math
import re

import pytest
import torch

import npu_paged_ops
from npu_paged_ops import atb
from tests.atb.test_tracing import WORKING, sample

ENTRIES = [entry for entry in atb._ADAPTERS if entry.overload in WORKING and not entry.sizes_workspace]
OUR_NAMES = {x for name in npu_paged_ops.__all__ for x in inspect.signature(getattr(npu_paged_ops, name)).parameters}
ADVICE = {"float8_e4m3fn", "kv_layout"}  # which messages give to the callers of any operator
TENSOR_SPOILERS = (
    torch.Tensor.double, lambda x: x[None], lambda x: x[0], lambda x: x[:1], lambda x: x[..., 1:], lambda x: x[:, :1],
    lambda x: x[:1].expand_as(x), lambda x: x + 10**4, lambda x: x - 10**4,
)  # fmt: skip


def spoiled(x):
    if isinstance(x, torch.Tensor):
        for spoil in TENSOR_SPOILERS:
            with contextlib.suppress(IndexError):  # it has too few axes for this one
                yield spoil(x)
    elif isinstance(x, list) and x and isinstance(x[0], torch.Tensor):
        yield from ([bad, *x[1:]] for bad in spoiled(x[0]))
    elif isinstance(x, list):
        yield from (x[:1], [-1] * len(x), [10**4] * len(x))
    else:
        yield from {float: [math.inf], int: [-1, 3]}.get(type(x), [])


def messages(entry, arguments):
    for name, x in arguments.items():
        for bad in spoiled(x):
            try:
                entry.operator()(**arguments | {name: bad})
            except (ValueError, TypeError, IndexError) as error:
                yield str(error)
            except NotImplementedError:  # the adapter's own, for a shape that it takes for NZ
                pass


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.overload)
def test_an_error_names_only_the_schemas_arguments(entry):
    found = list(messages(entry, sample(entry.overload)))
    assert len(found) >= 10
    for message in found:
        words = re.findall(r"\w+", message)
        foreign = {word for word in words if "_" in word or word in OUR_NAMES} - {*entry.parameters, *ADVICE}
        assert words[0] in entry.parameters and not foreign, message


@pytest.mark.parametrize(
    ("overload", "change", "message"),
    [
        ("_npu_paged_attention", {"scale_value": math.inf}, "scale_value must be finite in float32, got inf"),
        (
            "_npu_reshape_and_cache",
            {"slot_indices": torch.zeros(4)},
            "slot_indices must be int32, int64 or uint32, got float32",
        ),
        (
            "npu_self_attention_prefix_encoder",
            {"seqlen": [40]},
            "seqlen must have the batch size of kv_seqlen, 3, got 1",
        ),
    ],
)
def test_the_rest_of_a_message_is_untouched(overload, change, message):
    with pytest.raises((ValueError, TypeError)) as caught:
        getattr(torch.ops.atb, overload)(**sample(overload) | change)
    assert str(caught.value) == message
