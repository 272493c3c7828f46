"""A resumed run has nothing but the checkpoint: no object, global, seed or hash order of the run that saved it."""

import argparse
import random
import sys

import cloudpickle
import pytest
import torch

from conformance.cli import optimizer as optimizer_command
from conformance.errors import CannotRun, UsageError
from torchcert import check_optimizer

from .conftest import write

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each worker would import pytest
pytestmark = pytest.mark.filterwarnings("error")
QUICK = {"steps": 6, "dtypes": ["float32"]}
NAMES = ("alpha", "beta", "gamma", "delta", "epsilon", "zeta")


class Scaled(torch.optim.SGD):
    """Multiplies the gradients by `factor()`."""

    def step(self):
        factor = self.factor()
        for group in self.param_groups:
            for param in group["params"]:
                param.grad.mul_(factor)
        super().step()


class InSetOrder(Scaled):
    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.sums = dict.fromkeys(NAMES, 0.0)

    def factor(self):
        self.sums = {name: self.sums[name] + len(name) + index / 7 for index, name in enumerate(NAMES)}
        return self.sums["alpha"] / self.sums["zeta"] + self.sums["beta"] / 100

    def state_dict(self):
        return {**super().state_dict(), "sums": [self.sums[name] for name in set(NAMES)]}

    def load_state_dict(self, saved):
        self.sums = dict(zip(set(NAMES), saved.pop("sums"), strict=True))
        super().load_state_dict(saved)


class InSetOrderWithNames(InSetOrder):
    def state_dict(self):
        return {**Scaled.state_dict(self), "sums": [(name, self.sums[name]) for name in set(NAMES)]}

    def load_state_dict(self, saved):
        self.sums = dict(saved.pop("sums"))
        Scaled.load_state_dict(self, saved)


class StepsInSetOrder(Scaled):
    def factor(self):
        return sum(index * NAMES.index(name) for index, name in enumerate(set(NAMES))) / 10


class DrawsWhenBuilt(Scaled):
    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.drawn = random.random()

    def factor(self):
        return self.drawn


GLOBALS = """
    import torch

    FIRST = {}

    class InModule(torch.optim.SGD):
        def step(self):
            gradient = self.param_groups[0]["params"][0].grad
            gradient.div_(FIRST.setdefault("norm", gradient.norm()))
            super().step()

    class InClass(torch.optim.SGD):
        calls = 0

        def step(self):
            InClass.calls += 1
            self.param_groups[0]["params"][0].grad.mul_(InClass.calls)
            super().step()

    class InClassAndSaved(InClass):
        def state_dict(self):
            return {**super().state_dict(), "calls": InClass.calls}

        def load_state_dict(self, saved):
            InClass.calls = saved.pop("calls")
            super().load_state_dict(saved)
"""


@pytest.mark.parametrize(("optimizer", "lost"), [(InSetOrder, "sums"), (DrawsWhenBuilt, "drawn")])
def test_what_another_process_does_differently_is_caught(optimizer, lost):
    with pytest.raises(AssertionError, match=f"(?s)it diverges.*not restored: optimizer.{lost}"):
        check_optimizer(optimizer, **QUICK)


def test_an_order_that_the_load_does_not_rely_on_is_no_fault():
    check_optimizer(InSetOrderWithNames, **QUICK)


def test_steps_that_depend_on_the_hash_seed_cannot_be_judged():
    with pytest.raises(CannotRun, match="two uninterrupted runs disagree"):
        check_optimizer(StepsInSetOrder, **QUICK)


@pytest.mark.parametrize("name", ["InModule", "InClass"])
def test_state_in_a_global_is_lost(name, tmp_path):
    with pytest.raises(AssertionError, match="it diverges"):
        check_optimizer(f"{write(tmp_path / 'with_globals.py', GLOBALS)}:{name}", **QUICK)


def test_state_in_a_global_may_be_saved(tmp_path):
    check_optimizer(f"{write(tmp_path / 'with_globals.py', GLOBALS)}:InClassAndSaved", **QUICK)


def test_runs_share_no_option():
    rate = torch.tensor(0.01)
    check_optimizer(torch.optim.Adam, lr=rate, **QUICK)
    check_optimizer(lambda groups: torch.optim.Adam(groups, lr=rate), **QUICK)


SHOUTS = """
    import torch

    class InLoad(torch.optim.SGD):
        def load_state_dict(self, saved):
            raise ValueError("\\x1b[2J")

    class InAttribute(torch.optim.SGD):
        def step(self):
            vars(self)["\\x1b[2J"] = vars(self).get("\\x1b[2J", 0) + 1
            super().step()

    def in_constructor(groups):
        raise ValueError("\\x1b[2J")
"""


def test_an_optimizer_cannot_steer_the_terminal(tmp_path, capsys):
    file = write(tmp_path / "shouts.py", SHOUTS)
    parser = argparse.ArgumentParser()
    optimizer_command.add_arguments(parser)
    assert optimizer_command.run(parser.parse_args([f"{file}:InLoad", "--steps=6", "--dtype=float32"])) == 1
    with pytest.raises(UsageError) as error:
        check_optimizer(f"{file}:in_constructor", **QUICK)
    with pytest.warns(UserWarning) as warned:
        check_optimizer(f"{file}:InAttribute", **QUICK)
    for text in (capsys.readouterr().out, str(error.value), str(warned[0].message)):
        assert "\\x1b[2J" in text and "\x1b" not in text


def test_a_set_that_is_not_saved_is_named():
    class Remembers(torch.optim.Adam):
        def step(self):
            seen = vars(self).setdefault("seen", set())
            seen.add(f"call {len(seen)}")
            super().step()

    with pytest.warns(UserWarning, match="without effect so far: optimizer.seen"):
        check_optimizer(Remembers, **QUICK)
