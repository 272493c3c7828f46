"""Gives a rank its share of the rows that the baseline trained on, in place of its own."""

import pickle
from pathlib import Path
from typing import Any

from torch import Tensor

from conformance.compare.containers import map_tensors, tensors_in
from conformance.record import records

from ..driver import Feed
from ..rows import other_order


def rows_file(record: Path, number: int) -> Path:
    """Holds two lists of pickles: the batches of that update, and the inputs of its calls of the model."""
    return record / f"rows-{number}"


class Feeder:
    def __init__(self, feed: Feed, rank: int, share: tuple[int, int], micro_batches: int, shuffles: bool) -> None:
        self._feed, self._share, self._micro_batches, self._shuffles = feed, share, micro_batches, shuffles
        # The run without feeding has shown which of the batches each update uses.
        self._places: dict[int, tuple[int, int, int]] = {}
        number = 1
        while records.update_file(feed.own, rank, number).exists():
            batches = records.read_update(feed.own, rank, number).batches
            for position, batch in enumerate(batches):
                self._places[batch.serial] = number, position, len(batch.samples)
            number += 1

    def batch(self, serial: int, own: Any) -> Any:
        if not self._feed.at_loader or serial not in self._places:
            return own
        number, position, rows = self._places[serial]
        whole, micro_batch = self._stored(number, position, kind=0)
        if whole is None:
            return own
        return map_tensors(lambda tensor: self._piece(tensor, micro_batch, rows), whole)

    def model_inputs(self, number: int, call: int, own: Any) -> Any:
        whole, micro_batch = self._stored(number, call, kind=1)
        own_tensors = [tensor for tensor in tensors_in(own) if tensor.ndim]
        if self._feed.at_loader or whole is None or len(whole) != len(own_tensors):
            return own
        wholes = iter(whole)

        def replaced(tensor: Tensor) -> Tensor:
            if not tensor.ndim:
                return tensor
            return self._piece(next(wholes), micro_batch, len(own_tensors[0])).to(tensor.device)

        return map_tensors(replaced, own)

    def _stored(self, number: int, position: int, kind: int) -> tuple[Any, int]:
        """If the baseline has several in an update, each micro-batch has as many."""
        file = rows_file(self._feed.source, number)
        stored = pickle.loads(file.read_bytes())[kind] if file.exists() else []
        if not stored or position // len(stored) >= self._micro_batches:
            return None, 0
        return pickle.loads(stored[position % len(stored)]), position // len(stored)

    def _piece(self, tensor: Tensor, micro_batch: int, rows: int) -> Tensor:
        share, shares = self._share
        if not tensor.ndim or len(tensor) != rows * shares * self._micro_batches:
            return tensor
        if self._shuffles:
            tensor = tensor[other_order(len(tensor))]
        start = (share * self._micro_batches + micro_batch) * rows
        return tensor[start : start + rows].clone()
