"""The device `sim`. Torch calls `install` at the end of its own import."""


def install():
    import torch

    from . import autocast, collectives, native, operators, runtime

    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", runtime)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    native.start()
    operators.install()
    autocast.install()
    collectives.install()
