"""torchrun as a launcher. Each of its ranks starts workers when rank 0 asks, and relays between them and rank 0.

Every worker has a connection of its own. A task is a pickle, and a command is one of a few plain words, so it carries
both.
"""

import contextlib
import hmac
import ipaddress
import os
import pickle
import secrets
import socket
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from conformance.errors import CannotRun

from .launcher import Rendezvous, Worker, WorkerExit
from .local import LocalLauncher, LocalWorker
from .stopwatch import SLICE_SECONDS, Stopwatch

Result = TypeVar("Result")

JOIN_SECONDS = 300
_STACK, _END = b"stack", b"end"
_ANSWER_SECONDS = 30
_LOST_EXIT_CODE = 3
_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_PORT")
_WORDS = ("MASTER_ADDR", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_USE_AGENT_STORE")


def job() -> tuple[int, int] | None:
    """This process's rank and the job's size, if torchrun started it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or left_over():
        return None
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def machine_ranks() -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"])


def left_over() -> str:
    """If torchrun's variables are left over from a job that has ended, what shows it. Otherwise an empty string."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    for name in (*_NUMBERS, *_WORDS):
        if name not in os.environ or (name in _NUMBERS and not os.environ[name].isdecimal()):
            return f"{name} is missing or malformed"
    # torchrun's own store listens before any rank starts.
    if os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True" and not _listens(_master()):
        return "nothing listens at MASTER_ADDR and MASTER_PORT"
    return ""


@cache
def _listens(address: tuple[str, int]) -> bool:
    with contextlib.suppress(OSError, OverflowError), socket.create_connection(address, _ANSWER_SECONDS):
        return True
    return False


def _store() -> Any:
    import torch.distributed as dist

    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"torchcert/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)


def _master() -> tuple[str, int]:
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _joining(join: Callable[[], Result], seconds: float) -> Result:
    """Call `join` with a deadline, in a thread: torch's store waits in C++, where no signal reaches it."""
    result: Future[Result] = Future()

    def attempt() -> None:
        try:
            result.set_result(join())
        except Exception as error:
            result.set_exception(CannotRun(f"the ranks of the torchrun job could not meet: {error}"))

    thread, stopwatch = threading.Thread(target=attempt, daemon=True), Stopwatch()
    thread.start()
    while thread.is_alive():
        if stopwatch.read() > seconds:
            raise CannotRun(
                f"the {os.environ['WORLD_SIZE']} ranks of the torchrun job did not meet within {seconds:.0f} s. "
                "If this is no torchrun job, unset TORCHELASTIC_RUN_ID"
            )
        thread.join(SLICE_SECONDS)
    return result.result()


class TorchrunLauncher:
    """Rank 0's side."""

    def __init__(self, local: LocalLauncher, size: int) -> None:
        self._local, self._size, self._key = local, size, secrets.token_bytes(32)
        self._agents: dict[int, Connection] = {}
        self._machines = {0: int(os.environ["GROUP_RANK"])}
        self.folder = local.folder

    def connect(self, seconds: float = JOIN_SECONDS) -> None:
        _joining(self._connect, seconds)

    def _connect(self) -> None:
        self._store = _store()  # kept, because this process may be the one that hosts it
        with socket.create_connection(_master()) as probe:
            address, family = probe.getsockname()[0], probe.family  # the interface that faces the job
            if ipaddress.ip_address(address).is_loopback and probe.getpeername()[0] not in ("127.0.0.1", "::1"):
                address = ""  # this machine's own name leads to loopback, where the others cannot reach it
        self._listener = socket.create_server((address, 0), family=family, backlog=self._size)
        public_address = (address or _master()[0], self._listener.getsockname()[1])
        self._store.set("listener", pickle.dumps((public_address, self._key)))
        while len(self._machines) < self._size:
            connection = self._accept()
            if connection is not None:
                rank, machine = connection.recv()
                self._agents[rank], self._machines[rank] = connection, machine

    def _accept(self) -> Connection | None:
        """None for a caller that does not have the key."""
        connection = _connection(self._listener.accept()[0])
        with contextlib.suppress(OSError, EOFError):
            if connection.poll(_ANSWER_SECONDS) and hmac.compare_digest(connection.recv_bytes(64), self._key):
                return connection
        connection.close()
        return None

    def start(self, rank: int, restarted: bool = False) -> Worker:
        if rank == 0:
            return self._local.start(0, restarted)
        agent = self._agents[rank]
        with contextlib.suppress(OSError):
            agent.send(("start", restarted))
            while wait([self._listener, agent], JOIN_SECONDS) == [self._listener]:  # an agent only ever closes
                connection = self._accept()
                if connection is not None:
                    return _RemoteWorker(rank, connection)
        raise _lost(rank)

    def machine(self, rank: int) -> int:
        return self._machines[rank]

    def address(self) -> str:
        return _master()[0]

    def rendezvous(self) -> Rendezvous:
        return Rendezvous(f"torchcert/{uuid.uuid4().hex}", _master())

    def disown(self) -> None:
        self._local.disown()

    def dismiss(self, exit_code: int) -> None:
        """Every rank exits with the verdict's code, so that each machine's torchrun does."""
        for agent in list(self._agents.values()):
            with contextlib.suppress(OSError):
                agent.send(("exit", exit_code))


def _connection(stream: socket.socket) -> Connection:
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    stream.setblocking(True)
    return Connection(stream.detach())


def _lost(rank: int) -> CannotRun:
    return CannotRun(f"rank {rank} of the torchrun job was lost")


class _RemoteWorker:
    def __init__(self, rank: int, connection: Connection) -> None:
        self._rank, self.connection = rank, connection

    def record_stack(self) -> None:
        self._ask(_STACK)

    def pause(self, paused: bool) -> None:
        """Do nothing. torchrun has given this rank its own share of a machine, so an idle worker slows no other."""

    def end(self) -> WorkerExit:
        with contextlib.closing(self.connection):
            return self._ask(_END)

    def _ask(self, command: bytes) -> Any:
        """What the worker sent in the meantime is dropped."""
        with contextlib.suppress(OSError, EOFError):
            self.connection.send_bytes(command)
            while self.connection.poll(_ANSWER_SECONDS):
                status, payload = self.connection.recv()
                if status == command:
                    return payload
        raise _lost(self._rank)


def serve(local: LocalLauncher, rank: int, seconds: float = JOIN_SECONDS) -> int:
    """The side of every other rank. Returns its exit code."""
    address, key = _joining(lambda: pickle.loads(_store().get("listener")), seconds)

    def call() -> Connection:
        connection = _connection(socket.create_connection(address, _ANSWER_SECONDS))
        connection.send_bytes(key)
        return connection

    with contextlib.suppress(OSError, EOFError), call() as leader:
        leader.send((rank, int(os.environ["GROUP_RANK"])))
        while True:
            command, argument = leader.recv()
            if command == "exit":
                return argument
            worker = local.start(rank, restarted=argument)
            threading.Thread(target=_relay, args=(worker, call()), daemon=True).start()
    return _LOST_EXIT_CODE


def _relay(worker: LocalWorker, leader: Connection) -> None:
    with leader, contextlib.suppress(OSError, EOFError):
        try:
            _pass_on(worker, leader)
        finally:
            ended = worker.end()
        leader.send((_END, ended))


def _pass_on(worker: LocalWorker, leader: Connection) -> None:
    """Until the leader asks for the worker's end."""
    sources = [leader, worker.connection]
    while True:
        if leader not in wait(sources):
            try:
                reply = worker.connection.recv_bytes()
            except (OSError, EOFError):
                reply, sources = pickle.dumps(("died", None)), [leader]
            leader.send_bytes(reply)
            continue
        message = leader.recv_bytes()
        if message == _END:
            return
        if message == _STACK:
            worker.record_stack()
            leader.send((_STACK, None))
        else:
            with contextlib.suppress(OSError):  # its death is reported when its connection is read
                worker.connection.send_bytes(message)
