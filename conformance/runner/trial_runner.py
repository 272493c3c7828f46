"""Runs one trial on the implementation: each stage of its case, on workers, under a timeout."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from conformance.clauses.case import Case
from conformance.clauses.clause import Clause
from conformance.errors import CannotRun, Failure, Inapplicable, RankFailed
from conformance.loading.sources import LoadedCode
from conformance.ranks import Worlds
from conformance.verdict.outcome import PassedCase, Trial

from . import execution
from .settings import USUAL_TIMEOUT, Settings
from .timeouts import IDLE_SECONDS, Timeouts


class TrialRunner:
    def __init__(self, worlds: Worlds, settings: Settings) -> None:
        self.worlds = worlds
        self.settings = settings
        self.sources: frozenset[LoadedCode] = frozenset()  # all that its workers have reported loading
        self._timeouts = Timeouts(settings)

    def judge(self, clause: Clause, trial: Trial, timeout: float | None = None) -> Failure | PassedCase:
        """Run the clause's check on a trial.

        A `timeout` marks a run that is not worth the full wait: it also counts as a hang once all ranks are idle.
        Raises `Inapplicable` if plain PyTorch, which gives the expected values, rejects the case.
        """
        check = partial(execution.check, self.settings.impl, self.settings.folder, clause.id, trial.case)
        passed = PassedCase(compared=False)
        handed_on = None  # what the check returned on rank 0, for its next stage
        with self._scratch_folder(trial.case) as folder:
            for stage, world_size in enumerate(trial.case.stages(trial.world_size)):
                task = partial(check, stage=stage, earlier=handed_on, folder=folder)
                results = self._run_stage(task, trial.case, stage, world_size, timeout)
                if isinstance(results, Failure):
                    if results.calls:  # the transcript starts with the calls of the earlier stages
                        return replace(results, calls=[*passed.calls, *results.calls])
                    return results
                for passed_on_rank, _ in results:
                    passed = passed.merged_with(passed_on_rank)
                _, handed_on = results[0]
                if handed_on is None:
                    break
        self.sources |= passed.sources
        return passed

    def attempt(self, clause: Clause, trial: Trial, timeout: float | None = None) -> Failure | None:
        """Like `judge`, but None if the trial passes."""
        result = self.judge(clause, trial, timeout)
        if isinstance(result, Failure):
            return result
        return None

    def try_variant(self, clause: Clause, trial: Trial) -> Failure | None:
        """Attempt a variant of a case that failed. The wait is short, and an inapplicable variant does not fail."""
        timeout = min(self.settings.timeout or USUAL_TIMEOUT, USUAL_TIMEOUT)
        try:
            return self.attempt(clause, trial, timeout)
        except Inapplicable:
            return None

    def judge_reference(self, clause: Clause, trial: Trial) -> Failure | PassedCase | None:
        """Run the trial on the reference implementation instead. None if it is inapplicable."""
        reference = TrialRunner(self.worlds, replace(self.settings, impl="reference"))
        try:
            return reference.judge(clause, trial, USUAL_TIMEOUT)
        except Inapplicable:
            return None

    def collect_sources(self, world_size: int) -> None:
        """Ask the workers what they have loaded. A failing case does not report that, and an edit may be its cause."""
        task = partial(execution.new_sources, self.settings.impl, self.settings.folder)
        with contextlib.suppress(RankFailed, CannotRun):
            self.sources = self.sources.union(*self.worlds.of(world_size).run(task, world_size))

    def _run_stage(
        self, task: Callable[[], Any], case: Case, stage: int, world_size: int, timeout: float | None
    ) -> list[tuple[PassedCase, Any]] | Failure:
        """What `execution.check` returned on each rank, or the failure."""
        timeouts = self._timeouts
        deadline = time.monotonic() + timeouts.seconds
        # Stages alternate between two sets of workers, so a checkpoint is loaded by other processes than saved it.
        world = self.worlds.of(world_size, restarted=stage % 2 == 1)
        try:
            return world.run(
                task,
                world_size,
                timeouts.limit(timeout) * case.timeouts,
                prepare=partial(execution.prepare, self.settings.impl, self.settings.folder),
                idle_timeout=IDLE_SECONDS if timeout else timeouts.idle_seconds,
            )
        except RankFailed as error:
            if error.failure.kind == "hang" and timeout is None and time.monotonic() >= deadline:
                timeouts.waited_out += 1
            return error.failure

    @contextlib.contextmanager
    def _scratch_folder(self, case: Case) -> Iterator[Path | None]:
        if not case.uses_folder:
            yield None
            return
        parent = self.settings.shared_folder or self.worlds.launcher.folder
        with tempfile.TemporaryDirectory(prefix="torchcert-", dir=parent, ignore_cleanup_errors=True) as folder:
            yield Path(folder)
