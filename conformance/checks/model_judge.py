"""A rank's side of the model check: one model under plain DDP, and its twin under the user's wrapper."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import reference

from ..compare import tolerance
from ..compare.closeness import Closeness, widen
from ..compare.gathering import whole
from ..errors import CannotRun, Mismatch, UsageError
from ..ranks import hardware
from ..training.loop import Loop
from ..training.seeds import seed_everything

_LEARNING_RATE = 0.01


@dataclass
class ModelJudge:
    build_model: Callable[[], nn.Module]
    build_batch: Callable[[int, int], Any]
    loss: Callable[[Any, Any], Tensor]
    wrapper: Callable[[Any], Any]
    ddp_options: dict[str, Any]

    def build(self) -> None:
        self.rank, self.size, self.step = dist.get_rank(), dist.get_world_size(), 0
        # A group of our own, so that a stray collective of the wrapper's cannot meet one of DDP's.
        self.group = hardware.subgroup(tuple(range(self.size)))
        self.plain, self.twin = self._new_model(), self._new_model()
        if not set(self.plain.parameters()).isdisjoint(self.twin.parameters()):
            self.twin = copy.deepcopy(self.plain)
        self.twin.load_state_dict(self.plain.state_dict())
        self.mass: dict[str, Tensor] = {}
        options = {"find_unused_parameters": True, "process_group": self.group, **self.ddp_options}
        self.ddp = DistributedDataParallel(self.plain, **options)
        for name, param in self.plain.named_parameters():
            if param.requires_grad:
                param.register_hook(partial(self._weigh, name))

    def wrap(self) -> None:
        wrapped = self.wrapper(self.twin)
        self.wrapped = self.twin if wrapped is None else wrapped
        # The wrapper may hold the model, be the model, or hold a copy of it.
        names = dict(self.plain.named_parameters()).keys()
        candidates = [*self.wrapped.modules(), self.twin] if isinstance(self.wrapped, nn.Module) else [self.twin]
        inner = next((module for module in candidates if dict(module.named_parameters()).keys() == names), None)
        if inner is None:
            raise CannotRun("the wrapper renames or flattens the parameters, so they cannot be matched with DDP's")
        self.twin = inner

    def step_ddp(self) -> str:
        """Train one step and derive its tolerances. Returns why the oracle had no say in them, if it had none."""
        self.step += 1
        seed_everything("batch", self.rank, self.step)
        self.batch = self.build_batch(self.rank, self.step)
        batches = self._gather(self.batch)
        exact, doubt = self._oracle(batches)
        self.mass = {name: widen(torch.zeros_like(param)) for name, param in self.plain.named_parameters()}
        self._differentiate(self.plain, self.ddp)

        gradients = {name: param.grad for name, param in self.plain.named_parameters() if param.grad is not None}
        if not gradients:
            raise UsageError("the loss depends on no parameter of the model that it is given")
        if broken := [name for name, gradient in gradients.items() if not gradient.to_dense().isfinite().all()]:
            raise CannotRun(f"step {self.step}: under plain DDP, the gradient of {broken[0]} is not finite")
        doubt = doubt or tolerance.disagreement(gradients, exact)
        slack = (
            {} if doubt else {name: tolerance.round_off(gradients[name], exact[name], math.inf) for name in gradients}
        )
        slack, doubt = self._gather((slack, doubt))[0]  # rank 0's, whose buffers are the ones that DDP uses
        self.tolerances = {}
        for name, gradient in gradients.items():
            dist.all_reduce(self.mass[name], group=self.group)
            self.tolerances[name] = tolerance.reduction(self.mass[name], gradient.dtype, self.size + 1) + slack.get(
                name, 0
            )
        return doubt and f"At step {self.step} the one-process oracle {doubt}, so DDP alone decides."

    def step_wrapped(self) -> tuple[str, str, str]:
        """Train the same step under the wrapper. Returns the first difference in weights, buffers and gradients."""
        self._differentiate(self.twin, self.wrapped)
        params, twin_buffers = dict(self.twin.named_parameters()), dict(self.twin.named_buffers())
        weights, buffers, gradients = Closeness(), Closeness(), Closeness()
        for name, param in self.plain.named_parameters():
            weights.add(self.step, f"the weight {name}", _whole(params[name]), _whole(param), 0.0)
            found, allowed = _whole(params[name].grad), self.tolerances.get(name, 0.0)
            gradients.add(self.step, f"the gradient of {name}", found, _whole(param.grad), allowed)
        for name, buffer in self.plain.named_buffers():
            found = _whole(twin_buffers.get(name))
            buffers.add(self.step, f"the buffer {name}", found, _whole(buffer), tolerance.computed(buffer))
        differences = self._first(weights), self._first(buffers), self._first(gradients)
        if not any(differences):
            self._update()
        return differences

    def _differentiate(self, model: nn.Module, called: Any) -> None:
        Loop(model, lambda _: self._loss(called, (self.rank, self._placed(self.batch)))).differentiate(self.step)

    def _first(self, closeness: Closeness) -> str:
        try:
            closeness.conclude()
        except Mismatch as mismatch:
            return str(mismatch).removeprefix(f"step {self.step}: ")
        return ""

    @torch.no_grad()
    def _update(self) -> None:
        """Both take DDP's step, so their weights stay equal to the bit and round-off cannot build up."""
        params = dict(self.twin.named_parameters())
        for name, param in self.plain.named_parameters():
            if param.grad is not None and param.numel():
                gradient, twin = param.grad.to_dense(), params[name]
                update = gradient * (_LEARNING_RATE / gradient.abs().max().clamp(min=1))  # clipped, to suit any loss
                param.sub_(update)
                if isinstance(twin, DTensor):
                    update = distribute_tensor(update, twin.device_mesh, twin.placements, src_data_rank=None)
                twin.sub_(update)

    def _new_model(self) -> nn.Module:
        seed_everything("model", self.rank)  # ranks start apart, as in a real job, unless `build_model` sets a seed
        model = self.build_model()
        if not isinstance(model, nn.Module):
            raise UsageError(f"build_model returned a {type(model).__name__}, and must return an nn.Module")
        return model.to(hardware.current_device())

    def _oracle(self, batches: list[Any]) -> tuple[dict[str, Tensor | None], str]:
        # Every rank runs it, since a loss or a layer may itself communicate.
        try:
            return reference.mean_gradients(self.plain, list(enumerate(map(self._placed, batches))), self._loss), ""
        except Exception as error:
            return {}, f"cannot run this model in float64 ({type(error).__name__}: {str(error)[:200]})"

    def _loss(self, model: Any, share: tuple[int, Any]) -> Tensor:
        rank, batch = share
        seed_everything("forward", rank, self.step)  # the same dropout on every side
        loss = self.loss(model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise TypeError(f"loss returned {found}, and must return a scalar tensor")
        return loss

    def _weigh(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.mass[name] += widen(gradient).abs() / self.size

    def _gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def _placed(self, value: Any) -> Any:
        """A copy on this rank's device. A model may write to its input."""
        if isinstance(value, Tensor):
            return value.detach().to(hardware.current_device(), copy=True).requires_grad_(value.requires_grad)
        if isinstance(value, Mapping):
            placed: Any = copy.copy(value)
            placed.update({key: self._placed(item) for key, item in value.items()})
            return placed
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))(map(self._placed, value))
        return copy.deepcopy(value)


def _whole(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else whole(tensor).detach().to_dense()
