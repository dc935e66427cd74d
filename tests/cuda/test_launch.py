"""The two ways in which a compiled kernel is started."""

import concurrent.futures

import pytest

import npu_paged_ops
from tests import oracle
from tests.backend import Mirror, only
from tests.calls import OPERATORS, assert_right, snapshot, valid_call

pytestmark = only("cuda")


@pytest.fixture
def unknown_release(backend, monkeypatch):
    from npu_paged_ops.backends.cuda.runtime import compiler, driver
    from npu_paged_ops.ops._operator import forget_signatures

    monkeypatch.setattr(compiler, "RELEASE", "99.0")
    monkeypatch.delattr(driver, "Launch")
    compiler.load.cache_clear()
    forget_signatures()
    yield
    compiler.load.cache_clear()
    compiler._compile.cache_clear()
    forget_signatures()


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_unknown_triton_takes_its_public_launch(backend, unknown_release, operator):
    case = valid_call(operator, [900, 3, 19], width=64, blocks=70)
    before = snapshot(case)
    assert_right(operator, before, case, getattr(backend, operator)(**case))


def test_a_thread_that_never_touched_cuda(backend):
    case = Mirror("cuda")(valid_call("rope"))
    expected = npu_paged_ops.rope(**case).cpu()
    case["out"].zero_()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        oracle.assert_same_bits(pool.submit(npu_paged_ops.rope, **case).result().cpu(), expected)
