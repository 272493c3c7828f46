"""Starts the runs of the model check in turn, and makes a result of their answers. Importing this needs no torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from conformance.errors import CannotRun, Mismatch, RankFailed, UsageError
from conformance.ranks import shared_launcher
from conformance.ranks.user_workers import Workers, describe
from conformance.result import Result

from .answers import COMPARED, UNDECIDABLE, Answers, check_sensitivity, earliest_difference, first_of
from .arguments import ModelArguments

_RunName = Literal["ddp", "oracle", "wrapper", "ddp again"]
_WHAT_HOLDS = {
    "weights": "equal to DDP's",
    "buffers": "within round-off of DDP's",
    "gradients": "within round-off of DDP's",
}


def check_default_sizes(arguments: ModelArguments) -> Result:
    """Checks 2 ranks and then 3, since one size cannot tell a division by the world size from one by a constant.

    The user did not ask for 3 ranks, so only a fault counts there. If they cannot run or be judged, they are left out.
    """
    __tracebackhide__ = True
    result = check_one_size(arguments, 2)
    if result.verdict != "passed":
        return result
    try:
        on_three = check_one_size(replace(arguments, wrap_may_refuse=True), 3)
    except UsageError as error:
        _leave_out_three(result, str(error))
        return result

    if on_three.verdict == "failed":
        on_three.note("This is at world size 3, and 2 passes.")
        return on_three
    for one in on_three.properties.values():
        if one.status == "cannot be judged":
            _leave_out_three(result, one.text)
            return result
    result.add("world size 3", "holds", "the same comparisons pass on 3 ranks")
    for note in on_three.notes:
        result.note(note)
    return result


def _leave_out_three(result: Result, reason: str) -> None:
    first_line = reason.partition("\n")[0]
    result.add("world size 3", "not checked", first_line)
    result.note(
        "World size 3 was left out, so a wrapper that divides by a fixed 2 would pass. "
        f"With world_size=2 it is not tried. The reason: {first_line}"
    )


def check_one_size(arguments: ModelArguments, world_size: int) -> Result:
    """Raises only `UsageError`. Any other outcome is in the result."""
    __tracebackhide__ = True
    result = Result()
    # The launcher's folder is removed when this process ends, however it does.
    with TemporaryDirectory(dir=shared_launcher().folder) as folder:
        try:
            _ModelCheck(arguments, world_size, Path(folder), result).run()
        except Mismatch as error:
            result.add("training", "fails", str(error))
        except CannotRun as error:
            result.add("training", "cannot be judged", str(error))
    return result


@dataclass
class _ModelCheck:
    """The check at one world size. Each run has processes of its own, and leaves its tensors in `folder`."""

    arguments: ModelArguments
    world_size: int
    folder: Path
    result: Result

    def run(self) -> None:
        __tracebackhide__ = True
        ddp_caveats = self._record_ddp()
        caveats_by_step = self._measure_round_off() | ddp_caveats
        answers = self._replay("wrapper", self.arguments.steps)

        fault = earliest_difference(answers)
        undecidable = earliest_difference(answers, [UNDECIDABLE])
        if fault or undecidable:
            self._require_repeatable(len(answers))
        if fault:
            kind, description = fault
            caveat = caveats_by_step.get(len(answers), "The oracle in float64 agrees with DDP.")
            self._report_fault(kind, f"{description}\n{caveat}", answers)
            return

        if undecidable:
            _, description = undecidable
            reason = f"this may be round-off or a fault; try a wider dtype: {description}"
            self.result.add("gradients", "cannot be judged", reason)
        else:
            if caveats_by_step:
                self.result.note(next(iter(caveats_by_step.values())))  # the first stands for all
            check_sensitivity(answers, self.result)
        for kind in COMPARED:
            self._report_equal(kind, answers)  # "cannot be judged" outranks this

    def _report_fault(self, kind: str, description: str, answers: Answers) -> None:
        states_precision = self.arguments.compute_dtype or self.arguments.reduce_dtype
        if not states_precision and all(answer.within_16_bits for answer in answers[-1]):
            hint = "The difference is slight. If the wrapper uses 16 bits, state compute_dtype or reduce_dtype."
            description += f"\n{hint}"
        self.result.add(kind, "fails", description)
        position = COMPARED.index(kind)
        for earlier in COMPARED[:position]:
            self._report_equal(earlier, answers)
        for later in COMPARED[position + 1 :]:
            self.result.add(later, "not checked", f"wrong {kind} can make them wrong too")

    def _report_equal(self, kind: str, answers: Answers) -> None:
        if kind == "buffers" and not any(answer.has_buffers for answer in answers[-1]):
            self.result.add(kind, "not checked", "the model has none")
        else:
            text = f"{_WHAT_HOLDS[kind]}, on {self.world_size} ranks up to step {len(answers)}"
            self.result.add(kind, "holds", text)

    def _record_ddp(self) -> dict[int, str]:
        """Returns a caveat for each step at which DDP itself failed to average."""
        caveats = {}
        with self._start("ddp") as workers:
            for step in range(1, self.arguments.steps + 1):
                unaveraged = _call_ddp(workers, f"step {step}", methodcaller("record_step", step))[0]
                if unaveraged:
                    caveats[step] = (
                        f"At step {step} plain DDP itself left the ranks with different gradients for "
                        f"{first_of(unaveraged)}, so their mean decides. "
                        "A loss that casts or moves the wrapped model does that."
                    )
        return caveats

    def _measure_round_off(self) -> dict[int, str]:
        """Returns a caveat for each step at which the run in float64 fails, or disagrees with DDP."""
        caveats = {}
        with self._start("oracle") as workers:
            for step in range(1, self.arguments.steps + 1):
                try:
                    disagreement = max(workers.call(methodcaller("measure", step)))  # empty if no rank has one
                except RankFailed as error:
                    reason = f"cannot run this model ({error.failure.message[:200]}), so DDP alone decides"
                    for remaining in range(step, self.arguments.steps + 1):
                        caveats[remaining] = f"At step {remaining} the oracle in float64 {reason}."
                    break
                if disagreement:
                    caveats[step] = f"At step {step} the oracle in float64 {disagreement}."
        return caveats

    def _replay(self, run: _RunName, steps: int) -> Answers:
        """Stops after the first step that differs."""
        __tracebackhide__ = True
        call = _call_wrapper if run == "wrapper" else _call_ddp
        answers: Answers = []
        with self._start(run) as workers:
            call(workers, "wrapping the model", methodcaller("wrap"))
            for step in range(1, steps + 1):
                answers.append(call(workers, f"step {step}", methodcaller("compare", step)))
                if earliest_difference(answers):
                    break
        return answers

    def _require_repeatable(self, steps: int) -> None:
        """A difference is the wrapper's only if plain DDP, put in its place, shows none."""
        found = earliest_difference(self._replay("ddp again", steps), [*COMPARED, UNDECIDABLE])
        if found:
            _, description = found
            raise CannotRun(
                f"two runs under plain DDP disagree, so seed what the model or the loss draws: {description}"
            )

    @contextmanager
    def _start(self, run: _RunName) -> Iterator[Workers[Any]]:
        arguments = self.arguments
        with Workers[Any](
            self.world_size, arguments.device, arguments.timeout, share_devices=arguments.share_devices
        ) as workers:
            workers.create(partial(_create_rank, run, arguments, self.folder))
            _call_ddp(workers, "setting up", methodcaller("build"))
            yield workers


