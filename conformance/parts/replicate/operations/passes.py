"""The operations that run a forward. After each pass, the side records its output, weights, gradients and buffers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformance.clauses.case import count
from conformance.clauses.ownership import owned
from conformance.clauses.transcript import call, within

from ..cases import Op, TrainingState
from ..model import ARGUMENTS
from ..side import Side

_GRADIENTS = "replicate.gradients"
_ACCUMULATE = "replicate.accumulate"
# The values of `Train.before`: what is done with the last pass's gradients. By default they are kept after a pass
# without sync, and otherwise set to None.
CLEARINGS = {
    "none": "model.zero_grad()",
    "zero": "model.zero_grad(set_to_none=False)",
    "keep": "",
    "copy": "for param in model.parameters(): param.grad = param.grad if param.grad is None else param.grad.clone()",
    "flat": "flatten_gradients(model)",
}
KEEPING = ("keep", "copy", "flat")  # these leave the gradients' values


@dataclass(frozen=True)
class Pass(Op):
    times: int = count(1)
    in_eval: bool = owned(_GRADIENTS, False)

    def advance(self, state: TrainingState) -> None:
        state.started = True

    def run(self, side: Side) -> None:
        for _ in range(self.times):
            self.run_once(side)
            self.advance(side.state)

    def run_once(self, side: Side) -> None:
        raise NotImplementedError

    def forward(
        self, side: Side, variable: str, sync: bool, part: int = 0, context: str = "", fails: bool = False
    ) -> None:
        """Runs a forward within `context`, and assigns its tensor to `variable`. Each `part` has another batch."""
        side.set_training(not self.in_eval)
        side.set_gradient_sync(sync)
        if not side.state.started:
            side.before_first_forward()

        contexts = []
        if context:
            contexts.append(context)
        if side.case.autocast:
            contexts.append("torch.autocast(device.type, torch.bfloat16)")
        if fails:
            contexts.append("suppress(Interruption)")
        source = f"{variable} = {_forward_source(side, sync, part, fails)}"
        if contexts:
            source = within(f"with {', '.join(contexts)}", source)

        if fails:
            side.run(source)
            return
        side.run(source, f"pass {side.pass_number}")
        if side.case.output:
            side.run(f"log.append(type({variable})); {variable} = model.unpacked({variable})")


def _forward_source(side: Side, sync: bool, part: int, fails: bool) -> str:
    step = str(side.pass_number)
    batch = call("batch", step)
    if part:
        batch = call("batch", step, str(part))
    if side.case.device_id in ("device", "index"):
        batch += ".cpu()"  # `replicate` must move it

    flags = {}
    if not sync:
        flags["sync"] = "False"
    if fails:
        flags["fails"] = "True"
    arguments = ARGUMENTS[side.case.arguments].format(batch, call("ForwardInfo", "rank", step, **flags))
    if side.case.compiled == "outside":
        return call("compiled", arguments)
    return call("replicated", arguments)


@dataclass(frozen=True)
class Train(Pass):
    """A forward and a backward. If gradients are synchronised, the weights are then updated."""

    before: str = owned(_GRADIENTS, "", by_value=True)  # a key of CLEARINGS
    interrupted: bool = owned(_GRADIENTS, False)  # by a no_grad forward before the backward
    probed: bool = owned(_GRADIENTS, False)  # by torch.autograd.grad before the backward
    forwards: int = owned("replicate.compose", 1)  # for the one backward
    toggled: bool = owned(_ACCUMULATE, False)  # sync is switched between forward and backward
    alternating: bool = owned(_ACCUMULATE, False)  # it is switched from each forward to the next, of at least two
    syncs = True

    @property
    def accumulates(self) -> bool:
        """Whether a rank's gradient is a sum over several forwards."""
        return self.before in KEEPING or self.forwards > 1 or self.alternating or not self.syncs

    def possible(self, state: TrainingState) -> bool:
        # DDP raises at a parameter that was used without sync, and has no gradient when it is reduced.
        discards_accumulated = state.accumulating and self.before == "none"
        has_unused_blocks = any(block.used != "always" for block in state.case.blocks)
        return not (discards_accumulated and has_unused_blocks and state.case.find_unused_parameters)

    def advance(self, state: TrainingState) -> None:
        state.started = True
        state.accumulating = not self.syncs

    def run_once(self, side: Side, before_backward: Callable[[Side], None] | None = None) -> None:
        if side.records:
            self._clear_gradients(side)
        outputs = self._run_forwards(side)
        if self.interrupted:
            self.forward(side, "_", self.syncs, context="torch.no_grad()")
        if before_backward is not None:
            before_backward(side)
        if side.stopped:
            return

        if self.toggled:
            side.set_gradient_sync(not self.syncs)
        else:
            side.set_gradient_sync(self.syncs)
        loss = _loss_source(outputs, side.case.scale)
        if self.probed:
            side.run("trained = [param for param in model.parameters() if param.requires_grad]")
            side.run(f"torch.autograd.grad({loss}, trained, retain_graph=True, allow_unused=True)")
        side.run(f"{loss}.backward()")
        side.record(side["output"])
        if self.syncs:
            side.update_weights()

    def _clear_gradients(self, side: Side) -> None:
        clearing = self.before
        if not clearing:
            clearing = "keep" if side.state.accumulating else "none"
        if CLEARINGS[clearing]:
            side.run(CLEARINGS[clearing])
        if clearing not in KEEPING:
            side.abs_grad_sums.clear()

    def _run_forwards(self, side: Side) -> list[str]:
        """Returns the variables that hold their outputs."""
        least_forwards = 2 if self.alternating else 1
        variables = ["output"]
        for number in range(2, max(self.forwards, least_forwards) + 1):
            variables.append(f"output{number}")
        sync = self.syncs
        for part, variable in enumerate(variables):
            self.forward(side, variable, sync, part)
            if self.alternating:
                sync = not sync
        return variables


