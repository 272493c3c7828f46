"""The checks, `clause_tests` and a reproducer, on the device that TORCHCERT_DEVICE names."""

import os
import sys
from functools import partial

import pytest
import torch
from torch import nn

import reference
from torchcert import check_model, check_optimizer, check_script, check_training, clause_tests

from .. import loops
from ..conftest import ROOT, run, torchcert
from ..faults.catalogue import DEVICE_FAULTS
from ..training import parallel_loops

DEVICE = os.environ["TORCHCERT_DEVICE"]
ON_DEVICE = {"device": DEVICE, "share_devices": True}


class Loop(loops.Loop):
    def network(self):
        return super().network().to(DEVICE)


class Summing(Loop):
    def accumulate(self, batches):
        for piece in batches:
            self.loss(piece).backward()


class Dropping(Loop):
    """It saves the CPU's generator, and its dropout draws from the card's."""

    def network(self):
        return loops.transformer(dropout=0.3).to(DEVICE)

    def save(self, folder):
        super().save(folder)
        torch.save(torch.get_rng_state(), folder / f"{self.setup.rank}.generator")

    def load(self, folder):
        super().load(folder)
        torch.set_rng_state(torch.load(folder / f"{self.setup.rank}.generator"))


class Forgetful(torch.optim.Adam):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state["exp_avg"].zero_()


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 5))


def images(rank, step):
    return torch.randn(4, 3, 4, 4), torch.randint(5, (4,))


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def test_check_training_passes_a_correct_loop():
    assert check_training(Loop, loops.batch, world_sizes=[2], **ON_DEVICE).verdict == "passed"


def test_check_training_finds_a_sum():
    with pytest.raises(AssertionError, match="split fails"):
        check_training(Summing, loops.batch, only=["split"], world_sizes=[1], **ON_DEVICE)


def test_check_training_finds_that_the_cards_generator_is_lost():
    with pytest.warns(UserWarning, match="loses a global random generator"):
        check_training(Dropping, loops.batch, only=["resume"], world_sizes=[1], micro_batches=[1], **ON_DEVICE)


class Experts(parallel_loops.ExpertParallel):
    def make_model(self, *options):
        return parallel_loops.Model(*options).to(DEVICE)


def test_check_training_judges_expert_parallelism():
    options = {"only": ["split", "ranks"], "world_sizes": [2], "micro_batches": [1], "steps": 2, **ON_DEVICE}
    assert check_training(partial(Experts, experts=True), parallel_loops.batch, **options).verdict == "passed"
    with pytest.raises(AssertionError, match=r"layers\.\*\.mlp\.experts"):
        check_training(partial(Experts, experts=True, fault="experts_unscaled"), parallel_loops.batch, **options)


def test_check_script_runs_a_script_for_cuda_on_the_device(monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "training" / "scripts")
    options = {"resume": "", "world_sizes": [2], **ON_DEVICE}
    assert check_script("on_cuda.py {batch} none", only=["ranks", "split", "resume"], **options).verdict == "passed"
    with pytest.raises(AssertionError, match="split fails"):
        check_script("on_cuda.py {batch} sum", only="split", **options)


def test_check_model_passes_the_reference():
    assert check_model(network, images, loss, reference.replicate, **ON_DEVICE).verdict == "passed"


def test_check_model_finds_a_wrapper_that_does_nothing():
    with pytest.raises(AssertionError, match="step 1, rank"):
        check_model(network, images, loss, lambda model: model, **ON_DEVICE)


def test_check_optimizer_passes_adamw():
    assert check_optimizer(torch.optim.AdamW, device=DEVICE).verdict == "passed"


def test_check_optimizer_finds_lost_state():
    with pytest.raises(AssertionError, match="exp_avg"):
        check_optimizer(Forgetful, dtypes=["float32"], device=DEVICE)


test_clause = clause_tests("reference", only=["replicate.device-id"], profile="quick", **ON_DEVICE)


def test_a_reproducer_shows_a_device_fault_until_it_is_mended(tmp_path):
    fault = DEVICE_FAULTS["inputs-not-moved"]
    options = [f"--impl={fault.plant(tmp_path)}", f"--only={fault.clause}", f"--device={DEVICE}", "--share-devices"]
    result = run(torchcert("certify", "--profile=quick", *options), tmp_path)
    assert result.code == 1, result.output
    script = result.report / result.clauses[fault.clause]["failure"]["reproducer"]
    assert [run([sys.executable, script, *impl], tmp_path).code for impl in ([], ["reference"])] == [1, 0]
