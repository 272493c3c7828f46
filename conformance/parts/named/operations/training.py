"""Steps, and what a training loop does between them."""

from dataclasses import dataclass

from conformance import causes
from conformance.clauses.case import count, index
from conformance.clauses.ownership import owned
from conformance.clauses.transcript import call, within
from conformance.compare import expect

from ..cases import Op, ProgramState
from ..comparisons import compare_live_state
from ..pair import OptimizerPair
from ..source import SCHEDULERS

CLOSURES = {
    "positional": "returned = optimizer.step(closure)",
    "keyword": "returned = optimizer.step(closure=closure)",
    "none": "returned = optimizer.step(None)",
    "raising": "returned = 'an exception'\nwith suppress(Interruption):\n    returned = optimizer.step(interrupt)",
}
_CLOSURE_RESULTS = {"positional": "torch.tensor(2.5)", "keyword": "0.0"}


class UsesParamGroups(Op):
    """An operation that goes through `optimizer.param_groups`. Core does not require that to work after a load."""

    def required_flags(self, state: ProgramState) -> set[str]:
        if state.loaded:
            return {"live_groups"}
        return set()


@dataclass(frozen=True)
class Step(Op):
    """Set gradients and step. With a closure, compare what `step` returns, the gradients, and the grad mode."""

    times: int = count(1)
    skip: list[int] = owned("named.step", [])  # the parameters without a gradient
    scale: float = owned("named.step", 1.0)  # of the gradients
    closure: str = owned("named.step", "", by_value=True)

    def update_state(self, state: ProgramState) -> None:
        state.steps += self.times
        if self.closure in _CLOSURE_RESULTS:  # the closure gives every parameter a gradient
            state.add_state(state.trainable)
        elif self.closure != "raising":
            state.add_state(state.trainable.difference(state.names_at(self.skip)))

    def run(self, pair: OptimizerPair) -> None:
        first = pair.steps + 1
        pair.steps += self.times
        if self.closure in _CLOSURE_RESULTS:
            pair.run_on_both(f"closure = Closure(params, returns={_CLOSURE_RESULTS[self.closure]})")
        if self.times > 1:
            loop = f"for step in range({first}, {pair.steps + 1})"
            pair.run_on_both(within(loop, self._one_step(pair.state, "step")))
        else:
            pair.run_on_both(self._one_step(pair.state, str(first)))
        if self.closure:
            pair.expect_same("returned")
            pair.expect_same("{name: param.grad for name, param in params.items()}")
        if self.closure in _CLOSURE_RESULTS:
            pair.expect_same("closure.grad_modes")
        if pair.state.has_step_hooks:
            pair.expect_same("log")
            pair.run_on_both("log.clear()")

    def _one_step(self, state: ProgramState, seed: str) -> str:
        keywords = {}
        if self.skip:
            keywords["but"] = repr(state.names_at(self.skip))
        if self.scale != 1:
            keywords["scale"] = repr(self.scale)
        lines = [call("set_gradients", "params", seed, **keywords), CLOSURES.get(self.closure, "optimizer.step()")]
        if state.scheduler:
            lines.append("scheduler.step()")
        return "\n".join(lines)


@dataclass(frozen=True)
class Freeze(Op):
    """Freeze a parameter, or unfreeze it if it is frozen."""

    owner = "named.step"
    param: int = index()

    def update_state(self, state: ProgramState) -> None:
        state.frozen ^= set(state.names_at([self.param]))

    def run(self, pair: OptimizerPair) -> None:
        (name,) = pair.state.names_at([self.param])
        pair.run_on_both(f"params[{name!r}].requires_grad_({name in pair.state.frozen})")


@dataclass(frozen=True)
class ReadState(Op):
    """Compare `optimizer.state`."""

    owner = "named.step"

    def run(self, pair: OptimizerPair) -> None:
        compare_live_state(pair)


@dataclass(frozen=True)
class Look(Op):
    """Read each trained parameter's state as a logger would. In `torch.optim` that leaves an empty entry."""

    owner = "named.step"

    def update_state(self, state: ProgramState) -> None:
        state.looked_at.update(state.grouped)

    def run(self, pair: OptimizerPair) -> None:
        pair.tested.run(
            f"for name in {pair.state.grouped}:\n    with suppress(KeyError):\n        optimizer.state[params[name]]"
        )


@dataclass(frozen=True)
class Schedule(UsesParamGroups):
    """Attach a learning-rate scheduler, which every later step advances."""

    owner = "named.step"
    kind: str = owned("named.step", "step")
    momentum: str = owned("named.protocol", "")  # a scheduler that also cycles momentum, and so reads `defaults`

    def ready(self, state: ProgramState) -> bool:
        return not state.scheduler and (not self.momentum or state.wrapped.has_momentum)

    def update_state(self, state: ProgramState) -> None:
        state.scheduler = self.momentum or self.kind

    def run(self, pair: OptimizerPair) -> None:
        pair.run_on_both(f"scheduler = {SCHEDULERS[self.momentum or self.kind]}")


@dataclass(frozen=True)
class BuildAnother(Op):
    """Step a second optimizer that has the same names for other parameters. The first must not be affected."""

    owner = "named.construct"

    def run(self, pair: OptimizerPair) -> None:
        pair.tested.run(
            "others = {name: nn.Parameter(randn((3, 2), name)) for name in reversed(params)}\n"
            f"another = NamedOptimizer(others, {pair.tested.wrapped_class_source}, lr=0.5)\n"
            "set_gradients(others, 0)\n"
            "another.step()"
        )
        is_optimizer = pair.tested.read("isinstance(optimizer, optim.Optimizer)")
        # Existing known-failure files list this failure under the name of a wrong value.
        cause = causes.WRONG_VALUE._replace(harm=causes.NOT_OFFERED)
        expect.that(is_optimizer, "it is not a torch.optim.Optimizer", cause)
