"""The loop inside a worker: receive a function, run it, and report how it went."""

import faulthandler
import os
import pickle
import signal
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from conformance.errors import CannotRun, Inapplicable, UsageError, calls_before

from . import hardware
from .exceptions import as_failure

_PULSE_SECONDS = 0.5
_IDLE_SHARE = 0.02
_MOST_OUTPUT_BYTES = 1 << 20


def serve(folder: Path, descriptor: int) -> None:
    connection, pid = Connection(descriptor), os.getpid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(folder / f"{pid}.output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    stack = os.open(folder / f"{pid}.stack", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=True)
    connection.send(pid)

    sending, running = threading.Lock(), threading.Event()
    threading.Thread(target=_watch, args=(connection, sending, running, output), daemon=True).start()
    while True:
        try:
            task = connection.recv_bytes()
        except (EOFError, OSError):
            return
        if not task:
            os._exit(0)  # with the connection still open, so that its closing means that the process has gone
        os.ftruncate(output, 0)
        running.set()
        reply = _perform(task)
        with sending:
            running.clear()
            connection.send_bytes(reply)


def _perform(task: bytes) -> bytes:
    reply: tuple[str, Any]
    try:
        returned = pickle.loads(task)()
        hardware.finish()  # or the next task would get this one's error
        return pickle.dumps(("returned", returned))
    except (Inapplicable, CannotRun, UsageError) as error:
        reply = ("raised", type(error)(str(error)))
    except BaseException as error:
        failure = as_failure(error)
        failure.calls = calls_before(error)
        reply = ("failed", failure)
    return pickle.dumps(reply)


def _watch(connection: Connection, sending: threading.Lock, running: threading.Event, output: int) -> None:
    """Tell the supervisor for how long a task has used no processor time, and keep a flood from filling the disk."""
    idle = 0.0
    while True:
        before = time.process_time()
        time.sleep(_PULSE_SECONDS)
        is_idle = time.process_time() - before < _IDLE_SHARE * _PULSE_SECONDS
        if os.fstat(output).st_size > _MOST_OUTPUT_BYTES:
            os.ftruncate(output, 0)
        with sending:
            if is_idle and running.is_set():
                idle += _PULSE_SECONDS
            else:
                idle = 0.0
            if running.is_set():
                connection.send(("idle", idle))
