"""Damages a checkpoint without knowing its format."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

Files = dict[str, bytes]  # by their path in the folder
_MOST_VARIANTS = 8


def read(folder: Path) -> Files:
    files = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            files[str(path.relative_to(folder))] = path.read_bytes()
    return files


def write(folder: Path, files: Files) -> None:
    """Links and empty folders stay."""
    for name in read(folder).keys() - files.keys():
        (folder / name).unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def copy(folder: Path, to: Path) -> None:
    shutil.rmtree(to, ignore_errors=True)
    shutil.copytree(folder, to)


def variants(files: Files, kind: str, earlier: Files) -> list[tuple[str, Files]]:
    """The checkpoint with this kind of damage done to each file in turn, and a description of each.

    `earlier` has the files of the save before. Of many variants, an evenly spaced sample is returned.
    """
    found = []
    for name in files:
        for description, damaged in _damage_file(files, name, kind, earlier):
            if damaged != files:
                found.append((description, damaged))
    if len(found) <= _MOST_VARIANTS:
        return found
    return [found[index * (len(found) - 1) // (_MOST_VARIANTS - 1)] for index in range(_MOST_VARIANTS)]


def _damage_file(files: Files, name: str, kind: str, earlier: Files) -> Iterator[tuple[str, Files]]:
    if kind == "missing":
        yield f"without {name}", {other: content for other, content in files.items() if other != name}
    elif kind == "cut":
        size = len(files[name])
        without_last_number = max(size - 4, 0)  # a file of raw float32 values then still has a plausible size
        for kept in sorted({size // 2, without_last_number}):
            yield f"with {name} cut to {kept} of its {size} bytes", files | {name: files[name][:kept]}
    elif kind == "stale" and name in earlier:
        yield f"with {name} left from an earlier save", files | {name: earlier[name]}
    elif kind == "exchanged":
        other = _file_of_next_rank(files, name)
        if other is not None:
            yield f"with {name} and {other} exchanged", files | {name: files[other], other: files[name]}
            yield f"with {name} in place of {other}", files | {other: files[name]}


def _file_of_next_rank(files: Files, name: str) -> str | None:
    """The files of two ranks have the same name but for its numbers."""
    for other in files:
        if other > name and re.sub(r"\d+", "", other) == re.sub(r"\d+", "", name):
            return other
    return None
