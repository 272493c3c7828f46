"""A rank's side: runs the script as `torchrun` would, while the recorder watches."""

import contextlib
import os
import runpy
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
import torch.multiprocessing

from conformance.errors import UsageError
from conformance.ranks import hardware
from conformance.record import live, records
from conformance.record.generators import seed_everything

from .. import refusals
from .assignment import Assignment, Raised
from .recorder import ScriptRecorder
from .redirect import Redirect

_PEER_SECONDS = 20
_OWN_RANKS = "the script starts its own ranks: pass the script or module that `torchrun` would start for each rank"


def run(assignment: Assignment, variables: dict[str, str]) -> Raised:
    """Ends the process if the script ends well, as it would in a real job. Otherwise it returns the error."""
    rank = _become_rank(assignment, variables)

    def stop() -> NoReturn:
        recorder.finish_script(ended_by_itself=False)
        _wait_for_peers(assignment)
        _leave()

    recorder = ScriptRecorder(assignment, rank, stop)
    plan, placement = assignment.plan, assignment.placement
    call: Callable[..., Any] = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731
    if placement.device != "cuda" or placement.shared:
        redirect = Redirect(
            hardware.current_device(), placement.backend or "gloo", recorder.facts, assignment.least_devices
        )
        redirect.install(recorder.hooks)
        call = redirect.call
    _refuse_own_ranks(recorder, assignment)
    flow = recorder.install_for_script(call)
    life = 0 if plan.start is None else 1 + plan.start.done_before
    seed_everything("start", 0 if plan.probes.controlled else rank, life)
    try:
        with flow, recorder.watching_precision():
            _run_as_main(assignment)
    except UsageError:
        raise
    except BaseException as error:
        return _report(error, has_trained=recorder.update is not None or recorder.facts.updates > 0)
    recorder.finish_script(ended_by_itself=True)
    _leave()


def _become_rank(assignment: Assignment, variables: dict[str, str]) -> int:
    hardware.take_place(assignment.placement, variables)
    rank = int(variables["RANK"])
    output = os.open(assignment.output_of(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    stdout: Any = sys.stdout
    stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    os.chdir(assignment.workspace.inside(assignment.workspace.working))
    os.environ["PWD"] = os.getcwd()
    sys.dont_write_bytecode = True
    live.forget_garbage()
    return rank


def _run_as_main(assignment: Assignment) -> None:
    first, *arguments = assignment.words
    try:
        if first == "-m":
            sys.argv = arguments
            sys.path.insert(0, os.getcwd())
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            script = assignment.workspace.inside(assignment.workspace.script_folder) / Path(first).resolve().name
            sys.argv = [str(script), *arguments]
            sys.path.insert(0, str(script.parent))
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise


def _refuse_own_ranks(recorder: ScriptRecorder, assignment: Assignment) -> None:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        assignment.refuse(_OWN_RANKS)

    def in_this_process(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != pid:
            refuse()
        return original(*args, **kwargs)

    def not_a_launcher(event: str, args: tuple[Any, ...]) -> None:
        if event == "subprocess.Popen":
            words = args[1] if isinstance(args[1], list | tuple) else [args[1]]
            is_rank = (args[3] or {}).get("LOCAL_RANK", local_rank) != local_rank
            if is_rank or any("torchrun" in str(word) or "torch.distributed.run" in str(word) for word in words):
                refuse()

    pid, local_rank = os.getpid(), os.environ["LOCAL_RANK"]
    for name in ("spawn", "start_processes"):
        recorder.hooks.replace(torch.multiprocessing, name, refuse)
    recorder.hooks.wrap(dist, "init_process_group", in_this_process)
    sys.addaudithook(not_a_launcher)


def _report(raised: BaseException, has_trained: bool) -> Raised:
    error = refusals.unwrapped(raised)
    own = str(Path(__file__).parents[2])
    frames = [
        one for one in traceback.extract_tb(raised.__traceback__) if not one.filename.startswith((own, "<frozen"))
    ]
    headline = "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, SystemExit):
        headline = f"it exits with {error.code!r}"
    else:
        print("Traceback (most recent call last):\n", *traceback.format_list(frames), headline, sep="", file=sys.stderr)
    sys.stdout.flush()
    return Raised(headline, refusals.is_accident(error), has_trained)


def _wait_for_peers(assignment: Assignment) -> None:
    """One that lost its connection to this rank would raise before it has stopped."""
    deadline = time.monotonic() + _PEER_SECONDS
    files = [records.facts_file(assignment.record, rank) for rank in range(assignment.plan.layout.ranks)]
    while not all(file.exists() for file in files) and time.monotonic() < deadline:
        time.sleep(0.002)


def _leave() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # the script may have closed or replaced it
            stream.flush()
    os._exit(0)
