"""The unit that `certify` is timed in: one small test of DDP, as PyTorch's own suite would run it."""

import os
import socket
import unittest

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from conformance.errors import CannotRun

from .._torch_private import multi_process_test_case


class TwoRankTest(multi_process_test_case()):  # type: ignore[misc]
    world_size = 2

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()

    def test_mean_gradient(self) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        layer = nn.Linear(1, 1)
        model = DistributedDataParallel(layer)
        model(torch.tensor([float(self.rank)])).backward()
        self.assertEqual(layer.weight.grad, torch.tensor([[0.5]]))


def run_test() -> None:
    result = unittest.TestResult()
    TwoRankTest("test_mean_gradient").run(result)
    problems = [*result.errors, *result.failures, *result.skipped]
    if problems:
        _, explanation = problems[0]
        raise CannotRun(f"the two-rank test did not pass:\n{explanation}")
