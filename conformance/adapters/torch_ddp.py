"""`DistributedDataParallel` with autocast and `GradScaler`. Rank 0 writes the checkpoint with `torch.save`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from reference import Recipe

from ._loop import TorchLoop, groups


class Trainer(TorchLoop):
    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        wrapped = self.wrap(model.to(recipe.device), recipe)
        super().__init__(model, wrapped, self.make_optimizer(groups(model, recipe), recipe), recipe)

    def wrap(self, model: nn.Module, recipe: Recipe) -> Any:
        return DistributedDataParallel(model, find_unused_parameters=recipe.unused)

    def make_optimizer(self, params: list[dict[str, Any]], recipe: Recipe) -> Any:
        return recipe.optimizer(params, **recipe.options)

    def reducing(self, wanted: bool) -> AbstractContextManager[Any]:
        return nullcontext() if wanted else self.wrapped.no_sync()

    def loss(self, batch: Any) -> Tensor:
        dtype = getattr(torch, self.recipe.precision)
        with torch.autocast(torch.device(self.recipe.device).type, dtype, enabled=dtype != torch.float32):
            return super().loss(batch)

    def save(self, folder: Path) -> None:
        if dist.get_rank() == 0:
            torch.save({name: part.state_dict() for name, part in self._parts().items()}, folder / "checkpoint.pt")
        dist.barrier()

    def load(self, folder: Path) -> None:
        saved = torch.load(folder / "checkpoint.pt", map_location="cpu")
        for name, part in self._parts().items():
            part.load_state_dict(saved[name])

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, **self.extras()}


make_trainer = Trainer
