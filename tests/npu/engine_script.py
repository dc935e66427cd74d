"""What engines do around the operators. `test_launcher.py` runs it through the stand-in for torch_npu."""

import copy
import gc
import importlib
import multiprocessing
import subprocess
import sys
import threading
import unittest

import numpy as np
import torch
import torch_npu

FUSED = torch_npu.npu_fused_infer_attention_score


class Ramp:
    """A query of zeros and V[t] = t, so that a length of n gives (n - 1) / 2."""

    def __init__(self):
        self.query, self.out = (torch.zeros(1, 4, 32, dtype=torch.float16, device="npu") for _ in range(2))
        self.cache = torch.arange(16.0).half().view(1, 16, 1).repeat(1, 1, 64).npu()
        self.table, self.event = torch.zeros(1, 1, dtype=torch.int32).npu(), torch.npu.ExternalEvent()

    def attend(self, length, operator=FUSED, **options):
        return operator(
            self.query, self.cache, self.cache, block_table=self.table, actual_seq_lengths=[1], num_heads=4,
            actual_seq_lengths_kv=[length], num_key_value_heads=2, input_layout="TND", **options,
        )  # fmt: skip

    def attend_in_a_group(self, length):
        stream = torch.npu.current_stream()
        self.event.wait(stream)
        self.event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        self.attend(length, FUSED.out, out=[self.out, self.out.new_empty(1)])
        self.handle = torch.npu.graph_task_group_end(stream)

    def update(self, length):
        with torch.npu.stream(stream := torch.npu.Stream()):
            torch.npu.graph_task_update_begin(stream, self.handle)
            self.attend(length, FUSED.out, out=[torch_npu._C._weak_ref_tensor(self.out), self.out.new_empty(1)])
            torch.npu.graph_task_update_end(stream)
            self.event.record(stream)


def captured(function, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, pool=torch.npu.graph_pool_handle(), capture_error_mode="thread_local", **options):
        result = function()
    return graph, result


