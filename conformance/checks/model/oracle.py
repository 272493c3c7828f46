"""The second run of the model check: the recorded steps in float64 and without DDP, to measure DDP's round-off."""

import torch
from torch import Tensor

from conformance.compare import tolerance
from conformance.compare.distances import distance
from conformance.record.store import Stored

from .rank import ModelRank, cast_floats, dense_gradient, restore
from .step import StoredStep


class OracleRank(ModelRank):
    def build(self) -> None:
        super().build()
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.data = cast_floats(tensor.data, torch.float64)

    def measure(self, number: int) -> str:
        """Adds the round-off of each gradient to the stored step.

        If DDP is further from float64 than round-off explains, it stores the gradients in float64 instead, and returns
        a description of the disagreement. Otherwise it returns an empty string.
        """
        step: StoredStep = self.record.read(f"step {number}")
        exact = self._exact_gradients(number, step)
        scale = 0.0
        largest_norm = 0.0
        for gradient in step.gradients.values():
            size = distance(gradient.value.load())
            scale = max(scale, size.largest)
            largest_norm = max(largest_norm, size.norm)

        disagreement = self._disagreement(step, exact, largest_norm)
        for name, gradient in step.gradients.items():
            precision = self.compute_precision(gradient.value.dtype)
            if disagreement and not exact[name].isfinite().all():
                continue  # it has no round-off, so the wrapper must follow DDP
            if disagreement:
                gradient.oracle = self.record.store(exact[name].to(gradient.value.dtype))
                gradient.oracle_round_off = tolerance.round_off_from_exact(exact[name], precision, scale)
            elif precision != exact[name].dtype:
                gradient.round_off = tolerance.measured_round_off(gradient.value.load(), exact[name], precision, scale)
        self.record.write(f"step {number}", step)
        return disagreement

    def _disagreement(self, step: StoredStep, exact: dict[str, Tensor], largest_norm: float) -> str:
        for name, gradient in step.gradients.items():
            error = distance(gradient.value.load(), exact[name])
            if not tolerance.is_round_off(error.norm, self.compute_precision(gradient.value.dtype), largest_norm):
                return (
                    f"differs from DDP by {error.largest:.3g} in the gradient of {name}, "
                    "so the wrapper may follow either"
                )
        return ""

    def _exact_gradients(self, number: int, step: StoredStep) -> dict[str, Tensor]:
        params = dict(self.model.named_parameters())
        self.model.zero_grad()
        restore(params, step.before.weights)
        restore(dict(self.model.named_buffers()), self._starting_buffers(number, step))
        self.draw_batch(number)  # for its effect on any state that it shares with the loss
        self.batch = cast_floats(self.record.read(f"step {number}").batch, torch.float64)
        self.differentiate(number)
        gradients = {name: dense_gradient(params[name]).contiguous() for name in step.gradients}
        for name, gradient in gradients.items():
            if name not in step.ignored:
                gradients[name] = self.mean(gradient)
        return gradients

    def _starting_buffers(self, number: int, step: StoredStep) -> dict[str, Stored]:
        """Those that this rank's forward started from under DDP."""
        buffers = dict(step.before.buffers)
        if step.syncs_buffers:
            of_rank_0: StoredStep = self.record.read(f"step {number}", 0)
            for name, stored in of_rank_0.before.buffers.items():
                if name not in step.ignored:
                    buffers[name] = stored
        return buffers
