"""The planted faults. Each is a few text edits to a correct implementation.

A file is named for the implementation that it edits, and for the part. A fault is blind if its author had not seen
the checks.
"""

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
    base: Path
    blind: bool

    def sources(self):
        """The edited files, by their path in the package."""
        texts = {}
        for edit in self.edits:
            text = texts.get(edit["file"]) or (self.base / edit["file"]).read_text()
            assert text.count(edit["old"]) == 1, f"{self.name}: {edit['old']!r} is not once in {edit['file']}"
            texts[edit["file"]] = text.replace(edit["old"], edit["new"])
        return texts

    def plant(self, folder):
        return write_package(self.base, self.sources(), folder)


def write_package(base, sources, folder):
    """A copy of `base` with some files replaced. Returns what to pass as `--impl`."""
    package = Path(folder) / "faulty"
    shutil.copytree(base, package, ignore=shutil.ignore_patterns("__pycache__"))
    for name, text in sources.items():
        (package / name).write_text(text)
    return str(package / "__init__.py")


def _read(glob, base, blind):
    faults = []
    for file in sorted(HERE.glob(glob)):
        for entry in tomllib.loads(file.read_text())["fault"]:
            faults.append(Fault(**entry, base=base, blind=blind))
    return faults


def _by_name(faults):
    by_name = {}
    for fault in faults:
        assert fault.name not in by_name, f"two faults are called {fault.name}"
        by_name[fault.name] = fault
    return by_name


_BLIND = _read("independent_*.toml", INDEPENDENT, blind=True)
_SIGHTED = _read("reference_*.toml", REFERENCE, blind=False)
FAULTS = _by_name(_BLIND + _SIGHTED)
DEVICE_FAULTS = _by_name(_read("device.toml", REFERENCE, blind=False))
