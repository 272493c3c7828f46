"""The model check must pass only what it could have failed, and blame the wrapper for nothing else."""

import sys
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import cloudpickle
import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from conformance.errors import CannotRun, UsageError
from torchcert import check_model

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each worker would import pytest
pytestmark = pytest.mark.filterwarnings("error")
check = partial(check_model, world_size=2)
GENERATOR = numpy.random.default_rng(0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def batch(rank, step):
    return torch.randn(4, 6)


def loss(model, inputs):
    return model(inputs).square().mean()


def relu_network():
    hidden = [layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(256, 10)).bfloat16()


def relu_batch(rank, step):
    return torch.randn(8, 256).bfloat16(), torch.randint(10, (8,))


def relu_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def halving(name, model):
    model.get_parameter(name).register_hook(lambda gradient: gradient / 2)
    return DistributedDataParallel(model)


def in_float64(model):
    """Right, and with other round-off than DDP within each rank."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = partial(lambda at, x: (x.double() @ at.weight.double().T).to(x) + at.bias, layer)
    return DistributedDataParallel(model)


def test_a_halved_gradient_is_caught_where_relus_flip():
    with pytest.raises(AssertionError, match=r"step 1, rank 0: the gradient of 2\.weight"):
        check(relu_network, relu_batch, relu_loss, partial(halving, "2.weight"), steps=1)


def test_relus_that_flip_are_no_fault():
    check(relu_network, relu_batch, relu_loss, DistributedDataParallel, steps=1)
    with pytest.raises(CannotRun, match="round-off or a fault"):
        check(relu_network, relu_batch, relu_loss, in_float64, steps=1)


def test_gradients_that_nearly_cancel_cannot_be_judged():
    def opposed(model, inputs):
        bias = next(param for name, param in model.named_parameters() if name.endswith("2.bias"))
        return loss(model, inputs) + (1 - 2 * dist.get_rank()) * 100 * bias.sum()

    with pytest.raises(CannotRun, match=r"half of the gradient of 2\.bias"):
        check(lambda: network().bfloat16(), lambda *at: batch(*at).bfloat16(), opposed, DistributedDataParallel)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_is_zero_in_theory_is_no_obstacle(dtype):
    def normed():
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)).to(dtype)

    check(normed, lambda rank, step: torch.randn(16, 6).to(dtype), loss, in_float64, steps=1)


def test_equal_batches_cannot_be_judged():
    with pytest.raises(CannotRun, match=r"averages nothing would pass.*build_batch") as caught:
        check(network, lambda rank, step: torch.full((4, 6), step / 4), loss, lambda model: model)
    assert caught.value.result.properties["gradients"].status == "cannot be judged"


def test_a_parameter_with_one_gradient_on_all_ranks_is_named():
    with pytest.warns(UserWarning, match=r"same gradient for 2\.bias,"):
        check(network, batch, lambda model, inputs: model(inputs).sum(), DistributedDataParallel, steps=1)


def draw(*shape, generator=GENERATOR):
    return torch.from_numpy(generator.normal(size=shape)).float()


def with_offset(generator):
    model, offset = network(), draw(2, generator=generator)
    model.register_forward_hook(lambda module, inputs, output: output + offset)
    return model


@pytest.mark.parametrize(
    "own",
    [
        {"build_batch": lambda rank, step: draw(4, 6)},
        {"build_batch": lambda rank, step: draw(4, 6, generator=numpy.random.default_rng())},
        {"build_model": partial(with_offset, GENERATOR)},
        {"loss": lambda model, inputs: loss(model, inputs + draw(4, 6))},
    ],
)
def test_functions_may_have_state_of_their_own(own):
    check(**{"build_model": network, "build_batch": batch, "loss": loss, **own}, wrap=DistributedDataParallel)


def test_a_loss_that_cannot_be_repeated_is_not_the_wrappers_fault():
    def unseeded(model, inputs):
        return loss(model, inputs + draw(4, 6, generator=numpy.random.default_rng()))

    with pytest.raises(CannotRun, match="two runs under plain DDP disagree"):
        check(network, batch, unseeded, DistributedDataParallel, steps=1)


def test_any_object_can_be_a_batch():
    @dataclass(frozen=True)
    class Batch:
        inner: SimpleNamespace

    def build(rank, step):
        return Batch(SimpleNamespace(inputs=batch(rank, step)))

    check(network, build, lambda model, batch: loss(model, batch.inner.inputs.mul_(2)), DistributedDataParallel)


@pytest.mark.parametrize(("argument", "kind"), [("wrap", AssertionError), ("build_batch", UsageError)])
def test_errors_cannot_steer_a_terminal(argument, kind):
    def shout(*_):
        raise ValueError("\x1b[2J")

    with pytest.raises(kind, match=r"\\x1b\[2J") as caught:
        check(**{"build_model": network, "build_batch": batch, "loss": loss, "wrap": print, argument: shout})
    assert "\x1b" not in str(caught.value)


def test_warnings_cannot_steer_a_terminal():
    def narrow(model, inputs):
        assert inputs.dtype == torch.float32, "\x1b[2J"
        return loss(model, inputs)

    with pytest.warns(UserWarning, match=r"\\x1b\[2J"):
        check(network, batch, narrow, DistributedDataParallel, steps=1)
