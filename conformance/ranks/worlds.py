"""The worlds on which one runner runs cases of changing sizes."""

from functools import cached_property

from .launcher import Launcher, Placement
from .world import World

_BYTES_PER_WORKER = 2 << 30  # a generous allowance for a CUDA context, the kernels that it loads, and NCCL


class Worlds:
    """Each size keeps its own workers. They cannot regroup, since a library may read the size on import.

    `restarted` gives a second set of the same size, as the processes of a job that was started again.
    """

    def __init__(self, launcher: Launcher, placement: Placement | None = None) -> None:
        self.launcher, self._placement = launcher, placement or Placement()
        self._worlds: dict[tuple[int, bool], World] = {}
        self._awake: tuple[int, bool] | None = None

    def of(self, size: int, restarted: bool = False) -> World:
        """The world of this size. On the CPU, the one that was used before is paused."""
        key = (size, restarted)
        world = self._worlds.pop(key, None) or World(self.launcher, self._placement, restarted=restarted)
        if self._placement.shared and self._placement.device != "cpu":
            self._make_room(size)
        self._worlds[key] = world  # last, as the one most recently used
        if key != self._awake and self._placement.device == "cpu":  # NCCL's watchdog takes a pause for a hang
            if self._awake is not None:
                self._worlds[self._awake].pause(True)
            world.pause(False)
        self._awake = key
        return world

    def _make_room(self, size: int) -> None:
        for world in self._worlds.values():
            if size + sum(other.processes for other in self._worlds.values()) > self._room:
                world.close()

    @cached_property
    def _room(self) -> int:
        """How many workers the first card may hold."""
        (machine,) = World(self.launcher, self._placement).survey()
        return machine["cards"][0]["bytes"] // _BYTES_PER_WORKER

    def keep_up_to(self, size: int) -> None:
        """End the workers of larger worlds and of restarted ones, to free their memory."""
        for (world_size, restarted), world in self._worlds.items():
            if world_size > size or restarted:
                world.close()

    def close(self) -> None:
        for world in self._worlds.values():
            world.close()
