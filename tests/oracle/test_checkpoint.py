"""The reference trainer's checkpoint: what `save` accepts, `load` restores, and a refusal loses nothing."""

import collections
import dataclasses
import enum
import os
import random
import runpy
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

from conformance.ranks import run_on_ranks

from .. import loops
from ..conftest import ROOT
from .trainers import ONES, flat_weights, line, trainer, weight

pytestmark = pytest.mark.usefixtures("one_rank")
STORED = ROOT / "tests" / "stored"
TWO_GROUPS = [{"params": ["weight"], "lr": 0.1}, {"params": ["bias"], "lr": 0.001}]


def assert_resumes(build, folder, steps=2):
    unbroken = build()
    for _ in range(steps):
        unbroken.step(ONES)
    unbroken.save(folder)
    torch.load(folder / "trainer.pt", weights_only=True)
    for _ in range(3):
        unbroken.step(ONES)
    resumed = build()
    resumed.load(folder)
    for _ in range(3):
        resumed.step(ONES)
    assert flat_weights(resumed) == flat_weights(unbroken)


def assert_refused(one, folder, cause):
    one.step(ONES)
    before = flat_weights(one), repr(one.optimizer.state_dict()), torch.get_rng_state().tolist()
    with pytest.raises(RuntimeError, match=cause):
        one.load(folder)
    assert (flat_weights(one), repr(one.optimizer.state_dict()), torch.get_rng_state().tolist()) == before


class Decay:
    def __init__(self):
        self.factors = numpy.linspace(1, 0.1, 10)

    def __call__(self, step):
        return self.factors[step]


def constant(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)


@pytest.mark.parametrize(
    "recipe",
    [
        {"scheduler": lambda one: lr_scheduler.LambdaLR(one, lambda step: (1 + numpy.cos(step / 9)) / 2)},
        {"scheduler": lambda one: lr_scheduler.LambdaLR(one, Decay())},
        {"scheduler": lambda one: lr_scheduler.MultiStepLR(one, numpy.array([1, 3]))},
        {"scheduler": lambda one: lr_scheduler.ExponentialLR(one, Fraction(2, 3))},
        {"scheduler": lambda one: lr_scheduler.CyclicLR(one, 0.01, 0.1, 2, scale_fn=lambda x: 1 / x)},
        {"scheduler": lambda one: lr_scheduler.SequentialLR(one, [constant(one), lr_scheduler.StepLR(one, 1)], [3])},
        {"scheduler": lambda one: torch.optim.swa_utils.SWALR(one, 0.05, 4)},
        {"optimizer": torch.optim.Adam, "options": {"lr": numpy.float32(0.1), "weight_decay": numpy.float64(0.1)}},
        {"optimizer": torch.optim.Adam, "options": {"lr": torch.tensor(0.1)}},
        {"groups": [{"params": ["weight"], "policy": numpy.sqrt, "tags": {"head"}}]},
    ],
)
def test_any_schedule_and_options_resume_exactly(recipe, tmp_path):
    assert_resumes(lambda: trainer(**recipe), tmp_path)


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Tally:
    seen: int


