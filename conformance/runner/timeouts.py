"""How long a case is waited for. An implementation that hangs everywhere must not cost a minute for each clause."""

from dataclasses import dataclass

from .settings import USUAL_TIMEOUT, Settings

IDLE_SECONDS = 3.0
_LEAST_SECONDS = 5.0


@dataclass
class Timeouts:
    """The first hang gets the full timeout, and later ones get less. With `--timeout`, every hang gets all of it."""

    settings: Settings
    waited_out: int = 0  # how many hangs took all of `seconds`

    @property
    def seconds(self) -> float:
        """The timeout for an ordinary case."""
        if self.settings.timeout:
            return self.settings.timeout
        if self.settings.known_failures:
            return USUAL_TIMEOUT
        # With no known failures the first hang has decided the verdict, so a shorter wait cannot change it.
        return max(USUAL_TIMEOUT / 2**self.waited_out, _LEAST_SECONDS)

    @property
    def idle_seconds(self) -> float | None:
        """How long all ranks may use no processor time before that counts as a hang. None is no limit."""
        if self.waited_out and self.settings.timeout is None:
            return IDLE_SECONDS
        return None

    def limit(self, asked: float | None) -> float:
        """The timeout for a run that may have `asked` for its own.

        Such a run counts on idle ranks to show a hang early. NCCL spins while it waits, so on an accelerator that
        never happens, and the shortened timeout applies too.
        """
        if asked is None:
            return self.seconds
        if self.settings.placement.device == "cpu":
            return asked
        return min(asked, self.seconds)
