"""Steps, and what a training loop does between them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from conformance import causes
from conformance.clauses.case import count, index
from conformance.clauses.ownership import owned
from conformance.clauses.transcript import call, within
from conformance.compare import expect

from ..cases import Op, State
from ..side import SCHEDULERS

if TYPE_CHECKING:
    from ..judge import Twins


CLOSURES = {
    "positional": "returned = optimizer.step(closure)",
    "keyword": "returned = optimizer.step(closure=closure)",
    "none": "returned = optimizer.step(None)",
    "raising": "returned = 'an exception'\nwith suppress(Interruption):\n    returned = optimizer.step(interrupt)",
}


@dataclass(frozen=True)
class Step(Op):
    times: int = count(1)
    skip: list[int] = owned("named.step", [])  # the parameters without a gradient
    scale: float = owned("named.step", 1.0)  # of the gradients
    closure: str = owned("named.step", "", by_value=True)

    def change(self, state: State) -> None:
        state.steps += self.times
        if state.wrapped.stateful and self.closure != "raising":
            skipped = state.names(self.skip) if self.closure in ("", "none") else []
            state.with_state |= state.trainable.difference(skipped)

    def run(self, twins: "Twins") -> None:
        first, twins.steps = twins.steps + 1, twins.steps + self.times
        further = {
            "but": repr(twins.state.names(self.skip)) * bool(self.skip),
            "scale": repr(self.scale) * (self.scale != 1),
        }
        if self.closure in ("positional", "keyword"):
            twins.both(
                f"closure = Closure(params, returns={'0.0' if self.closure == 'keyword' else 'torch.tensor(2.5)'})"
            )
        lines = [
            call("set_gradients", "params", "step" if self.times > 1 else str(first), **further),
            CLOSURES.get(self.closure, "optimizer.step()"),
            "scheduler.step()" * bool(twins.state.scheduler),
        ]
        twins.both(within(f"for step in range({first}, {twins.steps + 1})" * (self.times > 1), *lines))
        if self.closure:
            twins.same("returned")
            twins.same("{name: param.grad for name, param in params.items()}")
        if self.closure in ("positional", "keyword"):
            twins.same("closure.grad_modes")
        if twins.state.hooked:
            twins.same("log")
            twins.both("log.clear()")


@dataclass(frozen=True)
class Freeze(Op):
    """Or thaw, if it is frozen."""

    owner = "named.step"
    param: int = index()

    def change(self, state: State) -> None:
        state.frozen ^= set(state.names([self.param]))

    def run(self, twins: "Twins") -> None:
        (name,) = twins.state.names([self.param])
        twins.both(f"params[{name!r}].requires_grad_({name in twins.state.frozen})")


@dataclass(frozen=True)
class ReadState(Op):
    owner = "named.step"

    def run(self, twins: "Twins") -> None:
        twins.compare_live("state")


@dataclass(frozen=True)
class Look(Op):
    """Read each trained parameter's state as a logger would. In `torch.optim` that leaves an empty entry."""

    owner = "named.step"

    def change(self, state: State) -> None:
        state.looked_at |= set(state.grouped)

    def run(self, twins: "Twins") -> None:
        twins.theirs.run(
            f"for name in {twins.state.grouped}:\n    with suppress(KeyError):\n        optimizer.state[params[name]]"
        )


@dataclass(frozen=True)
class Schedule(Op):
    owner = "named.step"
    kind: str = owned("named.step", "step")
    momentum: str = owned("named.protocol", "")  # a scheduler that cycles it too, for which it needs `defaults`

    def ready(self, state: State) -> bool:
        return not state.scheduler and (not self.momentum or state.wrapped.has_momentum)

    def needs(self, state: State) -> set[str]:
        return {"live_groups"} if state.loaded else set()

    def change(self, state: State) -> None:
        state.scheduler = self.momentum or self.kind

    def run(self, twins: "Twins") -> None:
        twins.both(f"scheduler = {SCHEDULERS[self.momentum or self.kind]}")


@dataclass(frozen=True)
class BuildAnother(Op):
    """A second optimizer, with the same names for other parameters."""

    owner = "named.construct"

    def run(self, twins: "Twins") -> None:
        twins.theirs.run(
            "others = {name: nn.Parameter(randn((3, 2), name)) for name in reversed(params)}\n"
            f"another = NamedOptimizer(others, {twins.theirs.algorithm}, lr=0.5)\n"
            "set_gradients(others, 0)\n"
            "another.step()"
        )
        is_optimizer = twins.theirs.read("isinstance(optimizer, optim.Optimizer)")
        # Known-failure files have it under the name of a wrong value.
        expect.that(
            is_optimizer, "it is no torch.optim.Optimizer", causes.WRONG_VALUE._replace(harm=causes.NOT_OFFERED)
        )
