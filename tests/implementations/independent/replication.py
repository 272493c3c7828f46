"""Data parallelism in place: the module's class is swapped for a subclass that wraps each call."""

from torch.distributed.fsdp import FSDPModule

from .replica import Replica
from .settings import Settings


class Replicated:
    def __new__(cls, *args, **kwargs):
        # A container slices itself by calling its own class; the slice is an ordinary module.
        return cls._plain_class(*args, **kwargs)

    def __call__(self, /, *args, **kwargs):
        # Around the call and not in a hook, so that every hook of the user's runs inside.
        args, kwargs = self._replica.before(self, args, kwargs)
        output = super().__call__(*args, **kwargs)
        self._replica.after()
        return output

    def __deepcopy__(self, memo):
        raise TypeError("a replicated module cannot be copied; copy its state_dict()")

    def set_requires_gradient_sync(self, requires_gradient_sync):
        self._replica.sync = requires_gradient_sync

    def register_comm_hook(self, state, hook):
        self._replica.set_hook(state, hook)


def replicate(module, ignored_modules=None, **kwargs):
    if isinstance(module, Replicated):
        raise ValueError("this module is already replicated")
    if isinstance(module, FSDPModule):
        raise ValueError("this module belongs to fully_shard")
    settings = Settings(**kwargs)
    ignored = [] if ignored_modules is None else list(ignored_modules)
    plain = type(module)
    module._replica = Replica(ignored, settings)
    module.__class__ = type(f"Replicated{plain.__name__}", (Replicated, plain), {"_plain_class": plain})
    return module
