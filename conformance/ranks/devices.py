"""Decides whether the machines have the devices that a run needs, and how its ranks communicate."""

import contextlib
import dataclasses
import os
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from conformance.errors import CannotRun, UsageError

from .launcher import Launcher, Placement
from .world import World


def settle(
    launcher: Launcher, wanted: Placement, ranks: int, one_machine: bool = True
) -> tuple[Placement, dict[str, Any]]:
    """Check that the hardware can hold `ranks` ranks, and that they connect. Returns the same as `place`."""
    world = World(launcher, wanted)
    machines = world.survey() * ranks if one_machine else world.survey(range(ranks))
    placement, facts = place(wanted, machines)
    probed = min(ranks, 2)
    if placement.shared:
        probed = ranks  # the first two may have a card each, so they would show nothing about sharing
    return connectable(launcher, placement, probed, may_fall_back=not wanted.backend), facts


def usable(launcher: Launcher, wanted: Placement, ranks: int) -> Placement:
    """The placement for local ranks outside `certify`. On the CPU there is nothing to check."""
    if wanted.device == "cpu":
        return wanted
    placement, _ = settle(launcher, wanted, ranks)
    return placement


def place(wanted: Placement, machines: list[dict[str, Any]]) -> tuple[Placement, dict[str, Any]]:
    """`machines` has one survey for each rank. Returns the placement, and what the certificate says about it."""
    backend = wanted.backend or machines[0]["backend"]
    backends = machines[0]["backends"]  # name to whether this build has it
    if wanted.backend and wanted.backend not in backends:
        raise UsageError(f"torch knows no backend {backend!r}, only {', '.join(backends)}")
    ranks_by_host = Counter(machine["host"] for machine in machines)
    cards = {}  # those that the ranks will use, by id
    for machine in machines:
        for card in machine["cards"][: ranks_by_host[machine["host"]]]:
            cards[card["id"]] = card
    shared = wanted.device != "cpu" and len(cards) < len(machines)
    if wanted.device != "cpu" and not all(machine["cards"] for machine in machines):
        raise CannotRun(f"torch {machines[0]['torch']} finds no {wanted.device} device")
    if shared and not wanted.shared:
        raise CannotRun(
            f"{len(machines)} ranks need a {wanted.device} device each, and there are {len(cards)}: "
            "pass --share-devices (in Python, share_devices=True) to let ranks share one, or a smaller world size"
        )
    if not backends.get(backend):
        raise CannotRun(f"this build of torch has no backend {backend} for {wanted.device}")
    simulated = sum(card["simulated"] for card in cards.values())
    facts = {
        "machines": len(ranks_by_host),
        "physical_devices": len(cards) - simulated,
        "simulated_devices": simulated,
        "device_names": sorted({card["name"] for card in cards.values()}),
        "ranks_shared_devices": shared,
    }
    return Placement(wanted.device, backend, shared), facts


def connectable(launcher: Launcher, placement: Placement, ranks: int, may_fall_back: bool) -> Placement:
    """The placement, once its ranks have been seen to connect. Ranks that share a card may need gloo for that."""
    try:
        with contextlib.closing(World(launcher, placement)) as world:
            world.run(int, ranks)
    except CannotRun:
        if not (placement.shared and may_fall_back):
            raise
        return connectable(launcher, dataclasses.replace(placement, backend="gloo"), ranks, may_fall_back=False)
    return placement


def require_shared(launcher: Launcher, folder: Path, ranks: int) -> None:
    """A folder that some rank does not see would make a correct trainer lose its checkpoint."""
    try:
        with (
            tempfile.TemporaryDirectory(prefix="torchcert-", dir=folder) as token,
            contextlib.closing(World(launcher)) as world,
        ):
            seen = world.run(partial(os.access, token, os.W_OK), ranks)
    except OSError as error:
        raise UsageError(f"cannot write to the shared folder {folder}: {error.strerror}") from None
    if not all(seen):
        raise UsageError(f"rank {seen.index(False)} cannot write to what rank 0 makes in the shared folder {folder}")
