"""Tests as they are written for an NPU. `test_run.py` runs them through the stand-in for torch_npu."""

import importlib
import io
import math
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
import torch_npu
from torch_npu.testing.common_utils import SupportedDevices
from torch_npu.testing.testcase import TestCase, run_tests

DEVICE_TYPE = sys.argv.pop(1)


class Devices(TestCase):
    def test_every_way_to_name_the_device(self):
        host = torch.ones(2)
        for x in (
            host.npu(), host.npu(0), host.to("npu"), host.to("npu:0", torch.float16), host.to(device="npu"),
            host.to(torch.device("npu")), host.to(torch.device("npu", 0)), torch.ones(2, device="npu"),
            torch.tensor([1, 1], device=f"npu:{torch.npu.current_device()}"), host.new_ones(2, device="npu"),
            torch.ones_like(host, device=torch.device(type="npu")), torch.as_tensor(host, device="npu"),
            ThreadPoolExecutor(1).submit(lambda: torch.ones(2, device="npu")).result(),
        ):  # fmt: skip
            self.assertEqual((x.device.type, x.is_npu, x.tolist()), (DEVICE_TYPE, True, [1, 1]))
        for module in (torch.nn.Linear(2, 2).npu(), torch.nn.Linear(2, 2).to("npu")):
            self.assertEqual(module(host.npu()).device.type, DEVICE_TYPE)
        with torch.device("npu"):
            self.assertEqual(torch.ones(2).device.type, DEVICE_TYPE)

    def test_every_kind_of_thread_knows_the_device(self):
        found = []

        def note():
            found.append(torch.ones(1, device="npu").device.type)

        class Nesting(threading.Thread):
            def run(self):
                note()
                timer = threading.Timer(0, note)
                timer.start()
                timer.join()

        for new_thread in (Nesting, lambda: threading.Thread(target=note)):
            thread = new_thread()
            thread.start()
            thread.join()
            reference = weakref.ref(thread)
            del thread
            self.assertIsNone(reference())
        self.assertEqual(found, [DEVICE_TYPE] * 3)

    def test_loading_and_compiling(self):
        saved = io.BytesIO()
        torch.save(torch.ones(2), saved)
        x = torch.load(io.BytesIO(saved.getvalue()), map_location="npu")

        def add(x, device):
            return x + torch.ones(2, device=device) + torch.ones(2, device="npu")

        total = torch.compile(add, backend="eager", fullgraph=True)(x, torch.device("npu"))
        self.assertEqual((total.device.type, total), (DEVICE_TYPE, [3, 3]))

    def test_the_host_and_the_device_share_no_memory(self):
        host = torch.zeros(2)
        for moved in (host.npu(), host.to("npu"), host.to(torch.device("npu:0")), torch.as_tensor(host, device="npu")):
            copies = [host, moved.cpu(), moved.to("cpu")]
            moved.add_(1)
            self.assertEqual(copies, [[0, 0]] * 3)
            self.assertIs(moved.npu(), moved)
            self.assertIs(moved.to(moved.device), moved)

    def test_streams_and_events(self):
        self.assertTrue(torch.npu.is_available() and torch.npu.device_count() >= 1 and torch_npu.npu is torch.npu)
        torch.npu.set_device("npu:0")
        side, start, stop = torch.npu.Stream(), torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
        with torch.npu.device(0), torch.npu.stream(side):
            self.assertTrue(torch.npu.current_stream() == side)
            start.record()
            stop.record()
        torch.npu.current_stream().wait_stream(side)
        torch.npu.synchronize()
        self.assertTrue(torch.npu.current_stream() != side and start.elapsed_time(stop) >= 0)

    def test_seeds(self):
        draws = []
        for _ in range(2):
            torch.npu.manual_seed(3)
            draws.append(torch.rand(4, device="npu"))
        self.assertEqual(*draws)

    def test_what_is_missing_is_named(self):
        for owner, name in ((torch_npu, "npu_quant_matmul"), (torch_npu.atb, "npu_mla_preprocess"), (torch.npu, "amp")):
            with self.assertRaisesRegex(AttributeError, f"{name} is missing from .* stand-in"):
                getattr(owner, name)
        with self.assertRaisesRegex(ImportError, r"torch_npu\.contrib\.module"):
            importlib.import_module("torch_npu.contrib.module")


