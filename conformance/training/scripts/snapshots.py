"""Copies of a script's folder as a kill would leave it: after a save, and in the middle of one."""

import os
import pickle
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_LOG_SUFFIXES = (".log", ".out", ".err", ".jsonl", ".csv", ".tsv", ".wandb", ".png", ".jpg", ".jpeg", ".gif", ".pyc")
_LOOKED_AT_BYTES = 4096


class FileState(NamedTuple):
    size: int
    written: int  # in nanoseconds
    inode: int


class Write(NamedTuple):
    """What a rank did to a path: "open", "rename" or "remove". The path of a rename is its target."""

    time: int
    kind: str
    path: Path


Listing = dict[Path, FileState]  # by the path within the folder


@dataclass
class Manifest:
    """Of one copy. `writes` were made since the copy before it, which was taken after `previous` updates."""

    listing: Listing
    logs: set[Path]
    writes: list[Write]
    previous: int | None


def folder_of(record: Path, done: int) -> Path:
    return record / f"save-{done}"


def manifest_of(copy: Path) -> Manifest:
    return pickle.loads(copy.with_suffix(".manifest").read_bytes())


def saves_in(record: Path) -> list[int]:
    return sorted(int(path.name.removeprefix("save-")) for path in record.glob("save-*") if path.is_dir())


def list_files(folder: Path) -> Listing:
    listing = {}
    for parent, subfolders, names in os.walk(folder):
        for path in (Path(parent, name) for name in names + subfolders):
            try:
                status = path.lstat()
            except FileNotFoundError:
                continue
            if path.is_symlink() or not path.is_dir():
                listing[path.relative_to(folder)] = FileState(status.st_size, status.st_mtime_ns, status.st_ino)
    return listing


def is_log_by_name(path: Path) -> bool:
    return path.suffix in _LOG_SUFFIXES or "tfevents" in path.name


def holds_tensors(file: Path) -> bool:
    """Text, such as a script's settings, is no save on its own."""
    if file.is_symlink():
        return False
    with file.open("rb") as stream:
        return b"\0" in stream.read(_LOOKED_AT_BYTES)


def take(folder: Path, copy: Path, manifest: Manifest, earlier: Path | None) -> None:
    """What has not changed since the `earlier` copy is shared with that."""
    unchanged = manifest_of(earlier).listing if earlier else {}
    copy.mkdir()
    for parent, _, _ in os.walk(folder):
        (copy / Path(parent).relative_to(folder)).mkdir(exist_ok=True)
    for path, state in manifest.listing.items():
        if earlier and unchanged.get(path) == state:
            os.link(earlier / path, copy / path, follow_symlinks=False)
        else:
            shutil.copy2(folder / path, copy / path, follow_symlinks=False)
    copy.with_suffix(".manifest").write_bytes(pickle.dumps(manifest))


def last_written(copy: Path, logs: set[Path]) -> Path:
    """The entry directly in the folder that `{checkpoint}` stands for. One that holds tensors comes first."""
    files = {path: state for path, state in list_files(copy).items() if path not in logs and not is_log_by_name(path)}
    if not files:
        return Path()
    last = max(files, key=lambda path: (holds_tensors(copy / path), files[path].written))
    return Path(last.parts[0])


@dataclass(frozen=True)
class _Step:
    """One step of a save: some files appear at once, or are removed."""

    time: int
    name: Path
    files: tuple[Path, ...]
    kind: str


def interrupted(before: Path, after: Path) -> list[tuple[str, list[_Step], bool]]:
    """The states in between two copies: the words for each, its steps, and whether the last is cut short."""
    steps, states = _steps(manifest_of(before), manifest_of(after)), []
    for count, step in enumerate(steps, 1):
        if step.kind == "open" and not (after / step.name).is_symlink():
            states.append((f"while it writes {step.name}", steps[:count], True))
        if count < len(steps):
            verb = "removed" if step.kind == "remove" else "written"
            following = "removes" if steps[count].kind == "remove" else "writes"
            states.append(
                (f"when it has {verb} {step.name}, and before it {following} {steps[count].name}", steps[:count], False)
            )
    return states


def build(folder: Path, before: Path, after: Path, steps: list[_Step], is_cut: bool) -> None:
    shutil.copytree(before, folder, symlinks=True, dirs_exist_ok=True)
    for step in steps:
        for path in step.files:
            (folder / path).unlink(missing_ok=True)
            if step.kind != "remove":
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(after / path, folder / path, follow_symlinks=False)
    for parent, _, _ in os.walk(folder, topdown=False):
        if not os.listdir(parent) and not (after / Path(parent).relative_to(folder)).exists():
            os.rmdir(parent)
    if is_cut:
        last = folder / steps[-1].name
        os.truncate(last, last.stat().st_size // 2)
    folder.with_suffix(".manifest").write_bytes(pickle.dumps(manifest_of(after)))


def _steps(before: Manifest, after: Manifest) -> list[_Step]:
    grouped: dict[Write, list[Path]] = {}
    for path, kind in _changes(before, after):
        grouped.setdefault(_last_write(path, kind, before, after), []).append(path)
    steps = [_Step(write.time, write.path, tuple(files), write.kind) for write, files in grouped.items()]
    return sorted(steps, key=lambda step: (step.time, step.name))


def _changes(before: Manifest, after: Manifest) -> Iterator[tuple[Path, str]]:
    for path in sorted(before.listing.keys() | after.listing.keys()):
        if path in after.logs or is_log_by_name(path) or before.listing.get(path) == after.listing.get(path):
            continue
        yield path, "open" if path in after.listing else "remove"


def _last_write(path: Path, kind: str, before: Manifest, after: Manifest) -> Write:
    """A library that is not written in Python leaves only the file's time, and a new inode if it renames."""
    kinds = ("remove",) if kind == "remove" else ("open", "rename")
    writes = [one for one in after.writes if one.kind in kinds and path.is_relative_to(one.path)]
    if writes:
        return max(writes)
    if kind == "remove":
        return Write(max(state.written for state in after.listing.values()) + 10**9, kind, path)
    is_replaced = path in before.listing and before.listing[path].inode != after.listing[path].inode
    return Write(after.listing[path].written, "rename" if is_replaced else "open", path)
