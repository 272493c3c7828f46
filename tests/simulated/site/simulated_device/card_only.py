"""Operators for which the CPU has no kernel, or one that will not do for an accelerator."""

import torch


def record_stream(tensor, stream):
    """There is one stream, so no memory is in use on another."""


def _has_compatible_shallow_copy_type(tensor, other):
    """As for CUDA. Otherwise `Module.to` would make new parameters, and so untie those that are tied."""
    return tensor.layout == other.layout and {tensor.device.type, other.device.type} <= {"cpu", "sim"}


def native_dropout(values, p, train):
    """The CPU's kernel would draw from the CPU's generator."""
    keep = 1.0 if train is False else 1 - p
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(keep)
    return values * mask * (1 / keep if keep else 0), mask


def batch_norm_stats(values, eps):
    variance, mean = torch.var_mean(_wide(values), _others(values), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(values, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.to(means.dtype).sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, new in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(values, weight, bias, mean, invstd, eps):
    scaled = _centred(values, mean) * _spread(_gain(weight, invstd), values)
    return (scaled if bias is None else scaled + _spread(bias, values)).to(values.dtype)


def batch_norm_backward_reduce(grad, values, mean, invstd, weight, for_input, for_weight, for_bias):
    total, moment = _wide(grad).sum(_others(values)), (grad * _centred(values, mean)).sum(_others(values))
    dtype = values.dtype if weight is None else weight.dtype
    return total, moment, (moment * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(grad, values, mean, invstd, weight, total, moment, counts):
    count = counts.sum()
    explained = _spread(total / count, values) + _centred(values, mean) * _spread(moment * invstd**2 / count, values)
    return ((grad - explained) * _spread(_gain(weight, invstd), values)).to(values.dtype)


def _wide(values):
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _others(values):
    return [dim for dim in range(values.dim()) if dim != 1]


def _spread(by_channel, values):
    return by_channel.view(-1, *[1] * (values.dim() - 2))


def _centred(values, mean):
    return values - _spread(mean, values)


def _gain(weight, invstd):
    return invstd if weight is None else weight * invstd


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        *(record_stream, native_dropout, batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt),
        *(batch_norm_backward_reduce, batch_norm_backward_elemt, _has_compatible_shallow_copy_type),
    )
}
