"""What happens around each forward of a replicated module."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .averaging import Averager
from .scope import Scope
from .transport import broadcast


class Replica:
    def __init__(self, ignored_modules, settings):
        self.ignored_modules, self.settings = ignored_modules, settings
        self.averager = None
        self.hook = None
        self.sync = True
        self.buffers_due = True

    def _start(self, module):
        self.group = self.settings.group()
        self.device = self.settings.input_device()
        self.scope = Scope(module, self.ignored_modules)
        trainable = self.scope.trainable()
        if not trainable:
            raise RuntimeError("the module has no parameter to train")
        # DDP never looks for buffers again in a module that began without any.
        self.shares_buffers = self.settings.buffers_at_forward() and bool(self.scope.buffers())
        if self.settings.init_sync:
            broadcast(self.scope.parameters(), self.group)
            if self.settings.buffers_at_start():
                broadcast(self.scope.buffers(), self.group)
        self.averager = Averager(trainable, self.scope.sparse(), self.group, self.settings)

    @torch.compiler.disable
    def before(self, module, args, kwargs):
        if self.averager is None:
            # The first forward may be an evaluation, and what is built here must outlast it.
            with torch.inference_mode(False), torch.enable_grad():
                self._start(module)
        if torch.is_grad_enabled():
            self.averager.check_idle()
        if self.shares_buffers and self.buffers_due:
            broadcast(self.scope.buffers(), self.group)
        return self._moved((args, kwargs))

    @torch.compiler.disable
    def after(self):
        training = torch.is_grad_enabled() and self.sync
        self.buffers_due = training
        self.averager.hook = self.hook
        if training:
            self.averager.armed = True

    def set_hook(self, state, hook):
        if self.hook is not None:
            raise RuntimeError("there already is a communication hook")
        self.hook = state, hook
        if self.averager is not None:
            self.averager.hook = self.hook

    def _moved(self, inputs):
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        # Containers are rebuilt only when they must be, since a forward may write to them.
        if self.device is None or all(tensor.device == self.device for tensor in tensors):
            return inputs
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), inputs)
