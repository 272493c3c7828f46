"""A data-parallel step that gives the update of one process on the whole batch."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..containers import map_tensors
from ..data_parallel import replicate
from ..named.names import parameters_of
from . import building, guards, ranks
from .checkpoint import Checkpointer
from .objective import Objective
from .recipe import Recipe


def make_trainer(model: nn.Module, recipe: Recipe) -> "Trainer":
    """Build a data-parallel trainer. Call it on every rank, with a default process group.

    Args:
        model: It is moved to the recipe's device, gets rank 0's weights and buffers, and is trained in place.
        recipe: The loss, the optimizer and the rest.

    Returns:
        A `Trainer`.

    Raises:
        ValueError: If the model is lazy, a group names a parameter that it lacks, or an option is refused.
        TypeError: If the recipe's `scheduler` returns no scheduler.
        RuntimeError: If the ranks have different models or recipes, or another rank failed.

    Examples:
        >>> import torch, reference  # on every rank, after torch.distributed.init_process_group()
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> recipe = reference.Recipe(lambda model, x: (model(x) - 1).square().mean(), options={"lr": 0.25})
        >>> trainer = reference.make_trainer(model, recipe)
        >>> trainer.step([torch.ones(4, 1)])
        >>> trainer.weights()["weight"].item()
        0.5
    """
    return Trainer(model, recipe)


class Trainer:
    """A training step and its checkpoint. `make_trainer` builds it, and lists the arguments and errors.

    All ranks call `step`, `save` and `load` at the same point. Between steps, layers may be frozen, unfrozen or cast,
    on all ranks alike.

    Attributes:
        model: The model that was given.
        optimizer: Its `NamedOptimizer`.
        scheduler: The recipe's scheduler, or None.
        scaler: The `GradScaler`, which is enabled in float16.

    Examples:
        >>> import tempfile, torch, reference  # on every rank, after torch.distributed.init_process_group()
        >>> recipe = reference.Recipe(lambda model, x: model(x).square().mean(), optimizer=torch.optim.AdamW)
        >>> first = reference.Trainer(torch.nn.Linear(2, 1), recipe)
        >>> second = reference.Trainer(torch.nn.Linear(2, 1), recipe)
        >>> first.step([torch.ones(4, 2)])
        >>> with tempfile.TemporaryDirectory() as folder:  # several ranks need one that they share
        ...     first.save(folder)
        ...     second.load(folder)
        >>> torch.equal(first.weights()["weight"], second.weights()["weight"])
        True
    """

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.recipe, self.device = recipe, torch.device(recipe.device)
        with ranks.together("build the trainer", self.device) as facts:
            guards.require_materialised(model)
            self.model = model.to(self.device)
            facts += guards.model_facts(model)
        ranks.copy_from_rank_0(model)  # now, so that an early save has rank 0's too
        with ranks.together("build the trainer", self.device):
            # Looking for unused parameters also keeps DDP from rearranging its buckets after the first step. That
            # would change the order of its sums, and a resumed run would differ in the last bit.
            self.objective: Any = replicate(Objective(model, recipe), find_unused_parameters=True)
            self.optimizer = building.make_optimizer(model, recipe)
            self.scheduler = building.make_scheduler(self.optimizer, recipe)
            self.scaler = torch.amp.GradScaler(self.device.type, 2.0**15, enabled=recipe.precision == "float16")
            self._checkpointer = Checkpointer(model, self.optimizer, self.scheduler, self.device)

    def step(self, batches: Iterable[Any]) -> None:
        """Make one update, from the mean gradient over the items of all ranks.

        If a check or the loss fails on one rank, all ranks raise and no weight changes.

        Args:
            batches: This rank's micro-batches, as many as the recipe says. Their tensors may be in any container.

        Raises:
            TypeError: If `batches` is a dict, and not a list of them.
            ValueError: If the number of micro-batches or a count is wrong, no rank has an item, or the loss is no
                scalar tensor.
            RuntimeError: If the step would train nothing, parameters were added or replaced, the ranks differ in
                their layers or rates, or another rank failed.
        """
        batches, counts = self._prepare(batches)
        shares = self._shares(counts)
        self.objective.start_gradients()
        for number, (batch, share) in enumerate(zip(batches, shares, strict=True), 1):
            self.objective.set_requires_gradient_sync(number == len(batches))
            self.scaler.scale(self.objective(batch, share)).backward()
        ranks.raise_on_all(self.objective.take_error(), "compute its loss", self.device)
        self.objective.drop_empty_gradients()
        if self._update() and building.steps_by_itself(self.scheduler):
            self.scheduler.step()

    def _prepare(self, batches: Iterable[Any]) -> tuple[list[Any], list[float] | None]:
        """The micro-batches on the device and their numbers of items, once all ranks agree to take the step."""
        replica = replicate.state(self.objective)  # type: ignore[attr-defined]
        with ranks.together("take a step", self.device) as facts:
            guards.require_same_parameters(self.model, self.optimizer)
            guards.require_trainable(self.optimizer)
            batches = guards.micro_batches(batches, self.recipe)
            batches = [map_tensors(lambda tensor: tensor.to(self.device), batch) for batch in batches]
            counts = guards.item_counts(batches, self.recipe)
            has_changed = replica.is_outdated()
            facts += guards.model_facts(self.model) + guards.update_facts(self.optimizer, self.recipe)
            facts.append(("layers were frozen, unfrozen or cast", has_changed))
        if has_changed:
            replica.reset()
        return batches, counts

    def _shares(self, counts: list[float] | None) -> list[float]:
        """Each micro-batch's share of the step's items, times the number of ranks, by which DDP will divide."""
        if counts is None:
            return [1 / self.recipe.micro_batches] * self.recipe.micro_batches
        total = torch.tensor(sum(counts), dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        items = total.item()
        if items == 0:
            raise ValueError("no rank has an item in this step, so it has no mean: leave the step out")
        return [count * dist.get_world_size() / items for count in counts]

    def _update(self) -> bool:
        """False if it was skipped. All ranks hold the same mean gradients by now, so all decide alike."""
        trained = [parameter for parameter in parameters_of(self.optimizer) if parameter.grad is not None]
        guards.require_gradient(trained, self.recipe)
        if not trained:  # the scaler takes no step without a gradient
            self.optimizer.step()
            return True
        self.scaler.unscale_(self.optimizer)  # first: the limit is for the true gradient
        if self.recipe.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(trained, self.recipe.max_grad_norm)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        guards.require_usable_scale(self.scaler.get_scale())
        return self.scaler.get_scale() >= scale

    def weights(self) -> dict[str, Tensor]:
        """Get the parameters by name.

        Returns:
            The live tensors and not copies, a tied one under its first name.
        """
        return {name: parameter.detach() for name, parameter in self.model.named_parameters()}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write all that a resume needs. An earlier save is replaced in one move, after the new one was read back.

        Args:
            folder: It is created if need be.

        Raises:
            RuntimeError: On all ranks, if the file cannot be written or some state could not be restored. The earlier
                save is then whole.
        """
        self._checkpointer.save(Path(folder), self._parts())

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Go on from a save, also one of another world size or another order of parameters.

        Args:
            folder: What was given to `save`. All ranks must see it.

        Raises:
            RuntimeError: On all ranks, if the file is missing or damaged, or is of another model or recipe. The
                trainer is then as it was.
        """
        self._checkpointer.load(Path(folder), self._parts())

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer}
        if self.scheduler is not None:
            parts["scheduler"] = self.scheduler
        if self.scaler.is_enabled():
            parts["scaler"] = self.scaler
        return parts
