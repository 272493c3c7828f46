"""The model check with what real wrappers do: other precisions, flat shards, and a backward of their own."""

import sys
from functools import partial

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import reference
from conformance._torch_private import set_ignore_list
from conformance.errors import UsageError
from torchcert import check_model

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each worker would import pytest
pytestmark = pytest.mark.filterwarnings("error")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 65), nn.ReLU(), nn.LayerNorm(65), nn.Linear(65, 3))


def batch(rank, step):
    return torch.randn(8, 6)


def loss(model, inputs):
    return model(inputs).square().mean()


check = partial(check_model, network, batch, world_size=2, steps=2)


def in_bfloat16(model):
    return fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))


def compressed(model):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    return wrapped


def flat(model):
    each_layer = ModuleWrapPolicy({nn.Linear})
    return FullyShardedDataParallel(model, None, None, None, each_layer, use_orig_params=True, device_id="cpu")


def off_by_a_fifth(wrap, model):
    def weaken(layer, inputs, output):
        output.register_hook(lambda gradient: gradient * 0.8)

    model[0].register_forward_hook(weaken)
    return wrap(model)


@pytest.mark.parametrize(
    ("wrap", "precision"),
    [(in_bfloat16, {"compute_dtype": torch.bfloat16}), (compressed, {"reduce_dtype": "float16"}), (flat, {})],
)
@pytest.mark.slow
def test_a_library_passes_and_a_fault_under_it_fails(wrap, precision):
    check(loss, wrap, **precision)
    with pytest.raises(AssertionError, match=r"step 1, rank 0: the gradient of 0\.weight at"):
        check(loss, partial(off_by_a_fifth, wrap), **precision)


def test_a_precision_that_is_not_stated_is_a_fault():
    with pytest.raises(AssertionError, match=r"(?s)the gradient of 0\.weight.*reduce_dtype"):
        check(loss, compressed)


class Engine(nn.Module):
    """Adds the gradients up in `main_grad`, and averages them in a backward of its own."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.clear()

    def forward(self, inputs):
        return self.module(inputs)

    def clear(self):
        for param in self.parameters():
            param.main_grad = torch.zeros_like(param)

    def backward(self, loss):
        loss.backward()
        for param in self.parameters():
            dist.all_reduce(param.main_grad.add_(param.grad).div_(dist.get_world_size()))
            param.grad = None


ENGINE = {"backward": Engine.backward, "gradient": lambda param: param.main_grad}


def test_backward_and_the_gradients_may_be_the_wrappers_own():
    check(loss, Engine, **ENGINE, zero_grad=Engine.clear)
    with pytest.raises(AssertionError, match="step 2, rank 0: the gradient"):
        check(loss, Engine, **ENGINE)


def recasting(model, inputs):
    return loss(model.double().float(), inputs)


def test_a_loss_that_breaks_ddp_too():
    with pytest.warns(UserWarning, match="plain DDP itself left the ranks with different gradients"):
        check(recasting, Engine, **ENGINE, zero_grad=Engine.clear)
    with pytest.raises(AssertionError, match=r"(?s)step 1, rank 0: the gradient of 0\.weight.*plain DDP itself"):
        check(recasting, DistributedDataParallel)


def test_ranks_must_agree_to_the_bit():
    def backward(model, loss):
        loss.backward()
        if dist.get_rank():
            model.module[3].bias.grad.nextafter_(torch.zeros(3))

    with pytest.raises(AssertionError, match=r"step 1, rank 1: the gradient of 3\.bias is not rank 0's"):
        check(loss, DistributedDataParallel, backward=backward)


def test_an_ignored_parameter_keeps_its_own_gradient():
    def build():
        set_ignore_list(model := network(), ["3.bias"])
        return model

    check_model(build, batch, loss, reference.replicate, world_size=2, steps=2)


def test_agreeing_with_the_oracle_is_no_fault():
    def cancelling(model, inputs):
        return (model(inputs) + 1e6 - 1e6).square().mean()

    def with_wide_output(model):
        model.register_forward_hook(lambda module, inputs, output: output.double())
        return DistributedDataParallel(model)

    with pytest.warns(UserWarning, match="the oracle in float64 differs from DDP"):
        check(cancelling, with_wide_output)
    with pytest.raises(AssertionError, match=r"the gradient of 0\.weight"):
        check(cancelling, partial(off_by_a_fifth, with_wide_output))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compute_dtype": torch.float64}, "wider than the weights"),
        ({"compute_dtype": torch.int8}, "compute_dtype is torch.int8"),
        ({"gradient": "main_grad"}, "gradient is a str"),
    ],
)
def test_bad_usage(change, message):
    with pytest.raises(UsageError, match=message):
        check(loss, compressed, **change)


def test_the_reference_has_a_state_for_each_replicated_module():
    model = network()
    assert reference.replicate.state(model) is None
    state = reference.replicate.state(reference.replicate(model))
    assert state.module is model and reference.replicate.state(model) is state
    assert reference.replicate.state(model[0]) is None
