"""The training loop of the suite's own models. A subclass overrides the methods in which it differs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Loop:
    """A step clears the gradients, computes the loss, differentiates it and updates. Steps count from 1.

    `loss(number)` runs the forward of a step. It returns None where the step has no backward.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[int], Tensor | None] | None = None,
        optimizer: Any = None,
        scheduler: Any = None,
    ) -> None:
        self.model, self._loss, self.optimizer, self.scheduler = model, loss, optimizer, scheduler

    def step(self, number: int) -> None:
        self.differentiate(number)
        self.update(number)

    def differentiate(self, number: int) -> Tensor | None:
        """All of a step but the update. Returns the loss, so that it can serve as an optimizer's closure."""
        self.clear(number)
        loss = self.forward(number)
        if loss is not None:
            self.backward(number, loss)
        return loss

    def clear(self, number: int) -> None:
        self.model.zero_grad()

    def forward(self, number: int) -> Tensor | None:
        assert self._loss is not None, "pass a loss, or override forward"
        return self._loss(number)

    def backward(self, number: int, loss: Tensor) -> None:
        loss.backward()

    def update(self, number: int) -> None:
        if self.optimizer is not None:
            self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()
