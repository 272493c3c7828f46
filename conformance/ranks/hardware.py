"""A worker's device and process group."""

import gc
import os
import socket
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from conformance.errors import UsageError

from . import determinism, environment
from .launcher import Placement, Rendezvous

_device = torch.device("cpu")
_store: dist.Store | None = None
_kept = False
# The supervisor decides what a hang is. A collective that gave up first would turn it into an error.
_NEVER = timedelta(days=1)
_NO_BACKENDS = ("undefined", "fake")


def current_device() -> torch.device:
    """The device of the rank that calls this."""
    return _device


def finish() -> None:
    """Synchronize the accelerator, if there is one. Its kernels run asynchronously, so their errors show only then."""
    if _device.type != "cpu":
        torch.accelerator.synchronize(_device)


def survey(device_type: str) -> dict[str, Any]:
    """What this machine offers for a device type. `cards` is empty for the CPU, and where there is none."""
    try:
        kind = torch.device(device_type)
    except RuntimeError:
        raise UsageError(f"torch knows no device {device_type!r}: try cpu or cuda") from None
    if kind.index is not None:
        raise UsageError(f"--device takes a type, as {kind.type}: each rank picks its own card")
    accelerator = torch.accelerator.current_accelerator()
    cards = []
    if accelerator and accelerator.type == kind.type:
        for index in range(torch.accelerator.device_count()):
            cards.append(_card(kind, index))
    return {
        "host": socket.gethostname(),
        "cards": cards,
        "backend": dist.Backend.default_device_backend_map.get(kind.type),
        "backends": {
            name: dist.is_backend_available(name) for name in dist.Backend.backend_list if name not in _NO_BACKENDS
        },
        "torch": str(torch.__version__),
    }


def _card(kind: torch.device, index: int) -> dict[str, Any]:
    properties = torch.get_device_module(kind).get_device_properties(index)
    return {
        "name": properties.name,
        "id": str(getattr(properties, "uuid", f"{socket.gethostname()}:{index}")),
        "bytes": getattr(properties, "total_memory", 0),
        "simulated": getattr(properties, "simulated", False),
    }


def host_store(address: str) -> int:
    """On rank 0: serve the store that MASTER_PORT stands for, as `init_process_group` would. Returns the port."""
    global _store
    family, _, _, _, (resolved, *_) = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    interface = ""  # all of them, for the ranks of other machines
    if resolved in ("127.0.0.1", "::1"):
        interface = str(resolved)
    listener = socket.create_server((interface, 0), family=family)
    port = listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
    _store = dist.TCPStore(address, port, is_master=True, **options)
    return port


def take_place(placement: Placement, variables: dict[str, str]) -> None:
    """Become the rank that torchrun's `variables` describe."""
    global _device
    os.environ.update(variables)
    rank, local_rank = int(variables["RANK"]), int(variables["LOCAL_RANK"])
    if variables["MASTER_ADDR"] == "127.0.0.1":
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    if placement.device == "cpu":
        if not placement.sees_cards:
            _hide_cards()
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if placement.shared:
        # NCCL refuses two ranks on one card of one host, so each rank poses as a host of its own.
        os.environ.update(NCCL_HOSTID=f"torchcert-{rank}", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
        os.environ["NCCL_NET"] = "Socket"  # a cluster's own transport may not connect a machine to itself
    _device = torch.device(placement.device, local_rank % torch.accelerator.device_count())
    torch.accelerator.set_device_index(_device.index)
    # Tolerances assume that equal inputs give equal local results, in the precision that the dtype says.
    determinism.request(placement.device)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def _hide_cards() -> None:
    """Torch starts an accelerator that it finds, even for a step of Adam on the CPU.

    This is for the worker alone, since its fork server may serve a later call that asks for cards.
    """
    os.environ.update(environment.NO_CARDS)
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type != "cuda":  # the others have no variable in common
        module = torch.get_device_module(accelerator)
        module.is_available = lambda: False
        module.device_count = lambda: 0


def keep_group() -> None:
    """Never re-create the process group in this worker. For code that may hold on to it, as training libraries do."""
    global _kept
    _kept = True


def can_rejoin() -> bool:
    """Whether the workers can form a new group, after a failure that may have left collectives half done.

    DTensor caches meshes for good, and would use the old groups.
    """
    return not _kept and not any(type(one) is DeviceMesh for one in gc.get_objects())


def join(placement: Placement, meeting: Rendezvous, rank: int, size: int) -> None:
    """Enter a new default process group, in place of any that was there."""
    if dist.is_initialized():
        dist.destroy_process_group()
    _subgroup.cache_clear()
    store: dist.Store
    if meeting.store is None:
        store = dist.FileStore(meeting.name, size)
    else:
        store = dist.PrefixStore(meeting.name, dist.TCPStore(*meeting.store, is_master=False))
    backend = placement.backend or dist.Backend.default_device_backend_map[placement.device]
    device_id = _device if _guesses_its_card(backend) else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_NEVER, device_id=device_id)
    # The first collective connects the ranks. If that fails, it must not look like the implementation's fault.
    probe = torch.ones(1, device=_device)
    dist.all_reduce(probe)
    probe.item()


def _guesses_its_card(backend: str) -> bool:
    """From torch 2.15, NCCL connects at once, on a card that it infers from the rank. Shared cards defeat that.

    Elsewhere the first tensor decides, and a `device_id` only does harm: see `_subgroup`.
    """
    major, minor = torch.__version__.split(".")[:2]
    return backend.startswith("nccl") and (int(major), int(minor)) >= (2, 15)


def subgroup(ranks: tuple[int, ...], backend: str | None = None) -> Any:
    """Collective. Cached, because a group holds threads and sockets until the world ends."""
    return _subgroup(ranks, backend)


@cache
def _subgroup(ranks: tuple[int, ...], backend: str | None) -> Any:
    world: Any = dist.group.WORLD
    card = world.bound_device_id
    if card is None or backend is None:
        return dist.new_group(list(ranks), timeout=_NEVER, backend=backend)
    # With a card bound, the ranks outside a new group split NCCL's communicator. They would wait for ever for the
    # ranks inside, which set up another backend.
    world.bound_device_id = None
    try:
        return dist.new_group(list(ranks), timeout=_NEVER, backend=backend)
    finally:
        world.bound_device_id = card


@cache
def mesh(shape: tuple[int, ...], names: tuple[str, ...] | None = None) -> Any:
    """Collective, and cached like `subgroup`."""
    return init_device_mesh(_device.type, shape, mesh_dim_names=names)


@cache
def mesh_of(ranks: tuple[int, ...]) -> DeviceMesh:
    """For the members of a `subgroup` that exists already."""
    return DeviceMesh.from_group(subgroup(ranks), _device.type)
