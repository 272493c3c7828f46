"""What counts as a refusal. The checks run in this process."""

from types import SimpleNamespace

import pytest
import torch

import reference
from conformance.clauses.subject import Subject
from conformance.compare import expect, tally
from conformance.errors import Mismatch
from conformance.parts import catalogue
from conformance.parts.named.cases import Param, Program
from conformance.parts.named.operations.refusals import LoadDamaged
from conformance.parts.named.operations.training import Step


def subject(optimizer):
    return Subject(SimpleNamespace(NamedOptimizer=optimizer), torch.device("cpu"))


def asserting(*message):
    """The reference, with an `AssertionError` for each warning or refusal of a load."""

    class Asserting(reference.NamedOptimizer):
        def load_state_dict(self, checkpoint):
            own = self.state_dict()
            groups = [[group["params"] for group in one["param_groups"]] for one in (own, checkpoint)]
            if own["state"].keys() != checkpoint["state"].keys() or groups[0] != groups[1]:
                raise AssertionError(*message)
            super().load_state_dict(checkpoint)

    return subject(Asserting)


def check(id, subject):
    clause = catalogue.CLAUSES[id]
    with tally.counting() as counted:
        for case in clause.pinned:
            clause.check(subject, case)
    return counted.comparisons


@pytest.mark.parametrize("id", ["named.load.unmatched", "named.load.missing-state"])
def test_an_assert_refuses_only_with_a_message(id):
    assert check(id, asserting("the names differ"))
    with pytest.raises(Mismatch, match="raised AssertionError"):
        check(id, asserting())


def test_an_assert_does_not_stand_for_a_type_that_the_clause_names():
    with pytest.raises(Mismatch, match="raised AssertionError"):
        check("named.load.uninitialised", asserting("there is no state"))


def repairing(repair):
    """The reference, which loads `repair(saved, live)` in place of each saved entry of state."""

    class Repairing(reference.NamedOptimizer):
        def load_state_dict(self, checkpoint):
            own = self.state_dict()["state"]
            state = {name: repair(entry, own[name]) for name, entry in checkpoint["state"].items()}
            super().load_state_dict({**checkpoint, "state": state})

    return subject(Repairing)


@pytest.mark.parametrize("optimizer", ["Momentum", "Adam"])
def test_a_missing_state_key_must_be_refused_and_an_empty_entry_need_not(optimizer):
    clause = catalogue.CLAUSES["named.load.mismatch"]
    case = Program(optimizer=optimizer, params=[Param("w")], ops=[Step(), LoadDamaged(flaw="missing-key")])
    clause.check(repairing(lambda saved, live: saved or live), case)
    with pytest.raises(Mismatch, match="must be refused"):
        clause.check(repairing(lambda saved, live: {key: saved.get(key, live[key]) for key in live}), case)


@pytest.mark.parametrize("named", [(), (AssertionError,)])
def test_the_suites_own_mismatch_is_no_refusal(named):
    with pytest.raises(Mismatch, match="inner"):
        expect.refused("it", lambda: expect.that(False, "inner"), *named)
