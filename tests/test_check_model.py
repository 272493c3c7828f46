"""The model check must catch wrappers that are broken on purpose, and pass correct ones however they are built."""

import copy
import importlib.util
import os
import runpy
import sys
import time
from functools import partial
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import reference
from conformance._torch_private import replicate as torch_replicate
from conformance.errors import CannotRun, UsageError
from torchcert import check_model

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each worker would import pytest
pytestmark = pytest.mark.filterwarnings("error")
EXAMPLES = Path(__file__).parent.parent / "examples"


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 2))


def seeded_network():
    torch.manual_seed(0)
    return network()


def batch(rank, step):
    return torch.randn(4 + rank, 6)


def loss(model, inputs):
    return model(inputs).square().mean()


def by_hand(model, reduce=lambda gradient, calls: dist.all_reduce(gradient.div_(dist.get_world_size()))):
    """Averages in hooks, and returns nothing."""
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    for param in model.parameters():
        dist.broadcast(param.data, 0)
        param.register_post_accumulate_grad_hook(lambda param: reduce(param.grad, len(calls)))


def sum_then_divide(gradient, calls):
    dist.all_reduce(gradient)
    gradient.div_(dist.get_world_size())


def through_half(gradient, calls):
    sum_then_divide(gradient.copy_(gradient.half()), calls)


def late_slip(gradient, calls):
    sum_then_divide(gradient, calls)
    if calls == 3 and dist.get_rank() == 1 and gradient.shape == (2,):
        gradient.mul_(1.001)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.never, self.frozen = (nn.Linear(6, 6) for _ in range(4))
        self.frozen.requires_grad_(False)

    def forward(self, inputs):
        hidden = self.always(self.frozen(inputs))
        return self.sometimes(hidden) if len(inputs) == 4 else hidden


@pytest.mark.parametrize(
    "wrap",
    [
        reference.replicate,
        torch_replicate,
        DistributedDataParallel,
        lambda m: DistributedDataParallel(copy.deepcopy(m)),
    ],
)
def test_correct_wrappers_pass(wrap):
    check_model(network, batch, loss, wrap)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_order_of_arithmetic_passes(dtype):
    wrap = partial(by_hand, reduce=sum_then_divide)
    check_model(lambda: network().to(dtype), lambda *at: batch(*at).to(dtype), loss, wrap, world_size=3)


def test_sharded_parameters_are_gathered():
    check_model(seeded_network, batch, loss, fully_shard)


def test_unused_and_frozen_parameters():
    check_model(Branches, batch, loss, partial(reference.replicate, find_unused_parameters=True))
    with pytest.raises(AssertionError, match=r"step 1, rank 0: the gradient of \w+\.weight"):
        check_model(Branches, batch, loss, DistributedDataParallel)


def test_a_closure_over_one_model_with_sparse_gradients():
    model = nn.Sequential(nn.Embedding(9, 6, sparse=True), network())
    check_model(lambda: model, lambda rank, step: torch.randint(9, (5,)), loss, DistributedDataParallel)


@pytest.mark.parametrize(
    ("build", "wrap", "message"),
    [
        (seeded_network, lambda model: model, "step 1, rank 0: the gradient of 0.weight"),
        (network, lambda model: model, "step 1, rank 1: the weight 0.weight"),
        (
            network,
            partial(by_hand, reduce=lambda gradient, calls: dist.all_reduce(gradient)),
            "step 1, rank 0: the gra",
        ),
        (network, partial(by_hand, reduce=through_half), "step 1, rank 0: the gradient"),
        (network, partial(by_hand, reduce=late_slip), "step 3, rank 1: the gradient of 3.bias.*float64 agrees"),
        (network, partial(by_hand, reduce=lambda *_: 1 / 0), "step 1, rank 0: under the wrapper: ZeroDivisionError"),
        (network, lambda model: os._exit(3) if dist.get_rank() else model, "wrapping the model, rank 1.*crash"),
    ],
)
def test_faults_are_caught_and_placed(build, wrap, message):
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        check_model(build, batch, loss, wrap)


def test_a_hang_is_a_failure():
    with pytest.raises(AssertionError, match="under the wrapper: hang"):
        check_model(network, batch, loss, lambda model: time.sleep(600), timeout=3)


def test_an_oracle_that_differs_widens_nothing():
    def noisy(model, inputs):
        return (model(inputs) * (2 if inputs.dtype == torch.float64 else 1)).square().mean()

    with pytest.warns(UserWarning, match="the oracle in float64 differs from DDP"):
        check_model(network, batch, noisy, reference.replicate)
    with pytest.raises(AssertionError, match="the oracle in float64 differs from DDP"):
        check_model(network, batch, noisy, partial(by_hand, reduce=through_half))


def test_gradients_that_are_not_finite_do_not_pass():
    with pytest.raises(CannotRun, match="not finite"):
        check_model(network, batch, lambda *pair: loss(*pair) * torch.nan, reference.replicate)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"world_size": 1}, "at least 2"),
        ({"steps": 0}, "at least 1"),
        ({"build_model": network()}, "build_model is a Sequential object"),
        ({"build_model": lambda: None}, "must return an nn.Module"),
        ({"build_batch": lambda: None}, "plain DDP cannot train this model: step 1.*positional"),
        ({"loss": lambda model, inputs: model(inputs)}, "must return a scalar"),
    ],
)
def test_bad_usage(change, message):
    with pytest.raises(UsageError, match=message):
        check_model(**{"build_model": network, "build_batch": batch, "loss": loss, "wrap": by_hand, **change})


def test_batch_norm_example(capsys):
    runpy.run_path(str(EXAMPLES / "batch_norm.py"), run_name="__main__")
    ours, theirs = capsys.readouterr().out.splitlines()[:2]
    assert ours == "reference.replicate trains as plain DDP does"
    assert "step 2, rank 1: the buffer 1.running_mean" in theirs


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_gpt2_example():
    runpy.run_path(str(EXAMPLES / "gpt2.py"), run_name="__main__")