class WithExtraState(nn.Linear):
    def __init__(self, extra):
        super().__init__(4, 1)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize(
    "value",
    [
        b"",
        bytearray(b"ab"),
        frozenset({(1, 2)}),
        range(1, 7, 2),
        slice(None, 3),
        collections.deque([1.5], maxlen=3),
        collections.defaultdict(list, a=[numpy.int8(3)]),
        Decimal("0.10"),
        Fraction(2, 3) ** 900,
        SimpleNamespace(path=Path("a/b")),
        numpy.arange(6, dtype="float16").reshape(2, 3).T,
        Phase.LATE,
        Pair(1, numpy.bool_(True)),
        Tally(3),
        ("torchcert.packed", "shared", "model"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_extra_state_comes_back_with_its_type(value, tmp_path):
    def build():
        return trainer(WithExtraState([Phase.EARLY, Pair(0, 0), Tally(0)]))

    saved, resumed = build(), build()
    saved.model.extra = value
    saved.save(tmp_path)
    resumed.load(tmp_path)
    assert repr(resumed.model.extra) == repr(value)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Tally(1), "needs Tally, which was not there from the start"),
        (numpy.ma.masked_array([1], [True]), "is a MaskedArray"),
        (numpy.array([None]), "is a ndarray"),
        ({torch.ones(1): 1}, "a tensor as a key"),
        (random.Random(0), "is a Random"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved_over_the_last_checkpoint(value, cause, tmp_path):
    one = trainer(WithExtraState(None))
    one.save(tmp_path)
    good = (tmp_path / "trainer.pt").read_bytes()
    one.model.extra = value
    with pytest.raises(RuntimeError, match=cause):
        one.save(tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"trainer.pt": good}


class Restless(nn.Linear):
    """Its output depends on all that `state_dict()` leaves out or cannot load."""

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("queue", torch.zeros(0))
        self.register_buffer("cache", None)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.own, self.python, self.numpy = torch.Generator(), random.Random(0), numpy.random.default_rng(0)

    def forward(self, x):
        self.calls += 1
        self.queue = torch.cat([self.queue, torch.rand(1, generator=self.own)])
        if self.cache is None:
            self.cache = torch.rand(())
        noise = self.python.random() + self.numpy.random() + random.random() + numpy.random.random()
        return super().forward(x) * (self.queue.mean() + self.cache + noise) / self.calls


def test_buffers_that_grow_and_generators_of_all_kinds_resume_exactly(tmp_path):
    assert_resumes(lambda: trainer(Restless()), tmp_path)


def test_a_trainer_that_has_run_goes_back_to_an_early_save(tmp_path):
    one = trainer(Restless(), optimizer=torch.optim.Adam)
    one.save(tmp_path)
    results = []
    for _ in range(2):
        one.step(ONES)
        results.append(flat_weights(one))
        one.load(tmp_path)
    assert results[0] == results[1]


def test_an_optimizer_for_sparse_gradients_resumes_exactly(tmp_path):
    def build():
        def loss(model, batch):
            return model(batch.long()).square().mean()

        return trainer(nn.Embedding(3, 2, sparse=True), loss, optimizer=torch.optim.SparseAdam)

    assert_resumes(build, tmp_path)


def test_groups_in_another_order_keep_their_rates_or_are_refused(tmp_path):
    trainer(groups=TWO_GROUPS).save(tmp_path)
    other = trainer(groups=[{"params": ["bias"]}, {"params": ["weight"]}])
    other.load(tmp_path)
    assert [group["lr"] for group in other.optimizer.param_groups] == [0.001, 0.1]
    trainer(groups=TWO_GROUPS, scheduler=constant).save(tmp_path)
    assert_refused(trainer(groups=TWO_GROUPS[::-1], scheduler=constant), tmp_path, "keeps its rates by position")


def tied(is_tied):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if is_tied:
        model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("saved", "live", "cause"),
    [
        ({}, {"precision": "float16"}, "use the same recipe"),
        ({"optimizer": torch.optim.Adam}, {"optimizer": torch.optim.AdamW}, r"\['Adam'\], and this trainer \['AdamW"),
        ({"scheduler": constant}, {"scheduler": lambda one: lr_scheduler.StepLR(one, 1)}, "LambdaLR.*StepLR"),
        ({}, {"groups": TWO_GROUPS}, "1 parameter groups, and this trainer 2"),
        ({"groups": TWO_GROUPS[:1]}, {"groups": TWO_GROUPS[1:]}, "other parameters"),
        ({"model": nn.Linear(4, 1).double()}, {}, "float64 in it"),
        ({"model": nn.Linear(4, 2)}, {"options": {"momentum": 0.5}}, "size mismatch"),
        ({"model": tied(False)}, {"model": tied(True)}, "are tied here"),
        ({"model": WithExtraState(Tally(0))}, {"model": WithExtraState(None)}, "refers to Tally"),
    ],
)
def test_a_checkpoint_of_another_model_or_recipe_is_refused_and_changes_nothing(saved, live, cause, tmp_path):
    trainer(**saved).save(tmp_path)
    assert_refused(trainer(**live), tmp_path, cause)


def test_a_later_format_is_refused(tmp_path):
    trainer().save(tmp_path)
    torch.save(torch.load(tmp_path / "trainer.pt") | {"format": 3}, tmp_path / "trainer.pt")
    assert_refused(trainer(), tmp_path, "format 3, and this release reads formats 1 and 2")


def momentum_and_decay():
    return line(options={"lr": 0.25, "momentum": 0.5}, scheduler=lambda one: lr_scheduler.StepLR(one, 1, 0.5))


@pytest.mark.parametrize("is_old", [False, True])
def test_no_damage_gives_another_run(is_old, tmp_path):
    one = momentum_and_decay()
    one.load(STORED)  # after one step: w = 0.5, momentum -2, rate 0.125
    one.save(tmp_path)
    sound = ((STORED if is_old else tmp_path) / "trainer.pt").read_bytes()
    damaged = [sound[:size] for size in (0, 100, len(sound) - 1)]
    damaged += [sound[:at] + bytes(32) + sound[at + 32 :] for at in range(0, len(sound) - 32, 32)]
    refused = 0
    for content in damaged:
        (tmp_path / "trainer.pt").write_bytes(content)
        one = momentum_and_decay()
        try:
            one.load(tmp_path)
        except RuntimeError:
            refused += 1
            continue
        assert is_old or content == sound  # format 1 has no checksum over its padding
        one.step([torch.ones(1, 1)])
        assert weight(one) == 0.75
    assert refused > len(damaged) / 3


def test_an_interrupted_save_leaves_only_the_earlier_one_and_raises_on_all_ranks(tmp_path):
    def interrupted():
        def half(descriptor):
            os.ftruncate(descriptor, 100)
            raise OSError("the disk is full")

        one = line()
        one.step([torch.ones(1, 1)])
        one.save(tmp_path)
        one.step([torch.ones(1, 1)])
        with mock.patch.object(os, "fsync", half), pytest.raises(RuntimeError, match=r"rank 0 cannot save .* is full"):
            one.save(tmp_path)
        resumed = line()
        resumed.load(tmp_path)
        return weight(resumed)

    assert run_on_ranks(interrupted) == [0.5, 0.5]
    assert os.listdir(tmp_path) == ["trainer.pt"]


def test_ranks_that_see_different_files_refuse_both(tmp_path):
    def load():
        for folder in "01":
            trainer().save(tmp_path / folder)
        assert_refused(trainer(), tmp_path / str(dist.get_rank()), "rank 0 has 'a file with the SHA-256")
        return True

    assert run_on_ranks(load) == [True, True]


def test_each_rank_gets_its_own_extra_state_back(tmp_path):
    def resume():
        trainer(WithExtraState(dist.get_rank())).save(tmp_path)
        resumed = trainer(WithExtraState(None))
        resumed.load(tmp_path)
        return resumed.model.extra

    assert run_on_ranks(resume) == [0, 1]


def test_it_resumes_to_the_bit_on_three_ranks(tmp_path):
    def differences():
        ids = torch.randint(13, (4, 4), generator=torch.Generator().manual_seed(dist.get_rank()))
        unbroken, resumed = trainer(loops.transformer()), trainer(loops.transformer())
        unbroken.step([ids])
        unbroken.save(tmp_path)
        resumed.load(tmp_path)
        for one in (unbroken, resumed):
            one.step([ids])
        pairs = zip(unbroken.model.parameters(), resumed.model.parameters(), strict=True)
        return sum(not torch.equal(one.grad, other.grad) for one, other in pairs)

    assert run_on_ranks(differences, 3) == [0, 0, 0]


@pytest.mark.parametrize("name", ["one-cycle", "numpy"])
def test_a_checkpoint_of_format_1_goes_on_as_its_run_did(name):
    folder = STORED / "02aaae1"

    def go_on():
        script = SimpleNamespace(**runpy.run_path(str(folder / "run.py")))
        one = script.build(name, seed=7)
        one.load(folder / name)
        script.train(one, range(3, 6))
        later = torch.load(folder / "later.pt")
        expected = {key: later[name][dist.get_rank()][key] for key in one.weights()}
        torch.testing.assert_close(one.weights(), expected, rtol=0, atol=1e-3)  # CPUs round float16 differently
        return one.scaler.get_scale()

    assert run_on_ranks(go_on) == [2.0**14] * 2


def test_a_checkpoint_of_format_1_is_refused_by_another_recipe():
    def one(**recipe):
        return trainer(nn.Linear(1, 1, bias=False), lambda model, x: model(x[:, :1]).sum(), **recipe)

    assert_refused(one(scheduler=constant), STORED, "its scheduler has")
    assert_refused(one(optimizer=torch.optim.Adam, scheduler=lambda it: lr_scheduler.StepLR(it, 1)), STORED, "betas")
