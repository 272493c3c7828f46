"""Compares what a wrapper left on one rank with the record of DDP's step, tensor by tensor."""

from dataclasses import replace

import torch
from torch import Tensor

from conformance.compare import closeness, tolerance
from conformance.compare.difference import Difference, first_difference
from conformance.compare.distances import distance
from conformance.compare.gradients import ExpectedGradient

from .answers import UNDECIDABLE, RankAnswer
from .rank import ModelRank, fingerprint
from .step import StoredGradient, StoredStep


class StepJudge:
    """Keeps the first difference of each kind. The caller goes on after one, because gathering is collective."""

    def __init__(self, rank: ModelRank, step: StoredStep) -> None:
        self._rank = rank
        self._arguments = rank.arguments
        self._step = step
        self._answer = RankAnswer(ignored=step.ignored, has_buffers=bool(step.after.buffers))
        self._fingerprints: dict[str, str] = {}
        # Where DDP and the oracle disagree, the wrapper may have the oracle's gradients, but then all of them.
        self._follows_oracle = True

    def compare_weight(self, name: str, found: Tensor | None) -> None:
        expected = self._in_wrappers_dtype(self._step.after.weights[name].load(), found)
        self._keep_first("weights", first_difference(f"the weight {name}", found, expected))

    def compare_buffer(self, name: str, found: Tensor | None) -> None:
        what = f"the buffer {name}"
        expected = self._in_wrappers_dtype(self._step.after.buffers[name].load(), found)
        difference = first_difference(what, found, expected)
        if difference is not None and expected.is_floating_point():
            allowed = tolerance.computed(expected.to(self._rank.compute_precision(expected.dtype)))
            difference = closeness.measure(what, found, expected, allowed).difference
        self._keep_first("buffers", difference)

    def compare_gradient(self, name: str, found: Tensor | None) -> None:
        what = f"the gradient of {name}"
        if name not in self._step.ignored:
            self._fingerprints[name] = fingerprint(found)
        stored = self._step.gradients.get(name)
        if stored is None:
            self._compare_exactly(what, found, None)
            return
        value = stored.value.load()
        if found is None or not self._has_shape_and_dtype(found, value):
            self._compare_exactly(what, found, value)
            return

        self._note_sensitivity(name, stored)
        expected = ExpectedGradient(
            value,
            stored.abs_sum.load(),
            self._rank.reduce_precision(value.dtype),
            self._rank.world_size,
            tolerance.additions_in_a_mean(self._rank.world_size),
            stored.round_off.allowed,
        )
        self._compare_with_ddp(what, found, expected, stored.round_off)
        if stored.oracle is None:
            self._follows_oracle = False
        else:
            oracle = replace(expected, value=stored.oracle.load(), round_off=stored.oracle_round_off)
            if oracle.measure(what, found).difference is not None:
                self._follows_oracle = False

    def conclude(self) -> RankAnswer:
        """Collective. Also demands that this rank's gradients equal rank 0's."""
        differences = self._answer.differences
        if self._follows_oracle:
            differences.pop("gradients", None)
            differences.pop(UNDECIDABLE, None)
        of_rank_0 = self._rank.gather(self._fingerprints)[0]
        for name, own in self._fingerprints.items():
            if own != of_rank_0[name]:
                text = f"the gradient of {name} is not rank 0's to the bit, so the replicas drift apart"
                differences.setdefault("gradients", text)
        return self._answer

    def _keep_first(self, kind: str, difference: Difference | None) -> None:
        if difference is not None and kind not in self._answer.differences:
            self._answer.differences[kind] = str(difference)

    def _compare_exactly(self, what: str, found: Tensor | None, expected: Tensor | None) -> None:
        """For a gradient that is missing on one side, or has another shape or dtype."""
        difference = first_difference(what, found, expected)
        if difference is not None:
            self._keep_first("gradients", difference)
            self._follows_oracle = False

    def _compare_with_ddp(
        self, what: str, found: Tensor, expected: ExpectedGradient, round_off: tolerance.RoundOff
    ) -> None:
        if "gradients" in self._answer.differences:
            return
        measured = expected.measure(what, found)
        if measured.difference is None:
            return
        error_norm = distance(found, expected.value).norm
        if measured.excess <= round_off.undecidable_error and error_norm <= round_off.undecidable_norm:
            self._keep_first(UNDECIDABLE, measured.difference)
        else:
            self._keep_first("gradients", measured.difference)
            self._answer.within_16_bits = tolerance.is_within_16_bits(found, expected.value)

    def _in_wrappers_dtype(self, expected: Tensor, found: Tensor | None) -> Tensor:
        """A wrapper that computes in a lower precision may keep its weights and buffers in that or in a wider one."""
        compute_dtype = self._arguments.compute_dtype
        if compute_dtype is None or found is None or not (found.is_floating_point() and expected.is_floating_point()):
            return expected
        if self._rank.compute_precision(found.dtype) == getattr(torch, compute_dtype):
            return expected.to(found.dtype)
        return expected

    def _has_shape_and_dtype(self, found: Tensor, expected: Tensor) -> bool:
        """A wrapper with a precision of its own, or with gradients of its own, may use any floating-point dtype."""
        if found.shape != expected.shape:
            return False
        if found.dtype == expected.dtype:
            return True
        arguments = self._arguments
        dtype_is_free = bool(arguments.compute_dtype or arguments.reduce_dtype or arguments.gradient)
        return dtype_is_free and found.is_floating_point() and expected.is_floating_point()

    def _note_sensitivity(self, name: str, stored: StoredGradient) -> None:
        """Which wrong gradients this comparison would have caught."""
        if stored.round_off.gradient_is_zero:
            return
        self._answer.nonzero.add(name)
        if stored.halving_margin > stored.round_off.allowed:
            self._answer.detects_halving.add(name)
        if stored.unaveraged_margin > stored.round_off.allowed:
            self._answer.detects_no_averaging.add(name)
