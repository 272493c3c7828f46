"""DeepSpeed's engine with ZeRO stage 1. It accumulates, clips, scales the loss, schedules and saves by itself."""

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reference import Recipe

from ..errors import CannotRun
from ..ranks import hardware
from ._loop import groups, weighted
from ._optional import installed_by

# DeepSpeed settles on a type of device when it is imported. Left alone, it takes any GPU that the machine has.
os.environ.setdefault("DS_ACCELERATOR", hardware.current_device().type)
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # or each worker loads the compiler for seconds, for unused code

with installed_by("pip install '.[deepspeed]'"):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, set_z3_leaf_modules

# On the CPU it would compile an all-reduce over shared memory, for minutes. Without that it uses the process group.
vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
if os.environ["DS_ACCELERATOR"] == "cpu":
    # It refuses float16 on processors that only emulate it. The certificate must not depend on the processor.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True

_BUCKET = 2**18  # elements; the default takes 2 GB on each rank


def make_trainer(model: nn.Module, recipe: Recipe) -> "Trainer":
    return Trainer(model, recipe, stage=1)


def _config(recipe: Recipe, stage: int) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,  # required, and only used to count samples
        "gradient_accumulation_steps": recipe.micro_batches,
        "gradient_clipping": recipe.max_grad_norm or 0.0,
        "bf16": {"enabled": recipe.precision == "bfloat16"},
        # By default the scale only falls at the second overflow.
        "fp16": {"enabled": recipe.precision == "float16", "hysteresis": 1},
        "data_types": {"buffer_dtype": {"float32": None, "bfloat16": "bf16", "float16": "fp16"}[recipe.precision]},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": _BUCKET,
            "allgather_bucket_size": _BUCKET,
            "stage3_param_persistence_threshold": 0,  # or parameters this small would stay whole
        },
    }


def _use_device(device: torch.device) -> None:
    chosen = deepspeed.get_accelerator().device_name()
    if chosen != device.type:
        raise CannotRun(f"DeepSpeed was imported for {chosen}, not for this run: set DS_ACCELERATOR={device.type}")
    if device.index is not None:
        os.environ["LOCAL_RANK"] = str(device.index)  # it takes that for its card, which ranks may share


class Trainer:
    def __init__(self, model: nn.Module, recipe: Recipe, stage: int) -> None:
        _use_device(torch.device(recipe.device))
        if stage == 3 and recipe.unused:  # its remedy for layers that only some ranks call
            set_z3_leaf_modules(model, [type(model)])
        self.model, self.recipe, params = model, recipe, groups(model, recipe)
        self.trained = {param for group in params for param in group["params"] if param.requires_grad}
        self.engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=recipe.optimizer(params, **recipe.options),
            lr_scheduler=recipe.scheduler,
            config=_config(recipe, stage),
        )

    def step(self, batches: Sequence[Any]) -> None:
        for batch, factor in weighted(self.recipe, batches):
            self.engine.backward(self.recipe.loss(self.engine, batch) * factor)
            self.engine.step()

    def weights(self) -> dict[str, Tensor]:
        return {name: self._whole(param) for name, param in self.model.named_parameters()}

    def _whole(self, param: Tensor) -> Tensor:
        """In 16 bits, the float32 copy that the optimizer holds."""
        if self.recipe.precision != "float32" and param in self.trained:
            return safe_get_full_fp32_param(param)
        with deepspeed.zero.GatheredParameters(param):
            return param.detach().clone()

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder))

    def load(self, folder: Path) -> None:
        if self.engine.load_checkpoint(str(folder))[0] is None:  # its documented way to say that it failed
            raise FileNotFoundError(f"DeepSpeed found no checkpoint in {folder}")
