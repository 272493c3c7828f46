"""Named optimizers whose checkpoints have a layout of their own. The checks run in this process."""

import pytest
import torch

import reference
from conformance.compare import tally
from conformance.errors import Mismatch
from conformance.parts import catalogue

from .test_refusals import subject

ON_THE_LAYOUT = {"named.save.format", "named.tied"} | {
    f"named.load.{name}" for name in ("partial", "mismatch", "shape", "atomic", "unmatched", "group-identity")
}


class Flat(reference.NamedOptimizer):
    def state_dict(self):
        usual = super().state_dict()
        flat = {f"state.{n}.{key}": value for n, state in usual.pop("state").items() for key, value in state.items()}
        return flat | {"groups": usual.pop("param_groups")} | usual

    def load_state_dict(self, checkpoint):
        rest = {key: value for key, value in checkpoint.items() if not key.startswith("state.")}
        state = {}
        for path in (path for path in checkpoint if path not in rest):
            name, _, key = path.removeprefix("state.").rpartition(".")
            state.setdefault(name, {})[key] = checkpoint[path]
        super().load_state_dict(self.amend({"state": state, "param_groups": rest.pop("groups")} | rest))

    def amend(self, checkpoint):
        return checkpoint


class Indexed(reference.NamedOptimizer):
    def state_dict(self):
        usual, names = super().state_dict(), list(self.named_parameters)
        groups = [group | {"params": [names.index(n) for n in group["params"]]} for group in usual["param_groups"]]
        state = {names.index(name): state for name, state in usual["state"].items()}
        return usual | {"state": state, "param_groups": groups, "names": names}

    def load_state_dict(self, checkpoint):
        names = self.names_of(checkpoint)
        groups = [group | {"params": [names[at] for at in group["params"]]} for group in checkpoint["param_groups"]]
        state = {names[at]: state for at, state in checkpoint["state"].items()}
        rest = {key: value for key, value in checkpoint.items() if key != "names"}
        super().load_state_dict(rest | {"state": state, "param_groups": groups})

    def names_of(self, checkpoint):
        return checkpoint["names"]


class ByPosition(Indexed):
    def names_of(self, checkpoint):
        return list(self.named_parameters)


class LosesTheCount(Flat):
    def amend(self, checkpoint):
        for state in checkpoint["state"].values():
            state["step"] = torch.tensor(1.0)
        return checkpoint


class LosesTheOptions(Flat):
    def amend(self, checkpoint):
        return checkpoint | {"param_groups": []}


class LosesANote(Flat):
    def amend(self, checkpoint):
        groups = [group | ({"note": "lost"} if "note" in group else {}) for group in checkpoint["param_groups"]]
        return checkpoint | {"param_groups": groups}


class IndexedWithSeveralGroups(Indexed):
    def state_dict(self):
        return (Indexed if len(self.param_groups) > 1 else reference.NamedOptimizer).state_dict(self)

    def load_state_dict(self, checkpoint):
        (Indexed if "names" in checkpoint else reference.NamedOptimizer).load_state_dict(self, checkpoint)


def found(optimizer, id):
    """The causes for which the clause's pinned cases fail."""
    clause, one, names = catalogue.CLAUSES[id], subject(optimizer), set()
    for case in clause.pinned:
        try:
            with tally.counting():
                clause.check(one, case)
        except Mismatch as mismatch:
            names.add(mismatch.cause.name)
    return names


@pytest.mark.parametrize("optimizer", [Flat, Indexed])
def test_only_the_clauses_on_the_layout_fail_and_for_that_cause(optimizer):
    ids = [clause.id for clause in catalogue.select(["named_optimizer"]) if not clause.on_ranks]
    failing = {id: names for id in ids if (names := found(optimizer, id))}
    assert failing == {id: {"other checkpoint layout"} for id in ON_THE_LAYOUT}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("optimizer", "id"),
    [
        (ByPosition, "named.load.resume"),
        (LosesTheCount, "named.load.scheduler-order"),
        (LosesTheOptions, "named.load.resume"),
        (LosesTheOptions, "named.load.stateless"),
        (LosesANote, "named.load.resume"),
        (IndexedWithSeveralGroups, "named.load.resume"),  # its layout is the usual one, so this is a fault
    ],
)
def test_a_fault_is_still_caught(optimizer, id):
    assert found(optimizer, id) == {"wrong value"}
