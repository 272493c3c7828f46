"""Lets a script that names CUDA and NCCL run on this rank's device, which is the CPU unless the user says otherwise."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import device_mesh, distributed_c10d
from torch.distributed.fsdp import FullyShardedDataParallel

from conformance import _torch_private
from conformance.record.hooks import Hooks
from conformance.record.records import RankFacts

_DO_NOTHING = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated")
_NO_BYTES = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_CARD = SimpleNamespace(name="cpu", major=8, minor=0, total_memory=2**34, multi_processor_count=1)


class _NoStream:
    """Stands for streams and events, as the CPU has finished each operator when it returns."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: 1.0  # a time that can be divided by


class Redirect:
    """`facts.redirected` collects the words for what the script really asked for."""

    def __init__(self, device: torch.device, backend: str, facts: RankFacts, least_devices: int) -> None:
        self._device, self._backend, self._facts, self._least_devices = device, backend, facts, least_devices

    def _note(self, what: str = "") -> None:
        if self._device.type != "cuda":
            self._facts.redirected.add(
                what or f"CUDA and NCCL are redirected to {self._device.type} and {self._backend}"
            )

    def _moved(self, value: Any, ints_too: bool = False) -> Any:
        is_cuda = isinstance(value, torch.device) and value.type == "cuda"
        is_cuda = is_cuda or (type(value) is str and value.partition(":")[0] == "cuda")
        if is_cuda or (ints_too and type(value) is int):
            self._note()
            return self._device
        return value

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Any function of torch."""
        if function is Tensor.cuda:
            self._note()
            return args[0].to(self._device)
        if self._device.type != "cuda" and function in (Tensor.pin_memory, Tensor.record_stream):
            return args[0]
        if function is torch.device:  # the script may ask for its type or its index
            return function("cuda", *args) if args and type(args[0]) is int else function(*args, **kwargs)
        if function is Tensor.to and len(args) > 1:
            args = (args[0], self._moved(args[1], ints_too=True), *args[2:])
        elif function is _torch_private.parse_to and args:
            args = (self._moved(args[0], ints_too=True), *args[1:])
        if "device" in kwargs:
            kwargs = kwargs | {"device": self._moved(kwargs["device"], ints_too=True)}
        if kwargs.get("pin_memory") and self._device.type != "cuda":
            kwargs = kwargs | {"pin_memory": False}
        return function(*args, **kwargs)

    def install(self, hooks: Hooks) -> None:
        change = partial(self._change_arguments, hooks)
        for module in (dist, distributed_c10d, device_mesh):
            change(module, "init_process_group", backend=self._own_backend, device_id=lambda _: None)
            change(module, "new_group", backend=self._own_backend, device_id=lambda _: None)
        change(dist, "barrier", device_ids=lambda _: None)
        change(device_mesh.DeviceMesh, "__init__", device_type=self._own_type)
        change(nn.parallel.DistributedDataParallel, "__init__", device_ids=self._own_ids, output_device=lambda _: None)
        change(FullyShardedDataParallel, "__init__", device_id=partial(self._moved, ints_too=True))
        change(_torch_private.DeviceContext, "__init__", device=partial(self._moved, ints_too=True))
        change(torch, "load", map_location=self._own_location)
        hooks.replace(torch.cuda, "set_device", lambda *_: None)  # the rank has its card already
        if self._device.type != "cuda":
            change(torch.autocast, "__init__", device_type=self._own_type)
            change(torch.amp.GradScaler, "__init__", device=self._own_type)
            self._stand_in_for_cuda(hooks)
            self._leave_compilation_out(hooks)
        if self._device.type == "cpu":
            self._leave_sync_batch_norm_out(hooks)

    def _change_arguments(self, hooks: Hooks, owner: Any, name: str, /, **changes: Callable[[Any], Any]) -> None:
        signature = inspect.signature(getattr(owner, name))

        def changed(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            for key, change in changes.items():
                if key in signature.parameters:
                    value = bound.arguments.get(key, signature.parameters[key].default)
                    bound.arguments[key] = value if value is None else change(value)
            return original(*bound.args, **bound.kwargs)

        hooks.wrap(owner, name, changed)

    def _own_backend(self, backend: Any) -> Any:
        if "nccl" not in str(backend):
            return backend
        self._note()
        return self._backend

    def _own_type(self, device_type: Any) -> Any:
        return device_type if self._moved(device_type) is device_type else self._device.type

    def _own_ids(self, device_ids: Any) -> Any:
        self._note()
        return None if self._device.type == "cpu" else [self._device]

    def _own_location(self, location: Any) -> Any:
        return self._device if isinstance(location, dict) else self._moved(location, ints_too=True)

    def _stand_in_for_cuda(self, hooks: Hooks) -> None:
        """Libraries decide by some of these whether there is a card, so they still get the true answers."""
        local_rank, local_ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        answers: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_DO_NOTHING, lambda *_, **__: None),
            **dict.fromkeys(_NO_BYTES, lambda *_, **__: 0),
            **dict.fromkeys(("current_stream", "Stream", "Event"), _NoStream),
            **dict.fromkeys(("device", "stream"), lambda *_, **__: contextlib.nullcontext()),
            **dict.fromkeys(("manual_seed", "manual_seed_all"), self._note_seed),
            "current_device": lambda: local_rank,
            "device_count": lambda: max(local_ranks, self._least_devices),
            "is_bf16_supported": lambda *_, **__: True,
            "get_device_name": lambda *_: _CARD.name,
            "get_device_properties": lambda *_: _CARD,
            "get_device_capability": lambda *_: (_CARD.major, _CARD.minor),
            "get_rng_state": lambda *_: torch.get_rng_state(),
            "get_rng_state_all": lambda: [torch.get_rng_state()],
            "set_rng_state": lambda state, *_: torch.set_rng_state(state),
            "set_rng_state_all": lambda states: torch.set_rng_state(states[0]) if states else None,
        }
        for name, answer in answers.items():
            if inspect.isclass(getattr(torch.cuda, name)):
                hooks.wrap(getattr(torch.cuda, name), "__new__", partial(_new_for_the_script, answer))
            else:
                hooks.wrap(torch.cuda, name, partial(_for_the_script, answer))
        if self._device.type == "cpu":
            accelerator = {name: answers[name] for name in ("synchronize", "device_count", "max_memory_allocated")}
            accelerator |= {
                "set_device_index": answers["set_device"],
                "current_device_index": answers["current_device"],
            }
            accelerator["is_available"] = lambda: True
            accelerator["current_accelerator"] = lambda *_, **__: self._device
            for name, answer in accelerator.items():
                hooks.wrap(torch.accelerator, name, partial(_for_the_script, answer))

    def _note_seed(self, seed: int) -> None:
        self._facts.card_seed = seed

    def _leave_compilation_out(self, hooks: Hooks) -> None:
        def uncompiled(model: Any = None, **options: Any) -> Any:
            self._note("torch.compile is left out")
            return model if model is not None else lambda function: function

        hooks.replace(torch, "compile", uncompiled)
        hooks.replace(nn.Module, "compile", lambda module, *_, **__: uncompiled(module))

    def _leave_sync_batch_norm_out(self, hooks: Hooks) -> None:
        def unsynchronised(layer: nn.SyncBatchNorm, tensor: Tensor) -> Tensor:
            self._note("SyncBatchNorm uses each rank's own statistics")
            return _torch_private.BatchNorm.forward(layer, tensor)

        hooks.replace(nn.SyncBatchNorm, "forward", unsynchronised)
        hooks.replace(nn.parallel.DistributedDataParallel, _torch_private.DDP_SYNC_BATCH_NORM_CHECK, lambda *_: None)


def _is_the_script(depth: int) -> bool:
    return "-packages/" not in sys._getframe(depth + 1).f_code.co_filename


def _for_the_script(answer: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return (answer if _is_the_script(2) else original)(*args, **kwargs)


def _new_for_the_script(answer: Callable[..., Any], original: Any, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if _is_the_script(2):
        return answer(*args, **kwargs)
    return original(kind) if original is object.__new__ else original(kind, *args, **kwargs)
