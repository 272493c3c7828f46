"""Starts workers on this machine."""

import atexit
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from multiprocessing.connection import Client
from pathlib import Path
from weakref import WeakSet

from conformance.errors import CannotRun
from conformance.loading import locations

from . import environment
from .launcher import Rendezvous, WorkerExit
from .stopwatch import Stopwatch

# Our own root is on the path only while our package is found. It may be site-packages, with another torch in it.
_BOOT = (
    "import sys; sys.path.insert(0, sys.argv[1]); import conformance; del sys.path[0]; "
    "from conformance.ranks import fork_server; fork_server.main()"
)
# One for each fork server. Under these two, small sets such as {"weight", "bias"} come out in opposite orders.
_HASH_SEEDS = (0, 68)
_STARTUP_SECONDS = 300
_TAIL_BYTES = 3000


class LocalLauncher:
    """Owns two fork servers. Processes forked from its owner may use it too.

    With `first_rank`, only that rank's server imports torch at once. The other waits until a worker is asked of it.
    Both import as this process would. They also import `modules`, which are ours, and `preload`, which are the user's.
    With `hide_cards`, neither those nor any worker can find a GPU.
    """

    def __init__(
        self,
        modules: Sequence[str] = (),
        first_rank: int | None = None,
        preload: Sequence[str] = (),
        hide_cards: bool = False,
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="torchcert-"))
        self.environment = environment.inherited()
        if hide_cards:
            self.environment |= environment.NO_CARDS
        self.imports = _imports(modules, preload)
        loaded = {"loaded": locations.of_loaded_modules()}
        (self.folder / "imports.json").write_text(json.dumps(self.imports | loaded))
        self._workers: WeakSet[LocalWorker] = WeakSet()
        self._owner = os.getpid()
        self._servers = []
        for parity, seed in enumerate(_HASH_SEEDS):
            lazy = first_rank is not None and first_rank % 2 != parity
            self._servers.append(self._server(seed, lazy))

    def _server(self, seed: int, lazy: bool) -> subprocess.Popen[bytes]:
        with socket.socket(socket.AF_UNIX) as listener, (self.folder / "server.log").open("a") as log:
            with contextlib.chdir(self.folder):  # a socket's path may be only about 100 bytes long
                listener.bind(f"{seed}.socket")
            listener.listen(64)
            arguments = [locations.ROOT, self.folder, listener.fileno(), "lazy" if lazy else "eager"]
            return subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *map(str, arguments)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the supervisor
                env=self.environment | {"PYTHONHASHSEED": str(seed)},
            )

    def start(self, rank: int, restarted: bool = False) -> "LocalWorker":
        try:
            worker = LocalWorker(self.folder, _HASH_SEEDS[(rank + restarted) % 2])
        except (OSError, EOFError) as error:
            raise CannotRun(f"no worker could be started: {error!r}\n{_tail(self.folder / 'server.log')}") from None
        self._workers.add(worker)
        return worker

    @property
    def in_use(self) -> bool:
        return any(not worker.connection.closed for worker in self._workers)

    def machine(self, rank: int) -> int:
        return 0

    def address(self) -> str:
        return "127.0.0.1"

    def rendezvous(self) -> Rendezvous:
        return Rendezvous(str(self.folder / f"{uuid.uuid4().hex}.store"))

    def disown(self) -> None:
        for server in self._servers:
            assert server.stdin is not None
            server.stdin.close()

    def close(self) -> None:
        if os.getpid() != self._owner:
            return self.disown()
        for server in self._servers:
            server.terminate()  # a process that its owner forked may still hold the pipe open
        self.disown()
        for server in self._servers:
            server.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> "LocalLauncher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_shared: list[LocalLauncher] = []


def _imports(modules: Sequence[str], preload: Sequence[str]) -> dict[str, list[str]]:
    return {"path": locations.search_path(), "own": list(modules), "users": list(preload)}


def shared_launcher(modules: Sequence[str] = (), preload: Sequence[str] = ()) -> LocalLauncher:
    """For the calls that a user's process makes. Another environment or import path takes a new one."""
    variables = environment.inherited()
    imports = _imports(modules, preload)
    for launcher in list(_shared):
        if launcher.imports["own"] != imports["own"]:
            continue
        # Folders that were added at the end of the path hide nothing that its servers have imported.
        same_start = imports | {"path": imports["path"][: len(launcher.imports["path"])]}
        if launcher.imports == same_start and environment.alike(launcher.environment, variables):
            return launcher
        if not launcher.in_use:
            _shared.remove(launcher)
            launcher.close()
    _shared.append(LocalLauncher(modules, preload=preload))
    return _shared[-1]


@atexit.register
def _close_shared() -> None:
    while _shared:
        _shared.pop().close()


class LocalWorker:
    def __init__(self, folder: Path, hash_seed: int) -> None:
        with contextlib.chdir(folder):
            self.connection = Client(f"{hash_seed}.socket", "AF_UNIX")
        if not self.connection.poll(_STARTUP_SECONDS):
            raise TimeoutError(f"torch was not imported within {_STARTUP_SECONDS} s")
        self._pid: int = self.connection.recv()
        if sys.platform == "linux":
            os.sched_setaffinity(self._pid, os.sched_getaffinity(0))  # as if this process had forked it
        self._exit = folder / f"{self._pid}.exit"  # the fork server writes the exit code there
        self._stack = folder / f"{self._pid}.stack"
        self._output = folder / f"{self._pid}.output"

    def record_stack(self) -> None:
        self._signal(signal.SIGUSR1)
        self._await_exit(0.2)

    def pause(self, paused: bool) -> None:
        self._signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def end(self) -> WorkerExit:
        self._signal(signal.SIGKILL)
        self.connection.close()
        status = "vanished"
        if self._await_exit(5):
            status = self._status()
        ended = WorkerExit(status, _innermost_frames(self._stack), _tail(self._output))
        for file in (self._exit, self._stack, self._output):
            file.unlink(missing_ok=True)
        return ended

    def _signal(self, number: int) -> None:
        if not self._exit.exists():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _await_exit(self, seconds: float) -> bool:
        stopwatch = Stopwatch()
        while not self._exit.exists() and stopwatch.read() < seconds:
            time.sleep(0.002)
        return self._exit.exists()

    def _status(self) -> str:
        code = int(self._exit.read_text())
        if code >= 0:
            return f"exited with code {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def _innermost_frames(stack: Path) -> str:
    """From faulthandler's dump, innermost first, without the frames of the worker's own loop."""
    if not stack.exists():
        return ""
    harness = (str(Path(__file__).parent), "threading.py", "<string>")
    frames = []
    for line in stack.read_text(errors="replace").splitlines():
        if line.startswith("  File") and not any(part in line for part in harness):
            frames.append(line)
    return "\n".join(frames[:12])


def _tail(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").strip()
