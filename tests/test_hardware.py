"""How a worker sets CUDA and NCCL up. There is no GPU, so each test replaces the lowest calls of torch in a worker."""

import contextlib
import os
import sys
from functools import partial
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from conformance.ranks import World, environment, hardware, run_on_ranks, shared_launcher
from conformance.ranks.launcher import Placement, Rendezvous

from .conftest import write

cloudpickle.register_pickle_by_value(sys.modules[__name__])

# Torch's own code then counts the cards, and reads CUDA_VISIBLE_DEVICES to do so.
TWO_CARDS = """
import torch
torch.cuda._is_compiled = lambda: True
torch.cuda._raw_device_count_nvml = lambda: 2
"""


def in_a_worker(function, *arguments):
    return run_on_ranks(partial(function, *arguments), world_size=1)[0]


@pytest.fixture(scope="module", autouse=True)
def no_card_is_hidden_beforehand():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        yield


def test_a_step_of_adam_on_the_cpu_does_not_start_cuda():
    def step():
        exec(TWO_CARDS)
        torch._C._accelerator_getAccelerator = lambda: torch.device("cuda")
        torch.accelerator.current_stream = torch.cuda.is_current_stream_capturing = start = mock.Mock()
        start.return_value.is_capturing.return_value = False
        torch.optim.Adam([torch.ones(1)]).step()
        return start.called

    assert not in_a_worker(step)
    with contextlib.closing(World(shared_launcher(), Placement(sees_cards=True))) as world:
        assert world.run(partial(os.getenv, "CUDA_VISIBLE_DEVICES")) == [None]


def test_a_library_that_is_preloaded_for_the_cpu_finds_no_card(certify, tmp_path):
    write(tmp_path / "lib" / "choosy.py", f"{TWO_CARDS}assert not torch.cuda.is_available()")
    path = os.pathsep.join(filter(None, [str(tmp_path / "lib"), os.environ.get("PYTHONPATH")]))
    options = ("--preload=choosy", "--only=functional.defaults", "--profile=quick")
    result = certify(*options, env=os.environ | {"PYTHONPATH": path})
    assert result.code == 0, result.output


def take_a_card(placement):
    """As the second rank of two, on a machine with one card."""
    torch.accelerator.device_count = lambda: 1
    torch.accelerator.set_device_index = torch.accelerator.synchronize = mock.Mock()
    hardware.take_place(placement, environment.of_rank(1, [0, 0], ("127.0.0.1", 1)))


@pytest.mark.parametrize("shared", [True, False])
def test_ranks_that_share_a_card_talk_through_sockets(shared):
    def transport():
        os.environ["NCCL_NET"] = "IB"
        take_a_card(Placement("cuda", "nccl", shared))
        return os.environ["NCCL_NET"]

    assert in_a_worker(transport) == ("Socket" if shared else "IB")


@pytest.mark.parametrize(
    ("version", "backend", "device_id"),
    [
        ("2.15.0.dev20260901+cu130", "nccl", "cuda:0"),
        ("3.0.0", "nccl", "cuda:0"),
        ("2.15.0", "gloo", "None"),
        ("2.14.1", "nccl", "None"),
        ("2.11.0", "nccl", "None"),
    ],
)
def test_nccl_is_told_its_card_where_it_would_guess(tmp_path, version, backend, device_id):
    def join():
        placement = Placement("cuda", backend, shared=True)
        take_a_card(placement)
        torch.__version__ = version
        dist.init_process_group = dist.all_reduce = torch.ones = calls = mock.Mock()
        hardware.join(placement, Rendezvous(str(tmp_path / "store")), 1, 2)
        return str(calls.call_args_list[0].kwargs.get("device_id"))

    assert in_a_worker(join) == device_id


def test_no_rank_waits_to_split_nccl_for_a_gloo_subgroup():
    """The ranks outside the group would split the default one, and those inside would never take part."""

    def splits():
        parent = mock.Mock()
        dist.distributed_c10d._get_split_source = lambda group: parent
        dist.group.WORLD.bound_device_id = torch.device("cuda:0")
        hardware.subgroup((0,), "gloo")
        return parent.perform_nocolor_split.called, str(dist.group.WORLD.bound_device_id)

    assert run_on_ranks(splits) == [(False, "cuda:0")] * 2
