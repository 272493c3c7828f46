"""The optimizer check with optimizers that span ranks, step every n-th call, or couple their groups."""

import argparse
import os
import sys

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from conformance.cli import optimizer as optimizer_command
from conformance.errors import CannotRun, UsageError
from torchcert import check_optimizer

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each worker would import pytest
pytestmark = pytest.mark.filterwarnings("error")
QUICK = {"steps": 6, "dtypes": ["float32"]}


def command(capsys, *words):
    parser = argparse.ArgumentParser()
    optimizer_command.add_arguments(parser)
    code = optimizer_command.run(parser.parse_args([*words, "--dtype=float32"]))
    return code, capsys.readouterr().out


class SavesOneShard(ZeroRedundancyOptimizer):
    def state_dict(self):
        saved = super().state_dict()
        return {**saved, "state": {0: saved["state"][0]}}


def test_state_on_several_ranks():
    check_optimizer(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, **QUICK)
    with pytest.raises(AssertionError, match=r"(?s)it diverges.*exp_avg.*a process group of 2"):
        check_optimizer(SavesOneShard, optimizer_class=torch.optim.Adam, **QUICK)


def test_a_fault_on_the_last_rank():
    class LoadsOnTwoRanks(torch.optim.Adam):
        def load_state_dict(self, saved):
            if dist.get_rank() < 2:
                super().load_state_dict(saved)

    with pytest.raises(AssertionError, match=r"it diverges.*\(rank 2\)"):
        check_optimizer(LoadsOnTwoRanks, {"world_size": 3}, **QUICK)


def test_a_process_group_that_only_saving_needs():
    class WaitsToSave(torch.optim.Adam):
        def state_dict(self):
            dist.barrier()
            return super().state_dict()

    check_optimizer(WaitsToSave, **QUICK)


def test_a_factory_may_set_up_its_own_process_group():
    def build(groups):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if not hasattr(dist, "joined"):
            dist.joined = dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return torch.optim.Adam(groups)

    check_optimizer(build, **QUICK)


class EveryThird(torch.optim.Adam):
    calls = 0

    def zero_grad(self):
        if self.calls == 0:
            super().zero_grad()

    def step(self):
        self.calls = (self.calls + 1) % 3
        if self.calls == 0:
            super().step()


@pytest.mark.slow
def test_saves_are_made_only_where_they_are_allowed(capsys):
    class Forgets(EveryThird):
        def load_state_dict(self, saved):
            assert self.calls == 0

    assert command(capsys, f"{__file__}:EveryThird", "--steps=12")[0] == 1
    code, output = command(capsys, f"{__file__}:EveryThird", "--steps=13", "--save-every=3")
    assert code == 0 and "resumed after step 3 or 9" in output
    with pytest.raises(AssertionError, match="resumed after step 9, it diverges at step 12"):
        check_optimizer(Forgets, {"save_every": 3}, steps=12, dtypes=["float32"])


class CachesTheRate(torch.optim.SGD):
    noise = 0.0

    @torch.no_grad()
    def step(self):
        rate = None
        for group in self.param_groups:
            rate = rate or group["lr"]
            for param in group["params"]:
                param.sub_(param.grad + self.noise * torch.randn_like(param), alpha=rate)


class NoisyAndCachesTheRate(CachesTheRate):
    noise = 0.01


@pytest.mark.parametrize("optimizer", [CachesTheRate, NoisyAndCachesTheRate])
@pytest.mark.slow
def test_coupled_groups_warn_and_fail_if_declared_independent(optimizer):
    with pytest.warns(UserWarning, match=r"the groups are coupled: group 1 .* at step 1: the weight head\.weight"):
        check_optimizer(optimizer, **QUICK)
    with pytest.raises(AssertionError, match="fails: the groups are coupled"):
        check_optimizer(optimizer, {"independent_groups": True}, **QUICK)


@pytest.mark.parametrize(
    "optimizer", [torch.optim.AdamW, lambda groups: torch.optim.AdamW([{**groups[0], "lr": 0.1}, *groups[1:]])]
)
def test_independent_groups_pass(optimizer):
    check_optimizer(optimizer, {"independent_groups": True}, **QUICK)


def of_model(model):
    return torch.optim.Adam(model.parameters())


@pytest.mark.slow
def test_a_factory_that_takes_the_model_has_no_groups_of_ours(capsys):
    assert "driven with the model, a scheduler" in command(capsys, f"{__file__}:of_model", "--steps=6")[1]
    with pytest.raises(CannotRun, match="independent groups could not be tested: it is driven with the model"):
        check_optimizer(of_model, {"independent_groups": True}, **QUICK)


def test_the_settings_take_no_keyword_from_the_constructor():
    options = {"settings": 1, "world_size": 2, "save_every": 3, "independent_groups": 4}

    def build(groups, **given):
        assert given == options
        return torch.optim.SGD(groups)

    check_optimizer(build, **options, **QUICK)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ranks": 2}, "no setting 'ranks'"),
        ({"world_size": 0}, "world_size must be a whole number of at least 1, not 0"),
        ({"save_every": 2}, "steps must be a whole number of at least 8, not 6"),
        ({"independent_groups": "no"}, "True or False"),
        (0.01, "the settings are a float"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(UsageError, match=message):
        check_optimizer(torch.optim.SGD, settings, **QUICK)
