"""The second run of the model check: the recorded steps in float64 and without DDP, to measure DDP's round-off."""

import torch
from torch import Tensor

from conformance.compare import tolerance
from conformance.record.store import Stored

from .run import Run, cast_floats, dense_gradient, restore
from .step import Step


class OracleRun(Run):
    def build(self) -> None:
        super().build()
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.data = cast_floats(tensor.data, torch.float64)

    def measure(self, number: int) -> str:
        """Put the leeway of each gradient into the record. If the distance is no round-off, say so instead."""
        step: Step = self.record.read(f"step {number}")
        exact = self._gradients(number, step)
        sizes, norms = zip(*(tolerance.distance(one.value.load()) for one in step.gradients.values()), strict=True)
        doubt = self._disagreement(step, exact, max(norms))
        for name, gradient in step.gradients.items():
            value, precision = gradient.value, self.precision(gradient.value.dtype)
            if doubt:
                gradient.oracle = self.record.store(exact[name].to(value.dtype))
                gradient.oracle_leeway = tolerance.beside_exact(exact[name], precision, max(sizes))
            elif precision != exact[name].dtype:
                gradient.leeway = tolerance.measured_leeway(value.load(), exact[name], precision, max(sizes))
        self.record.write(f"step {number}", step)
        return doubt

    def _disagreement(self, step: Step, exact: dict[str, Tensor], largest_norm: float) -> str:
        for name, gradient in step.gradients.items():
            error, error_norm = tolerance.distance(gradient.value.load(), exact[name])
            if not tolerance.is_round_off(error_norm, self.precision(gradient.value.dtype), largest_norm):
                return f"differs from DDP by {error:.3g} in the gradient of {name}, so the wrapper may follow either"
        return ""

    def _gradients(self, number: int, step: Step) -> dict[str, Tensor]:
        params = dict(self.model.named_parameters())
        self.model.zero_grad()
        restore(params, step.before.weights)
        restore(dict(self.model.named_buffers()), self._buffers(number, step))
        self.draw_batch(number)  # for its effect on any state that it shares with the loss
        self.batch = cast_floats(self.record.read(f"step {number}").batch, torch.float64)
        self.differentiate(number)
        own = {name: dense_gradient(params[name]).contiguous() for name in step.gradients}
        return {name: gradient if name in step.ignored else self.mean(gradient) for name, gradient in own.items()}

    def _buffers(self, number: int, step: Step) -> dict[str, Stored]:
        """Those that this rank's forward started from under DDP."""
        buffers = dict(step.before.buffers)
        if step.syncs_buffers:
            for name, stored in self.record.read(f"step {number}", 0).before.buffers.items():
                if name not in step.ignored:
                    buffers[name] = stored
        return buffers
