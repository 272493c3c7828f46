"""Damages a checkpoint without knowing its format."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

Files = dict[str, bytes]  # by their path in the folder
_MOST = 8  # files that are damaged in turn


def read(folder: Path) -> Files:
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def write(folder: Path, files: Files) -> None:
    """Links and empty folders stay."""
    for name in read(folder).keys() - files.keys():
        (folder / name).unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def copy(folder: Path, to: Path) -> None:
    shutil.rmtree(to, ignore_errors=True)
    shutil.copytree(folder, to)


def damaged(files: Files, kind: str, earlier: Files) -> list[tuple[str, Files]]:
    """Each way in which this kind of damage can strike, in words and as the files that it leaves."""
    ways = [
        (words, result) for name in files for words, result in _strike(files, name, kind, earlier) if result != files
    ]
    return ways if len(ways) <= _MOST else [ways[at * (len(ways) - 1) // (_MOST - 1)] for at in range(_MOST)]


def _strike(files: Files, name: str, kind: str, earlier: Files) -> Iterator[tuple[str, Files]]:
    if kind == "missing":
        yield f"without {name}", {other: content for other, content in files.items() if other != name}
    if kind == "cut":
        size = len(files[name])
        for kept in sorted(
            {size // 2, max(size - 4, 0)}
        ):  # without its last number, a raw file still has a fitting size
            yield f"with {name} cut to {kept} of its {size} bytes", files | {name: files[name][:kept]}
    if kind == "stale" and name in earlier:
        yield f"with {name} left from an earlier save", files | {name: earlier[name]}
    # The files of two ranks have the same name but for its numbers.
    siblings = [other for other in files if other > name and re.sub(r"\d+", "", other) == re.sub(r"\d+", "", name)]
    for other in siblings[:1] if kind == "exchanged" else ():
        yield f"with {name} and {other} exchanged", files | {name: files[other], other: files[name]}
        yield f"with {name} in place of {other}", files | {other: files[name]}
