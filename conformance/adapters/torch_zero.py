"""`torch-ddp` with `ZeroRedundancyOptimizer`, which keeps each parameter's optimizer state on one rank."""

from pathlib import Path
from typing import Any

from torch.distributed.optim import ZeroRedundancyOptimizer

from reference import Recipe

from . import torch_ddp


class Trainer(torch_ddp.Trainer):
    def make_optimizer(self, params: list[dict[str, Any]], recipe: Recipe) -> Any:
        algorithm: Any = recipe.optimizer
        return ZeroRedundancyOptimizer(params, algorithm, **recipe.options)

    def save(self, folder: Path) -> None:
        self.optimizer.consolidate_state_dict(to=0)
        super().save(folder)


make_trainer = Trainer
