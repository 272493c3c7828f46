"""The first run of the model check: plain DDP trains the model, and each step is recorded."""

import copy
from functools import partial

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from conformance.compare import tolerance
from conformance.errors import CannotRun, UsageError
from conformance.ranks import hardware

from .run import Run, cast_floats, dense_gradient, fingerprint
from .step import Gradient, State, Step

_LEARNING_RATE = 0.01


class UnderDDP(Run):
    """Plain DDP, in the precision that the wrapper is said to compute in."""

    def lower_precision(self) -> None:
        """As FSDP does: the weights and the inputs. Buffers stay, and so do layers with running statistics."""
        if self.job.compute_dtype is None:
            return
        dtype = getattr(torch, self.job.compute_dtype)
        if any(param.is_floating_point() and param.itemsize < dtype.itemsize for param in self.model.parameters()):
            raise UsageError(
                f"compute_dtype is {self.job.compute_dtype}, which is wider than the weights: leave it out"
            )
        cast = partial(cast_floats, dtype=dtype)
        for module in self.model.modules():
            if getattr(module, "running_mean", None) is None:
                for param in module.parameters(recurse=False):
                    param.data = cast(param.data)
        self.model.register_forward_pre_hook(lambda _, *inputs: cast(inputs), with_kwargs=True, prepend=True)

    def wrap(self) -> None:
        # A group of its own, so that a collective in the model or the loss cannot meet one of DDP's.
        options = {"find_unused_parameters": True, "process_group": hardware.subgroup(tuple(range(self.size)))}
        self.called = DistributedDataParallel(self.model, **options | self.job.ddp_options)

    def backward(self, number: int, loss: Tensor) -> None:
        """The user's loss can break DDP. `unaveraged` is what it then left undone, which is done here."""
        loss.backward()
        params = {name: param for name, param in self.model.named_parameters() if name not in self.ignored}
        by_rank = self.gather({name: fingerprint(param.grad) for name, param in params.items()})
        self.unaveraged = {name for name in params if len({prints[name] for prints in by_rank}) > 1}
        for name in sorted(self.unaveraged):
            params[name].grad = self.mean(dense_gradient(params[name]).contiguous())

    @property
    def ignored(self) -> set[str]:
        return set(self.called.parameters_to_ignore)


class DDPRun(UnderDDP):
    def build(self) -> None:
        super().build()
        self.lower_precision()
        self.record.write("start", self._state())
        self.wrap()
        self._own: dict[str, Tensor] = {}
        for name, param in self.model.named_parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(partial(self._keep_own, name))

    def record_step(self, number: int) -> set[str]:
        """Returns the parameters that DDP failed to average."""
        self.batch = self.draw_batch(number)
        batch, before = copy.deepcopy(self.batch), self._state()
        # DDP is asked, because the options that decide this, and their defaults, vary with the version of torch.
        syncs_buffers = bool(self.called.will_sync_module_buffers())
        self.differentiate(number)
        step = Step(batch, before, self._state(), self.ignored, syncs_buffers)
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
        return self.unaveraged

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
        margin = partial(tolerance.margin, gradient, mass, self.precision(gradient.dtype, reduced=True), self.size)
        return Gradient(
            self.record.store(gradient),
            self.record.store(mass),
            halving_margin=margin(),
            own_margin=0.0 if ignored else margin(own),
            leeway=tolerance.unmeasured_leeway(gradient, self.precision(gradient.dtype), scale),
        )

    def _state(self) -> State:
        named = (self.model.named_parameters(), self.model.named_buffers())
        return State(*({name: self.record.store(tensor) for name, tensor in tensors} for tensors in named))
