"""Operations that train a second replicated module, which must not disturb the first."""

from dataclasses import dataclass

from conformance.clauses.ownership import owned
from conformance.clauses.transcript import within
from conformance.ranks import hardware

from ..cases import Op
from ..side import Side


@dataclass(frozen=True)
class Bystander(Op):
    """Another replicated module is trained, with other settings."""

    owner = "replicate.compose"
    sync: bool = owned("replicate.accumulate", True)

    def run(self, side: Side) -> None:
        side.run("linear = nn.Linear(4, 4).to(device); fill(linear); other = replicate(linear)")
        if not self.sync:
            side.run("other.set_requires_gradient_sync(False)")
        side.run("loss(other(batch(0))).backward()")


@dataclass(frozen=True)
class Aside(Op):
    """The last rank trains another module in a group of its own, and the others take no part."""

    owner = "replicate.groups"

    def run(self, side: Side) -> None:
        last = side.subject.world_size - 1
        side.names["last"] = last
        side.names["only_last"] = hardware.subgroup((last,))
        lines = (
            "linear = nn.Linear(4, 4).to(device); fill(linear)",
            "other = replicate(linear, process_group=only_last)",
            "loss(other(batch(0))).backward()",
        )
        side.run(within("if rank == last", *lines))
