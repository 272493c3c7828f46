"""The part `trainer` on ranks: who is blamed for what, and what the reference promises beyond the clauses."""

import contextlib
import os
import runpy
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reference
from conformance import catalogue, reproducer
from conformance.ranks import Worlds, run_on_ranks
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings
from conformance.trainer.cases import Job, Overflow, Resume, Steps

from . import loops
from .conftest import ROOT, suite_launcher, write

LACKING = """
    import dataclasses
    import torch, reference

    def make_trainer(model, recipe):
        if torch.distributed.get_world_size() > 1:
            model.first.bias.register_hook(lambda gradient: gradient * (2 if recipe.groups else 1))
        if recipe.max_grad_norm or recipe.precision == "float16":
            raise NotImplementedError("no clipping, and no loss scale")
        if recipe.scheduler and recipe.groups and len(recipe.groups) > 1:
            recipe = dataclasses.replace(recipe, scheduler=None)
        return reference.make_trainer(model, recipe)
"""
SCHEDULED = Job(ranks=1, scheduler="warm-up", groups="two")


@pytest.fixture(scope="module")
def lacking(tmp_path_factory):
    """Runs a clause on just the cases given. Other clauses have their pinned ones."""
    impl = str(write(tmp_path_factory.mktemp("lacking") / "mine.py", LACKING))
    with contextlib.closing(Worlds(suite_launcher())) as worlds:

        def run(id, case, generated=(), explain=False):
            runner = ClauseRunner(worlds, Settings(impl, profile="quick"), lambda other: generated * (other != id))
            return runner.run(replace(catalogue.CLAUSES[id], pinned=[case]), explain=explain)

        run.settings = Settings(impl)
        yield run


def test_what_is_not_offered_fails_its_own_clause(lacking):
    failure = lacking("trainer.clip", Job(ranks=1, clip=True, micro_batches=2)).failure
    assert (failure.kind, failure.message) == ("error", "NotImplementedError: no clipping, and no loss scale")


def test_other_clauses_go_without_it_and_count_that(lacking):
    outcome = lacking("trainer.tied", Job(ranks=1, tied="module", clip=True, precision="float16", micro_batches=2))
    assert (outcome.failure, outcome.compared, outcome.rewritten) == (None, 1, 1)
    assert outcome.rewritten_for == {"trainer.clip": 1, "trainer.mixed": 1}


def test_a_clause_that_cannot_do_without_it_has_compared_nothing(lacking):
    outcome = lacking("trainer.overflow", Job(ranks=1, precision="float16", ops=[Overflow(), Steps()]))
    assert (outcome.failure, outcome.compared, outcome.left_to) == (None, 0, {"trainer.mixed": 1})


def test_a_failure_is_passed_on_only_to_a_clause_that_is_seen_to_fail(lacking):
    case = replace(SCHEDULED, tied="module")
    assert lacking("trainer.tied", case, generated=(SCHEDULED,)).rewritten_for == {"trainer.schedule": 1}
    assert lacking("trainer.tied", case).failure.kind == "mismatch"  # no pinned case of trainer.schedule has groups


def test_a_fault_of_several_ranks_is_not_blamed_on_the_resume_that_brings_them(lacking):
    outcome = lacking("trainer.reshard", Job(ranks=1, groups="two", ops=[Steps(), Resume(ranks=2), Steps(2)]))
    assert (outcome.failure, outcome.rewritten_for) == (None, {"trainer.groups": 1})


def test_a_damage_that_one_rank_refuses_does_not_hide_one_that_is_accepted(tmp_path):
    source = """
        import torch, reference

        def make_trainer(model, recipe):
            trainer, name = reference.make_trainer(model, recipe), f"{torch.distributed.get_rank()}.pt"
            by = torch.distributed.get_rank()  # so that another rank's file is a wrong one
            trainer.save = lambda to: torch.save({k: v.roll(by) for k, v in model.state_dict().items()}, to / name)
            trainer.load = lambda at: model.load_state_dict({k: v.roll(-by) for k, v in torch.load(at / name).items()})
            return trainer
    """
    cases = [Job(ranks=2, ops=[Steps(), Resume(damage=kind), Steps()]) for kind in ("cut", "exchanged")]
    clause = replace(catalogue.CLAUSES["trainer.damaged"], pinned=cases)
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        outcome = ClauseRunner(worlds, Settings(str(write(tmp_path / "mine.py", source)), profile="quick")).run(clause)
    assert [one.failure.cause for one in outcome.findings] == [
        ("wrong value", "lost-state"),
        ("refusal by some ranks", "raises"),
    ]


