"""The checkpoint's file: `torch.save`'s zip archive, with a SHA-256 of all its bytes as the archive's comment.

`torch.load` ignores that comment. It also ignores the CRC of each record, which is all that a file without one has.
"""

import contextlib
import hashlib
import io
import os
import sys
import zipfile
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import torch

_LABEL = b"sha256:"
_COMMENT_SIZE = len(_LABEL) + 64
_END_RECORD, _END_RECORD_SIZE = b"PK\x05\x06", 22  # its last two bytes are the size of the comment
_REMEDY = "load another save"


def write(path: Path, content: Any, check: Callable[[Any], object]) -> None:
    """Replaces `path` in one move, once `check` has accepted the content as it was read back."""
    part = path.with_name(f"{path.name}.part")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with part.open("w+b") as file:
            torch.save(content, file)
            _append_checksum(file)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the new name and lose the content
        check(torch.load(part, map_location="cpu", weights_only=True, mmap=True))
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)
    _sync_folder(path.parent)


def read(path: Path, device: torch.device) -> tuple[Any, str]:
    """The content, and a digest that tells this file from others. Raises `ValueError` if the file is damaged."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _COMMENT_SIZE, 0))
        tail = file.read()
        if not tail.startswith(_LABEL):
            return _read_without_checksum(file, tail, device), _digest(file, size)
        digest = _digest(file, size - _COMMENT_SIZE)
        if tail != _LABEL + digest.encode():
            raise ValueError(f"it is damaged, for its bytes do not match their checksum: {_REMEDY}")
        return _load(file, device), digest


def to_bytes(content: Any) -> bytes:
    file = io.BytesIO()
    torch.save(content, file)
    return file.getvalue()


def from_bytes(content: bytes, device: torch.device) -> Any:
    return _load(io.BytesIO(content), device)


def _load(file: BinaryIO, device: torch.device) -> Any:
    def place(storage: Any, saved_on: str) -> Any:
        """What was on the CPU stays there. What was on any card goes to this rank's device."""
        if saved_on == "cpu" or device.type == "cpu":
            return storage
        return storage.to(device=device)

    file.seek(0)
    return torch.load(file, map_location=place, weights_only=True, mmap=False)


def _append_checksum(file: BinaryIO) -> None:
    file.seek(-2, os.SEEK_END)
    file.write(_COMMENT_SIZE.to_bytes(2, "little"))
    digest = _digest(file, file.tell())
    file.write(_LABEL + digest.encode())


def _digest(file: BinaryIO, size: int) -> str:
    """Of the first `size` bytes, after which the file then stands."""
    digest = hashlib.sha256()
    file.seek(0)
    for start in range(0, size, 2**20):
        digest.update(file.read(min(2**20, size - start)))
    return digest.hexdigest()


def _sync_folder(folder: Path) -> None:
    """Makes the new name last. The save has succeeded by now, also on a file system that cannot do this."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _read_without_checksum(file: BinaryIO, tail: bytes, device: torch.device) -> Any:
    """A file of format 1, or one that was edited and written again by `torch.save`."""
    end = tail[-_END_RECORD_SIZE:]
    if not (end.startswith(_END_RECORD) and end.endswith(bytes(2))):
        raise ValueError(f"it is damaged or cut short, for it does not end as an archive does: {_REMEDY}")
    try:
        checked = _checked_copy(file)
    except Exception as error:  # zipfile has many kinds for a damaged header
        raise ValueError(f"it is damaged ({error}): {_REMEDY}") from error
    with _allowing_numbers():
        return _load(checked, device)


def _checked_copy(file: BinaryIO) -> BinaryIO:
    """A new archive of the records that match their CRCs, so that torch's reader meets no damaged header."""
    copy = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w") as target:
        if not any(record.CRC for record in source.infolist()):
            return file  # torch was told to compute none
        for record in source.infolist():
            target.writestr(record.filename, source.read(record))
    return copy


@contextlib.contextmanager
def _allowing_numbers() -> Iterator[None]:
    """Format 1 has fractions and NumPy's numbers as pickle wrote them."""
    allowed: list[Any] = [Fraction]
    numpy = sys.modules.get("numpy")
    if numpy is not None:
        allowed += [numpy.dtype, numpy.ndarray, numpy.float64().__reduce__()[0], numpy.zeros(0).__reduce__()[0]]
        for code in "?" + numpy.typecodes["AllInteger"] + numpy.typecodes["AllFloat"]:
            allowed.append(type(numpy.dtype(code)))
    already = torch.serialization.get_safe_globals()  # the context would take these away at its end
    with torch.serialization.safe_globals([item for item in allowed if item not in already]):
        yield
