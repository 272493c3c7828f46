"""Which of a module's tensors are replicated."""

from torch import nn
from torch.distributed.fsdp import FSDPModule


class Scope:
    def __init__(self, module, ignored_modules):
        self.module = module
        self.excluded = [*ignored_modules, *(child for child in module.modules() if isinstance(child, FSDPModule))]
        self.listed = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))

    def parameters(self):
        return self._kept(self.module.named_parameters())

    def buffers(self):
        return self._kept(self.module.named_buffers())

    def trainable(self):
        # As in DDP, a tied parameter is reduced while any of its owners' names is off the ignore list.
        owned = (
            pair for path, child in self.module.named_modules() for pair in child.named_parameters(path, recurse=False)
        )
        return [param for param in self._kept(owned) if param.requires_grad]

    def sparse(self):
        tables = (child for child in self.module.modules() if isinstance(child, nn.Embedding | nn.EmbeddingBag))
        return {table.weight for table in tables if table.sparse}

    def _kept(self, named):
        foreign = {tensor for child in self.excluded for tensor in (*child.parameters(), *child.buffers())}
        return list(dict.fromkeys(t for name, t in named if t not in foreign and name not in self.listed))
