"""The trainer's checkpoint: one file, keyed by names. Rank 0 writes it, with what the others have for themselves."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..named import NamedOptimizer, packing
from ..named.optimizer import internals
from ..portable import Codec
from . import archive, buffers, generators, guards, matching, optimizer_state, per_rank, ranks
from .backup import Backup

FORMAT = 2
FILE = "trainer.pt"

_CPU = torch.device("cpu")

Parts = Mapping[str, Any]  # objects with `state_dict` and `load_state_dict`, by name


class Checkpointer:
    """Built with its trainer. So it knows what a new trainer will have, and refuses to save what needs more."""

    def __init__(self, model: nn.Module, optimizer: NamedOptimizer, scheduler: Any, device: torch.device) -> None:
        self.model, self.optimizer, self.device = model, optimizer, device
        self.initial_layouts = buffers.layouts(model)
        self.shared: dict[str, Any] = dict(model.named_modules(prefix="model"))
        self.shared["optimizer"] = optimizer
        if scheduler is not None:
            self.shared["scheduler"] = scheduler
        self.codec = Codec(self.shared)
        self.codec.learn(packing.values_in_order(*internals(optimizer)))
        for part in (scheduler, model):
            with contextlib.suppress(Exception):  # it can be trained without a state_dict(), and `save` will say so
                self.codec.learn(sorted(part.state_dict().items()))

    def save(self, folder: Path, parts: Parts) -> None:
        what = f"save into {folder}"
        with ranks.together(what, self.device, wrap=True) as facts:
            guards.require_same_parameters(self.model, self.optimizer)
            facts += guards.model_facts(self.model)
            local = self._local_entries(parts["model"])
            digests = {kind: per_rank.digests(entries) for kind, entries in local.items()}
        digests_of_rank_0 = ranks.gather(digests)[0]
        with ranks.together(what, self.device, wrap=True):
            own = {"generators": generators.states(self.model, self.device)}
            for kind, entries in local.items():
                own[kind] = per_rank.differing(entries, digests[kind], digests_of_rank_0[kind])
            own_bytes = archive.to_bytes(self.codec.pack(own, "its state"))
            self.codec.unpack(archive.from_bytes(own_bytes, _CPU))
        bytes_by_rank = ranks.gather(own_bytes)
        with ranks.together(what, self.device, wrap=True):
            if dist.get_rank() == 0:
                archive.write(folder / FILE, self._content(parts, bytes_by_rank), self._check_written)

    def load(self, folder: Path, parts: Parts) -> None:
        what = f"load {folder / FILE}"
        with ranks.together(what, self.device, wrap=True) as facts:
            guards.require_same_parameters(self.model, self.optimizer)
            content, digest = archive.read(folder / FILE, self.device)
            facts.append(f"a file with the SHA-256 {digest}")
            saved = self._for_this_rank(content, parts)
            pairs = self._check(saved, parts)
            backup = Backup(self.model, self.optimizer, parts, self.device, list(self.shared.values()))
        try:
            with ranks.together(what, self.device, wrap=True):
                self._restore(saved, pairs, parts)
        except BaseException:
            backup.restore()
            raise

    def _local_entries(self, model_part: Any) -> dict[str, dict[str, Any]]:
        """What a forward may change on one rank alone."""
        state = model_part.state_dict()
        others = {name: value for name, value in state.items() if name not in self.optimizer.named_parameters}
        return {"model": others, "buffers": buffers.transient(self.model)}

    def _content(self, parts: Parts, bytes_by_rank: list[bytes]) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in parts.items()}
        # The optimizer packs with the classes that it holds now, and a new trainer will hold only the initial ones.
        states["optimizer"] = packing.unpack(states["optimizer"], *internals(self.optimizer))
        return {
            "format": FORMAT,
            "classes": matching.class_names(self.optimizer, parts.get("scheduler")),
            "device": self.device.type,
            "parts": {name: self.codec.pack(state, name) for name, state in states.items()},
            "buffers": buffers.transient(self.model),
            "layouts": buffers.changed_layouts(self.model, self.initial_layouts),
            "ranks": [torch.frombuffer(bytearray(one), dtype=torch.uint8) for one in bytes_by_rank],
        }

    def _check_written(self, content: dict[str, Any]) -> None:
        states = self.codec.unpack(content["parts"])
        matching.require_state_has_parameters(self.optimizer, states["optimizer"]["state"])

    def _for_this_rank(self, content: Any, parts: Parts) -> dict[str, Any]:
        """The content, unpacked. At another world size, all ranks get rank 0's buffers and keep their generators."""
        number = content.get("format") if isinstance(content, dict) else None
        if number not in (1, FORMAT):
            raise ValueError(f"it has format {number!r}, and this release reads formats 1 and {FORMAT}")
        matching.require_same(sorted(content["parts"]), sorted(parts))
        saved = {**content, "parts": self.codec.unpack(content["parts"]), "generators": {}}
        rank, size = dist.get_rank(), dist.get_world_size()
        if number == 1 and len(content["generators"]) == size:
            saved["generators"] = content["generators"][rank]
        if number == FORMAT and len(content["ranks"]) == size:
            own = self.codec.unpack(archive.from_bytes(content["ranks"][rank].numpy().tobytes(), self.device))
            saved["parts"]["model"].update(own["model"])
            saved["buffers"].update(own["buffers"])
            saved["generators"] = own["generators"]
        return saved

    def _check(self, saved: dict[str, Any], parts: Parts) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Returns each saved group with the live one."""
        states, scheduler = saved["parts"], parts.get("scheduler")
        names_classes = "classes" in saved
        if names_classes:
            matching.require_same(saved["classes"], matching.class_names(self.optimizer, scheduler))
        elif scheduler is not None:
            matching.require_scheduler_fits(states["scheduler"], scheduler.state_dict())
        matching.require_weights_fit(self.model, states["model"])
        groups = states["optimizer"]["param_groups"]
        pairs = matching.paired_groups(self.optimizer, groups, in_order=scheduler is not None)
        for saved_group, live_group in pairs:
            matching.require_options_fit(saved_group, live_group, self.optimizer.defaults, names_classes)
        matching.require_state_has_parameters(self.optimizer, states["optimizer"]["state"])
        return pairs

    def _restore(self, saved: dict[str, Any], pairs: list[Any], parts: Parts) -> None:
        states = saved["parts"]
        if saved["format"] == FORMAT:
            buffers.reshape(self.model, self.initial_layouts, saved["layouts"], self.device)
            buffers.restore_transient(self.model, saved["buffers"])
        was_on_cpu = saved.get("device", "cpu") == "cpu"
        optimizer_state.make_room(self.optimizer, states["optimizer"]["state"], pairs, was_on_cpu)
        for name, part in parts.items():
            part.load_state_dict(states[name])
        generators.restore(saved["generators"], self.model, self.device)
