"""The probe at the data loaders: which samples each batch holds, and to which epoch it belongs."""

import contextlib
import hashlib
import os
import pickle
import select
import signal
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, SequentialSampler, Subset

from conformance import _torch_private
from conformance.compare.containers import map_tensors, tensors_in
from conformance.record import generators, measuring
from conformance.record.hooks import Hooks
from conformance.record.records import Epoch, LoadedBatch, Sample

_FINGERPRINT_SECONDS = 20


@dataclass(eq=False)
class LoaderPass:
    """An epoch under way. It gets its number when a batch of it is first trained on."""

    dataset: Any
    epoch: Epoch
    has_indices: bool
    indices: deque[Any] = field(default_factory=deque)  # of the batches that are asked for and not yet yielded
    position: int = 0
    recorded: int = 0  # the position up to which recorded updates have trained on it
    is_finished: bool = False  # it has yielded its last batch
    has_stopped: bool = False  # and has been asked for another
    is_waiting: bool = False  # its latest batch has not been trained on


@dataclass(eq=False)
class Yielded:
    """A batch that may or may not be trained on. `content` is kept only by the run that others are fed from."""

    serial: int
    position: int
    loader_pass: LoaderPass
    samples: tuple[Sample, ...]
    content: bytes = b""

    def note_use(self) -> None:
        if self.position == self.loader_pass.position - 1:
            self.loader_pass.is_waiting = False


