"""The communication hooks of the cases. No result depends on how the gradients are divided into buckets.

"maximum"      takes the maximum over the ranks, in place
"local"        halves the bucket, and does not communicate
"new-tensor"   returns another tensor: the maximum of the negated bucket
"by-gradient"  halves each of `bucket.gradients()`, which are views of its buffer
"new-buffer"   as "new-tensor", and gives that tensor to `set_buffer`, as PyTorch's wrappers for compression do
"mean"         averages, as if there were no hook. It serves only to see the buckets
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

COMM_HOOKS = ("maximum", "local", "new-tensor", "by-gradient", "new-buffer")


def comm_hook(kind: str, problems: list[str], group: Any = None) -> Callable[..., Any]:
    """The hook's state is a list, to which it appends the size of each bucket.

    A bucket need offer only `buffer`. Whatever else it offers must make sense, or that is noted in `problems`.
    """
    indices_in_this_pass: set[int] = set()

    def hook(state: list[int], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        state.append(bucket.buffer().numel())
        _check_index(bucket, indices_in_this_pass, problems)
        _check_parameters(bucket, problems)
        return _reduce(kind, bucket, group)

    return hook


def _reduce(kind: str, bucket: dist.GradBucket, group: Any) -> Future[Tensor]:
    if kind == "by-gradient" and hasattr(bucket, "gradients"):
        for gradient in bucket.gradients():
            gradient.mul_(0.5)
        return _completed(bucket.buffer())
    if kind in ("local", "by-gradient"):
        bucket.buffer().mul_(0.5)
        return _completed(bucket.buffer())
    if kind == "mean":
        return _all_reduce(bucket.buffer().div_(dist.get_world_size(group)), dist.ReduceOp.SUM, group)
    if kind == "maximum":
        return _all_reduce(bucket.buffer(), dist.ReduceOp.MAX, group)
    negated = -bucket.buffer()
    if kind == "new-buffer" and hasattr(bucket, "set_buffer"):
        bucket.set_buffer(negated)
    return _all_reduce(negated, dist.ReduceOp.MAX, group)


def _completed(tensor: Tensor) -> Future[Tensor]:
    future: Future[Tensor] = Future()
    future.set_result(tensor)
    return future


def _all_reduce(tensor: Tensor, operation: Any, group: Any) -> Future[Tensor]:
    work = dist.all_reduce(tensor, operation, group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def _check_index(bucket: dist.GradBucket, indices_in_this_pass: set[int], problems: list[str]) -> None:
    if not (hasattr(bucket, "index") and hasattr(bucket, "is_last")):
        return
    if bucket.index() in indices_in_this_pass:
        problems.append("an index came twice, or no bucket was the last")
    if bucket.is_last():
        indices_in_this_pass.clear()
    else:
        indices_in_this_pass.add(bucket.index())


def _check_parameters(bucket: dist.GradBucket, problems: list[str]) -> None:
    if not hasattr(bucket, "parameters") or bucket.buffer().is_sparse:
        return
    size = 0
    for param in bucket.parameters():
        if param.is_complex() and not bucket.buffer().is_complex():
            size += 2 * param.numel()
        else:
            size += param.numel()
    if size != bucket.buffer().numel():
        problems.append("a bucket's parameters are not those of its buffer")
