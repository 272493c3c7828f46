"""Runs a case under plain DDP and then under the implementation, and compares what each pass left behind.

Weights, buffers and outputs must be equal to the bit, since no arithmetic differs. Gradients may differ by round-off.
"""

from functools import cached_property

import torch
from torch import Tensor

from conformance.clauses import ownership
from conformance.clauses.subject import Subject, trusted
from conformance.compare import expect, tolerance
from conformance.compare.closeness import Closeness
from conformance.compare.difference import metadata_difference
from conformance.compare.gradients import ExpectedGradient
from conformance.errors import Mismatch, settled

from . import oracle
from .cases import Training
from .operations import Train
from .set_up import apply_replicate, build_model
from .side import PassRecord, Side


def play(subject: Subject, case: Training) -> None:
    """One side runs after the other, so that a collective which the implementation leaves out cannot meet DDP's."""
    case = case.effective()
    with trusted():
        ddp = Side(subject, case)
        run_case(ddp)
        ddp.abs_grad_sums.average_over_ranks()
    implementation = Side(subject, case, ddp)
    try:
        run_case(implementation)
        try:
            _compare(implementation, ddp)
        except Mismatch as mismatch:
            raise settled(mismatch) from None
    finally:
        for side in (implementation, ddp):
            side.names.clear()  # its functions refer back to it, and would keep the model until a garbage collection


def run_case(side: Side) -> None:
    """Builds the model, replicates it, and runs the operations."""
    build_model(side)
    for op in side.case.ops:
        if op.before_call:
            op.run(side)
        else:
            op.prepare(side)
    apply_replicate(side)
    for op in side.case.ops:
        if not op.before_call and not side.stopped:
            op.run(side)
        op.advance(side.state)


def _compare(implementation: Side, ddp: Side) -> None:
    passes = _PassComparison(ddp)
    for step, (found, expected) in enumerate(zip(implementation.records, ddp.records, strict=False), 1):
        passes.compare(step, found, expected)
    passes.closeness.conclude()
    if not implementation.stopped:
        expect.same("the arguments that forward got", implementation.model.calls_seen, ddp.model.calls_seen)
        expect.same("log", implementation["log"], ddp["log"])
        _compare_buckets(implementation, ddp)


class _PassComparison:
    """Compares passes with DDP's, and collects the outcome in `closeness`."""

    def __init__(self, ddp: Side) -> None:
        self._ddp = ddp
        self.closeness = Closeness()

    def compare(self, step: int, found: PassRecord, expected: PassRecord) -> None:
        expect.same("the names of the parameters", sorted(found.parameters), sorted(expected.parameters))
        for name, parameter in expected.parameters.items():
            weight = found.parameters[name].weight
            if not _plainly_equal(weight, parameter.weight):
                self.closeness.add(step, f"the weight {name}", weight, parameter.weight, 0.0)
        self.closeness.next_phase()
        for name, buffer in expected.buffers.items():
            self.closeness.add(step, f"the buffer {name}", found.buffers.get(name), buffer, 0.0)
        self.closeness.next_phase()
        for name, parameter in expected.parameters.items():
            gradient = found.parameters[name].gradient
            if not _plainly_equal(gradient, parameter.gradient):
                self._compare_gradient(step, name, gradient, parameter.gradient, parameter.weight.dtype)
        self.closeness.add(step, "the output", found.output, expected.output, 0.0)

    def _compare_gradient(
        self, step: int, name: str, found: Tensor | None, value: Tensor | None, dtype: torch.dtype
    ) -> None:
        what = f"the gradient of {name}"
        if found is None or value is None or metadata_difference(what, found, value):
            self.closeness.add(step, what, found, value, 0.0)
            return
        round_off = 0.0
        if self._float64_gradients is not None:
            round_off = tolerance.round_off(value, self._float64_gradients[step - 1][name])
        abs_sum = self._ddp.abs_grad_sums.after_pass(step, name)
        world_size = self._ddp.subject.world_size
        expected = ExpectedGradient(value, abs_sum, dtype, world_size, self._additions(step), round_off)
        self.closeness.record(step, expected.measure(what, found))

    def _additions(self, step: int) -> float:
        """How many roundings a gradient may have suffered since it left autograd."""
        world_size = self._ddp.subject.world_size
        additions = tolerance.additions_in_a_mean(world_size)
        if any(isinstance(op, Train) and op.accumulates for op in self._ddp.case.ops):
            additions += step - 1
        # The sums of absolute values are means over the world, and the gradient may be that of a smaller group.
        return additions * world_size / len(self._ddp.peers)

    @cached_property
    def _float64_gradients(self) -> list[dict[str, Tensor | None]] | None:
        """By pass. None for a case with features that the oracle lacks. Few cases need them, so they are made late."""
        if ownership.owners(self._ddp.case) <= {"replicate.gradients"}:
            return oracle.gradients(self._ddp.subject, self._ddp.case)
        return None


def _compare_buckets(implementation: Side, ddp: Side) -> None:
    """What the communication hook saw, if the case has one."""
    # Siblings share the hook, and DDP's first step under `static_graph` gives all buckets one index.
    if not ddp["bucket_problems"] and not ddp.case.siblings:
        expect.same("the problems that the hook found in its buckets", implementation["bucket_problems"], [])
    found = implementation["bucket_sizes"]
    expected = ddp["bucket_sizes"]
    if not implementation.counts_buckets:
        message = f"the hook's state saw {sum(found)} numbers, and DDP's saw {sum(expected)}"
        expect.that(sum(found) >= sum(expected), message)
    elif found and expected and min(expected) < max(expected):
        expect.interface(min(found) < max(expected), f"bucket_cap_mb had no effect: the buckets held {found} numbers")


def _plainly_equal(actual: Tensor | None, expected: Tensor | None) -> bool:
    """A fast test that nearly all tensors pass. The others get the full comparison."""
    if actual is None or expected is None or actual.is_sparse or expected.is_sparse:
        return actual is expected
    return actual.dtype == expected.dtype and actual.device == expected.device and torch.equal(actual, expected)
