"""A process that imports torch once and forks a worker for each connection, in milliseconds.

It ends its workers and all that they started when its standard input closes, which happens however its owner dies.
`multiprocessing`'s forkserver would not do: it imports the user's `__main__` again, and only its parent can use it.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from conformance.loading import locations, preloading

from . import processes

# Without these, every rank pays seconds at its first DDP or optimizer.
_ALWAYS = (
    "conformance.ranks.worker",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel.ddp",
    "pytest",  # the test modules that hold users' functions import it
)
preloaded = 0  # how many of the first modules in `sys.modules` came from the server


def _preload(imports: dict[str, Any]) -> None:
    global preloaded
    gc.disable()  # collections would take a quarter of the time
    locations.follow(imports["path"], imports["loaded"])
    for name in (*_ALWAYS, *imports["own"]):
        importlib.import_module(name)
    preloaded = len(sys.modules)
    preloading.preload(imports["users"])
    locations.follow(imports["path"], {})  # an implementation's own folder comes before what the caller has loaded
    gc.freeze()  # collections in the workers would otherwise copy every page
    gc.enable()


def serve(folder: Path, listener: socket.socket) -> None:
    processes.adopt_orphans()
    if sys.platform == "linux":
        # With more ranks than cores, one of gloo's threads would preempt the holder of a lock and then spin on it.
        with contextlib.suppress(OSError):  # some sandboxes have only one policy
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    wakeup, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    workers: set[int] = set()
    stopping: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopping.append(number))
    try:
        while not stopping:
            ready, _, _ = select.select([listener, wakeup, sys.stdin], [], [])
            if sys.stdin in ready:  # the owner has closed it
                break
            if wakeup in ready:
                wakeup.recv(4096)
                _reap(folder, workers)
            if listener in ready:
                with listener.accept()[0] as connection:
                    workers.add(_fork(folder, connection, [listener, wakeup, alarm]))
    finally:
        for pid in workers:
            _kill(pid)
            os.waitpid(pid, 0)
        processes.end_children()


def _fork(folder: Path, connection: socket.socket, inherited: list[socket.socket]) -> int:
    server = os.getpid()
    pid = os.fork()
    if pid:
        return pid
    try:
        processes.die_with(server)
        processes.adopt_orphans()  # so that the server inherits them only when this worker has ended
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for other in inherited:
            other.close()
        importlib.import_module("conformance.ranks.worker").serve(folder, connection.detach())
    finally:
        os._exit(0)


def _reap(folder: Path, workers: set[int]) -> None:
    for pid in list(workers):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            workers.remove(pid)
            _kill(pid)  # its children, which would keep its connection open
            processes.end_children(but=workers)
            with contextlib.suppress(OSError):  # the other server has removed the folder, or the disk is full
                (folder / f"{pid}.part").write_text(str(os.waitstatus_to_exitcode(status)))
                (folder / f"{pid}.part").rename(folder / f"{pid}.exit")


def _kill(pid: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def main() -> None:
    _, _, folder, descriptor, mode = sys.argv
    listener = socket.socket(fileno=int(descriptor))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the supervisor's is inherited
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        if mode == "eager" or sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            _preload(json.loads(Path(folder, "imports.json").read_text()))
            serve(Path(folder), listener)
    finally:
        if select.select([sys.stdin], [], [], 0)[0]:  # otherwise the owner lives, and may want the log
            shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # tearing torch down takes a second
