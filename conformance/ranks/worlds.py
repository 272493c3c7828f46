"""The worlds on which one runner runs cases of changing sizes."""

from .launcher import Launcher, Placement
from .world import World


class Worlds:
    """Each size keeps its own workers. They cannot regroup, since a library may read the size on import.

    `restarted` gives a second set of the same size, as the processes of a job that was started again.
    """

    def __init__(self, launcher: Launcher, placement: Placement | None = None) -> None:
        self.launcher, self._placement = launcher, placement or Placement()
        self._worlds: dict[tuple[int, bool], World] = {}
        self._awake: tuple[int, bool] | None = None

    def of(self, size: int, restarted: bool = False) -> World:
        key = (size, restarted)
        if key not in self._worlds:
            self._worlds[key] = World(self.launcher, self._placement, restarted=restarted)
        if key != self._awake and self._placement.device == "cpu":  # NCCL's watchdog takes a pause for a hang
            if self._awake is not None:
                self._worlds[self._awake].pause(True)
            self._worlds[key].pause(False)
        self._awake = key
        return self._worlds[key]

    def keep_only(self, size: int) -> None:
        """Free the memory of all other workers."""
        for key, world in self._worlds.items():
            if key != (size, False):
                world.close()

    def close(self) -> None:
        for world in self._worlds.values():
            world.close()
