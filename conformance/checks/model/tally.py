"""Compares what a wrapper left on one rank with the record of DDP's step, tensor by tensor."""

import torch
from torch import Tensor

from conformance.compare import expect, tolerance
from conformance.compare.closeness import Closeness
from conformance.errors import Mismatch

from .job import Comparison
from .run import Run, fingerprint
from .step import Gradient, Step


class Tally:
    """Keeps the first difference of each kind. The caller goes on after one, because gathering is collective."""

    def __init__(self, run: Run, step: Step) -> None:
        self._run, self._job, self._step = run, run.job, step
        self._result = Comparison(ignored=step.ignored)
        self._fingerprints: dict[str, str] = {}
        self._follows_oracle = True

    def weight(self, name: str, found: Tensor | None) -> None:
        expected = self._as_kept(self._step.after.weights[name].load(), found)
        self._result.weights = self._result.weights or _difference(f"the weight {name}", found, expected)

    def buffer(self, name: str, found: Tensor | None) -> None:
        expected = self._as_kept(self._step.after.buffers[name].load(), found)
        difference = _difference(f"the buffer {name}", found, expected)
        if difference and expected.is_floating_point():
            allowed = tolerance.computed(expected.to(self._run.precision(expected.dtype)))
            difference = _difference(f"the buffer {name}", found, expected, allowed)
        self._result.buffers = self._result.buffers or difference

    def gradient(self, name: str, found: Tensor | None) -> None:
        what, expected, result = f"the gradient of {name}", self._step.gradients.get(name), self._result
        if name not in self._step.ignored:
            self._fingerprints[name] = fingerprint(found)
        value = None if expected is None else expected.value.load()
        if found is None or expected is None or value is None or not self._has_form(found, value):
            if difference := _difference(what, found, value):
                result.gradients, self._follows_oracle = result.gradients or difference, False
            return
        self._note_controls(name, expected)
        excess, difference = self._furthest(what, found, value, expected, expected.leeway.allowed)
        if difference and not result.gradients:
            if excess <= expected.leeway.unsure and tolerance.distance(found, value)[1] <= expected.leeway.unsure_norm:
                result.unsure = result.unsure or difference
            else:
                result.gradients, result.slight = difference, tolerance.is_slight(found, value)
        if (
            expected.oracle is None
            or self._furthest(what, found, expected.oracle.load(), expected, expected.oracle_leeway)[1]
        ):
            self._follows_oracle = False

    def conclude(self) -> Comparison:
        """Collective."""
        result, first = self._result, self._run.gather(self._fingerprints)[0]
        if self._follows_oracle:
            result.gradients = result.unsure = ""
        apart = [name for name, own in self._fingerprints.items() if own != first[name]]
        if apart and not result.gradients:
            result.gradients = f"the gradient of {apart[0]} is not rank 0's to the bit, so the replicas drift apart"
        return result

    def _as_kept(self, expected: Tensor, found: Tensor | None) -> Tensor:
        """A wrapper that computes in a lower precision may keep its weights and buffers in either."""
        if found is None or self._job.compute_dtype is None or not found.is_floating_point():
            return expected
        allowed = self._run.precision(found.dtype) == getattr(torch, self._job.compute_dtype)
        return expected.to(found.dtype) if allowed and expected.is_floating_point() else expected

    def _has_form(self, found: Tensor, expected: Tensor) -> bool:
        any_float = self._job.compute_dtype or self._job.reduce_dtype or self._job.gradient
        floats = found.is_floating_point() and expected.is_floating_point()
        return found.shape == expected.shape and (found.dtype == expected.dtype or bool(any_float and floats))

    def _note_controls(self, name: str, expected: Gradient) -> None:
        if expected.leeway.zero:
            return
        self._result.nonzero.add(name)
        if expected.halving_margin > expected.leeway.allowed:
            self._result.shows_halving.add(name)
        if expected.own_margin > expected.leeway.allowed:
            self._result.shows_no_averaging.add(name)

    def _furthest(
        self, what: str, found: Tensor, value: Tensor, expected: Gradient, leeway: float
    ) -> tuple[float, str]:
        """By how much an element exceeds the round-off of the reduction, and a description if by more than `leeway`."""
        most, difference, start = leeway, "", 0
        if torch.equal(found, value):
            return most, difference
        precision = self._run.precision(value.dtype, reduced=True)
        for actual, wanted, mass in tolerance.pieces(found, value, expected.mass.load()):
            error = (actual - wanted).abs().nan_to_num(torch.inf, torch.inf)
            bound = tolerance.mean_of(mass, precision, self._run.size)
            at = int((error - bound).argmax())
            if error[at] - bound[at] > most:
                most = float(error[at] - bound[at])
                index = tuple(map(int, torch.unravel_index(torch.tensor(start + at), expected.mass.shape)))
                remark = f" (off by {error[at]:.3g}, tolerance {bound[at] + leeway:.3g})"
                where = what + expect.at_index(index)
                difference = str(expect.differs(where, actual[at].item(), wanted[at].item(), remark))
            start += len(error)
        return most, difference


def _difference(what: str, found: Tensor | None, expected: Tensor | None, allowed: float | None = None) -> str:
    try:
        if allowed is None:
            expect.same(what, found, expected)
        else:
            closeness = Closeness()
            closeness.add(1, what, found, expected, allowed)
            closeness.conclude()
    except Mismatch as mismatch:
        return str(mismatch).removeprefix("step 1: ")
    return ""
