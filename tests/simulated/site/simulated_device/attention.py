"""CUDA's fused attention operators, without masks and dropout. Only a direct call reaches them.

The backward of flash and of memory-efficient attention repeats itself only if deterministic algorithms are on without
`warn_only`. That of cuDNN never does.
"""

import random

import torch

from . import native

_jitter = random.Random()


def _scores(query, key):
    return query @ key.mT / query.shape[-1] ** 0.5


def _forward(query, key, value):
    scores = _scores(query, key)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def _backward(grad, query, key, value, has_deterministic_form=True):
    weights = _scores(query, key).softmax(-1)
    of_weights = grad @ value.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) / query.shape[-1] ** 0.5
    of_query = of_scores @ key
    mode = torch.get_deterministic_debug_mode()
    if mode == 1:
        native.warn_of_variation()
    if mode != 2 or not has_deterministic_form:
        of_query *= 1 + _jitter.uniform(-1e-3, 1e-3)
    return of_query, of_scores.mT @ query, weights.mT @ grad


def _as_flash(query, key, value, *_, **options):
    """As on CUDA, the offsets of the sequences are undefined tensors."""
    unused = query.new_empty(0)
    return *_forward(query, key, value), None, None, query.shape[2], key.shape[2], unused, unused, unused


def _as_efficient(query, key, value, *_, **options):
    unused = query.new_empty(0)
    return *_forward(query, key, value), unused, unused


def _flash_backward(grad, query, key, value, *_, **options):
    return _backward(grad, query, key, value)


def _efficient_backward(grad, query, key, value, *_, **options):
    return *_backward(grad, query, key, value), None


def _cudnn_backward(grad, query, key, value, *_, **options):
    return _backward(grad, query, key, value, has_deterministic_form=False)


KERNELS = {
    "_scaled_dot_product_flash_attention": _as_flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _as_efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_cudnn_attention": _as_flash,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}
