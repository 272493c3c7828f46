"""Checks that a user's model trains under their data-parallel wrapper as it does under plain DDP.

`check.py` runs in the caller's process, and needs no torch. It starts three runs, each on ranks of its own: `ddp.py`
records plain DDP, `oracle.py` measures DDP's round-off, and `replay.py` runs the wrapper, which `judge.py` compares.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from conformance.checks.messages import printable_errors, warn
from conformance.limits import require_count
from conformance.result import Result

from .arguments import ModelArguments, dtype_name
from .check import check_default_sizes, check_one_size

if TYPE_CHECKING:
    from torch import Tensor, dtype, nn


def check_model(
    build_model: Callable[[], "nn.Module"],
    build_batch: Callable[[int, int], Any],
    loss: Callable[[Any, Any], "Tensor"],
    wrap: Callable[[Any], Any],
    world_size: int | None = None,
    steps: int = 3,
    device: str = "cpu",
    *,
    share_devices: bool = False,
    ddp_options: Mapping[str, Any] | None = None,
    timeout: float = 120,
    compute_dtype: "dtype | str | None" = None,
    reduce_dtype: "dtype | str | None" = None,
    backward: Callable[[Any, "Tensor"], object] | None = None,
    gradient: Callable[[Any], "Tensor | None"] | None = None,
    zero_grad: Callable[[Any], object] | None = None,
) -> Result:
    """Assert that a wrapped model has plain DDP's weights, buffers and gradients, on each rank at each step.

    The functions run in worker processes, and may be lambdas or closures.

    Args:
        build_model: Returns the module. Ranks get different seeds, so set one here if the wrapper does not broadcast.
        build_batch: `build_batch(rank, step)` returns tensors, in any container that can be pickled. Steps count
            from 1.
        loss: `loss(model, batch)` calls the wrapped model and returns a scalar.
        wrap: `wrap(model)` returns what is to be called, or None if it works in place.
        world_size: The one number of ranks to check. By default it checks 2 and then 3, and warns if 3 cannot run.
        steps: How many steps to compare.
        device: A device type, with a card for each rank. The model and the batches are moved there.
        share_devices: Lets ranks share a card if there are too few.
        ddp_options: Keywords for the `DistributedDataParallel` to compare with. `find_unused_parameters` is on unless
            they turn it off.
        timeout: Seconds for one step.
        compute_dtype: The dtype that the wrapper computes in, if it is lower than the weights'.
        reduce_dtype: The dtype that it reduces gradients in, if it is lower than the weights'.
        backward: `backward(wrapped, loss)` replaces `loss.backward()`. It returns once the gradients are averaged.
        gradient: `gradient(parameter)` replaces `parameter.grad`. It returns the whole gradient, a DTensor or None.
        zero_grad: `zero_grad(wrapped)` clears, between steps, gradients that are not in `.grad`.

    Returns:
        A result that passed, with the properties "weights", "buffers" and "gradients", and by default "world size 3".
        Each of its notes is also given as a warning.

    Raises:
        AssertionError: If the wrapper differs, with the first step, rank and tensor. Also if it raises, hangs or
            crashes, which is the property "training". The error has the result as its `result`.
        CannotRun: If a wrong wrapper would have passed too, if round-off cannot be told from a fault, or if the ranks
            cannot be started. It has a `result` too.
        UsageError: If an argument is wrong, or plain DDP raises for the model.

    Examples:
        >>> import torch
        >>> from torchcert import check_model
        >>> result = check_model(
        ...     build_model=lambda: torch.nn.Linear(4, 2),
        ...     build_batch=lambda rank, step: torch.randn(8, 4),
        ...     loss=lambda model, batch: model(batch).square().mean(),
        ...     wrap=torch.nn.parallel.DistributedDataParallel,
        ...     world_size=2,
        ... )
        >>> print(result)
        weights holds: equal to DDP's, on 2 ranks up to step 3
        gradients holds: within round-off of DDP's, on 2 ranks up to step 3
        buffers is not checked: the model has none
    """
    __tracebackhide__ = True
    with printable_errors():
        arguments = ModelArguments(
            build_model=build_model,
            build_batch=build_batch,
            loss=loss,
            wrap=wrap,
            steps=steps,
            device=device,
            share_devices=share_devices,
            ddp_options=dict(ddp_options or {}),
            timeout=timeout,
            compute_dtype=dtype_name("compute_dtype", compute_dtype),
            reduce_dtype=dtype_name("reduce_dtype", reduce_dtype),
            backward=backward,
            gradient=gradient,
            zero_grad=zero_grad,
        )
        arguments.validate()
        if world_size is None:
            result = check_default_sizes(arguments)
        else:
            require_count("world_size", world_size, 2)
            result = check_one_size(arguments, world_size)
        result.require_passed()
    for note in result.notes:
        warn(note)
    return result
