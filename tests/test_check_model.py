"""The model check must catch wrappers that are broken on purpose, and pass correct ones however they are built."""

import copy
import importlib.util
import inspect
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
from conformance._torch_private import set_ignore_list
from conformance.errors import CannotRun, UsageError
from torchcert import check_model

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each worker would import pytest
pytestmark = pytest.mark.filterwarnings("error")
check = partial(check_model, world_size=2)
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


def statuses(result):
    return {name: one.status for name, one in result.properties.items()}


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
    check(network, batch, loss, wrap)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_order_of_arithmetic_passes(dtype):
    wrap = partial(by_hand, reduce=sum_then_divide)
    check(lambda: network().to(dtype), lambda *at: batch(*at).to(dtype), loss, wrap, world_size=3)


def test_the_default_sizes_tell_the_world_size_from_a_constant():
    halving = partial(by_hand, reduce=lambda gradient, calls: dist.all_reduce(gradient.div_(2)))
    check_model(network, batch, loss, halving, world_size=2, steps=1)
    with pytest.raises(AssertionError, match=r"(?s)^gradients fails: step 1, rank 0: .*world size 3, and 2 passes"):
        check_model(network, batch, loss, halving, steps=1)


def test_the_result_has_an_entry_for_each_thing_that_is_compared():
    passed = check_model(network, batch, loss, DistributedDataParallel, steps=1)
    assert statuses(passed) == {
        "weights": "holds",
        "buffers": "not checked",
        "gradients": "holds",
        "world size 3": "holds",
    }

    with pytest.raises(AssertionError) as caught:
        check(Drifting, batch, loss, partial(DistributedDataParallel, broadcast_buffers=False), steps=2)
    assert statuses(caught.value.result) == {"weights": "holds", "buffers": "fails", "gradients": "not checked"}


def only_for_two(error, model):
    if dist.get_world_size() != 2:
        raise error("it takes two ranks")
    return DistributedDataParallel(model)


@pytest.mark.parametrize(
    ("build_batch", "wrap", "reason"),
    [
        (lambda rank, step: torch.randn(2, 4, 6)[rank], DistributedDataParallel, "IndexError"),
        (batch, partial(only_for_two, ValueError), "ValueError: it takes two ranks"),
    ],
)
def test_code_for_two_ranks_passes_and_the_third_is_said_to_be_left_out(build_batch, wrap, reason):
    with pytest.warns(UserWarning, match=f"World size 3 was left out.*{reason}"):
        result = check_model(network, build_batch, loss, wrap, steps=1)
    assert statuses(result)["world size 3"] == "not checked"


@pytest.mark.parametrize(("error", "world_size"), [(ValueError, 3), (NameError, None)])
def test_a_size_that_was_asked_for_or_an_accident_is_not_left_out(error, world_size):
    with pytest.raises(AssertionError, match=r"wrapping the model.*it takes two ranks"):
        check_model(network, batch, loss, partial(only_for_two, error), world_size, steps=1)


class Drifting(nn.Linear):
    """Its gradient depends on a buffer that the ranks update differently."""

    def __init__(self, ignored=()):
        super().__init__(6, 2)
        self.register_buffer("offset", torch.randn(6))
        set_ignore_list(self, ignored)

    def forward(self, inputs):
        self.offset += inputs.mean(0)
        return super().forward(inputs + self.offset)


@pytest.mark.parametrize(
    ("ignored", "options"),
    [
        ([], {"forward_sync_buffers": False}),
        ([], {"forward_sync_buffers": True, "broadcast_buffers": False}),
        ([], {"broadcast_buffers": None}),
        ([], {"broadcast_buffers": False, "init_sync": False}),
        (["offset"], {}),
    ],
)
def test_the_oracle_takes_the_buffers_that_ddp_does(ignored, options):
    """Otherwise the check warns that the two disagree."""
    if not options.keys() <= inspect.signature(DistributedDataParallel).parameters.keys():
        pytest.skip("this torch lacks the option")
    wrap = partial(DistributedDataParallel, **options)
    check(partial(Drifting, ignored), batch, loss, wrap, steps=2, ddp_options=options)


def test_sharded_parameters_are_gathered():
    check(seeded_network, batch, loss, fully_shard)


def test_unused_and_frozen_parameters():
    check(Branches, batch, loss, partial(reference.replicate, find_unused_parameters=True))
    with pytest.raises(AssertionError, match=r"step 1, rank 0: the gradient of \w+\.weight"):
        check(Branches, batch, loss, DistributedDataParallel)


def test_a_closure_over_one_model_with_sparse_gradients():
    model = nn.Sequential(nn.Embedding(9, 6, sparse=True), network())
    check(lambda: model, lambda rank, step: torch.randint(9, (5,)), loss, DistributedDataParallel)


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
        check(build, batch, loss, wrap)


def test_a_hang_is_a_failure():
    with pytest.raises(AssertionError, match="under the wrapper: hang"):
        check(network, batch, loss, lambda model: time.sleep(600), timeout=3)


def test_an_oracle_that_differs_widens_nothing():
    def noisy(model, inputs):
        return (model(inputs) * (2 if inputs.dtype == torch.float64 else 1)).square().mean()

    with pytest.warns(UserWarning, match="the oracle in float64 differs from DDP"):
        check(network, batch, noisy, reference.replicate)
    with pytest.raises(AssertionError, match="the oracle in float64 differs from DDP"):
        check(network, batch, noisy, partial(by_hand, reduce=through_half))


def test_gradients_that_are_not_finite_do_not_pass():
    with pytest.raises(CannotRun, match="not finite"):
        check(network, batch, lambda *pair: loss(*pair) * torch.nan, reference.replicate)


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
        check(**{"build_model": network, "build_batch": batch, "loss": loss, "wrap": by_hand, **change})


def test_batch_norm_example(capsys):
    runpy.run_path(str(EXAMPLES / "batch_norm.py"), run_name="__main__")
    ours, theirs = capsys.readouterr().out.splitlines()[:2]
    assert ours == "reference.replicate trains as plain DDP does"
    assert "step 2, rank 1: the buffer 1.running_mean" in theirs


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_gpt2_example():
    runpy.run_path(str(EXAMPLES / "gpt2.py"), run_name="__main__")
