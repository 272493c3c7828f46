"""What one run of a check leaves for the next. It is kept in files, since each run has processes of its own."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch
from torch import Tensor

from conformance.errors import CannotRun


@dataclass(frozen=True)
class Stored:
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype

    def load(self) -> Tensor:
        """On the CPU. The file is mapped, so it takes memory only while the tensor lives."""
        return torch.from_file(str(self.file), False, math.prod(self.shape), dtype=self.dtype).view(self.shape)


class Record:
    """One rank's view of the folder."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank

    def store(self, tensor: Tensor) -> Stored:
        """Named by content, so that what the ranks or the steps have in common is written once."""
        content = _bytes_of(tensor)
        file = self._folder / digest(tensor)
        if not file.exists():
            with self._writing(file) as stream:
                stream.write(content)
        return Stored(file, tuple(tensor.shape), tensor.dtype)

    def write(self, name: str, value: object) -> None:
        with self._writing(self._folder / f"{name} of rank {self._rank}") as stream:
            cloudpickle.dump(value, stream)  # a batch may be of a class that has no module

    def read(self, name: str, rank: int | None = None) -> Any:
        return cloudpickle.loads((self._folder / f"{name} of rank {self._rank if rank is None else rank}").read_bytes())

    @contextmanager
    def _writing(self, file: Path) -> Iterator[IO[bytes]]:
        draft = self._folder / f"draft of rank {self._rank}"
        try:
            with draft.open("wb") as stream:
                yield stream
            draft.replace(file)
        except OSError as error:
            raise CannotRun(f"cannot write to {self._folder} ({error.strerror}): set TMPDIR to another disk") from None


def digest(tensor: Tensor) -> str:
    return hashlib.sha256(_bytes_of(tensor)).hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().to_dense().resolve_conj().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data
