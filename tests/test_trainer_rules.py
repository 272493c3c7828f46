"""What the part `trainer` demands of options, modes, buffers and loss scales, and what counts as a refusal."""

import contextlib
from dataclasses import replace

import pytest

from conformance.parts import catalogue
from conformance.parts.trainer import loss_scale
from conformance.parts.trainer.cases import OPTIONS, Job, Resume, Steps
from conformance.ranks import Worlds
from conformance.reports import wording
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings

from .conftest import suite_launcher, write

TEMPLATE = """
import dataclasses, pathlib, torch, reference
from torch.distributed import get_world_size

def make_trainer(model, recipe):
    {before}
    trainer = reference.make_trainer(model, recipe)
    {after}
    return trainer

def without(recipe, option):
    options = {{name: value for name, value in recipe.options.items() if name != option}}
    return dataclasses.replace(recipe, options=options)

def only_adam(recipe):
    if recipe.optimizer not in (torch.optim.Adam, torch.optim.AdamW):
        raise NotImplementedError("Adam or AdamW")

def forget_buffers(trainer, model):
    load, first = trainer.load, [buffer.clone() for buffer in model.buffers()]
    def forgetful(folder):
        load(folder)
        for buffer, value in zip(model.buffers(), first):
            buffer.copy_(value)
    trainer.load = forgetful

def raise_at_other_sizes(trainer, kind, always=False):
    save, load = trainer.save, trainer.load
    def save_size(folder):
        save(folder)
        (pathlib.Path(folder) / str(get_world_size())).touch()
    def load_own(folder):
        if always or not (pathlib.Path(folder) / str(get_world_size())).exists():
            raise kind("another size")
        load(folder)
    trainer.save, trainer.load = save_size, load_own
"""
RESHARD = Job(ranks=1, ops=[Steps(), Resume(2), Steps()])


@pytest.fixture
def trainer(tmp_path):
    """Changes the reference, and returns a function that runs a clause of the result."""
    with contextlib.closing(Worlds(suite_launcher())) as worlds:

        def change(before="pass", after="pass"):
            impl = write(tmp_path / "mine.py", TEMPLATE.format(before=before, after=after))
            runner = ClauseRunner(worlds, Settings(str(impl), profile="quick"))

            def run(id, *cases):
                clause = catalogue.CLAUSES[id]
                return runner.run(replace(clause, pinned=cases or clause.pinned[:1]), explain=False)

            return run

        yield change


@pytest.mark.parametrize(
    ("change", "clause"),
    [("model.eval()", "trainer.mode"), ("forget_buffers(trainer, model)", "trainer.buffers")],
)
def test_a_fault_fails_its_own_clause(trainer, change, clause):
    run = trainer(after=change)
    assert run(clause).failure.kind == "mismatch"
    assert run("trainer.step", Job(ranks=1)).failure is None


@pytest.mark.parametrize("option", sorted(set(OPTIONS) - {"foreach", "fused", "defaults"}))
@pytest.mark.slow
def test_each_option_that_changes_the_numbers_is_missed_if_dropped(trainer, option):
    run = trainer(before=f"recipe = without(recipe, {option!r})")
    for optimizer in OPTIONS[option]:
        assert run("trainer.options", Job(ranks=1, optimizer=optimizer, option=option)).failure.kind == "mismatch"


@pytest.mark.parametrize(("interval", "rises"), [(10, True), (10**9, False)])
def test_a_loss_scale_must_rise_again(trainer, interval, rises):
    # The limit is lowered in the workers, which import this implementation.
    shorter = f"import {loss_scale.__name__} as rule; rule.MOST_STEPS = 20"
    outcome = trainer(shorter, f"trainer.scaler.set_growth_interval({interval})")("trainer.loss-scale")
    if rises:
        assert (outcome.failure, outcome.compared) == (None, 1)
    else:
        assert "did not rise in 20 steps" in outcome.failure.message


def test_an_optimizer_that_is_not_offered_costs_one_clause(trainer):
    run = trainer(before="only_adam(recipe)")
    assert run("trainer.optimizers").failure.cause.harm == "not-offered"
    for id in ("trainer.step", "trainer.clip", "trainer.schedule"):
        outcome = run(id, replace(catalogue.CLAUSES[id].pinned[0], ranks=1))
        assert (outcome.failure, outcome.compared, outcome.rewritten_for) == (None, 1, {"trainer.optimizers": 1})


@pytest.mark.parametrize("kind", ["NameError", "TypeError"])
def test_an_accident_is_no_refusal(trainer, kind):
    failure = trainer(after=f"raise_at_other_sizes(trainer, {kind})")("trainer.reshard", RESHARD).failure
    assert failure.cause.name == f"refusal by {kind}"


def test_a_load_that_always_raises_has_refused_nothing(trainer):
    outcome = trainer(after="raise_at_other_sizes(trainer, ValueError, always=True)")("trainer.reshard", RESHARD)
    assert outcome.refused == 0
    assert outcome.failure or outcome.left_to == {"trainer.resume": 1}


def test_a_refusal_passes_and_is_reported(trainer):
    outcome = trainer(after="raise_at_other_sizes(trainer, ValueError)")("trainer.reshard", RESHARD)
    assert (outcome.failure, outcome.refused, outcome.refused_its_point) == (None, 1, 1)
    clause = {"id": outcome.id, "status": "passed", "cases": 1, "inapplicable": 0, "refused": outcome.refused}
    assert wording.shares(clause) == "1 refused"
    caveats = wording.caveats({"clauses": [clause], "narrowed": [], "incomplete": ""})
    assert caveats == ["Refused: all 1 case of trainer.reshard: nothing was resharded"]
