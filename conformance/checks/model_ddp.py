"""The first run of the model check: plain DDP trains the model, and each step is recorded."""

import copy
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..compare import tolerance
from ..errors import CannotRun, UsageError
from ..ranks import hardware
from .model_job import Job
from .model_run import Run, dense_gradient
from .model_step import Gradient, State, Step

_LEARNING_RATE = 0.01


def plain_ddp(job: Job, model: nn.Module) -> DistributedDataParallel:
    # A group of its own, so that a collective in the model or the loss cannot meet one of DDP's.
    group = hardware.subgroup(tuple(range(torch.distributed.get_world_size())))
    return DistributedDataParallel(model, **{"find_unused_parameters": True, "process_group": group, **job.ddp_options})


class DDPRun(Run):
    def build(self) -> None:
        super().build()
        self.record.write("start", self._state())
        self.called = plain_ddp(self.job, self.model)
        self._own: dict[str, Tensor] = {}
        for name, param in self.model.named_parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(partial(self._keep_own, name))

    def step(self, number: int) -> None:
        self.batch = self.draw_batch(number)
        batch, before = copy.deepcopy(self.batch), self._state()
        self.differentiate(number)
        step = Step(batch, before, self._state(), set(self.called.parameters_to_ignore))
        params = {name: param for name, param in self.model.named_parameters() if param.grad is not None}
        if not params:
            raise UsageError("the loss depends on no parameter of the model that it is given")
        for name, param in params.items():
            if not tolerance.largest(dense_gradient(param)) < float("inf"):
                raise CannotRun(f"step {number}: under plain DDP, the gradient of {name} is not finite")
        scale = max(tolerance.largest(dense_gradient(param)) for param in params.values())
        for name, param in params.items():
            step.gradients[name] = self._measure(name, dense_gradient(param), name in step.ignored, scale)
        self.record.write(f"step {number}", step)
        self.update(number)

    @torch.no_grad()
    def update(self, number: int) -> None:
        for param in self.model.parameters():
            if param.grad is not None:
                gradient = dense_gradient(param)
                param.sub_(gradient, alpha=_LEARNING_RATE / max(tolerance.largest(gradient), 1))  # to suit any loss

    def _keep_own(self, name: str, param: Tensor) -> None:
        """This runs before DDP's hook, so the gradient is still this rank's."""
        if param.grad is not None:
            self._own[name] = dense_gradient(param).clone(memory_format=torch.contiguous_format)

    def _measure(self, name: str, gradient: Tensor, ignored: bool, scale: float) -> Gradient:
        own = self._own.pop(name) if name in self._own else gradient.new_zeros(gradient.shape)
        mass = torch.view_as_real(own) if own.is_complex() else own
        mass = mass.abs() if ignored else self.mean(mass.abs())
        margin = partial(tolerance.margin, gradient, mass, gradient.dtype, self.size)
        return Gradient(
            self.record.store(gradient),
            self.record.store(mass),
            halving_margin=margin(),
            own_margin=0.0 if ignored else margin(own),
            leeway=tolerance.unmeasured_leeway(gradient, scale),
        )

    def _state(self) -> State:
        named = (self.model.named_parameters(), self.model.named_buffers())
        return State(*({name: self.record.store(tensor) for name, tensor in tensors} for tensors in named))
