"""Loads an implementation in workers, and chooses the clauses that apply to it."""

import contextlib
from functools import partial
from typing import Any

from conformance.clauses.clause import Clause
from conformance.errors import RankFailed, UsageError
from conformance.loading import implementation
from conformance.parts import catalogue
from conformance.ranks import World
from conformance.ranks.launcher import Launcher, Placement

from .settings import USUAL_TIMEOUT, Settings


def choose(launcher: Launcher, settings: Settings, ranks: int = 1) -> tuple[dict[str, Any], list[Clause]]:
    """Return the implementation's identity (see `implementation.identify`), and the clauses to run.

    The identity must be the same on all `ranks`.
    """
    require_device(launcher, settings)
    identity = _identify(launcher, settings, ranks)
    for part in settings.parts:
        if part not in identity["parts"]:
            raise UsageError(f"{settings.impl} does not claim {part}, only {', '.join(identity['parts'])}")
    parts = settings.parts or identity["parts"]
    for glob in settings.only:
        if not catalogue.select(parts, settings.level, [glob]):
            raise UsageError(f"--only {glob} matches no clause of {', '.join(parts)} at level {settings.level}")
    return identity, catalogue.select(parts, settings.level, settings.only)


def require_device(launcher: Launcher, settings: Settings) -> None:
    """Raises `UsageError` if torch knows no such type of device."""
    if settings.placement.device != "cpu":
        World(launcher, settings.placement).survey()


def _identify(launcher: Launcher, settings: Settings, ranks: int) -> dict[str, Any]:
    """Load the implementation in workers, and return its identity."""
    seconds = min(120, max(20, 5 * (settings.timeout or USUAL_TIMEOUT)))
    placement = Placement(sees_cards=settings.placement.device != "cpu")  # its import may look for a card
    try:
        with contextlib.closing(World(launcher, placement)) as world:
            found = world.run(partial(implementation.identify, settings.impl, settings.folder), ranks, seconds)
    except UsageError as error:
        raise UsageError(f"cannot use the implementation {settings.impl}: {error}") from None
    except RankFailed as error:
        cause = f"{error.failure.message}\n{error.failure.details}".strip()
        if cause.startswith(f"ModuleNotFoundError: No module named {settings.impl!r}"):
            cause = f"it is no module, no .py file and none of {', '.join(implementation.bundled())}"
        raise UsageError(f"cannot load the implementation {settings.impl}: {cause}") from None
    if len({identity["sha256"] for identity in found}) > 1:
        raise UsageError(f"the machines have different sources for {settings.impl}")
    return found[0]