class Operators(TestCase):
    def setUp(self):
        """A query of zeros and V[t] = t, so that the output is the mean position."""
        self.query, self.out = (torch.zeros(1, 4, 32, dtype=torch.float16, device="npu") for _ in range(2))
        self.values = torch.arange(16.0).half().view(1, 16, 1, 1).repeat(1, 1, 2, 32).npu()
        self.table = torch.zeros(1, 1, dtype=torch.int32).npu()

    def decode(self, length):
        lengths = torch.tensor([length], dtype=torch.int32)
        torch_npu._npu_paged_attention(self.query, self.values, self.values, 2, 4, 0.2, self.table, lengths, self.out)

    @SupportedDevices(["Ascend910B"])
    def test_vendor_names_and_ours(self):
        self.decode(5)
        self.assertRtolEqual(self.out, torch.full((1, 4, 32), 2, dtype=torch.float16))
        lengths = torch.tensor([3], dtype=torch.int32).npu()
        out = torch_npu.atb.npu_paged_decode(self.query, self.values, self.values, self.table, lengths, scale=0.2)
        self.assertRtolEqual(out, torch.ones_like(out))

    @SupportedDevices(["Ascend310P"])
    def test_of_another_chip(self):
        self.fail("it must be skipped")

    def test_a_graph_writes_only_in_replays_and_its_task_groups_can_be_replaced(self):
        graph, count, stream = torch.npu.NPUGraph(), torch.zeros(()).npu(), torch.npu.Stream()
        with torch.npu.graph(graph):
            count += 1
            torch.npu.graph_task_group_begin(stream)
            self.decode(5)
            handle = torch.npu.graph_task_group_end(stream)
            result = self.out[0, 0, 0] * count
        self.assertEqual([count, self.out.max()], [0, 0])
        graph.replay()
        self.assertEqual(result, 2)
        with torch.npu.stream(stream):
            torch.npu.graph_task_update_begin(stream, handle)
            self.decode(9)
            torch.npu.graph_task_update_end(stream)
        self.assertEqual(self.out.max(), 2)
        graph.replay()
        self.assertEqual(result, 8)


class Assertions(TestCase):
    def test_what_differs_fails(self):
        ones = torch.ones(2000, device="npu")
        for x, y in (
            (ones, ones * 1.001), (ones.half(), ones.half() * 1.01), (ones, ones.half()), (ones, ones[1:]),
            (ones.bfloat16(), ones.bfloat16().index_fill(0, ones[:1].long(), 2)), (ones, ones * math.nan),
            (ones, ones * math.inf), (ones.bool(), ~ones.bool()), ([ones], [ones, ones]), (1.0, 1.1),
        ):  # fmt: skip
            self.assertRaises(AssertionError, self.assertRtolEqual, x, y)
        for x, y in ((ones, ones + 1e-4), (ones, ones[1:]), (True, False), ({1: 2}, {1: 3}), ("a", "b"), ([1], [1, 2])):
            self.assertRaises(AssertionError, self.assertEqual, x, y)

    def test_what_is_close_passes(self):
        ones = torch.ones(2000, device="npu")
        self.assertRtolEqual(ones, (ones * 1.00005).cpu().numpy())
        self.assertRtolEqual(ones * 1000, ones * 1000.05)
        self.assertRtolEqual(ones.half(), ones.half().index_fill(0, ones[:1].long(), 2))  # one in 2000 may be off
        self.assertRtolEqual(ones, ones * 1.01, prec=0.1)
        self.assertEqual({"x": ones}, {"x": ones + 1e-6})


if __name__ == "__main__":
    run_tests()
