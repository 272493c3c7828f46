"""A small model and its training step, which can meet the requirements of any optimizer."""

import inspect
import io
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from conformance.compare import inventory
from conformance.compare.inventory import Inventory
from conformance.ranks import hardware
from conformance.record.generators import seed_everything
from conformance.training.loop import Loop

from .task import OptimizerRequirements

_WIDTH = 64  # in bfloat16, a slightly wrong update moves only a few weights in thousands


class TwoLayerModel(nn.Module):
    """Not linear, so that second-order methods see a Hessian that is not diagonal."""

    def __init__(self, matrices_only: bool) -> None:
        super().__init__()
        self.hidden = nn.Linear(_WIDTH, _WIDTH, bias=not matrices_only)
        shape = (8, _WIDTH) if matrices_only else (8, _WIDTH // 4, 2, 2)
        self.head = nn.ParameterDict({"weight": nn.Parameter(torch.randn(shape) / 8)})

    def forward(self, inputs: Tensor) -> Tensor:
        return self.hidden(inputs).tanh() @ self.head["weight"].flatten(1).T


class OptimizerLoop(Loop):
    """A new model and optimizer. With `weights` it is a restart, whose constructor draws other random numbers."""

    model: TwoLayerModel

    def __init__(
        self, build: Callable[..., Any], requirements: OptimizerRequirements, dtype: str, weights: Any = None
    ) -> None:
        seed_everything("start" if weights is None else "restart")
        self.requirements = requirements
        model = TwoLayerModel(requirements.matrices_only)
        super().__init__(model.to(hardware.current_device(), getattr(torch, dtype)))
        # The weights are loaded twice: some constructors copy them, and others change them.
        self._load_weights(weights)
        self.optimizer = build(self.model if takes_model(build) else self.groups())
        self._load_weights(weights)

    def start_scheduler(self, schedules: Sequence[int] = ()) -> None:
        """`schedules` picks one for each group, if not by its position."""
        if self.requirements.no_scheduler:
            return
        for group in self.optimizer.param_groups:
            if isinstance(group["lr"], Tensor):  # the groups share it, and a scheduler writes into it
                group["lr"] = group["lr"].clone()
        schedules = schedules or range(len(self.optimizer.param_groups))
        self.scheduler = LambdaLR(self.optimizer, [_schedule(index) for index in schedules])

    def step(self, number: int) -> None:
        seed_everything("step", number)
        self._inputs = torch.randn(32, _WIDTH).to(self.model.hidden.weight)
        super().step(number)  # sharpness-aware methods want gradients as well as a closure

    def clear(self, number: int) -> None:
        getattr(self.optimizer, "zero_grad", self.model.zero_grad)()

    def forward(self, number: int) -> Tensor:
        return nn.functional.cross_entropy(self.model(self._inputs), self._inputs[:, :8].argmax(dim=1))

    def backward(self, number: int, loss: Tensor) -> None:
        backward = getattr(self.optimizer, "backward", Tensor.backward)  # one that scales the loss has its own
        if self.requirements.create_graph:
            backward(loss, create_graph=True)
        else:
            backward(loss)
        for param in self.model.parameters():
            if self.requirements.sparse and param.grad is not None:
                param.grad = param.grad.to_sparse(1)

    def update(self, number: int) -> None:
        @torch.enable_grad()
        def closure() -> Tensor | None:
            return self.differentiate(number)

        if self.requirements.closure:
            self.optimizer.step(closure)
        else:
            self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()

    @property
    def has_modes(self) -> bool:
        """Schedule-free optimizers step in `train` mode, and are saved in `eval` mode."""
        return all(callable(getattr(self.optimizer, mode, None)) for mode in ("train", "eval"))

    def set_mode(self, mode: str) -> None:
        if self.has_modes:
            getattr(self.optimizer, mode)()

    def save(self) -> bytes:
        checkpoint = {"model": self.model.state_dict(), "optimizer": self._state_dict()}
        if self.scheduler:
            checkpoint["scheduler"] = self.scheduler.state_dict()
            checkpoint["rates"] = [group["lr"] for group in self.optimizer.param_groups]
        file = io.BytesIO()
        torch.save(checkpoint, file)
        return file.getvalue()

    @classmethod
    def resumed(
        cls, build: Callable[..., Any], requirements: OptimizerRequirements, dtype: str, saved: bytes, load: bool
    ) -> "OptimizerLoop":
        """From what `save` returned. Without `load`, all is restored but the optimizer."""
        checkpoint = torch.load(io.BytesIO(saved), weights_only=False)
        loop = cls(build, requirements, dtype, checkpoint["model"])
        loop.start_scheduler()  # first, since it overwrites the rates
        if load:
            loop.optimizer.load_state_dict(checkpoint["optimizer"])
        if loop.scheduler:
            loop.scheduler.load_state_dict(checkpoint["scheduler"])
        if loop.scheduler and not load:
            # With other rates this run would always differ, and prove nothing about the optimizer's state.
            for group, rate in zip(loop.optimizer.param_groups, checkpoint["rates"], strict=True):
                group["lr"] = rate
        return loop

    def weights(self) -> Inventory:
        return {f"the weight {name}": param.detach().clone() for name, param in self.model.named_parameters()}

    def state_dict_contents(self) -> Inventory:
        return inventory.take("state_dict()", self._state_dict(), self.model)

    def attributes(self) -> Inventory:
        """All that the optimizer holds, saved or not. Some keep a part of it on the parameters."""
        found = inventory.take("optimizer", self.optimizer, self.model)
        for name, param in self.model.named_parameters():
            for attribute, value in vars(param).items():
                found |= inventory.take(f"parameter[{name}].{attribute}", value, self.model)
        return found

    def groups(self) -> list[Any]:
        if self.requirements.one_group:
            return list(self.model.parameters())
        return [{"params": list(layer.parameters())} for layer in self.model.children()]

    def _state_dict(self) -> Any:
        """Each rank saves its own, unless the optimizer gathers all of it on rank 0, as ZeRO's do."""
        if not hasattr(self.optimizer, "consolidate_state_dict"):
            return self.optimizer.state_dict()
        self.optimizer.consolidate_state_dict()
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return self.optimizer.state_dict()
        shared = [self.optimizer.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(shared, 0)
        return shared[0]

    def _load_weights(self, weights: Any) -> None:
        if weights is not None:
            self.model.load_state_dict(weights)


def _schedule(index: int) -> Callable[[int], float]:
    """Another rate for each index and each step."""
    return lambda step: 1 / (1 + index + step / 10)


def takes_model(build: Callable[..., Any]) -> bool:
    try:
        return next(iter(inspect.signature(build).parameters), None) == "model"
    except ValueError:  # from an option that it does not know, which the call itself reports better
        return False
