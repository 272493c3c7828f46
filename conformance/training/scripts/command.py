"""A script's command line, with its placeholders. Importing this needs no torch."""

import re
from dataclasses import dataclass
from pathlib import Path

from conformance.errors import UsageError

from ..layout import Layout

PLACEHOLDERS = ("batch", "micro_batches", "ranks", "pieces", "folder", "checkpoint")
_PLACEHOLDER = re.compile(r"(?<![${])\{([A-Za-z_][\w-]*)\}")  # not JSON, a format with a width, or ${name}


@dataclass(frozen=True)
class Command:
    """`words` begin with the script, or with `-m` and a module. `resume` are the words that a restart adds."""

    words: tuple[str, ...]
    resume: tuple[str, ...] | None
    global_batch: int
    model_parallel: int

    def __post_init__(self) -> None:
        if not self.words or self.words == ("-m",):
            raise UsageError("name a script, or a module after -m")
        if not self.is_module and not Path(self.words[0]).is_file():
            raise UsageError(f"there is no script {self.words[0]}: name a Python file, or a module after -m")
        for word in (*self.words, *(self.resume or ())):
            for name in _PLACEHOLDER.findall(word):
                if name not in PLACEHOLDERS:
                    known = ", ".join(f"{{{one}}}" for one in PLACEHOLDERS)
                    raise UsageError(
                        f"{{{name}}} is no placeholder: there are {known}. {{{{{name}}}}} stands for itself"
                    )
        if "checkpoint" in _names(self.words):
            raise UsageError("{checkpoint} exists only at a restart: use it in --resume")

    @property
    def is_module(self) -> bool:
        return self.words[0] == "-m"

    def has(self, *names: str) -> bool:
        return not _names(self.words).isdisjoint(names)

    def shares(self, layout: Layout) -> int:
        return max(layout.ranks // self.model_parallel, 1)

    def divides(self, layout: Layout) -> bool:
        return not self.has("batch") or self.global_batch % (self.shares(layout) * layout.micro_batches) == 0

    def filled(self, layout: Layout, folder: Path, checkpoint: Path | None = None) -> list[str]:
        """With a checkpoint, it is the command of a restart."""
        values = {
            "batch": self.global_batch // (self.shares(layout) * layout.micro_batches),
            "micro_batches": layout.micro_batches,
            "ranks": layout.ranks,
            "pieces": layout.pieces,
            "folder": folder,
            "checkpoint": checkpoint,
        }
        words = self.words if checkpoint is None else self.words + (self.resume or ())
        filled = [_PLACEHOLDER.sub(lambda match: str(values[match[1]]), word) for word in words]
        return [re.sub(r"\{(\{[A-Za-z_][\w-]*\})\}", r"\1", word) for word in filled]


def _names(words: tuple[str, ...]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}
