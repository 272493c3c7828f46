"""The optimizer check must catch optimizers that are broken on purpose, and pass the awkward but correct ones."""

import argparse
import os
import random
import subprocess
import sys
import threading
import time

import cloudpickle
import numpy
import pytest
import torch

from conformance.cli import optimizer as optimizer_command
from conformance.errors import CannotRun, UsageError
from torchcert import check_optimizer

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each worker would import pytest
pytestmark = pytest.mark.filterwarnings("error")
QUICK = {"steps": 6, "dtypes": ["float32"]}


class Momentum(torch.optim.Optimizer):
    """Correct. Each subclass changes one thing."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                velocity = self.state[param].setdefault("velocity", torch.zeros_like(param))
                param.sub_(velocity.mul_(0.9).add_(self.direction(param)), alpha=group["lr"])

    def direction(self, param):
        return param.grad


class GlobalNoise(Momentum):
    def direction(self, param):
        return param.grad + torch.randn_like(param) * random.random() * numpy.random.rand() / 100


class SecondOrder(Momentum):
    def direction(self, param):
        (curvature,) = torch.autograd.grad(param.grad, param, torch.ones_like(param), retain_graph=True)
        return param.grad / (1 + curvature.abs())

    @torch.no_grad()
    def step(self):
        self.scratch = {param: SecondOrder.direction(self, param) for g in self.param_groups for param in g["params"]}
        self.direction = self.scratch.get
        super().step()


class Modes(Momentum):
    training = False

    def train(self):
        self.training = True

    def eval(self):
        self.training = False

    def direction(self, param):
        assert self.training
        return param.grad

    def state_dict(self):
        assert not self.training
        return super().state_dict()


class ScalesTheLoss(Momentum):
    def backward(self, loss):
        (loss * 4).backward()
        self.fresh = True

    def step(self):
        del self.fresh
        super().step()


class PrivateNoise(Momentum):
    def __init__(self, params):
        super().__init__(params)
        self.noise = torch.Generator().manual_seed(0)

    def direction(self, param):
        return param.grad + torch.rand(param.shape, generator=self.noise) / 100


class OnTheParameter(Momentum):
    def direction(self, param):
        param.average = (getattr(param, "average", 0) + param.grad) / 2
        return param.average


class DropsState(Momentum):
    def state_dict(self):
        return {**super().state_dict(), "state": {}}


class CopiesFirstGroup(Momentum):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.param_groups[-1]["lr"] = self.param_groups[0]["lr"]


class SavingResets(Momentum):
    def state_dict(self):
        self.state.clear()
        return super().state_dict()


class Unsaveable(Momentum):
    def state_dict(self):
        return {**super().state_dict(), "hook": lambda: None}


class Crashes(Momentum):
    def load_state_dict(self, saved):
        os._exit(7)


class Hangs(Momentum):
    def load_state_dict(self, saved):
        time.sleep(600)


class WideState(Momentum):
    """Torch's load casts the state to the parameter's dtype."""

    def direction(self, param):
        scale = self.state[param].setdefault("scale", torch.eye(len(param)))
        return (scale @ param.grad.float().reshape(len(param), -1)).view_as(param).to(param)


class Unrepeatable(Momentum):
    def direction(self, param):
        return param.grad * random.SystemRandom().random()


class IdleState(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param].setdefault("anchor", param.detach().clone())
        super().step()


class HiddenCount(Momentum):
    calls = 0

    def step(self):
        self.calls += 1
        super().step()


@pytest.mark.parametrize(
    "optimizer",
    [GlobalNoise, SecondOrder, Modes, ScalesTheLoss, torch.optim.SGD, torch.optim.SparseAdam, "torch.optim:Muon"],
)
def test_correct_optimizers_pass(optimizer):
    assert check_optimizer(optimizer, **QUICK).verdict == "passed"


def test_the_result_has_an_entry_for_each_dtype():
    with pytest.raises(AssertionError) as raised:
        check_optimizer(torch.optim.NAdam, steps=6)
    entries = raised.value.result.properties
    assert {dtype: entry.status for dtype, entry in entries.items()} == {"float32": "holds", "bfloat16": "fails"}
    assert entries["bfloat16"].origin == "optimizer.state[*]['mu_product']"


def test_options_reach_the_constructor():
    check_optimizer(torch.optim.LBFGS, max_iter=2, **QUICK)
    check_optimizer(lambda groups, *, betas: torch.optim.AdamW(groups, betas=betas), betas=(0.5, 0.9), steps=6)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (PrivateNoise, "diverges at step 4.*not restored: optimizer.noise: this random generator"),
        (OnTheParameter, r"not restored: parameter\[\*\].average: missing"),
        (DropsState, r"not restored: optimizer.state\[\*\]\['velocity'\]: missing"),
        (CopiesFirstGroup, r"the weight head.weight.*not restored: optimizer.param_groups\[\*\]\['lr'\]"),
        (SavingResets, r"calling state_dict\(\) changes the run"),
        (Unsaveable, "cannot be saved"),
        (Crashes, "crash: the process exited with code 7"),
    ],
)
def test_faults_are_caught_and_named(optimizer, message):
    with pytest.raises(AssertionError, match=f"(?s)float32 fails.*{message}"):
        check_optimizer(optimizer, **QUICK)


def test_a_hang_in_the_load_fails():
    with pytest.raises(AssertionError, match=r"(?s)hang: .*load_state_dict"):
        check_optimizer(Hangs, timeout=3, **QUICK)


def test_state_that_the_load_rounds():
    with pytest.raises(AssertionError, match=r"(?s)bfloat16 fails.*'scale'\]: float32 became bf.*float32 holds"):
        check_optimizer(WideState, steps=6)


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (Unrepeatable, {}, "two uninterrupted runs disagree"),
        (IdleState, {}, "skips the load has the same weights.*anchor"),
        (Momentum, {"lr": 0.0}, "the weights do not move"),
        (torch.optim.SparseAdam, {"lr": float("inf")}, "checkpoint: FloatingPointError: the weights overflow"),
        (lambda groups: os._exit(1), {}, "the uninterrupted run broke down"),
    ],
)
def test_what_cannot_be_judged_does_not_pass(optimizer, options, message):
    with pytest.raises(CannotRun, match=f"cannot be judged.*{message}"):
        check_optimizer(optimizer, **QUICK, **options)


def test_lost_state_without_effect_is_a_warning():
    with pytest.warns(UserWarning, match="without effect so far: optimizer.calls"):
        check_optimizer(HiddenCount, **QUICK)


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        ("torch.optim.Adam", {}, "is not MODULE:CLASS"),
        ("torch.optim:Adamm", {}, "has no attribute 'Adamm'$"),
        ("torch.optim:Adam", {"rate": 1}, "unexpected keyword argument 'rate'"),
        ("torch.optim:Adam", {"steps": 2}, "at least 4"),
        ("torch.optim:Adam", {"dtypes": []}, "one or more of"),
        ("torch.optim:Adam", {"lr": threading.Lock()}, "cannot be sent to a worker"),
        ("torch.optim:Adam", {"device": "gpu"}, "no device 'gpu'"),
        (Momentum([torch.zeros(1)]), {}, "pass an optimizer class"),
        (lambda groups: None, {}, "has no step"),
    ],
)
def test_bad_usage(optimizer, options, message):
    with pytest.raises(UsageError, match=message):
        check_optimizer(optimizer, **options)


def command(*words):
    parser = argparse.ArgumentParser()
    optimizer_command.add_arguments(parser)
    return optimizer_command.run(parser.parse_args([*words, "--steps", "6"]))


@pytest.mark.parametrize(
    ("words", "code", "verdict"),
    [
        ("torch.optim:Adam -o amsgrad=true -o betas=(0.5,0.9) --dtype float32", 0, "passed"),
        ("torch.optim:NAdam --dtype bfloat16", 1, "failed"),
        (f"{os.path.relpath(__file__)}:Unrepeatable --dtype float32", 3, "incomplete"),
    ],
)
def test_command(words, code, verdict, capsys):
    assert command(*words.split()) == code
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"{verdict}: ")


@pytest.mark.parametrize("option", ["lr", "=1", "betas=(0.9,"])
def test_command_refuses_a_malformed_option(option):
    with pytest.raises(UsageError, match="--option"):
        command("torch.optim:Adam", f"--option={option}")


def test_command_imports_no_torch():
    code = "import sys, conformance.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=os.path.dirname(os.path.dirname(__file__)))