def _loss_source(outputs: list[str], scale: float) -> str:
    total = " + ".join(f"loss({output})" for output in outputs)
    if scale != 1:
        return f"(({total}) * {scale})"
    if len(outputs) > 1:
        return f"({total})"
    return total


@dataclass(frozen=True)
class Accumulate(Train):
    """A forward and a backward without gradient sync."""

    owner = _ACCUMULATE
    syncs = False


@dataclass(frozen=True)
class Evaluate(Pass):
    """A forward without a graph."""

    owner = _GRADIENTS
    sync: bool = owned(_ACCUMULATE, True)
    inference: bool = owned(_GRADIENTS, False)  # under inference_mode, and not just no_grad

    def possible(self, state: TrainingState) -> bool:
        return state.started or not self.inference

    def run_once(self, side: Side) -> None:
        context = "torch.inference_mode()" if self.inference else "torch.no_grad()"
        self.forward(side, "output", self.sync, context=context)
        # After a forward alone, FSDP leaves a block gathered if it is FSDP's root. The implementation may decide that.
        for path in side.paths_with("sharded"):
            side.run(f"{path}.reshard()")
        side.record(side["output"])


@dataclass(frozen=True)
class InferFirst(Pass):
    """The very first forward runs under inference_mode."""

    owner = "replicate.inference-first"

    def possible(self, state: TrainingState) -> bool:
        return not state.started

    def phase(self, case: Any) -> int:
        return -1

    def run_once(self, side: Side) -> None:
        Evaluate(in_eval=self.in_eval, inference=True).run_once(side)


@dataclass(frozen=True)
class Abandon(Pass):
    """A forward with a graph, whose backward never comes. With `fails`, it raises on every rank."""

    owner = _GRADIENTS
    fails: bool = owned(_GRADIENTS, False)
    no_grad: bool = owned(_GRADIENTS, False)
    sync: bool = owned(_ACCUMULATE, True)

    def possible(self, state: TrainingState) -> bool:
        return self.fails or not self.no_grad

    def run_once(self, side: Side) -> None:
        context = "torch.no_grad()" if self.no_grad else ""
        self.forward(side, "output", self.sync, context=context, fails=self.fails)
        if self.fails:
            side.record(None)
        else:
            side.record(side["output"])
