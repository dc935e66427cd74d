"""Every operator on drawn calls: valid ones, and ones with wild indices.

NPU_PAGED_OPS_EXAMPLES=2000 runs at least that many valid calls of each operator on each backend, and about half as many
wild ones, without shrinking. On a GPU the calls of a test item share one model, and so its compiled kernels.
"""

import hashlib
import os
import random

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from tests.backend import never
from tests.calls import snapshot
from tests.properties import models
from tests.properties.batches import LIMITS, Batch
from tests.properties.faults import ERRORS, Damage, remove_poison, spoil
from tests.properties.judges import JUDGES, assert_read_no_poison
from tests.properties.layouts import Watch

ASKED = int(os.environ.get("NPU_PAGED_OPS_EXAMPLES", 0))
SHARES = {
    "paged_prefill": 6, "paged_cache_load": 2, "paged_decode": 4, "paged_cache_store": 2, "mla_decode": 2, "rope": 1,
    "rope_and_store": 2, "merge_attention": 1, "sparse_mla": 2, "varlen_attention": 2, "lightning_indexer": 4,
}  # fmt: skip
CALLS = {"valid": 10, "wild": 5}  # from a seed; past ten, Hypothesis would spend them on variations of those before
# A model costs a GPU far more than a call, so there is one for about ten of the calls asked for, among all operators.
ROUNDS = max(-(-ASKED // (CALLS["valid"] * sum(SHARES.values()))), 1)

# A model's two items are neighbours, so that one worker is likely to get both. The interpreter takes a second a call,
# so by default it gets every other model, and one call an item.
ITEMS = [
    pytest.param(operator, turn * share + i, kind, marks=[never("interpreter")] if i % 2 and not ASKED else [])
    for turn in range(ROUNDS)
    for operator, share in SHARES.items()
    for i in range(share)
    for kind in CALLS
    if (operator, kind) != ("merge_attention", "wild")
]


def describe(case):
    """All of a call but its data."""

    def text(name, x):
        if not isinstance(x, torch.Tensor):
            return repr(x)
        values = f" = {x.tolist()}" if name in ERRORS else ""
        return f"{x.dtype}{list(x.shape)}, strides {x.stride()}, offset {x.storage_offset()}{values}"

    return "\n".join(f"{name}: {text(name, x)}" for name, x in case.items())


def check(backend, operator, case, before, damage):
    run, (judge, written), watch = getattr(backend, operator), JUDGES[operator], Watch(case)
    if damage.entries and backend.name == "reference":
        with pytest.raises(tuple(ERRORS[name] for name in damage.entries), match="|".join(damage.entries)):
            run(**case)
        watch.assert_unchanged()
        return
    result = run(**case)
    watch.assert_unchanged(but=written)
    if not damage.out_of_order:
        judge(before, case, result, damage)
    # On a GPU, rows that a wild offset leaves without an owner may be joined from scratch that nothing wrote.
    if damage.entries and not (backend.name == "cuda" and "cu_seqlens_q" in damage.entries):
        assert_read_no_poison(case, written)


@pytest.mark.parametrize(("operator", "number", "kind"), ITEMS)
def test_drawn_calls(backend, operator, number, kind, request):
    passed, wild = set(), kind == "wild"
    shrinks = not ASKED and not models.compiles(backend)

    @hypothesis.settings(
        max_examples=1 if backend.slow and not ASKED else CALLS[kind],
        phases=[hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * shrinks,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        seed = data.draw(st.integers(0, 2**24 - 1))
        torch.default_generator.manual_seed(seed)
        chooser = random.Random(f"{operator} {number} {0 if models.compiles(backend) else seed}")
        batch = Batch(data.draw, getattr(models, operator)(chooser, backend), LIMITS[backend.name], outputs=wild)
        case = getattr(batch, operator)()
        if wild:
            remove_poison(case)
        before = snapshot(case)
        damage = spoil(data.draw, case) if wild else Damage({}, set())
        # Hypothesis starts with calls whose last choices are all the simplest. So few calls cannot spare those.
        hypothesis.assume(data.draw(st.integers(0, 255)))

        text = describe(case)
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        hypothesis.assume(digest not in passed)
        hypothesis.note(text)
        check(backend, operator, case, before, damage)
        passed.add(digest)

    wanted = ASKED / (ROUNDS * SHARES[operator]) * CALLS[kind] / CALLS["valid"]
    try:
        hypothesis.seed(f"{operator} {number} {kind}")(run)()
        while len(passed) < wanted:  # a run adds a call, or raises
            hypothesis.seed(f"{operator} {number} {kind} {len(passed)}")(run)()
    finally:
        request.node.user_properties.append(("passed_calls", [backend.name, kind, operator, sorted(passed)]))
