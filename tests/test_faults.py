"""A seeded share of the planted faults, and how their failures are explained. `tox -e faults` runs them all."""

import contextlib
import dataclasses
import random

import pytest

from conformance.parts import catalogue
from conformance.parts.functional.cases import Trajectory, Weight
from conformance.parts.functional.operations import Steps
from conformance.parts.replicate.cases import Block, Training
from conformance.parts.replicate.operations import CommHook, Train
from conformance.ranks import Worlds
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings

from .conftest import suite_launcher, write
from .faults.catalogue import DEVICE_FAULTS, FAULTS
from .faults.hunt import blamed, first_failure


def test_the_catalogue_covers_every_clause_and_still_applies():
    assert {fault.clause for fault in FAULTS.values()} == set(catalogue.CLAUSES)
    assert len(FAULTS) >= 100
    assert 3 * sum(fault.blind for fault in FAULTS.values()) >= len(FAULTS)
    for fault in (FAULTS | DEVICE_FAULTS).values():
        for name, text in fault.sources().items():
            compile(text, name, "exec")


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(FAULTS), 12))
@pytest.mark.slow
def test_the_clause_that_a_fault_violates_catches_it(name, tmp_path):
    assert blamed(FAULTS[name].plant(tmp_path), FAULTS[name].clause)[0] == FAULTS[name].clause


def explained(impl, clause_id, case):
    clause = dataclasses.replace(catalogue.CLAUSES[clause_id], pinned=[case])
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        return ClauseRunner(worlds, Settings(impl, profile="deep", world_sizes=(3,))).run(clause)


def test_a_numeric_failure_shrinks_to_what_matters(tmp_path):
    options = {"momentum": 0.8, "weight_decay": 0.1, "maximize": True}
    large = Trajectory(7, options=options, weights=[Weight((2, 3), "float64"), Weight(), Weight()], ops=[Steps(30)])
    outcome = explained(FAULTS["momentum-zeroed-each-step"].plant(tmp_path), "functional.step", large)
    assert outcome.witness[0].case == Trajectory(options={"momentum": 0.8}, weights=[Weight()], ops=[Steps(2)])
    assert outcome.failure.message.startswith("step 2: params[0]")
    assert [error > tolerance for error, tolerance in outcome.failure.errors] == [False, True]


def test_a_failure_shrinks_across_ranks(tmp_path):
    large = Training(
        3, [Block("conv"), Block(depth=2)], "float64", ops=[Train(), CommHook("local", late=True), Train(3)]
    )
    outcome = explained(FAULTS["late-hook-dropped"].plant(tmp_path), "replicate.comm-hook.late", large)
    (trial,) = outcome.witness
    assert (trial.world_size, trial.case.blocks, trial.case.dtype) == (2, [], "float32")


def test_a_fault_that_needs_an_earlier_case_keeps_it(tmp_path):
    source = """
        import reference
        built = []

        def NamedOptimizer(*args, **kwargs):
            built.append(1)
            return reference.NamedOptimizer(*args, **kwargs) if len(built) == 1 else None
    """
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        runner = ClauseRunner(worlds, Settings(str(write(tmp_path / "mine.py", source))))
        outcome = runner.run(catalogue.CLAUSES["named.groups.forms"])
    assert len(outcome.witness) == 2
    assert "did not recur" not in outcome.failure.message


def test_a_missing_feature_fails_its_own_clause_and_no_other(tmp_path):
    source = """
        import reference

        def replicate(module, **options):
            if "bucket_cap_mb" in options:
                raise TypeError("there are no buckets")
            return reference.replicate(module, **options)
    """
    impl = str(write(tmp_path / "mine.py", source))
    borrowers = catalogue.select(only=["replicate.gradients", "replicate.comm-hook"])
    assert first_failure(impl, borrowers, generated=False) is None
    assert first_failure(impl, catalogue.select(only=["replicate.options"]), generated=False)


def test_sparse_gradients_get_a_gloo_group_under_another_backend(tmp_path):
    source = """
        import torch.distributed as dist
        import reference

        real = dist.get_backend
        dist.get_backend = lambda group=None: "nccl" if group is None else real(group)

        def replicate(module, process_group):
            assert dist.get_backend(process_group) == "gloo"
            return reference.replicate(module, process_group=process_group)
    """
    impl = str(write(tmp_path / "mine.py", source))
    assert first_failure(impl, catalogue.select(only=["replicate.sparse"]), generated=False) is None