class LoaderProbe:
    """`replace_batch(serial, batch)` may feed another batch. `on_batch` is told of each that the script gets."""

    def __init__(
        self,
        replace_batch: Callable[[int, Any], Any],
        on_batch: Callable[[Yielded, Any], None],
        measuring: Callable[[], Any],
    ) -> None:
        self._replace_batch, self._on_batch, self._measuring = replace_batch, on_batch, measuring
        self.is_loading = False
        self.yielded = 0
        self._passes: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()
        self._used_passes: list[LoaderPass] = []
        self._epochs: Counter[int] = Counter()
        self._fingerprints: dict[int, tuple[Any, bytes | None]] = {}

    def install(self, hooks: Hooks) -> None:
        hooks.wrap(_torch_private.LoaderIterator, "__init__", self._begin)
        hooks.wrap(_torch_private.LoaderIterator, _torch_private.LOADER_RESET, self._begin)
        hooks.wrap(_torch_private.LoaderIterator, _torch_private.LOADER_NEXT_INDEX, self._next_index)
        hooks.wrap(_torch_private.LoaderIterator, "__next__", self._next)

    def has_waiting_batch(self) -> bool:
        """False between epochs, where a script may draw its next samples. A loader may be asked one batch ahead."""
        for one in (*self._passes.values(), *self._used_passes[-1:]):
            if one.is_waiting and (not one.has_stopped or one in self._used_passes):
                return True
        return False

    def as_used(self, batch: Yielded) -> LoadedBatch:
        one = batch.loader_pass
        if one not in self._used_passes:
            self._used_passes.append(one)
            self._epochs[one.epoch.loader] += 1
            one.epoch = replace(one.epoch, number=self._epochs[one.epoch.loader])
        one.recorded = max(one.recorded, batch.position + 1)
        return LoadedBatch(batch.serial, batch.position, one.epoch, batch.samples)

    def finished_epochs(self, was_stopped: bool) -> set[tuple[int, int]]:
        """A script that was stopped may have fetched an epoch's last batches ahead, and never trained on them."""
        finished = set()
        for one in self._used_passes:
            is_latest = one.epoch.number == self._epochs[one.epoch.loader]
            if one.is_finished and not (was_stopped and is_latest and one.recorded < one.position):
                finished.add((one.epoch.loader, one.epoch.number))
        return finished

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        was_loading, self.is_loading = self.is_loading, True
        try:
            yield
        finally:
            self.is_loading = was_loading

    def _begin(self, original: Callable[..., Any], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_loading:  # else it is a dataset's own loader
            self._passes[iterator] = self._new_pass(loader)
        with self._loading():
            return original(iterator, loader, *args, **kwargs)

    def _new_pass(self, loader: Any) -> LoaderPass:
        dataset = loader.dataset
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        fingerprint = None
        if not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__"):
            if id(dataset) not in self._fingerprints:
                with self._loading():
                    self._fingerprints[id(dataset)] = dataset, _fingerprint(dataset)
            fingerprint = self._fingerprints[id(dataset)][1]
        try:
            batches = None if isinstance(dataset, IterableDataset) else len(loader)
        except TypeError:
            batches = None
        samplers = _samplers(loader)
        size = 0 if fingerprint is None else len(dataset)
        epoch = Epoch(
            size, 0, fingerprint or b"", batches, loader.num_workers, _shuffles(samplers), _is_partition(samplers)
        )
        return LoaderPass(loader.dataset, epoch, has_indices=fingerprint is not None)

    def _next_index(self, original: Callable[..., Any], iterator: Any) -> Any:
        with self._loading():
            indices = original(iterator)
        if iterator in self._passes:
            self._passes[iterator].indices.append(indices)
        return indices

    def _next(self, original: Callable[..., Any], iterator: Any) -> Any:
        one = self._passes.get(iterator)
        if one is None or self.is_loading:
            return original(iterator)
        try:
            with self._loading():
                batch = original(iterator)
        except StopIteration:
            one.is_finished = one.has_stopped = True
            raise
        indices = one.indices.popleft() if one.indices else None
        self.yielded += 1
        with self._measuring():
            batch = self._replace_batch(self.yielded, batch)
            samples = _samples(batch, _in_dataset(indices, one))
            self._on_batch(Yielded(self.yielded, one.position, one, samples), batch)
        one.position, one.is_waiting = one.position + 1, True
        one.is_finished = one.position == one.epoch.batches
        return batch


def row_digests(tensors: list[Tensor], rows: int) -> list[bytes]:
    """Over all of the tensors that have so many rows."""
    digests = [hashlib.sha256() for _ in range(rows)]
    for tensor in tensors:
        if tensor.ndim and len(measuring.local(tensor)) == rows:
            values = measuring.as_bytes(measuring.on_cpu(tensor))
            size = len(values) // max(rows, 1)
            for row, digest in enumerate(digests):
                digest.update(values[row * size : (row + 1) * size])
    return [digest.digest()[:12] for digest in digests]


def _samples(batch: Any, indices: list[Any] | None) -> tuple[Sample, ...]:
    tensors = [tensor for tensor in tensors_in(batch) if tensor.ndim]
    if not tensors:
        return ()
    if indices is None:
        return tuple(map(Sample, row_digests(tensors, len(tensors[0]))))
    if not any(len(tensor) == len(indices) for tensor in tensors):  # packed into one row, perhaps
        return tuple(Sample(repr(index).encode(), index) for index in indices)
    return tuple(map(Sample, row_digests(tensors, len(indices)), indices))


def _in_dataset(indices: Any, one: LoaderPass) -> list[Any] | None:
    """The places in the whole dataset, however a `Subset` numbers them."""
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    if not one.has_indices or not isinstance(indices, list | tuple | range):
        return None
    found = []
    for index in indices:
        dataset = one.dataset
        while isinstance(dataset, Subset):
            index, dataset = dataset.indices[index], dataset.dataset
        found.append((one.epoch.loader, int(index) if isinstance(index, Integral | Tensor) else repr(index)))
    return found


def _samplers(loader: Any) -> list[Any]:
    """The one that gives the order, with those that wrap it."""
    found: list[Any] = []
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None and len(found) < 8:
        found.append(sampler)
        attributes = getattr(sampler, "__dict__", {})
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))
    return found


def _shuffles(samplers: list[Any]) -> bool:
    return isinstance(samplers[-1], RandomSampler) or getattr(samplers[-1], "shuffle", None) is True


def _is_partition(samplers: list[Any]) -> bool:
    last = samplers[-1]
    is_plain = type(last).__iter__ in (DistributedSampler.__iter__, SequentialSampler.__iter__)
    return is_plain or (isinstance(last, RandomSampler) and not last.replacement)


def _fingerprint(dataset: Any) -> bytes | None:
    """A digest of three samples. None if their indices mean nothing, as when each sample is drawn at random.

    A child process reads them, so that the script's generators and open files stay as they are.
    """
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writer, _digest_of_samples(dataset))
        finally:
            os._exit(0)
    os.close(writer)
    is_ready = select.select([reader], [], [], _FINGERPRINT_SECONDS)[0]
    digest = os.read(reader, 64) if is_ready else b""
    os.close(reader)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return digest or None


def _digest_of_samples(dataset: Any) -> bytes:
    samples = []
    for index in (0, len(dataset) // 2, len(dataset) - 1):
        generators.seed_on_the_cpu(0)
        samples.append(pickle.dumps(map_tensors(measuring.digest, dataset[index])))
    if len(set(samples)) == 1 and len(dataset) > 1:
        return b""
    return hashlib.sha256(repr((len(dataset), samples)).encode()).digest()[:12]
