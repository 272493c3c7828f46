"""Starts the ranks of one run of a script, and watches over them as torchrun's agent would."""

import contextlib
import pickle
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from conformance.errors import CannotRun, UsageError
from conformance.ranks import environment
from conformance.ranks.launcher import Launcher, Worker
from conformance.ranks.stopwatch import Stopwatch
from conformance.record import records

from ..driver import BrokeDown
from ..layout import counted
from .assignment import Assignment, Raised
from .users_files import UsersFiles

_GRACE_SECONDS = 0.5  # for the peers of a rank that failed
_REFUSAL_SECONDS = 5  # the same at a restart, where it matters whether all of them raise
_IDLE_SECONDS = 45  # ranks that all rest for so long wait for each other
_LAST_LINES = 12
_TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "torchcert",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "TORCHELASTIC_MAX_RESTARTS": "0",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "ROLE_NAME": "default",
}
_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": "file:mlruns",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def run(launcher: Launcher, assignment: Assignment, timeout: float) -> None:
    """Raises `BrokeDown` unless every rank has finished its record."""
    layout, start = assignment.plan.layout, assignment.plan.start
    with contextlib.ExitStack() as stack:
        stack.callback(UsersFiles(assignment.workspace).require_intact)  # when all ranks have ended
        agent = launcher.start(0)
        stack.callback(agent.end)
        port = _ask(agent, partial(_host_store, launcher.address()))
        machines = [rank * layout.machines // layout.ranks for rank in range(layout.ranks)]
        workers = []
        for rank in range(layout.ranks):
            workers.append(launcher.start(rank, restarted=start is not None and start.done_before == 0))
            stack.callback(workers[-1].end)
            variables = environment.of_rank(rank, machines, (launcher.address(), port)) | _TORCHRUN | _NO_TRACKERS
            variables |= {"GROUP_WORLD_SIZE": str(layout.machines), "ROLE_RANK": str(rank)}
            variables["ROLE_WORLD_SIZE"] = str(layout.ranks)
            workers[-1].connection.send_bytes(pickle.dumps(partial(_run_rank, assignment, variables)))
        outcomes = _outcomes(workers, assignment, timeout)
        if assignment.refusal.exists():
            raise UsageError(assignment.refusal.read_text())
        if list(outcomes.values()) != ["finished"] * layout.ranks:
            raise _breakdown(workers, outcomes, assignment)


def _ask(worker: Worker, function: Any) -> Any:
    worker.connection.send_bytes(pickle.dumps(function))
    while True:
        status, payload = worker.connection.recv()
        if status == "returned":
            return payload
        if status != "idle":
            raise CannotRun(f"the ranks' store could not be started: {payload}")


def _outcomes(workers: list[Worker], assignment: Assignment, timeout: float) -> dict[int, Any]:
    """For each rank that has ended, in that order: "finished", "died", or what it raised."""
    stopwatch, deadline = Stopwatch(), timeout
    pending: dict[Any, int] = {worker.connection: rank for rank, worker in enumerate(workers)}
    outcomes: dict[int, Any] = {}
    idle = dict.fromkeys(pending.values(), 0.0)
    while pending and stopwatch.read() < deadline and min(idle[rank] for rank in pending.values()) < _IDLE_SECONDS:
        ready: list[Any] = wait(list(pending), 0.25)
        for connection in ready:
            rank = pending[connection]
            try:
                status, payload = connection.recv()
            except (EOFError, OSError):
                has_finished = records.facts_file(assignment.record, rank).exists()
                status, payload = "ended", "finished" if has_finished else "died"
            if status == "idle":
                idle[rank] = payload
                continue
            if status == "raised":
                raise payload
            if status == "failed":
                raise CannotRun(f"a fault of torchcert's own: {payload.message}\n{payload.details}")
            outcomes[pending.pop(connection)] = payload
            if payload != "finished":
                may_refuse = assignment.plan.start and isinstance(payload, Raised) and not payload.has_trained
                grace = _REFUSAL_SECONDS + stopwatch.read() if may_refuse else _GRACE_SECONDS
                deadline = min(deadline, stopwatch.read() + grace)
    return outcomes


def _breakdown(workers: list[Worker], outcomes: dict[int, Any], assignment: Assignment) -> BrokeDown:
    layout = assignment.plan.layout
    failed = [rank for rank, outcome in outcomes.items() if outcome != "finished"]
    running = [rank for rank in range(layout.ranks) if rank not in outcomes]
    rank = (failed or running)[0]
    done = len(list(assignment.record.glob(f"rank-{rank}-update-*")))
    when = f"{'after a restart and ' if assignment.plan.start else 'after '}{counted(done, 'update')}, rank {rank}"
    lines = _last_lines(assignment, rank) + _unequal_updates(outcomes, assignment)
    if not failed:
        for one in running:
            workers[one].record_stack()
        stack = workers[rank].end().stack.replace(str(assignment.workspace.root), "")
        stack = "\n".join(line for line in stack.splitlines() if "/conformance/" not in line and "<frozen" not in line)
        return BrokeDown(layout, when, "hang", f"it hangs, or needs a longer --timeout, at\n{stack}{lines}")
    if outcomes[rank] == "died":
        return BrokeDown(layout, when, "crash", f"the process {workers[rank].end().status}{lines}")
    refusals = [
        one for one in outcomes.values() if isinstance(one, Raised) and not one.is_accident and not one.has_trained
    ]
    is_refusal = assignment.plan.start is not None and len(refusals) == layout.ranks
    error = BrokeDown(layout, when, "error", outcomes[rank].headline + lines, is_refusal)
    error.is_at_start = assignment.plan.start is None and not outcomes[rank].has_trained
    return error


def without_update(assignment: Assignment) -> BrokeDown:
    text = "it ends without an update: no optimizer of torch stepped after a backward"
    printed = assignment.read_output(0).strip().splitlines()
    if printed:
        text += f", and it last printed {printed[-1][:120]!r}"
    error = BrokeDown(assignment.plan.layout, "rank 0", "error", text + _last_lines(assignment, 0))
    error.is_at_start = True
    return error


def _last_lines(assignment: Assignment, rank: int) -> str:
    lines = [line[:300] for line in assignment.read_output(rank).splitlines() if line.strip()]
    return "\nIts last lines:\n" + "\n".join(f"  {line}" for line in lines[-_LAST_LINES:]) if lines else ""


def _unequal_updates(outcomes: dict[int, Any], assignment: Assignment) -> str:
    for rank, outcome in outcomes.items():
        if outcome == "finished":
            facts = pickle.loads(records.facts_file(assignment.record, rank).read_bytes())
            return f"\nRank {rank} had ended after {counted(facts.updates, 'update')}: see that all ranks take as many."
    return ""


def _host_store(address: str) -> int:
    from conformance.ranks import hardware  # torch is for the workers alone

    return hardware.host_store(address)


def _run_rank(assignment: Assignment, variables: dict[str, str]) -> Raised:
    from . import rank

    return rank.run(assignment, variables)
