"""The gradient of one step, in one flat float32 buffer that ends with a mark of use for each parameter."""

import torch
import torch.distributed as dist


class Gradients:
    def __init__(self, copies, device):
        self.copies = copies
        sizes = [param.numel() for param in copies.values()]
        self.message = torch.zeros(sum(sizes) + len(sizes), dtype=torch.float32, device=device)
        self.flat, self.marks = self.message.split([sum(sizes), len(sizes)])
        pieces = zip(copies.items(), self.flat.split(sizes), strict=True)
        self.views = {name: piece.view(param.shape) for (name, param), piece in pieces}

    def clear(self):
        self.message.zero_()

    def collect(self):
        """Called after each backward, so that the sum of micro-batches is not rounded to 16 bits."""
        for position, (name, param) in enumerate(self.copies.items()):
            if param.grad is not None:
                self.views[name].add_(param.grad)
                self.marks[position] = 1

    def reduce(self):
        # A sum: each loss was already weighted by its share of the whole step.
        dist.all_reduce(self.message)

    def unscale(self, scale):
        self.flat.div_(scale)

    def finite(self):
        return bool(self.flat.isfinite().all())

    def clip(self, limit):
        norm = torch.linalg.vector_norm(self.flat, dtype=torch.float64)
        self.flat.mul_((limit / (norm + 1e-6)).clamp(max=1))

    def used(self):
        marks = self.marks.tolist()
        return {name: view for (name, view), mark in zip(self.views.items(), marks, strict=True) if mark}
