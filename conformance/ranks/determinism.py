"""Makes a worker's card give equal results for equal inputs, wherever torch has a kernel that does."""

import warnings
from functools import cache, partial
from typing import Any

import torch

from conformance import _torch_private

_WARN, _ERROR = 1, 2  # torch's deterministic debug modes


def request(device_type: str) -> None:
    """Ask for deterministic kernels. An operator that has none only warns, since an implementation may use it."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.benchmark = False
    torch.backends.cuda.enable_cudnn_sdp(False)  # it has no deterministic form, and the other attentions have
    _wrap_attention(device_type)


@cache  # the kernels last as long as their library
def _wrap_attention(device_type: str) -> torch.library.Library:
    """Fused attention takes its deterministic form only without `warn_only`, so that is lifted while it runs.

    Turning these kernels off instead would test other code than the user's, and `sdpa_kernel` turns them on again.
    """
    library = torch.library.Library("aten", "IMPL")
    key = _torch_private.dispatch_key(device_type)
    for operator in _torch_private.attention_backwards(key):
        kernel = torch.library.get_kernel(operator, key)
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl(operator, partial(_run_strictly, kernel), key, with_keyset=True)
    return library


def _run_strictly(kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.get_deterministic_debug_mode() != _WARN:  # the user's code has chosen for itself
        return kernel.call_boxed(keys, *args, **kwargs)
    torch.set_deterministic_debug_mode(_ERROR)
    try:
        return kernel.call_boxed(keys, *args, **kwargs)
    finally:
        torch.set_deterministic_debug_mode(_WARN)
