"""The worlds on which one runner runs cases of changing sizes."""

from .launcher import Launcher, Placement
from .local import LocalLauncher
from .world import World


class Worlds:
    """On the local CPU each size keeps its own workers, and with them its process groups and torch's warm caches.

    Elsewhere one set of workers regroups: each would hold memory on a card, and a torchrun rank has just one.
    """

    def __init__(self, launcher: Launcher, placement: Placement | None = None) -> None:
        self._launcher, self._placement = launcher, placement or Placement()
        self._apart = isinstance(launcher, LocalLauncher) and self._placement.device == "cpu"
        self._worlds: dict[int | None, World] = {}
        self._awake: int | None = None

    def of(self, size: int) -> World:
        key = size if self._apart else None
        if key not in self._worlds:
            self._worlds[key] = World(self._launcher, self._placement)
        if key != self._awake:
            self._awake = key
            for other, world in self._worlds.items():
                if key == 1 and other != 1:  # the clauses on ranks come first, so their memory can go
                    world.close()
                world.pause(other != key)
        return self._worlds[key]

    def close(self) -> None:
        for world in self._worlds.values():
            world.close()
