"""Gives each operator its kernel."""

import torch

from . import attention, card_only, native

# Every operator with a kernel for the CPU gets `compute`, but for these.
_DENSE = {
    "transfer": ("copy_", "_local_scalar_dense"),
    "rearrange": (
        *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_", "is_set_to"),
        *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
    ),
    "compute": ("convolution", "convolution_backward"),  # these choose a library by the device
}
_SPARSE = {"transfer": ("copy_", "copy_sparse_to_sparse_")}

_own, _aten = torch.library.Library("sim", "DEF"), torch.library.Library("aten", "IMPL")


def install():
    _own.define("host_alias(Tensor tensor) -> Tensor")
    _own.define("default_generator(int card) -> Generator")
    for name in ("host_alias", "default_generator"):
        native.register(f"sim::{name}", "CompositeExplicitAutograd", name)
    for layout, special in (("", _DENSE), ("Sparse", _SPARSE)):
        on_cpu = torch._C._dispatch_get_registrations_for_dispatch_key(f"{layout}CPU")
        kernels = {operator: "compute" for operator in on_cpu if operator.startswith("aten::")}
        kernels |= {f"aten::{name}": kernel for kernel, names in special.items() for name in names}
        for operator, kernel in kernels.items():
            if layout or operator.removeprefix("aten::") not in card_only.KERNELS:
                native.register(operator, f"{layout}PrivateUse1", kernel)
    for name, kernel in (card_only.KERNELS | attention.KERNELS).items():
        _aten.impl(name, kernel, "PrivateUse1")
