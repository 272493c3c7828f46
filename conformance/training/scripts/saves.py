"""In a rank: copies a script's output folder whenever a save has come to rest."""

import concurrent.futures
import pickle
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conformance.record.hooks import Hooks

from . import snapshots
from .snapshots import Manifest, Write
from .writes import WriteWatch

_PATIENCE_SECONDS = 20  # for a save in the background, and for the other ranks
_THREAD_SECONDS = 3  # a thread that takes longer is probably there for good
_KEPT_FIRST, _KEPT_LAST = 4, 3


class SaveWatch:
    """`look` comes before an optimizer's step. By then every rank has left the save that followed the last update."""

    def __init__(self, writes: WriteWatch, output: Path, record: Path, rank: int, ranks: int) -> None:
        self._writes, self._output, self._record, self._rank, self._ranks = writes, output, record, rank, ranks
        self._listing = snapshots.list_files(output)
        self._copies: list[int] = []
        self._logs: set[Path] = set()
        self._pending: list[Write] = []
        self._futures: list[concurrent.futures.Future[Any]] = []
        self._known_threads = set(threading.enumerate())
        self._meets_others = ranks > 1

    def install(self, hooks: Hooks) -> None:
        hooks.wrap(concurrent.futures.ThreadPoolExecutor, "submit", self._submit)

    def _submit(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future = original(*args, **kwargs)
        self._futures.append(future)
        return future

    def look(self, done: int, is_last: bool = False) -> None:
        self._wait_for_background()
        own = self._record / f"writes-{self._rank}-{done}"
        own.with_suffix(".part").write_bytes(pickle.dumps((self._writes.writes, self._writes.appended)))
        own.with_suffix(".part").rename(own)
        self._writes.writes = []
        if self._rank > 0:
            if not is_last:
                self._wait_for([self._record / f"looked-{done}"], _PATIENCE_SECONDS * 10)
            return
        others = [self._record / f"writes-{rank}-{done}" for rank in range(self._ranks)]
        self._wait_for(others, _PATIENCE_SECONDS)
        for file in filter(Path.exists, others):
            writes, appended = pickle.loads(file.read_bytes())
            self._pending += writes
            self._logs |= appended
        self._copy_if_saved(done)
        (self._record / f"looked-{done}").touch()

    def _wait_for_background(self) -> None:
        futures, self._futures = self._futures, []
        concurrent.futures.wait(futures, _PATIENCE_SECONDS)
        for thread in set(threading.enumerate()) - self._known_threads:
            self._known_threads.add(thread)
            if not thread.daemon and not thread.name.startswith(("ThreadPoolExecutor", "Async")) and not futures:
                thread.join(_THREAD_SECONDS)

    def _wait_for(self, files: list[Path], seconds: float) -> None:
        """Files and no collective, which could meet one of the script's."""
        deadline = time.monotonic() + seconds
        while self._meets_others and not all(file.exists() for file in files):
            if time.monotonic() > deadline or any(self._record.glob("rank-*-facts")):
                self._meets_others = False  # the ranks do not step alike
            time.sleep(0.001)

    def _copy_if_saved(self, done: int) -> None:
        listing = snapshots.list_files(self._output)
        changed = [path for path, state in listing.items() if self._listing.get(path) != state]
        rewritten = {write.path for write in self._pending}
        for path in changed:
            earlier = self._listing.get(path)
            grew = earlier and earlier.inode == listing[path].inode and earlier.size < listing[path].size
            if grew and path not in rewritten and not snapshots.holds_tensors(self._output / path):
                self._logs.add(path)
        self._listing = listing
        saved = [path for path in changed if path not in self._logs and not snapshots.is_log_by_name(path)]
        if done == 0 or not any(snapshots.holds_tensors(self._output / path) for path in saved):
            self._pending = [write for write in self._pending if write.path in saved] if done else []
            return
        previous = self._copies[-1] if self._copies else None
        earlier_copy = None if previous is None else snapshots.folder_of(self._record, previous)
        manifest = Manifest(listing, set(self._logs), self._pending, previous)
        snapshots.take(self._output, snapshots.folder_of(self._record, done), manifest, earlier_copy)
        self._pending = []
        self._copies.append(done)
        if len(self._copies) > _KEPT_FIRST + _KEPT_LAST:
            shutil.rmtree(snapshots.folder_of(self._record, self._copies.pop(_KEPT_FIRST)))
