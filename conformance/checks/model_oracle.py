"""The second run of the model check: the recorded steps in float64 and without DDP, to measure DDP's round-off."""

import torch
from torch import Tensor

from reference.containers import map_tensors

from ..compare import tolerance
from .model_run import Run, dense_gradient, restore
from .model_step import Step


class OracleRun(Run):
    def build(self) -> None:
        super().build()
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.data = _widened(tensor.data)

    def measure(self, number: int) -> str:
        """Put the leeway of each gradient into the record. Returns why not, if the distance is no round-off."""
        step: Step = self.record.read(f"step {number}")
        exact = self._gradients(number, step)
        gradients = {name: gradient.value for name, gradient in step.gradients.items()}
        sizes, norms = zip(*(tolerance.distance(value.load()) for value in gradients.values()), strict=True)
        for name, value in gradients.items():
            error, error_norm = tolerance.distance(value.load(), exact[name])
            if not tolerance.is_round_off(error_norm, value.dtype, max(norms)):
                return f"differs from DDP by {error:.3g} in the gradient of {name}"
        for name, value in gradients.items():
            if value.dtype != exact[name].dtype:
                step.gradients[name].leeway = tolerance.measured_leeway(value.load(), exact[name], max(sizes))
        self.record.write(f"step {number}", step)
        return ""

    def _gradients(self, number: int, step: Step) -> dict[str, Tensor]:
        params = dict(self.model.named_parameters())
        self.model.zero_grad()
        restore(params, step.before.weights)
        source = 0 if self.job.ddp_options.get("broadcast_buffers", True) else self.rank
        restore(dict(self.model.named_buffers()), self.record.read(f"step {number}", source).before.buffers)
        self.draw_batch(number)  # for its effect on any state that it shares with the loss
        self.batch = map_tensors(_widened, self.record.read(f"step {number}").batch)
        self.differentiate(number)
        own = {name: dense_gradient(params[name]).contiguous() for name in step.gradients}
        return {name: gradient if name in step.ignored else self.mean(gradient) for name, gradient in own.items()}


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64) if tensor.is_floating_point() else tensor
