"""`npu_paged_ops.testing`."""

import sys
import types
import unittest

import pytest
import torch

from npu_paged_ops.testing import SupportedDevices, _devices, hostile_cache
from tests import oracle


@pytest.fixture
def machine(monkeypatch):
    """Pretends that this machine has a GPU or not, and an NPU of the given name or no torch_npu."""

    def pretend(gpu=False, npu=None):
        api = types.SimpleNamespace(is_available=lambda: bool(npu), get_device_name=lambda: npu)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
        monkeypatch.setitem(sys.modules, "torch_npu", None if npu is None else types.SimpleNamespace(npu=api))
        _devices._why_no_910b.cache_clear()

    yield pretend
    _devices._why_no_910b.cache_clear()


@pytest.mark.parametrize(
    ("devices", "present"),
    [
        (["CPU"], {}),
        (["CUDA"], {"gpu": True}),
        (["Ascend910B"], {"npu": "Ascend910B4"}),
        (("Ascend910B", "CUDA"), {"gpu": True}),
    ],
)
def test_runs_where_a_device_is_present(machine, devices, present):
    machine(**present)
    assert SupportedDevices(devices)(lambda x: x + 1)(1) == 2


@pytest.mark.parametrize(
    ("devices", "present", "reason"),
    [
        (["CUDA"], {"npu": "Ascend910B1"}, "needs CUDA, but PyTorch finds no CUDA device"),
        (["Ascend910B"], {"gpu": True}, "needs Ascend910B, but torch_npu cannot be imported"),
        (["Ascend910B"], {"npu": ""}, "finds no NPU"),
        (["CUDA", "Ascend910B"], {"npu": "Ascend310P3"}, "no CUDA device and the NPU is an Ascend310P3"),
    ],
)
def test_says_why_it_skips(machine, devices, present, reason):
    machine(**present)
    with pytest.raises(unittest.SkipTest, match=reason):
        SupportedDevices(devices)(lambda: None)()


@pytest.mark.parametrize(("devices", "error"), [("CUDA", TypeError), ([], ValueError), (["cuda"], ValueError)])
def test_a_mistyped_name_cannot_skip_for_ever(devices, error):
    with pytest.raises(error, match="devices"):
        SupportedDevices(devices)


def test_gates_under_unittest(machine):
    machine()

    class Methods(unittest.TestCase):
        @SupportedDevices(["CUDA"])
        def test_skipped(self):
            self.fail()

        @SupportedDevices(["CPU"])
        def test_runs(self):
            self.fail("ran")

    @SupportedDevices(["CUDA"])
    class Whole(Methods):
        @classmethod
        def setUpClass(cls):
            raise AssertionError

    result = unittest.TestResult()
    unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, (Methods, Whole))).run(result)
    assert (len(result.skipped), len(result.failures), result.errors) == (3, 1, [])


def test_gates_under_pytest(machine, tmp_path, capsys):
    machine()
    (tmp_path / "test_gated_examples.py").write_text("""
import pytest
from npu_paged_ops.testing import SupportedDevices

@pytest.fixture
def gpu():
    raise AssertionError

@SupportedDevices(["CUDA"])
@pytest.mark.parametrize("n", [1, 2])
def test_function(gpu, n):
    raise AssertionError

@SupportedDevices(["CUDA"])
class TestPlainClass:
    def test_method(self):
        raise AssertionError

class TestMethods:
    @SupportedDevices(["CUDA"])
    def test_skipped(self):
        raise AssertionError

    @SupportedDevices(["CPU"])
    def test_runs(self, request):
        assert request.node.name == "test_runs"
""")
    code = pytest.main(["-qrs", "--import-mode=importlib", "-p", "no:cacheprovider", str(tmp_path)])
    report = capsys.readouterr().out
    assert code == 0 and "1 passed, 4 skipped" in report and "finds no CUDA device" in report


@pytest.mark.parametrize("kv_layout", ["NHD", "HND"])
def test_hostile_cache_holds_its_tokens_and_poisons_the_rest(kv_layout):
    key, value, lengths = torch.randn(50, 2, 8), torch.randn(50, 2, 4), [41, 0, 9]
    *caches, table, context_lens = hostile_cache(
        key, value, lengths, page_size=4, first_tokens=[10, 0, 0], kv_layout=kv_layout
    )
    assert context_lens.tolist() == lengths and table.shape == (3, 12)
    starts = torch.tensor([10, 0, 0])
    loaded = oracle.paged_cache_load(*caches, table, context_lens - starts, seq_starts=starts, kv_layout=kv_layout)
    for rows, cache, copy in zip((key, value), caches, loaded, strict=True):
        assert torch.equal(copy, rows[10:])
        assert (~cache.isnan()).sum() == copy.numel()
    ids = table[(table >= 0) & (table < len(caches[0]))].tolist()
    assert len(set(ids)) == len(ids) == 9 + 3 and ids != sorted(ids)


@pytest.mark.parametrize(
    "change", [{"context_lens": [4]}, {"page_size": 0}, {"first_tokens": []}, {"table_width": 0}, {"kv_layout": "x"}]
)
def test_hostile_cache_refuses_bad_arguments(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        hostile_cache(torch.zeros(3, 1, 8), torch.zeros(3, 1, 8), **{"context_lens": [3]} | change)
