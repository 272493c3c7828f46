"""DDP reduces plain tensors only, so tensor-parallel parameters are kept local and shown as DTensors when used."""

import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor


class LocalShards:
    """The localised parameters of one module. Between `show` and `hide` its attributes give DTensors."""

    def __init__(self, module, layouts):
        self.module, self.layouts, self.depth = module, layouts, 0
        # Activation checkpointing calls the module again during backward, outside the root's forward.
        module.register_forward_pre_hook(self.show, prepend=True)
        module.register_forward_hook(self.hide, always_call=True)

    @torch.compiler.disable
    def show(self, *_):
        self.depth += 1
        if self.depth == 1:
            for name, layout in self.layouts.items():  # The instance's dict is searched before its parameters.
                vars(self.module)[name] = DTensor.from_local(self.module._parameters[name], run_check=False, **layout)

    @torch.compiler.disable
    def hide(self, *_):
        self.depth -= 1
        if self.depth == 0:
            for name in self.layouts:
                vars(self.module).pop(name, None)


def localise(root, skipped):
    """Replace the DTensor parameters under `root` that are not in `skipped`. Returns their modules' LocalShards."""
    replacements, found = {}, []
    for module in root.modules():
        layouts = {}
        for name, param in list(module._parameters.items()):
            if not isinstance(param, DTensor) or param in skipped:
                continue
            if param not in replacements:
                local = replacements[param] = nn.Parameter(param.detach().to_local())
                local.register_hook(_wait)
                local.requires_grad_(param.requires_grad)
            module._parameters[name] = replacements[param]
            layouts[name] = {
                "device_mesh": param.device_mesh,
                "placements": param.placements,
                "shape": param.shape,
                "stride": param.stride(),
            }
        if layouts:
            found.append(LocalShards(module, layouts))
    return found


def _wait(grad):
    return grad.wait() if isinstance(grad, AsyncCollectiveTensor) else grad
