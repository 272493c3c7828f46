"""Runs a case on plain DDP and then on the implementation, and compares what each pass left behind."""

import functools

import torch
from torch import Tensor

from conformance.clauses import ownership
from conformance.clauses.subject import Subject, trusted
from conformance.compare import expect, tolerance
from conformance.compare.closeness import Closeness
from conformance.errors import Mismatch, settled

from . import oracle
from .cases import Training
from .side import Side


def play(subject: Subject, case: Training) -> None:
    """One side after the other, so that a collective which the implementation leaves out cannot meet the judge's."""
    case = case.effective()
    with trusted():
        ddp = Side(subject, case)
        ddp.play()
        ddp.masses.share()
    theirs = Side(subject, case, ddp)
    try:
        theirs.play()
        try:
            _compare(theirs, ddp)
        except Mismatch as mismatch:
            raise settled(mismatch) from None
    finally:
        for side in (theirs, ddp):
            side.names.clear()  # its functions refer back to it, and would keep the model until a collection


def _compare(theirs: Side, ddp: Side) -> None:
    """Weights and buffers must be equal, since no arithmetic differs. Gradients may differ by their reduction."""
    closeness, size = Closeness(), ddp.subject.world_size
    exact = functools.cache(lambda: oracle.gradients(ddp.subject, ddp.case))
    is_plain = ownership.owners(ddp.case) <= {"replicate.gradients"}
    for step, (found, expected) in enumerate(zip(theirs.records, ddp.records, strict=False), 1):
        expect.same("the names of the parameters", sorted(found.parameters), sorted(expected.parameters))
        for name, (weight, _) in expected.parameters.items():
            if not _equal(actual := found.parameters[name][0], weight):
                closeness.add(step, f"the weight {name}", actual, weight, 0.0)
        closeness.next_phase()
        for name, buffer in expected.buffers.items():
            closeness.add(step, f"the buffer {name}", found.buffers.get(name), buffer, 0.0)
        closeness.next_phase()
        for name, (weight, gradient) in expected.parameters.items():
            if not _equal(actual_gradient := found.parameters[name][1], gradient):
                mass = ddp.masses.of(step, name)
                additions = size + (step if any(getattr(op, "keeps", False) for op in ddp.case.ops) else 1)
                # `mass` is a mean over the world, and a gradient may be that of a smaller group.
                allowed = tolerance.reduction(mass, weight.dtype, additions * size / len(ddp.peers))
                allowed = allowed + (tolerance.round_off(gradient, exact()[step - 1][name]) if is_plain else 0)
                # It is a mean of the finite terms, and a reduction may add before it divides.
                overflows = mass * size >= torch.finfo(weight.dtype).max
                closeness.add(step, f"the gradient of {name}", actual_gradient, gradient, allowed, overflows)
        closeness.add(step, "the output", found.output, expected.output, 0.0)
    closeness.conclude()
    if not theirs.stopped:
        expect.same("the arguments that forward got", theirs.model.seen, ddp.model.seen)
        expect.same("log", theirs["log"], ddp["log"])
        _compare_buckets(theirs, ddp)


def _compare_buckets(theirs: Side, ddp: Side) -> None:
    """`sizes` is the state of a communication hook."""
    found, expected = theirs["sizes"], ddp["sizes"]
    # Siblings share the hook, and DDP's first step under `static_graph` gives all buckets one index.
    if not ddp["oddities"] and not ddp.case.siblings:
        expect.same("what was odd about the buckets", theirs["oddities"], [])
    if theirs.names.get("counting"):
        if found and expected and min(expected) < max(expected):
            expect.interface(
                min(found) < max(expected), f"bucket_cap_mb had no effect: the buckets held {found} numbers"
            )
    elif "counting" not in theirs.names:
        expect.that(
            sum(found) >= sum(expected), f"the hook's state saw {sum(found)} numbers, and DDP's saw {sum(expected)}"
        )


def _equal(actual: Tensor | None, expected: Tensor | None) -> bool:
    if actual is None or expected is None or actual.is_sparse or expected.is_sparse:
        return actual is expected
    return (actual.dtype, actual.device) == (expected.dtype, expected.device) and torch.equal(actual, expected)
