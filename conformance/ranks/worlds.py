"""The worlds on which one examiner runs cases of changing sizes."""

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

    def of(self, size: int) -> World:
        key = size if self._apart else None
        if key == 1:  # the clauses on ranks come first, and an idle process group still polls its sockets
            for other in self._worlds.keys() - {1}:
                self._worlds.pop(other).close()
        if key not in self._worlds:
            self._worlds[key] = World(self._launcher, self._placement)
        return self._worlds[key]

    def close(self) -> None:
        for world in self._worlds.values():
            world.close()
