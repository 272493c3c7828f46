"""`init_state()` in the middle of a run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from conformance.clauses.case import index
from conformance.clauses.ownership import owned
from conformance.clauses.transcript import within
from conformance.compare import expect

from ..cases import Op, Program, State
from .training import Step

if TYPE_CHECKING:
    from ..judge import Twins


@dataclass(frozen=True)
class InitState(Op):
    """Where it creates state, steps follow until `plain` has it too. Unless they may differ: then the case ends."""

    owner = "named.init-state.pure"
    without_gradient: int = index()
    twice: bool = owned("named.init-state.pure", False)
    first: bool = owned("named.init-state.pure", False)  # before any step

    def phase(self, case: Program) -> int:
        return -self.first

    def ready(self, state: State) -> bool:
        return not state.wrapped.sparse and state.case.optimizer != "LBFGS" and not (self.first and state.steps)

    def change(self, state: State) -> None:
        state.over = not self._trains_the_same(state)
        Step().change(state)

    def _trains_the_same(self, state: State) -> bool:
        has_eps = all(param.dtype != "float16" for param in state.case.params)
        return (state.wrapped.in_registry and has_eps) or (
            state.trainable <= state.with_state and state.case.optimizer != "Bookkeeping"
        )

    def run(self, twins: "Twins") -> None:
        theirs, state = twins.theirs, twins.state
        theirs.run(f"set_gradients(params, 0, but={state.names([self.without_gradient])})")
        gradients = expect.snapshot({name: param.grad for name, param in theirs.params.items()})
        hook = "with optimizer.register_step_post_hook(lambda *_: put(params, cloned(params, torch.ones_like)))"
        theirs.run(within(hook * state.hooked, *["optimizer.init_state()"] * (1 + self.twice)))
        theirs["log"].clear()
        expect.same("after init_state(), params", theirs.params, twins.plain.params)
        for name, param in theirs.params.items():
            zeros = expect.snapshot(torch.zeros_like(param)) if param.grad is not None else None
            expected = zeros if gradients[name] is None else gradients[name]
            expect.same(f"after init_state(), the gradient of {name!r}", expect.snapshot(param.grad), expected)
        found = twins.saved_state()
        for name, expected in twins.plain.state().items():
            expect.same(f"after init_state(), the existing state of {name!r}", found.get(name), expected)
        if self._trains_the_same(state):
            for step in [Step(skip=[self.without_gradient])] * (not state.scheduler) + [Step()]:
                step.run(twins)
            twins.stop_if_state_is_open(self.owner)
