"""Runs one clause's cases on an implementation, and makes a failure as small as time allows."""

import contextlib
import hashlib
import itertools
import operator
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

from ..case import Case, to_data
from ..clause import Clause
from ..errors import CannotRun, Failure, Inapplicable, RankFailed, UsageError
from ..ownership import Owned
from ..ranks import Worlds
from ..sources import Trace
from . import execution
from .blame import Blame
from .outcome import Evidence, Outcome, Trial
from .settings import USUAL_TIMEOUT, Settings
from .shrinking import shrink
from .timeouts import IDLE_SECONDS, Timeouts

_BATCH = 256  # generated cases are sorted by world size in batches, since a new process group takes time
_SHRINK_SECONDS = {"quick": 1.0, "certify": 3.0, "deep": 30.0}


class ClauseRunner:
    """`generate` gives the generated cases of a clause id."""

    def __init__(
        self, worlds: Worlds, settings: Settings, generate: Callable[[str], Iterable[Case]] = lambda id: ()
    ) -> None:
        self.worlds, self.settings, self.generate = worlds, settings, generate
        self._blame = Blame(
            self._fails, lambda clause: (trial for trial, _ in self._trials(clause, Outcome(clause.id)))
        )
        self._timeouts = Timeouts(settings)
        self._sources: frozenset[Trace] = frozenset()

    def run(self, clause: Clause, explain: bool = True) -> Outcome:
        """The pinned cases, then the generated ones, up to the first failure."""
        outcome, start = Outcome(clause.id), time.monotonic()
        try:
            self._search(clause, outcome)
            if outcome.failure is not None and outcome.failure.kind != "hang" and explain:
                self._collect_sources(outcome.witness[-1].world_size)
                self._explain(clause, outcome)
        except CannotRun as error:
            outcome.not_run = "" if outcome.failure else str(error)
        except UsageError as error:
            outcome.failure = None
            outcome.not_run = outcome.refusal = f"cannot use the implementation {self.settings.impl}: {error}"
        outcome.sources = self._sources
        if outcome.failure is not None:
            self.worlds.close()  # whatever it left behind must not fail the next clause
        outcome.seconds = round(time.monotonic() - start, 3)
        return outcome

    def attempt(self, clause: Clause, trial: Trial, timeout: float | None = None) -> Failure | None:
        result = self.judge(clause, trial, timeout)
        return result if isinstance(result, Failure) else None

    def judge(self, clause: Clause, trial: Trial, timeout: float | None = None) -> Failure | Evidence:
        """Raises `Inapplicable` if the trusted side rejects the case."""
        evidence, earlier = Evidence(compared=False), None
        with self._folder(trial.case) as folder:
            for stage, size in enumerate(trial.case.stages(trial.world_size)):
                task = partial(execution.check, self.settings.impl, self.settings.folder, clause.id, trial.case)
                by_rank = self._perform(
                    partial(task, stage=stage, earlier=earlier, folder=folder), size, stage, timeout
                )
                if isinstance(by_rank, Failure):
                    return by_rank
                evidence = reduce(operator.or_, (found for found, _ in by_rank), evidence)
                if (earlier := by_rank[0][1]) is None:
                    break
        self._sources |= evidence.sources
        return evidence

    def _perform(self, task: Callable[[], Any], size: int, stage: int, timeout: float | None) -> list[Any] | Failure:
        settings, timeouts = self.settings, self._timeouts
        deadline = time.monotonic() + timeouts.seconds
        try:
            return self.worlds.of(size, restarted=stage % 2 == 1).run(
                task,
                size,
                timeout or timeouts.seconds,
                prepare=partial(execution.prepare, settings.impl, settings.folder),
                idle_timeout=IDLE_SECONDS if timeout else timeouts.idle_seconds,
            )
        except RankFailed as error:
            timeouts.waited_out += error.failure.kind == "hang" and timeout is None and time.monotonic() >= deadline
            return error.failure

    @contextlib.contextmanager
    def _folder(self, case: Case) -> Iterator[Path | None]:
        if not case.uses_folder:
            yield None
            return
        parent = self.settings.shared_folder or self.worlds.launcher.folder
        with tempfile.TemporaryDirectory(prefix="torchcert-", dir=parent, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def _collect_sources(self, size: int) -> None:
        """A case that fails reports none, and an edit may be its cause."""
        task = partial(execution.new_sources, self.settings.impl, self.settings.folder)
        with contextlib.suppress(RankFailed, CannotRun):
            self._sources = self._sources.union(*self.worlds.of(size).run(task, size))

    def _search(self, clause: Clause, outcome: Outcome) -> None:
        digest = hashlib.sha256()
        earlier: list[Trial] = []
        excused: list[frozenset[Owned]] = []
        for trial, pinned in self._trials(clause, outcome):
            try:
                trial, result = self._blame.run(self.judge, clause, trial, excused)
            except Inapplicable as error:
                outcome.rejection = f"{error}, for the case {to_data(trial.case)}"
                if pinned:
                    raise CannotRun(f"the judge could not run a pinned case: {outcome.rejection}") from None
                outcome.inapplicable += 1
                continue
            outcome.cases += 1
            outcome.cases_on_ranks += trial.world_size > 1
            outcome.world_sizes = sorted({*outcome.world_sizes, trial.world_size})
            digest.update(ascii(trial).encode())
            outcome.digest = digest.hexdigest()[:16]
            if isinstance(result, Failure):
                outcome.compared += 1
                outcome.failure, outcome.witness = result, [*earlier, trial]
                return
            outcome.count(result)
            earlier = [trial]

    def _trials(self, clause: Clause, outcome: Outcome) -> Iterator[tuple[Trial, bool]]:
        """Cases take turns at the world sizes. Outside `quick`, a pinned one runs at all of them."""

        def sizes(case: Case) -> list[int]:
            found = self.settings.sizes_for(case) if clause.on_ranks else [1]
            outcome.left_out += not found
            return found

        def spread(numbered: Iterable[tuple[int, Case]], at_all_sizes: bool) -> list[Trial]:
            trials = []
            for number, case in numbered:
                fit = sizes(case)
                trials += [Trial(case, size) for at, size in enumerate(fit) if at_all_sizes or at == number % len(fit)]
            return sorted(trials, key=lambda trial: trial.world_size)

        yield from ((trial, True) for trial in spread(enumerate(clause.pinned), self.settings.profile != "quick"))
        numbered = enumerate(self.generate(clause.id))
        while batch := list(itertools.islice(numbered, _BATCH)):
            yield from ((trial, False) for trial in spread(batch, at_all_sizes=False))

    def _explain(self, clause: Clause, outcome: Outcome) -> None:
        assert outcome.failure is not None
        *earlier, first = outcome.witness
        failure = outcome.failure
        smallest = shrink(
            first,
            lambda trial: bool(self._recurs(clause, trial, failure)) and self._sound(clause, trial),
            _SHRINK_SECONDS[self.settings.profile],
        )
        for witness in ([smallest], [first], [first, first], [*earlier, first]):
            self.worlds.close()
            if again := [self._recurs(clause, trial, failure) for trial in witness][-1]:
                outcome.witness, outcome.failure = witness, again
                return
        outcome.failure.message += " (It did not recur in fresh processes: it depends on timing, or on earlier cases.)"

    def _sound(self, clause: Clause, trial: Trial) -> bool:
        """Whether a mended implementation could pass. An early failure hides what a cut did to the rest of the case."""
        witness = ClauseRunner(self.worlds, replace(self.settings, impl="reference"))
        try:
            return witness.attempt(clause, trial, timeout=USUAL_TIMEOUT) is None
        except Inapplicable:
            return False

    def _variant(self, clause: Clause, trial: Trial) -> Failure | None:
        """Tries a variant of a failure, for which a hang is not worth the whole wait."""
        try:
            return self.attempt(clause, trial, timeout=min(self.settings.timeout or USUAL_TIMEOUT, USUAL_TIMEOUT))
        except Inapplicable:
            return None

    def _fails(self, clause: Clause, trial: Trial) -> bool:
        return self._variant(clause, trial) is not None

    def _recurs(self, clause: Clause, trial: Trial, failure: Failure) -> Failure | None:
        """The trial's failure, if it is of the same sort. A cut must not trade one fault for another."""
        found = self._variant(clause, trial)
        if found is None or found.kind != failure.kind:
            return None
        same_error = found.message.partition(":")[0] == failure.message.partition(":")[0]
        return found if found.kind != "error" or same_error else None
