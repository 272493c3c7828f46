"""The planted faults. Each is a few text edits to a correct implementation."""

import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
REFERENCE = HERE.parent.parent / "reference"
INDEPENDENT = HERE.parent / "implementations" / "independent"


@dataclass(frozen=True)
class Fault:
    name: str
    clause: str
    story: str
    edits: list
    blind: bool

    def sources(self):
        """The edited files, by their path in the package."""
        base, texts = INDEPENDENT if self.blind else REFERENCE, {}
        for edit in self.edits:
            text = texts.get(edit["file"]) or (base / edit["file"]).read_text()
            assert text.count(edit["old"]) == 1, f"{self.name}: {edit['old']!r} is not once in {edit['file']}"
            texts[edit["file"]] = text.replace(edit["old"], edit["new"])
        return texts

    def plant(self, folder):
        return write_package(INDEPENDENT if self.blind else REFERENCE, self.sources(), folder)


def write_package(base, sources, folder):
    """A copy of `base` with some files replaced. Returns what to pass as `--impl`."""
    package = Path(folder) / "faulty"
    shutil.copytree(base, package, ignore=shutil.ignore_patterns("__pycache__"))
    for name, text in sources.items():
        (package / name).write_text(text)
    return str(package / "__init__.py")


def _read(*globs):
    faults = [
        Fault(**entry, blind=file.name.startswith("blind"))
        for glob in globs
        for file in sorted(HERE.glob(glob))
        for entry in tomllib.loads(file.read_text())["fault"]
    ]
    by_name = {fault.name: fault for fault in faults}
    assert len(by_name) == len(faults), f"names used twice: {[f.name for f in faults if by_name[f.name] is not f]}"
    return by_name


FAULTS = _read("blind*.toml", "sighted*.toml")
DEVICE_FAULTS = _read("device.toml")
