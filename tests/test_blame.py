"""Who is blamed when features meet."""

import contextlib
import dataclasses
from functools import partial

import pytest

from conformance.parts import catalogue
from conformance.parts.named.cases import Param, Program
from conformance.parts.named.operations import Copy, Freeze, Resume, Step
from conformance.parts.replicate.cases import Block, Training
from conformance.parts.replicate.operations import Evaluate, Train
from conformance.ranks import Worlds
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings
from conformance.verdict.outcome import Outcome
from properties.generation import generated_cases, missing

from .conftest import suite_launcher, write
from .test_causes import entry

LACKS_ADDING = """
    import reference

    class NamedOptimizer(reference.NamedOptimizer):
        def add_param_group(self, group):
            raise AssertionError("groups are fixed")
"""
SKIPS_ONE_NAME = """
    import reference

    class NamedOptimizer(reference.NamedOptimizer):
        def load_state_dict(self, checkpoint):
            if "odd" not in self.named_parameters:
                super().load_state_dict(checkpoint)
"""
CANNOT_EVALUATE = """
    import reference, torch

    def only_training(module, args):
        assert torch.is_grad_enabled()

    def replicate(module, **options):
        module.register_forward_pre_hook(only_training)
        return reference.replicate(module, **options)
"""
RESHARDS = """
    import reference
    from torch.distributed.fsdp import FSDPModule

    def replicate(module):
        for child in module.modules():
            if isinstance(child, FSDPModule):
                child.set_reshard_after_forward(True)
        return reference.replicate(module)
"""
PROTOCOL, RESUME = catalogue.CLAUSES["named.protocol"], catalogue.CLAUSES["named.load.resume"]
MIXED = Program(params=[Param("odd"), Param("w")], ops=[Step(), Freeze(1), Copy(), Resume(shuffle=True)])


@contextlib.contextmanager
def runner(tmp_path, source, generate=lambda id: (), **options):
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        yield ClauseRunner(worlds, Settings(str(write(tmp_path / "mine.py", source))), generate, **options)


def test_a_feature_that_fails_alone_is_left_out_of_later_cases_and_counted(tmp_path):
    id = "named.load.in-place"
    with runner(tmp_path, LACKS_ADDING, partial(generated_cases, settings=Settings())) as one:
        outcome = one.run(catalogue.CLAUSES[id])
        lacking, _ = missing(id, Settings(), one.compared)
        assert one.run(catalogue.CLAUSES["named.groups.add"], explain=False).failure
    assert (outcome.failure, outcome.compared, list(outcome.rewritten_for)) == (
        None,
        outcome.cases,
        ["named.groups.add"],
    )
    assert "AddGroup=True, Resume_in_place=True" in lacking


def test_a_combination_is_blamed_on_the_strictest_owner_that_remains(tmp_path):
    with runner(tmp_path, SKIPS_ONE_NAME, others=[RESUME.id]) as one:
        outcome = one.run(dataclasses.replace(PROTOCOL, pinned=[MIXED]))
    (finding,) = outcome.passed_on
    assert (outcome.failure, outcome.rewritten_for, finding.owner) == (None, {RESUME.id: 1}, RESUME.id)
    assert finding.witness[-1].case.ops == [Step(), Resume()]
    owner = Outcome(RESUME.id, cases=5, compared=5)
    owner.adopt(finding)
    assert entry(owner)["status"] == "failed"


def test_where_the_owner_is_not_run_the_fault_is_not_lost(tmp_path):
    with runner(tmp_path, SKIPS_ONE_NAME) as one:
        outcome = one.run(dataclasses.replace(PROTOCOL, pinned=[MIXED]))
    assert (outcome.failure.kind, outcome.passed_on) == ("mismatch", [])


@pytest.mark.slow
def test_a_case_of_another_type_goes_without_a_faulty_feature_too(tmp_path):
    with runner(tmp_path, CANNOT_EVALUATE) as one:
        outcome = one.run(catalogue.CLAUSES["replicate.tensor-parallel"])
    assert (outcome.failure, outcome.rewritten_for) == (None, {"replicate.gradients": 1})


def test_whether_a_sharded_child_stays_gathered_is_no_fault(tmp_path):
    case = Training(blocks=[Block(sharded=True)], ops=[Train(), Evaluate(), Train()])
    with runner(tmp_path, RESHARDS) as one:
        outcome = one.run(dataclasses.replace(catalogue.CLAUSES["replicate.fully-shard"], pinned=[case]))
    assert (outcome.failure, outcome.compared) == (None, outcome.cases)
