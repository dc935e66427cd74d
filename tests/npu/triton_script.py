"""Triton kernels in a capture. `test_launcher.py` runs it through the stand-in, on the CPU in Triton's interpreter."""

import unittest

import torch
import triton
import triton.language as tl

import npu_paged_ops


@triton.jit
def add_one(x):
    tl.store(x, tl.load(x) + 1)


@torch.library.custom_op("engine::add_one", mutates_args=["x"])
def in_an_operator(x: torch.Tensor) -> None:
    add_one[(1,)](x)


@torch.library.custom_op("engine::beside_a_group", mutates_args=["x"])
def beside_a_group(x: torch.Tensor, wrapped: bool) -> None:
    (in_an_operator if wrapped else add_one[(1,)])(x)
    torch.npu.graph_task_group_begin(None)
    x.mul_(10)
    torch.npu.graph_task_group_end(None)


def captured(function, *args):
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        function(*args)
    return graph


class Launches(unittest.TestCase):
    def setUp(self):
        self.x = torch.zeros(1, device="npu")

    def test_one_that_a_replay_would_miss_raises(self):
        compiled = add_one[(1,)](self.x)  # the interpreter returns None
        launches = [add_one[(1,)], lambda x: beside_a_group(x, False), *([compiled[1, 1, 1]] if compiled else [])]
        for launch in launches:
            self.assertRaisesRegex(RuntimeError, "Triton kernel add_one .* cannot replay", captured, launch, self.x)
            self.assertEqual(self.x.item(), 1)

    def test_one_in_an_operator_waits_for_the_replay(self):
        for function, expected in ((in_an_operator, 2), (lambda x: beside_a_group(x, True), 110)):
            graph = captured(function, self.x.zero_())
            self.assertEqual(self.x.item(), 0)
            graph.replay()
            graph.replay()
            self.assertEqual(self.x.item(), expected)

    def test_our_own_kernels_are_replayed(self):
        key, cache = torch.ones(1, 1, 16, device="npu"), torch.zeros(1, 16, 1, 16, device="npu")
        with npu_paged_ops.use_backend("triton"):
            graph = captured(npu_paged_ops.paged_cache_store, key, None, cache, None, torch.tensor([3]).npu())
            key.fill_(5)
            graph.replay()
        self.assertEqual((cache[0, 3].sum().item(), cache.sum().item()), (80, 80))


if __name__ == "__main__":
    unittest.main()
