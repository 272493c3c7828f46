"""torchrun as a launcher. Each of its ranks supervises one worker, and relays between that worker and rank 0.

A task is a pickle, and a command is one of a few plain words, so one connection carries both.
"""

import contextlib
import os
import pickle
import secrets
import socket
import uuid
from multiprocessing.connection import Client, Connection, Listener, wait
from typing import Any

from ..errors import CannotRun
from .launcher import Remains, Rendezvous, Worker
from .local import LocalLauncher, LocalWorker

_START, _STACK, _END, _EXIT = b"start", b"stack", b"end", b"exit "
_ANSWER_SECONDS = 30
_JOIN_SECONDS = 300
_LOST_EXIT_CODE = 3


def job() -> tuple[int, int] | None:
    """This process's rank and the job's size, if torchrun started it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _store() -> Any:
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"torchcert/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


def _master() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


class TorchrunLauncher:
    """Rank 0's side."""

    def __init__(self, local: LocalLauncher, size: int) -> None:
        self._local, self._size = local, size
        self._agents: dict[int, tuple[Connection, int]] = {}

    def connect(self) -> None:
        self._store = _store()  # kept, because this process may be the one that hosts it
        with socket.create_connection(_master()) as probe:
            address = probe.getsockname()[0]  # the interface that faces the job
        if socket.gethostbyname(_master()[0]) != "127.0.0.1" and address.startswith("127."):
            address = ""  # this machine's own name leads to loopback, where the others cannot reach it
        key = secrets.token_bytes(32)
        previous = socket.getdefaulttimeout()
        socket.setdefaulttimeout(_JOIN_SECONDS)
        with Listener((address, 0), backlog=self._size, authkey=key) as listener:
            socket.setdefaulttimeout(previous)
            self._store.set("listener", pickle.dumps(((address or _master()[0], listener.address[1]), key)))
            for _ in range(1, self._size):
                connection = listener.accept()
                rank, local_rank = connection.recv()
                self._agents[rank] = (connection, local_rank)

    def start(self, rank: int) -> Worker:
        return self._local.start(0) if rank == 0 else _RemoteWorker(rank, *self._agents[rank])

    def rendezvous(self) -> Rendezvous:
        return Rendezvous(f"torchcert/{uuid.uuid4().hex}", _master())

    def disown(self) -> None:
        self._local.disown()

    def dismiss(self, exit_code: int) -> None:
        """Every rank exits with the verdict's code, so that each machine's torchrun does."""
        for connection, _ in self._agents.values():
            with contextlib.suppress(OSError):
                connection.send_bytes(_EXIT + str(exit_code).encode())


class _RemoteWorker:
    def __init__(self, rank: int, connection: Connection, local_rank: int) -> None:
        self._rank, self.connection, self.local_rank = rank, connection, local_rank
        self._ask(_START, _JOIN_SECONDS)

    def record_stack(self) -> None:
        self._ask(_STACK)

    def end(self) -> Remains:
        return self._ask(_END)

    def _ask(self, command: bytes, seconds: float = _ANSWER_SECONDS) -> Any:
        """What the worker sent in the meantime is dropped."""
        with contextlib.suppress(OSError, EOFError):
            self.connection.send_bytes(command)
            while self.connection.poll(seconds):
                status, payload = self.connection.recv()
                if status == command:
                    return payload
        self.connection.close()
        raise CannotRun(f"rank {self._rank} of the torchrun job was lost")


def serve(local: LocalLauncher, rank: int) -> int:
    """The side of every other rank. Returns its exit code."""
    address, key = pickle.loads(_store().get("listener"))
    with contextlib.suppress(OSError, EOFError), Client(address, authkey=key) as leader:
        leader.send((rank, int(os.environ["LOCAL_RANK"])))
        return _relay(local, leader)
    return _LOST_EXIT_CODE


def _relay(local: LocalLauncher, leader: Connection) -> int:
    worker: LocalWorker | None = None
    sources = [leader]
    while True:
        if leader not in wait(sources):
            try:
                reply = sources[1].recv_bytes()
            except (OSError, EOFError):
                reply, sources = pickle.dumps(("died", None)), [leader]
            leader.send_bytes(reply)
        elif (message := leader.recv_bytes()).startswith(_EXIT):
            return int(message.removeprefix(_EXIT))
        elif message == _START:
            worker = local.start(0)
            sources = [leader, worker.connection]
            leader.send((_START, None))
        elif worker is not None and message == _STACK:
            worker.record_stack()
            leader.send((_STACK, None))
        elif worker is not None and message == _END:
            sources = [leader]
            leader.send((_END, worker.end()))
        elif worker is not None:
            with contextlib.suppress(OSError):  # its death is reported when its connection is read
                worker.connection.send_bytes(message)
