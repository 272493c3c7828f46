"""The first run of the model check: plain DDP trains the model, and each step is recorded."""

import copy
import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from conformance.compare import tolerance
from conformance.compare.distances import largest
from conformance.errors import CannotRun, UsageError
from conformance.ranks import hardware

from .rank import ModelRank, cast_floats, dense_gradient, fingerprint
from .step import StoredGradient, StoredModel, StoredStep

_LEARNING_RATE = 0.01


class DDPRank(ModelRank):
    """Plain DDP, in the precision that the wrapper is said to compute in."""

    def lower_precision(self) -> None:
        """Casts weights and inputs, as FSDP does. Buffers keep their dtype, as do layers with running statistics."""
        if self.arguments.compute_dtype is None:
            return
        dtype = getattr(torch, self.arguments.compute_dtype)
        for param in self.model.parameters():
            if param.is_floating_point() and param.itemsize < dtype.itemsize:
                raise UsageError(
                    f"compute_dtype is {self.arguments.compute_dtype}, which is wider than the weights: leave it out"
                )
        cast = partial(cast_floats, dtype=dtype)
        for module in self.model.modules():
            if getattr(module, "running_mean", None) is None:
                for param in module.parameters(recurse=False):
                    param.data = cast(param.data)
        self.model.register_forward_pre_hook(lambda _, *inputs: cast(inputs), with_kwargs=True, prepend=True)

    def wrap(self) -> None:
        # A group of its own, so that a collective in the model or the loss cannot meet one of DDP's.
        group = hardware.subgroup(tuple(range(self.world_size)))
        options = {"find_unused_parameters": True, "process_group": group, **self.arguments.ddp_options}
        self.wrapped = DistributedDataParallel(self.model, **options)

    def backward(self, number: int, loss: Tensor) -> None:
        """The user's loss can break DDP. Gradients that it then leaves `unaveraged` are averaged here."""
        loss.backward()
        ignored = self.ignored
        fingerprints = {}
        for name, param in self.model.named_parameters():
            if name not in ignored:
                fingerprints[name] = fingerprint(param.grad)
        self.unaveraged: set[str] = set()
        for of_other_rank in self.gather(fingerprints):
            for name, own in fingerprints.items():
                if of_other_rank[name] != own:
                    self.unaveraged.add(name)
        params = dict(self.model.named_parameters())
        for name in sorted(self.unaveraged):
            params[name].grad = self.mean(dense_gradient(params[name]).contiguous())

    @property
    def ignored(self) -> set[str]:
        return set(self.wrapped.parameters_to_ignore)


class RecordingRank(DDPRank):
    """Trains under plain DDP, and writes a `StoredStep` for each step."""

    def build(self) -> None:
        super().build()
        self.lower_precision()
        self.record.write("start", self._store_model())
        self.wrap()
        self._local_gradients: dict[str, Tensor] = {}
        for name, param in self.model.named_parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(partial(self._keep_local_gradient, name))

    def record_step(self, number: int) -> set[str]:
        """Returns the parameters that DDP failed to average."""
        self.batch = self.draw_batch(number)
        batch = copy.deepcopy(self.batch)
        before = self._store_model()
        # DDP is asked, because the options that decide this, and their defaults, vary with the version of torch.
        syncs_buffers = bool(self.wrapped.will_sync_module_buffers())
        self.differentiate(number)

        step = StoredStep(batch, before, self._store_model(), self.ignored, syncs_buffers)
        scale = self._largest_gradient(number)
        for name, param in self.model.named_parameters():
            if param.grad is not None:
                step.gradients[name] = self._store_gradient(name, dense_gradient(param), name in step.ignored, scale)
        self.record.write(f"step {number}", step)
        self.update(number)
        return self.unaveraged

    @torch.no_grad()
    def update(self, number: int) -> None:
        """SGD that moves no element by more than the learning rate, to suit a loss of any size."""
        for param in self.model.parameters():
            if param.grad is not None:
                gradient = dense_gradient(param)
                param.sub_(gradient, alpha=_LEARNING_RATE / max(largest(gradient), 1))

    def _largest_gradient(self, number: int) -> float:
        """The largest element of all gradients. Raises if there is no gradient, or one is not finite."""
        sizes = []
        for name, param in self.model.named_parameters():
            if param.grad is not None:
                size = largest(dense_gradient(param))
                if not math.isfinite(size):
                    raise CannotRun(f"step {number}: under plain DDP, the gradient of {name} is not finite")
                sizes.append(size)
        if not sizes:
            raise UsageError("the loss depends on no parameter of the model that it is given")
        return max(sizes)

    def _keep_local_gradient(self, name: str, param: Tensor) -> None:
        """This runs before DDP's hook, so the gradient is not averaged yet."""
        if param.grad is not None:
            self._local_gradients[name] = dense_gradient(param).clone(memory_format=torch.contiguous_format)

    def _store_gradient(self, name: str, gradient: Tensor, ignored: bool, scale: float) -> StoredGradient:
        local = self._local_gradients.pop(name, None)
        if local is None:  # this rank did not use the parameter
            local = gradient.new_zeros(gradient.shape)
        real = torch.view_as_real(local) if local.is_complex() else local
        abs_sum = real.abs()
        precision = self.reduce_precision(gradient.dtype)
        unaveraged_margin = 0.0
        if not ignored:
            abs_sum = self.mean(abs_sum)
            unaveraged_margin = tolerance.detection_margin(gradient, abs_sum, precision, self.world_size, wrong=local)
        return StoredGradient(
            value=self.record.store(gradient),
            abs_sum=self.record.store(abs_sum),
            halving_margin=tolerance.detection_margin(gradient, abs_sum, precision, self.world_size),
            unaveraged_margin=unaveraged_margin,
            round_off=tolerance.unmeasured_round_off(gradient, self.compute_precision(gradient.dtype), scale),
        )

    def _store_model(self) -> StoredModel:
        weights = {name: self.record.store(param) for name, param in self.model.named_parameters()}
        buffers = {name: self.record.store(buffer) for name, buffer in self.model.named_buffers()}
        return StoredModel(weights, buffers)
