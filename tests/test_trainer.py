"""The part `trainer` on ranks: who is blamed for what."""

import contextlib
import runpy
import sys
from dataclasses import replace

import pytest

from conformance import reproducer
from conformance.parts import catalogue
from conformance.parts.trainer.cases import Job, Overflow, Resume, Steps
from conformance.ranks import Worlds
from conformance.runner import reproducer_script
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings

from .conftest import suite_launcher, write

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


@pytest.mark.slow
def test_a_failure_is_passed_on_only_to_a_clause_that_is_seen_to_fail(lacking):
    case = replace(SCHEDULED, tied="module")
    assert lacking("trainer.tied", case, generated=(SCHEDULED,)).rewritten_for == {"trainer.schedule": 1}
    assert lacking("trainer.tied", case).failure.kind == "mismatch"  # no pinned case of trainer.schedule has groups


def test_a_fault_of_several_ranks_is_not_blamed_on_the_resume_that_brings_them(lacking):
    outcome = lacking("trainer.reshard", Job(ranks=1, groups="two", ops=[Steps(), Resume(ranks=2), Steps(2)]))
    assert (outcome.failure, outcome.rewritten_for) == (None, {"trainer.groups": 1})


@pytest.mark.slow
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
    script = write(
        tmp_path / "again.py", reproducer_script.script(catalogue.CLAUSES[outcome.id], outcome, lacking.settings)
    )
    monkeypatch.setattr(reproducer, "LocalLauncher", lambda _: contextlib.nullcontext(suite_launcher()))
    for arguments, code in (([], 1), (["reference"], 0)):
        monkeypatch.setattr(sys, "argv", ["again.py", *arguments])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(script), run_name="__main__")
        assert stop.value.code == code