class Graphs(unittest.TestCase):
    def test_what_may_be_a_view_is_replayed_where_it_copies(self):
        def work():
            constant = torch.tensor([1.0, 1.0]).add_(1).npu()
            reshaped = (x * 1).t_().reshape(4)[:2].contiguous()
            return x.float()[0] + 0, reshaped, x.to(torch.int32, copy=True)[0] * constant

        for mode in (torch.inference_mode, torch.no_grad):
            with mode():
                x = torch.ones(2, 2, dtype=torch.float16, device="npu")
                graph, results = captured(work)
                x.fill_(5)
                graph.replay()
                self.assertEqual([result.tolist() for result in results], [[5, 5], [5, 5], [10, 10]])

    def test_a_replay_waits_for_its_update_in_either_order(self):
        ramp = Ramp()
        with torch.inference_mode():
            graph, result = captured(lambda: ramp.attend_in_a_group(3) or ramp.out[0, 0, 0] * 1)
            graph.replay()
            ramp.update(11)
            self.assertEqual(result.item(), 5)
            ramp.update(5)
            graph.replay()
            self.assertEqual(result.item(), 2)

    def test_a_result_is_never_read_before_its_update(self):
        ramp = Ramp()
        graph, result = captured(lambda: ramp.attend_in_a_group(3) or ramp.out[0, 0, 0] * 1)
        graph.replay()
        in_lists = lambda: torch.tensor([result]), lambda: torch.Tensor([result])
        for use in (result.item, result.tolist, lambda: result + 1, *in_lists, torch.npu.synchronize, graph.replay):
            self.assertRaisesRegex(RuntimeError, "still waits for an ExternalEvent", use)
        updating = threading.Timer(0.2, ramp.update, [7])
        updating.start()
        self.assertEqual(result.item(), 3)
        updating.join()

    def test_update_with_auto_dispatch(self):
        ramp = Ramp()
        graph, result = captured(lambda: ramp.attend(3)[0] + 100 * ramp.attend(3)[0], auto_dispatch_capture=True)
        graph.replay()
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": [11]}])
        self.assertEqual(result.max().item(), 505)
        each = [{"actual_seq_lengths_kv": [5]}, {"actual_seq_lengths_kv": torch.tensor([7])}]
        updating = threading.Thread(target=graph.update, args=[each])
        updating.start()
        graph.replay()
        updating.join()
        self.assertEqual(result.max().item(), 302)
        self.assertRaisesRegex(RuntimeError, "cpu_update_input", graph.update, each * 2)
        self.assertRaisesRegex(RuntimeError, "auto_dispatch_capture", captured(list)[0].update, each)

    def test_an_update_reads_host_lengths_at_once(self):
        ramp = Ramp()
        graph, result = captured(lambda: ramp.attend(3)[0], auto_dispatch_capture=True)
        for lengths in ([11], np.array([11]), torch.tensor([11])):
            graph.update(cpu_update_input=[{"actual_seq_lengths_kv": lengths}])
            lengths[0] = 7
            graph.replay()
            self.assertEqual(result.max().item(), 5)

        stream, cache, graph = torch.npu.current_stream(), ramp.cache.view(1, 16, 2, 32), torch.npu.NPUGraph()
        decode = ramp.query, cache, cache, 2, 4, 1.0, ramp.table
        with torch.npu.graph(graph):
            torch.npu.graph_task_group_begin(stream)
            torch_npu._npu_paged_attention(*decode, torch.tensor([3]), ramp.out)
            handle = torch.npu.graph_task_group_end(stream)
        for device, expected in (("cpu", 5), ("npu", 3)):
            lengths = torch.tensor([11], device=device)
            torch.npu.graph_task_update_begin(stream, handle)
            torch_npu._npu_paged_attention(*decode, lengths, ramp.out)
            torch.npu.graph_task_update_end(stream)
            lengths[0] = 7
            graph.replay()
            self.assertEqual(ramp.out.max().item(), expected)

    def test_a_custom_operator_is_recorded_once_with_its_task_group(self):
        ramp, bodies = Ramp(), []

        def body(x: torch.Tensor) -> torch.Tensor:
            bodies.append(x)
            ramp.attend_in_a_group(3)
            return ramp.out[0, 0, :1] + x + torch.ones(1, device="npu")

        library = torch.library.Library("engine", "FRAGMENT")
        library.define("on_an_npu(Tensor x) -> Tensor")
        library.impl("on_an_npu", body, dispatch_key="PrivateUse1")
        anywhere = torch.library.custom_op("engine::anywhere", body, mutates_args=())
        by_name = torch.library.custom_op("engine::by_name", body, mutates_args=(), device_types="npu")
        for operator in (torch.ops.engine.on_an_npu, anywhere, by_name):
            for mode in (torch.inference_mode, torch.no_grad):
                with mode():
                    x = torch.zeros(1, device="npu")
                    graph, result = captured(lambda: operator(x))  # noqa: B023
                    x.fill_(100)
                    graph.replay()
                    ramp.update(11)
                    self.assertEqual((result.item(), len(bodies)), (106, 1))
                    bodies.clear()

    def test_a_custom_operator_that_takes_addresses_runs_again(self):
        addresses, x = [], torch.zeros(1, device="npu")

        @torch.library.custom_op("engine::launches", mutates_args=())
        def launches(x: torch.Tensor) -> None:
            addresses.append(x.data_ptr())

        captured(lambda: launches(x))[0].replay()
        self.assertEqual(addresses, [x.data_ptr()] * 2)

        @torch.library.custom_op("engine::exports", mutates_args=())
        def exports(x: torch.Tensor) -> None:
            addresses.append(x.__dlpack__())

        captured(lambda: exports(x))[0].replay()
        self.assertEqual(len(addresses), 4)

    def test_reading_the_npu_in_a_capture_raises_and_reading_the_host_does_not(self):
        x, host = torch.ones(1, device="npu") * 2, torch.ones(1)
        reads = (
            torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, bool, int, torch.nonzero, torch.unique,
            lambda y: y.to("cpu"), lambda y: y[y > 0], lambda y: torch.equal(y, y), lambda y: (y + 1).sum().item(),
            lambda y: y.repeat_interleave(y.long()), lambda y: y.long().bincount(), lambda y: 2 in y,
            lambda y: f"{y}", lambda y: f"{y[0]:.1f}", torch.from_dlpack, lambda y: torch.tensor([[y[0]]]),
            lambda y: y.new_tensor(data=(y[0], 1)), lambda y: torch.nn.functional.one_hot(y.long()),
            lambda y: torch.empty(1).copy_(y).item(), lambda y: (torch.empty(1).copy_(y) + 1).tolist(),
            lambda y: torch.as_tensor(y, device="cpu"), lambda y: torch.asarray(y, device=torch.device("cpu")),
            lambda y: torch.tensor(y, device="cpu"), lambda y: host.new_tensor(y, device="cpu"),
            lambda y: torch.Tensor([y[0]]), lambda y: torch.LongTensor([y[0].long()]), lambda y: y.new([y[0]]),
            lambda y: y.tensor_split(y.long()), lambda y: torch.tensor_split(y, y.long()),
        )  # fmt: skip
        for mode in (torch.inference_mode, torch.no_grad):
            for read in reads:
                with mode(), self.subTest(read=read):
                    self.assertRaisesRegex(RuntimeError, "a graph cannot replay", captured, lambda: read(x))  # noqa: B023
                    captured(lambda: read(host))  # noqa: B023
        self.assertRaisesRegex(RuntimeError, "a graph cannot replay", captured, torch.npu.synchronize)

    def test_what_only_looks_like_a_read_is_replayed(self):
        x, host = torch.zeros(1, dtype=torch.int64, device="npu"), torch.zeros(1, dtype=torch.int64).pin_memory()

        def work():
            host.copy_(x, non_blocking=True)
            x.new_tensor([1], device="cpu").item()
            x.tensor_split(torch.tensor([1]))
            return torch.nn.functional.one_hot(x, 3)[0], torch.as_tensor(x) + 1, copy.deepcopy(x) + 2

        graph, results = captured(work)
        x.fill_(2)
        graph.replay()
        torch.npu.synchronize()
        self.assertEqual([y.tolist() for y in (host, *results)], [[2], [0, 0, 1], [3], [4]])

    def test_a_write_that_the_schema_hides_waits_for_the_replay(self):
        query, key, zeros = (torch.full((1, 1, 1, 2), x, device="npu") for x in (1.0, 1.0, 0.0))
        graph, _ = captured(lambda: torch_npu.npu_apply_rotary_pos_emb(query, key, zeros, zeros + 1))
        self.assertEqual(query.flatten().tolist(), [1, 1])
        graph.replay()
        self.assertEqual(query.flatten().tolist(), [-1, 1])


