"""Operations that check the interface of `replicate`: what it returns, and which calls it refuses.

Plain DDP has another interface, so these assertions run on the implementation's side alone.
"""

from dataclasses import dataclass

from conformance.clauses.ownership import owned
from conformance.compare import expect
from conformance.ranks import hardware

from ..cases import Op, TrainingState
from ..side import Side

REFUSED = {
    "deepcopy": "copy.deepcopy(replicated)",
    "parent": "copy.deepcopy(nn.Sequential(replicated))",
    "again": "replicate(replicated)",
    "other-options": "replicate(replicated, find_unused_parameters=True, bucket_cap_mb=1)",
}
BAD_DEVICES = {"string": "str(device)", "float": "0.0", "list": "[device]"}


@dataclass(frozen=True)
class Inspect(Op):
    """The replicated model is the same object, of the same class and with the same parameters."""

    owner = "replicate.in-place"

    def run(self, side: Side) -> None:
        side.run("log.append(structure_of(model))")
        if not side.is_implementation or side.case.siblings:
            return
        expect.interface(side.read("replicated is model"), "it returned another object")
        side.original.expect_same_class(side.model)
        if not side.state.changed and not side.paths_with("sharded"):
            side.original.expect_same_parameters(side.model)


@dataclass(frozen=True)
class Refuse(Op):
    """One of the `REFUSED` calls."""

    owner = "replicate.refusals"
    call: str = owned("replicate.refusals", "deepcopy", by_value=True)

    def possible(self, state: TrainingState) -> bool:
        return not state.case.siblings

    def run(self, side: Side) -> None:
        side.expect_refusal(REFUSED[self.call], REFUSED[self.call], AssertionError)


@dataclass(frozen=True)
class RefuseDevice(Op):
    """A `device_id` of a wrong type."""

    owner = "replicate.device-id"
    kind: str = owned("replicate.device-id", "string", by_value=True)

    def run(self, side: Side) -> None:
        source = f"replicate(nn.Linear(2, 2).to(device), device_id={BAD_DEVICES[self.kind]})"
        side.expect_refusal(source, f"a {self.kind} for device_id", RuntimeError)


@dataclass(frozen=True)
class RefuseSharded(Op):
    """A module to which `fully_shard` was itself applied."""

    owner = "replicate.fully-shard"

    def run(self, side: Side) -> None:
        side.names["mesh"] = hardware.mesh((side.subject.world_size,))
        source = "replicate(fully_shard(nn.Linear(2, 2).to(device), mesh=mesh))"
        side.expect_refusal(source, "a module that fully_shard manages", RuntimeError)
