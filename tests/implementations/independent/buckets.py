"""Gradients packed for communication. A bucket answers what a hook may ask of DDP's GradBucket."""

import torch

from .transport import local


class Bucket:
    def __init__(self, params, position, last, as_view):
        self.params, self.position, self.last, self.as_view = params, position, last, as_view
        self.flat = None

    def index(self):
        return self.position

    def is_last(self):
        return self.last

    def parameters(self):
        return list(self.params)

    def buffer(self):
        return self.flat

    def set_buffer(self, tensor):
        self.flat = tensor


class DenseBucket(Bucket):
    storage = None

    def gradients(self):
        return self._views(self.flat)

    def _views(self, flat):
        shapes = [torch.empty_like(local(param), device="meta") for param in self.params]
        chunks = flat.split([shape.numel() for shape in shapes])
        # A gradient takes its parameter's strides, as autograd's own do.
        return [chunk.as_strided(shape.shape, shape.stride()) for chunk, shape in zip(chunks, shapes, strict=True)]

    def pack(self):
        if self.storage is None:
            self.storage = local(self.params[0]).new_zeros(sum(local(param).numel() for param in self.params))
        self.flat = self.storage
        for param, view in zip(self.params, self.gradients(), strict=True):
            if param.grad is None:
                view.zero_()
            else:
                view.copy_(local(param.grad))

    def unpack(self, result, unused):
        self.storage.copy_(result)
        for param, view in zip(self.params, self._views(self.storage), strict=True):
            if param in unused:
                continue
            if self.as_view and local(param) is param:
                param.grad = view
                continue
            if param.grad is None:
                param.grad = torch.empty_like(param)
            local(param.grad).copy_(view)


class SparseBucket(Bucket):
    def gradients(self):
        return [self.flat]

    def pack(self):
        (param,) = self.params
        self.flat = torch.zeros_like(param).to_sparse(1) if param.grad is None else param.grad.clone()

    def unpack(self, result, unused):
        (param,) = self.params
        if param not in unused:
            param.grad = result


def arrange(params, sparse, capacity, as_view):
    """Buckets in the order of the parameters, each of one dtype and device."""
    lists, filling = [], {}
    for param in params:
        if param in sparse:
            lists.append((SparseBucket, [param]))
            continue
        kind = param.dtype, param.device
        if kind not in filling:
            filling[kind] = []
            lists.append((DenseBucket, filling[kind]))
        filling[kind].append(param)
        if sum(local(member).nbytes for member in filling[kind]) >= capacity:
            del filling[kind]
    return [cls(members, i, i == len(lists) - 1, as_view) for i, (cls, members) in enumerate(lists)]
