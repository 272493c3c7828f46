"""What the ranks of a script's run are told, and what one that fails answers. Importing this needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from conformance.errors import UsageError
from conformance.ranks.launcher import Placement

from ..driver import Plan
from .workspace import Workspace


@dataclass(frozen=True)
class Assignment:
    """What each rank is told. With `most_ranks`, it first sees whether the model would fit on so many."""

    plan: Plan
    words: list[str]
    workspace: Workspace
    record: Path
    placement: Placement
    updates: int
    model_parallel: int
    keeps_rows: bool
    most_ranks: int
    least_devices: int  # that the script is shown, however few ranks this machine has

    @property
    def refusal(self) -> Path:
        return self.record / "refusal"

    @property
    def written_outside(self) -> Path:
        """Lists the files that the ranks wrote outside the check's own folder, each followed by a zero byte."""
        return self.record / "written-outside"

    def refuse(self, reason: str) -> NoReturn:
        """In a rank: ends the check as bad usage, even if the script catches the error or is in a child process."""
        self.refusal.write_text(reason, errors="backslashreplace")
        raise UsageError(reason)

    def output_of(self, rank: int) -> Path:
        return self.record / f"rank-{rank}.log"

    def read_output(self, rank: int) -> str:
        """With the user's own paths in place of the scratch folder's."""
        file = self.output_of(rank)
        text = file.read_text(errors="replace") if file.exists() else ""
        return text.replace(str(self.workspace.root), "")


@dataclass(frozen=True)
class Raised:
    headline: str
    is_accident: bool
    has_trained: bool