def test_a_failure_shrinks_and_its_reproducer_runs(lacking, tmp_path, monkeypatch):
    large = replace(SCHEDULED, optimizer="adamw", ops=[Steps(2), Resume(), Steps(3)])
    outcome = lacking("trainer.schedule", large, explain=True)
    assert (outcome.witness[0].case.scheduler, outcome.witness[0].case.groups) == ("warm-up", "two")
    assert outcome.witness[0].case != large
    outcome.witness[0] = replace(outcome.witness[0], case=large)  # so that the operations are stored too
    script = write(tmp_path / "again.py", reproducer.script(catalogue.CLAUSES[outcome.id], outcome, lacking.settings))
    monkeypatch.setattr(reproducer, "LocalLauncher", lambda _: contextlib.nullcontext(suite_launcher()))
    for arguments, code in (([], 1), (["reference"], 0)):
        monkeypatch.setattr(sys, "argv", ["again.py", *arguments])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(script), run_name="__main__")
        assert stop.value.code == code


# The reference


def line(**options):
    """y = w x from w = 0, with the loss (y - 1)^2."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    recipe = reference.Recipe(lambda model, x: (model(x) - 1).square().mean(), **{"options": {"lr": 0.25}, **options})
    return reference.make_trainer(model, recipe)


def weight(trainer):
    return trainer.weights()["weight"].item()


def test_items_weigh_the_same_by_hand():
    def train():
        trainer = line(count=len)
        trainer.step([torch.full((1, 1), 5.0) if dist.get_rank() else torch.ones(3, 1)])
        return weight(trainer)

    assert run_on_ranks(train) == [1.0, 1.0]  # the gradient is -2 mean(1, 1, 1, 5)


def test_an_interrupted_save_leaves_the_earlier_one_and_raises_on_all_ranks(tmp_path):
    def interrupted():
        def half(descriptor):
            os.ftruncate(descriptor, 100)
            raise OSError("the disk is full")

        trainer = line()
        trainer.step([torch.ones(1, 1)])
        trainer.save(tmp_path)
        trainer.step([torch.ones(1, 1)])
        with mock.patch.object(os, "fsync", half), pytest.raises(RuntimeError, match=r"rank 0 cannot save .* is full"):
            trainer.save(tmp_path)
        (resumed := line()).load(tmp_path)
        return weight(resumed)

    assert run_on_ranks(interrupted) == [0.5, 0.5]


def test_it_resumes_to_the_bit_on_three_ranks(tmp_path):
    def differences():
        def build():
            return reference.make_trainer(
                loops.transformer(), reference.Recipe(lambda model, ids: model(ids).square().mean())
            )

        ids = torch.randint(13, (4, 4), generator=torch.Generator().manual_seed(dist.get_rank()))
        (unbroken := build()).step([ids])
        unbroken.save(tmp_path)
        (resumed := build()).load(tmp_path)
        for trainer in (unbroken, resumed):
            trainer.step([ids])
        pairs = zip(unbroken.model.parameters(), resumed.model.parameters(), strict=True)
        return sum(not torch.equal(one.grad, other.grad) for one, other in pairs)

    assert run_on_ranks(differences, 3) == [0, 0, 0]


def test_a_checkpoint_of_another_format_or_recipe_is_refused(tmp_path):
    def refusals():
        line().save(tmp_path)
        with pytest.raises(RuntimeError, match="use the same recipe"):
            line(precision="float16").load(tmp_path)
        dist.barrier()
        if dist.get_rank() == 0:
            saved = torch.load(tmp_path / "trainer.pt")
            torch.save(saved | {"format": saved["format"] + 1}, tmp_path / "trainer.pt")
        dist.barrier()
        with pytest.raises(RuntimeError, match="format 2, and this release reads format 1"):
            line().load(tmp_path)
        with pytest.raises(ValueError, match="no such parameter"):
            line(groups=[{"params": ["bias"]}])
        with pytest.raises(ValueError, match="got 2 micro-batches"):
            line().step([torch.ones(1, 1)] * 2)
        with pytest.raises(ValueError, match="no rank has an item"):
            line(count=len).step([torch.ones(0, 1)])
        return True

    assert run_on_ranks(refusals) == [True, True]


@pytest.mark.parametrize("options", [{"precision": torch.float16}, {"micro_batches": 0}, {"max_grad_norm": 0.0}])
def test_a_recipe_that_makes_no_sense(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        reference.Recipe(None, **options)


def stored_recipe():
    schedule = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)  # noqa: E731
    return line(options={"lr": 0.25, "momentum": 0.5}, scheduler=schedule)


def test_a_stored_checkpoint_goes_on():
    def go_on():
        (trainer := stored_recipe()).load(ROOT / "tests" / "stored")  # after one step: w = 0.5, momentum -2, rate 0.125
        trainer.step([torch.ones(1, 1)])
        return weight(trainer)

    assert run_on_ranks(go_on) == [0.75, 0.75]