def in_a_child(results):
    results.put(Ramp().attend(11)[0].max().item())


class Surroundings(unittest.TestCase):
    def test_a_tensor_knows_its_device(self):
        device, host = torch.device("npu:0"), torch.ones(2)
        with torch.device("npu"):
            by_default = torch.ones(2)
        x = host.to(torch.npu.current_device())
        for y in (x, by_default, x * 2, torch.cat([x, x]), x.new_ones(1), host.to(x), torch.ones(1, device=x.device)):
            self.assertEqual(y.device, device)
        for y in (host, x.cpu(), x.to(host.device), host.copy_(x), torch.ones_like(x, device="cpu")):
            self.assertEqual(y.device, torch.device("cpu"))
        self.assertIs(torch.get_device_module("npu"), torch.npu)
        self.assertIs(torch.get_device_module("cpu"), torch.cpu)
        self.assertIs(importlib.import_module("torch_npu.npu.utils").synchronize, torch.npu.synchronize)

    def test_every_move_to_the_npu_leaves_the_original_on_the_host(self):
        x, host = torch.ones(2, device="npu"), torch.ones(2)
        for y in (host.type_as(x), torch.asarray(host, device="npu"), torch.as_tensor(host, device="npu")):
            self.assertEqual((y.add_(1).device, host.device, host.tolist()), (x.device, torch.device("cpu"), [1, 1]))

    def test_pinned_memory_and_statistics(self):
        x = torch.ones(2, pin_memory=True).pin_memory().to("npu", non_blocking=True)
        x.record_stream(torch.npu.current_stream())
        free, total = torch.npu.mem_get_info()
        self.assertTrue(x.tolist() == [1, 1] and 0 < free <= total == torch.npu.get_device_properties(0).total_memory)
        gc.collect()
        before = torch.npu.memory_allocated()
        torch.npu.reset_peak_memory_stats()
        x.repeat(1024)
        peaks = torch.npu.memory_stats()["allocated_bytes.all.peak"], torch.npu.memory.max_memory_allocated()
        self.assertEqual((torch.npu.memory_allocated(), *peaks), (before, before + 8192, before + 8192))

    def test_names_that_are_only_imported_say_so_when_used(self):
        self.assertRaisesRegex(NotImplementedError, "acl.rt.memcpy", importlib.import_module("acl.rt").memcpy)
        for module, name in (("npugraph_ex", "CompilerConfig"), ("torch_npu.profiler", "profile")):
            self.assertRaisesRegex(AttributeError, f"{name} is missing", getattr, importlib.import_module(module), name)

    def test_an_operators_own_kernel_for_the_device_wins_in_either_order(self):
        x, library = torch.ones(1, device="npu"), torch.library.Library("engine", "FRAGMENT")
        own = x.device.type.upper()
        for name, keys in (("first", (own, "PrivateUse1")), ("last", ("PrivateUse1", own))):
            library.define(f"{name}(Tensor x) -> str")
            for key in keys:
                library.impl(name, lambda x, key=key: key, key)
            self.assertEqual(getattr(torch.ops.engine, name)(x), own)

    def test_a_spawned_worker(self):
        context = multiprocessing.get_context("spawn")
        worker = context.Process(target=in_a_child, args=[results := context.SimpleQueue()])
        worker.start()
        worker.join()
        self.assertEqual((worker.exitcode, results.empty() or results.get()), (0, 5))

    def test_any_child_gets_the_stand_in_with_whatever_it_imports_first(self):
        script = """
import sys
assert "torch" not in sys.modules
import {}
import torch, torch_npu
from torch_npu.contrib import transfer_to_npu
x = torch.ones(1).cuda()
assert torch.cuda.is_available() and x.is_cuda and not torch.ones(1).is_cuda and torch_npu.npu is torch.npu
assert x.device == torch.zeros(1, device="cuda").device == torch.device("cuda", 0) == torch.device("npu:0")
assert torch.nn.Linear(1, 1).cuda()(x).device == x.device and torch.cuda.Stream is torch.npu.Stream
"""
        for first in ("torch", "torch_npu.npu", "npu_paged_ops.npu"):
            subprocess.run([sys.executable, "-c", script.format(first)], check=True)


if __name__ == "__main__":
    unittest.main()
