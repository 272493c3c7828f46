"""`torch.autocast("sim")`, with CUDA's choice of precision for the common operators."""

from functools import partial

import torch

_LOWERED = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d", "scaled_dot_product_attention")
_WIDENED = ("layer_norm", "group_norm", "softmax.int", "log_softmax.int", "nll_loss", "mse_loss", "exp", "log")
_KEY = "AutocastPrivateUse1"

_others, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def install():
    _others.fallback(torch.library.fallthrough_kernel, _KEY)
    for operator in (*_LOWERED, *_WIDENED):
        name, _, overload = operator.partition(".")
        original = getattr(getattr(torch.ops.aten, name), overload or "default")
        _aten.impl(operator, partial(_run, original, operator in _LOWERED), _KEY)


@torch._disable_dynamo
def _run(original, lowered, *arguments, **options):
    dtype = torch.get_autocast_dtype("sim") if lowered else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        return original(*(value.to(dtype) if _is_cast(value) else value for value in arguments), **options)


def _is_cast(value):
    on_card = isinstance(value, torch.Tensor) and value.device.type == "sim"
    return on_card and value.is_floating_point() and value.dtype != torch.float64
