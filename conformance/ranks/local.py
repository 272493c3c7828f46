"""Starts workers on this machine."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from multiprocessing.connection import Client
from pathlib import Path

from ..errors import CannotRun
from ..implementation import ROOT
from .launcher import Remains, Rendezvous

# Our own root comes first only while our packages are found, so that it cannot hide one of the user's.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path.insert(0, sys.argv[3]); "
    "import conformance.ranks.fork_server as server, reference; del sys.path[0]; server.main()"
)
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # the usual check initialises CUDA, which a fork cannot inherit
}
_STARTUP_SECONDS = 300
_TAIL_BYTES = 3000


class LocalLauncher:
    """Owns one fork server. Processes forked from its owner may use it too."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="torchcert-"))
        with socket.socket(socket.AF_UNIX) as listener, (self.folder / "server.log").open("w") as log:
            with contextlib.chdir(self.folder):  # a socket's path may be only about 100 bytes long
                listener.bind("socket")
            listener.listen(64)
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, str(self.folder), str(listener.fileno()), str(ROOT)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the supervisor
                env={**os.environ, **_ENVIRONMENT},
            )

    def start(self, rank: int) -> "LocalWorker":
        try:
            return LocalWorker(self.folder, rank)
        except (OSError, EOFError) as error:
            raise CannotRun(f"no worker could be started: {error!r}\n{_tail(self.folder / 'server.log')}") from None

    def rendezvous(self) -> Rendezvous:
        return Rendezvous(str(self.folder / f"{uuid.uuid4().hex}.store"))

    def disown(self) -> None:
        assert self._server.stdin is not None
        self._server.stdin.close()

    def close(self) -> None:
        self.disown()
        self._server.wait()

    def __enter__(self) -> "LocalLauncher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalWorker:
    def __init__(self, folder: Path, local_rank: int) -> None:
        self.local_rank = local_rank
        with contextlib.chdir(folder):
            self.connection = Client("socket", "AF_UNIX")
        if not self.connection.poll(_STARTUP_SECONDS):
            raise TimeoutError(f"torch was not imported within {_STARTUP_SECONDS} s")
        self._pid: int = self.connection.recv()
        if sys.platform == "linux":
            os.sched_setaffinity(self._pid, os.sched_getaffinity(0))  # as if this process had forked it
        self._exit, self._stack, self._output = (folder / f"{self._pid}.{kind}" for kind in ("exit", "stack", "output"))

    def record_stack(self) -> None:
        self._signal(signal.SIGUSR1)
        self._await_exit(0.2)

    def pause(self, paused: bool) -> None:
        self._signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def end(self) -> Remains:
        self._signal(signal.SIGKILL)
        self.connection.close()
        remains = Remains(
            self._status() if self._await_exit(5) else "vanished", _head(self._stack), _tail(self._output)
        )
        for file in (self._exit, self._stack, self._output):
            file.unlink(missing_ok=True)
        return remains

    def _signal(self, number: int) -> None:
        if not self._exit.exists():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _await_exit(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._exit.exists() and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._exit.exists()

    def _status(self) -> str:
        code = int(self._exit.read_text())
        return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"


def _head(stack: Path) -> str:
    """Innermost frames first, without those of the harness."""
    lines = stack.read_text(errors="replace").splitlines() if stack.exists() else []
    harness = (str(Path(__file__).parent), "threading.py", "<string>")
    frames = [line for line in lines if line.startswith("  File") and not any(part in line for part in harness)]
    return "\n".join(frames[:12])


def _tail(path: Path) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace").strip()
