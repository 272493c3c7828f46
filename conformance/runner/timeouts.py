"""How long a case is waited for. An implementation that hangs everywhere must not cost a minute for each clause."""

from dataclasses import dataclass

from .settings import USUAL_TIMEOUT, Settings

IDLE_SECONDS = 3.0
_LEAST_SECONDS = 5.0


@dataclass
class Timeouts:
    """The first hang is waited out in full, and so is each one under `--timeout`."""

    settings: Settings
    waited_out: int = 0  # hangs that took all of `seconds`

    @property
    def seconds(self) -> float:
        # With no known failures a hang has decided the verdict, so a shorter wait cannot change it.
        halvings = 0 if self.settings.known_failures else self.waited_out
        return self.settings.timeout or max(USUAL_TIMEOUT / 2**halvings, _LEAST_SECONDS)

    @property
    def idle_seconds(self) -> float | None:
        """For ranks that all use no processor time."""
        return IDLE_SECONDS if self.waited_out and self.settings.timeout is None else None

    def limit(self, asked: float | None) -> float:
        """For a case that asks for a time of its own, and counts on rest to show a hang sooner. NCCL never rests."""
        if asked is None:
            return self.seconds
        return asked if self.settings.placement.device == "cpu" else min(asked, self.seconds)
