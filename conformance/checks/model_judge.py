"""The last run of the model check: the recorded steps under the user's wrapper, compared with DDP's."""

import torch
from torch import Tensor, nn

from ..compare import expect, tolerance
from ..compare.closeness import Closeness
from ..compare.gathering import assign, whole
from ..errors import CannotRun, Mismatch
from .model_ddp import plain_ddp
from .model_job import Comparison
from .model_run import Run, restore
from .model_step import Gradient, State, Step
from .record import Stored


class WrappedRun(Run):
    def build(self) -> None:
        super().build()
        start: State = self.record.read("start")
        restore(dict(self.model.named_parameters()), start.weights)
        restore(dict(self.model.named_buffers()), start.buffers)
        self._names = start.weights.keys()

    def wrap(self) -> None:
        wrapped = self.job.wrap(self.model)
        self.called = self.model if wrapped is None else wrapped
        # The wrapper may hold the model, be the model, or hold a copy of it.
        candidates = [*self.called.modules(), self.model] if isinstance(self.called, nn.Module) else [self.model]
        inner = next((module for module in candidates if dict(module.named_parameters()).keys() == self._names), None)
        if inner is None:
            raise CannotRun("the wrapper renames or flattens the parameters, so they cannot be matched with DDP's")
        self.model = inner

    def compare(self, number: int) -> Comparison:
        step: Step = self.record.read(f"step {number}")
        if number > 1:  # DDP's own update, so that the weights stay equal to the bit and round-off cannot build up
            for name, param in self.model.named_parameters():
                assign(param, step.before.weights[name].load())
        self.draw_batch(number)  # for its effect on any state that it shares with the loss
        self.batch = step.batch
        self.differentiate(number)

        # No loop ends early, because gathering a tensor is collective.
        result, buffers = Comparison(ignored=step.ignored), dict(self.model.named_buffers())
        for name, param in self.model.named_parameters():
            difference = _difference(f"the weight {name}", _whole(param), step.after.weights[name], exact=True)
            result.weights = result.weights or difference
            self._compare_gradient(name, _whole(param.grad), step.gradients.get(name), result)
        for name, stored in step.after.buffers.items():
            difference = _difference(f"the buffer {name}", _whole(buffers.get(name)), stored, exact=False)
            result.buffers = result.buffers or difference
        return result

    def _compare_gradient(self, name: str, found: Tensor | None, expected: Gradient | None, result: Comparison) -> None:
        what = f"the gradient of {name}"
        if found is None or expected is None or (found.shape, found.dtype) != _form(expected.value):
            stored = expected.value if expected else None
            result.gradients = result.gradients or _difference(what, found, stored, exact=True)
            return
        leeway, value = expected.leeway, expected.value.load()
        if not leeway.zero:
            result.nonzero.add(name)
            result.shows_halving |= {name} if expected.halving_margin > leeway.allowed else set()
            result.shows_no_averaging |= {name} if expected.own_margin > leeway.allowed else set()
        if torch.equal(found, value):
            return
        excess, difference = _furthest(what, found, value, expected.mass.load(), value.dtype, self.size, leeway.allowed)
        if difference and excess <= leeway.unsure and tolerance.distance(found, value)[1] <= leeway.unsure_norm:
            result.unsure = result.unsure or difference
        else:
            result.gradients = result.gradients or difference


class RepeatedRun(WrappedRun):
    """The control of a failure: plain DDP in the wrapper's place must pass."""

    def wrap(self) -> None:
        self.called = plain_ddp(self.job, self.model)


def _furthest(
    what: str, found: Tensor, expected: Tensor, mass: Tensor, dtype: torch.dtype, ranks: int, leeway: float
) -> tuple[float, str]:
    """By how much an element exceeds the round-off of the reduction, and a description if that is above `leeway`."""
    most, difference, start = leeway, "", 0
    for actual, wanted, size in tolerance.pieces(found, expected, mass):
        error, bound = (actual - wanted).abs().nan_to_num(torch.inf, torch.inf), tolerance.mean_of(size, dtype, ranks)
        at = int((error - bound).argmax())
        if error[at] - bound[at] > most:
            most = float(error[at] - bound[at])
            index = tuple(map(int, torch.unravel_index(torch.tensor(start + at), mass.shape)))
            remark = f" (off by {error[at]:.3g}, tolerance {bound[at] + leeway:.3g})"
            difference = str(
                expect.differs(what + expect.at_index(index), actual[at].item(), wanted[at].item(), remark)
            )
        start += len(error)
    return most, difference


def _difference(what: str, found: Tensor | None, stored: Stored | None, exact: bool) -> str:
    expected = None if stored is None else stored.load()
    try:
        if exact or found is None or expected is None:
            expect.same(what, found, expected)
        elif (found.shape, found.dtype) != (expected.shape, expected.dtype) or not torch.equal(found, expected):
            closeness = Closeness()
            closeness.add(1, what, found, expected, tolerance.computed(expected))
            closeness.conclude()
    except Mismatch as mismatch:
        return str(mismatch).removeprefix("step 1: ")
    return ""


def _form(stored: Stored) -> tuple[tuple[int, ...], torch.dtype]:
    return stored.shape, stored.dtype


def _whole(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else whole(tensor).detach().to_dense().cpu()
