"""The backend `simccl`, which like NCCL takes only dense tensors on a card. Gloo does its work, on the same memory."""

import warnings
from functools import partial

import torch
import torch.distributed as dist

_c10d = torch.library.Library("c10d", "IMPL")
_OF_ANY_SHAPE = ("_allgather_base_", "_reduce_scatter_base_")  # NCCL counts elements, where gloo counts rows
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")


def install():
    dist.Backend.register_backend("simccl", dist.ProcessGroupGloo, devices=["sim"])
    dist.Backend.backend_capability["gloo"].append("sim")  # as it takes CUDA tensors
    for operator in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        namespace, _, name = operator.partition("::")
        if namespace == "c10d":
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                _c10d.impl(name, partial(_run, name), "PrivateUse1")
    _c10d.impl("allreduce_", _reduce_sparse, "SparsePrivateUse1")


@torch._disable_dynamo
def _run(name, *arguments):
    aliases = [_group_on_host(value) if _is_group(value) else _on_host(value) for value in arguments]
    if name in _OF_ANY_SHAPE:
        aliases[:2] = (tensor.view(-1) for tensor in aliases[:2])
    result = getattr(torch.ops.c10d, name).default(*aliases)
    if name in _POINT_TO_POINT or result is None:  # to wait here would deadlock two ranks that both send first
        return result
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    return (arguments[0], _finished(arguments[0])) if isinstance(result, tuple) else _finished(arguments[0])


@torch._disable_dynamo
def _reduce_sparse(tensors, *arguments):
    """Through the group's backend for the CPU, which only gloo has."""
    aliases, work = torch.ops.c10d.allreduce_(_on_host(tensors), *arguments)
    dist.Work.unbox(work).wait()
    for tensor, alias in zip(tensors, aliases, strict=True):
        tensor.copy_(alias)
    return tensors, _finished(tensors)


def _finished(outputs):
    """Gloo's own work would hand the CPU's aliases to the caller."""
    future = torch.futures.Future()
    future.set_result(outputs)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _is_group(value):
    return isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup"


def _group_on_host(boxed):
    """A group that gives the CPU's tensors to the backend that this one has for the cards."""
    group = dist.ProcessGroup.unbox(boxed)
    on_host = dist.ProcessGroup(group.rank(), group.size())
    backend = group._get_backend(torch.device("sim"))
    on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return on_host.boxed()


def _on_host(value):
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.device.type != "sim":
        raise ValueError(f"the tensors of one collective must all be on a card, and one is on {value.device}")
    return torch.ops.sim.host_alias(value.detach())
