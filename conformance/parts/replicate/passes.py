"""The operations that run a forward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from conformance.clauses.case import count
from conformance.clauses.ownership import owned
from conformance.clauses.transcript import within

from .cases import Op, State

if TYPE_CHECKING:
    from .side import Side

_GRADIENTS, _ACCUMULATE = "replicate.gradients", "replicate.accumulate"
# What becomes of the gradients first. By default they are kept after a pass without sync, and otherwise set to None.
CLEARINGS = {
    "none": "model.zero_grad()",
    "zero": "model.zero_grad(set_to_none=False)",
    "keep": "",
    "copy": "for param in model.parameters(): param.grad = param.grad if param.grad is None else param.grad.clone()",
    "flat": "flatten_gradients(model)",
}
KEEPING = ("keep", "copy", "flat")


@dataclass(frozen=True)
class Pass(Op):
    times: int = count(1)
    in_eval: bool = owned(_GRADIENTS, False)

    def advance(self, state: State) -> None:
        state.started = True

    def run(self, side: "Side") -> None:
        for _ in range(self.times):
            self.once(side)
            self.advance(side.state)

    def once(self, side: "Side") -> None:
        raise NotImplementedError

    def call(self, side: "Side", name: str, sync: bool, *part: int, mode: str = "", fails: bool = False) -> None:
        """A forward, whose tensor goes into the variable `name`."""
        side.switch(sync, training=not self.in_eval)
        contexts = [
            mode,
            "torch.autocast(device.type, torch.bfloat16)" * side.case.autocast,
            "suppress(Interruption)" * fails,
        ]
        header = ", ".join(filter(None, contexts))
        line = f"{name} = {side.forward(sync, *part, fails=fails)}"
        side.run(within(header and f"with {header}", line), "" if fails else f"pass {len(side.records) + 1}")
        if side.case.output and not fails:
            side.run(f"log.append(type({name})); {name} = model.unpacked({name})")


@dataclass(frozen=True)
class Train(Pass):
    """A forward and a backward."""

    before: str = owned(_GRADIENTS, "", by_value=True)
    interrupted: bool = owned(_GRADIENTS, False)  # by a no_grad forward before the backward
    probed: bool = owned(_GRADIENTS, False)  # by torch.autograd.grad before the backward
    forwards: int = owned("replicate.compose", 1)
    toggled: bool = owned(_ACCUMULATE, False)  # sync is switched between forward and backward
    alternating: bool = owned(_ACCUMULATE, False)  # and from each forward to the next, of which there are at least two
    syncs = True

    @property
    def keeps(self) -> bool:
        return self.before in KEEPING or self.forwards > 1 or self.alternating or not self.syncs

    def possible(self, state: State) -> bool:
        # DDP raises at a parameter that was used without sync, and has no gradient when it is reduced.
        discards = state.accumulating and self.before == "none"
        rests = any(block.used != "always" for block in state.case.blocks)
        return not (discards and rests and state.case.find_unused_parameters)

    def advance(self, state: State) -> None:
        state.started, state.accumulating = True, not self.syncs

    def once(self, side: "Side", before_backward: Callable[["Side"], None] = lambda _: None) -> None:
        before = self.before or ("keep" if side.state.accumulating else "none")
        if CLEARINGS[before] and side.records:
            side.run(CLEARINGS[before])
        if before in ("none", "zero") and side.records:
            side.masses.clear()
        names = ["output", *(f"output{part + 1}" for part in range(1, max(self.forwards, 2 * self.alternating)))]
        for part, name in enumerate(names):
            self.call(side, name, self.syncs ^ (self.alternating and part % 2 == 1), *[part] * bool(part))
        if self.interrupted:
            self.call(side, "_", self.syncs, mode="torch.no_grad()")
        before_backward(side)
        if side.stopped:
            return
        side.switch(self.syncs ^ self.toggled)
        loss = " + ".join(f"loss({name})" for name in names)
        loss = f"(({loss}) * {side.case.scale})" if side.case.scale != 1 else f"({loss})" if len(names) > 1 else loss
        if self.probed:
            side.run("trained = [param for param in model.parameters() if param.requires_grad]")
            side.run(f"torch.autograd.grad({loss}, trained, retain_graph=True, allow_unused=True)")
        side.run(f"{loss}.backward()")
        side.record(side["output"])
        if self.syncs:
            side.update()


@dataclass(frozen=True)
class Accumulate(Train):
    owner = _ACCUMULATE
    syncs = False


@dataclass(frozen=True)
class Evaluate(Pass):
    owner = _GRADIENTS
    sync: bool = owned(_ACCUMULATE, True)
    inference: bool = owned(_GRADIENTS, False)  # and not just no_grad

    def possible(self, state: State) -> bool:
        return state.started or not self.inference

    def once(self, side: "Side") -> None:
        self.call(side, "output", self.sync, mode="torch.inference_mode()" if self.inference else "torch.no_grad()")
        side.reshard()
        side.record(side["output"])


@dataclass(frozen=True)
class InferFirst(Pass):
    owner = "replicate.inference-first"

    def possible(self, state: State) -> bool:
        return not state.started

    def phase(self, case: Any) -> int:
        return -1

    def once(self, side: "Side") -> None:
        Evaluate(in_eval=self.in_eval, inference=True).once(side)


@dataclass(frozen=True)
class Abandon(Pass):
    """A forward with a graph, whose backward never comes. With `fails`, it raises on every rank."""

    owner = _GRADIENTS
    fails: bool = owned(_GRADIENTS, False)
    no_grad: bool = owned(_GRADIENTS, False)
    sync: bool = owned(_ACCUMULATE, True)

    def possible(self, state: State) -> bool:
        return self.fails or not self.no_grad

    def once(self, side: "Side") -> None:
        self.call(side, "output", self.sync, mode="torch.no_grad()" * self.no_grad, fails=self.fails)
        side.record(None if self.fails else side["output"])