def _call_ddp(workers: Workers[Any], when: str, function: Callable[[Any], Any]) -> list[Any]:
    """A call that does not involve the wrapper, so a failure is not held against it."""
    try:
        return workers.call(function)
    except RankFailed as error:
        failure = error.failure
    message = f"plain DDP cannot train this model: {when}, rank {failure.rank}: {describe(failure)}"
    if failure.kind == "error":
        raise UsageError(message)
    raise CannotRun(message)


def _call_wrapper(workers: Workers[Any], when: str, function: Callable[[Any], Any]) -> list[Any]:
    """A call in which an exception, a hang or a crash is the wrapper's fault."""
    try:
        return workers.call(function)
    except RankFailed as error:
        failure = error.failure
    raise Mismatch(f"{when}, rank {failure.rank}: under the wrapper: {describe(failure)}")


def _create_rank(run: _RunName, arguments: ModelArguments, folder: Path) -> Any:
    # Imported here, because only the workers need torch.
    from .ddp import RecordingRank
    from .oracle import OracleRank
    from .replay import RepeatedDDPRank, WrapperRank

    classes = {"ddp": RecordingRank, "oracle": OracleRank, "wrapper": WrapperRank, "ddp again": RepeatedDDPRank}
    return classes[run](arguments, folder)
