"""`init_state()` in the middle of a run."""

from dataclasses import dataclass

import torch

from conformance.clauses.case import index
from conformance.clauses.ownership import owned
from conformance.clauses.transcript import within
from conformance.compare import expect

from ..cases import Op, Program, ProgramState
from ..comparisons import saved_state, stop_if_extra_state
from ..pair import OptimizerPair
from .training import Step

# If `init_state()` runs the user's step hooks, this one changes the weights.
_WITH_HOOK = "with optimizer.register_step_post_hook(lambda *_: copy_weights(params, cloned(params, torch.ones_like)))"


@dataclass(frozen=True)
class InitState(Op):
    """`init_state()` must change no weight, gradient or existing state.

    Steps follow, so that the plain optimizer has the new state too. Where those may differ, the case ends instead.
    """

    owner = "named.init-state.pure"
    without_gradient: int = index()
    twice: bool = owned("named.init-state.pure", False)
    first: bool = owned("named.init-state.pure", False)  # before any step

    def phase(self, case: Program) -> int:
        return -1 if self.first else 0

    def ready(self, state: ProgramState) -> bool:
        if self.first and state.steps:
            return False
        return not state.wrapped.sparse and state.case.optimizer != "LBFGS"

    def update_state(self, state: ProgramState) -> None:
        state.finished = not _later_steps_must_match(state)
        Step().update_state(state)

    def run(self, pair: OptimizerPair) -> None:
        tested, state = pair.tested, pair.state
        tested.run(f"set_gradients(params, 0, but={state.names_at([self.without_gradient])})")
        gradients = expect.snapshot({name: param.grad for name, param in tested.params.items()})
        source = "optimizer.init_state()"
        if self.twice:
            source += "\noptimizer.init_state()"
        if state.has_step_hooks:
            source = within(_WITH_HOOK, source)
        tested.run(source)
        tested["log"].clear()

        expect.same("after init_state(), params", tested.params, pair.plain.params)
        for name, param in tested.params.items():
            expected = gradients[name]
            if expected is None and param.grad is not None:  # zeros in place of None are allowed
                expected = expect.snapshot(torch.zeros_like(param))
            expect.same(f"after init_state(), the gradient of {name!r}", expect.snapshot(param.grad), expected)
        found = saved_state(pair)
        for name, expected in pair.plain.state_by_name().items():
            expect.same(f"after init_state(), the existing state of {name!r}", found.get(name), expected)

        if _later_steps_must_match(state):
            if not state.scheduler:
                Step(skip=[self.without_gradient]).run(pair)
            Step().run(pair)
            stop_if_extra_state(pair, self.owner)


def _later_steps_must_match(state: ProgramState) -> bool:
    """Whether the clause requires training to go on as it would have without `init_state()`."""
    eps_underflows = any(param.dtype == "float16" for param in state.case.params)
    if state.wrapped.has_functional_form and not eps_underflows:
        return True
    creates_no_state = state.trainable <= state.with_state
    return creates_no_state and state.case.optimizer != "Bookkeeping"  # it counts even a step without gradients
