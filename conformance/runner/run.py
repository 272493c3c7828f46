"""One `certify` run, from loading the implementation to the reports."""

import contextlib
import dataclasses
import errno
import importlib.metadata
import platform
import signal
import time
import traceback
from datetime import UTC, datetime
from typing import Any

import torch

from conformance import __version__, reproducer
from conformance.clauses.clause import Clause
from conformance.errors import CannotRun, UsageError
from conformance.loading import implementation, sources
from conformance.parts import catalogue
from conformance.ranks import devices
from conformance.ranks.launcher import Launcher
from conformance.reports import folder, terminal
from conformance.text import printable
from conformance.verdict import certificate, known_failures
from conformance.verdict.outcome import Outcome

from . import distributions, jobs
from .selection import choose
from .settings import Settings

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Run:
    """`job_size` is that of a torchrun job, whose ranks may be on several machines."""

    def __init__(self, launcher: Launcher, settings: Settings, job_size: int | None = None) -> None:
        self.launcher, self.settings, self.job_size = launcher, settings, job_size
        self.started, self.clock = datetime.now(UTC), time.monotonic()
        self.identity: dict[str, Any] = {}
        self.sources: frozenset[sources.Trace] = frozenset()
        self.hardware: dict[str, Any] = {}
        self.clauses: list[Clause] = []
        self.outcomes: dict[str, Outcome] = {}
        self.known: dict[str, known_failures.Entry] = {}

    def perform(self) -> int:
        """Returns the exit code, or raises `UsageError`."""
        trouble = ""
        try:
            signal.signal(signal.SIGTERM, _terminated)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM))
            self._choose()
            self._write_unfinished()
            self._place()
            self._examine()
        except UsageError:
            folder.clear(self.settings.report)
            raise
        except KeyboardInterrupt as interrupt:
            trouble = str(interrupt) or "the run was interrupted"
        except CannotRun as error:
            trouble = str(error)
        except Exception:
            trouble = f"a fault of the suite's own:\n{traceback.format_exc()}"
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # a second interrupt must not cost the certificate
        self._pass_on()
        return self._report(trouble)

    def _write_unfinished(self) -> None:
        """This stands if the run is killed outright. With a full disk the run goes on, for the terminal's sake."""
        try:
            folder.write(self.settings.report, self._certificate("the run did not finish"), {})
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise folder.unusable(self.settings.report, error) from None

    def _report(self, trouble: str) -> int:
        result, report, scripts = self._certificate(trouble), self.settings.report, {}
        for entry in (entry for entry in result["clauses"] if "failure" in entry):
            clause, findings = catalogue.CLAUSES[entry["id"]], self.outcomes[entry["id"]].findings
            for failure, finding in zip(certificate.failures(entry), findings, strict=True):
                name = failure["reproducer"] = folder.free_name(report, failure["reproducer"])
                scripts[name] = reproducer.script(clause, finding, self.settings)
        try:
            result = folder.write(report, result, scripts)
        except OSError as error:
            result = self._certificate("; ".join(filter(None, [trouble, f"cannot write to {report}: {error}"])))
            terminal.print_summary(result, None)
        else:
            terminal.print_summary(result, report)
        return certificate.EXIT_CODES[result["verdict"]]

    def _choose(self) -> None:
        settings = self.settings
        if settings.known_failures:
            self.known = known_failures.read_all(settings.known_failures, torch.__version__)
        self.identity, self.clauses = choose(self.launcher, settings, self.job_size or 1)
        self.sources = self.identity.pop("sources")
        self.settings = dataclasses.replace(settings, parts=settings.parts or tuple(self.identity["parts"]))

    def _place(self) -> None:
        settings = self.settings
        cases = [case for clause in self.clauses if clause.on_ranks for case in clause.pinned]
        if cases and not any(map(settings.sizes_for, cases)) and all(clause.on_ranks for clause in self.clauses):
            raise UsageError(f"every chosen case needs more than {settings.most_ranks} ranks")
        # Generated cases may need the largest world even where no pinned one does.
        ranks = settings.most_ranks if cases else 1
        placement, self.hardware = devices.settle(self.launcher, settings.placement, ranks, not self.job_size)
        self.settings = dataclasses.replace(settings, placement=placement)
        if self.job_size and settings.shared_folder:
            devices.require_shared(self.launcher, settings.shared_folder, ranks)

    def _examine(self) -> None:
        terminal.print_start(self.settings.impl, len(self.clauses), self.settings.profile, self.settings.seed)
        with contextlib.closing(jobs.outcomes(self.launcher, self.settings, self.clauses)) as outcomes:
            for outcome in outcomes:
                if outcome.refusal:
                    raise UsageError(outcome.refusal)
                # Before the outcome counts, since it may be that of other code.
                self.sources |= outcome.sources
                self.identity |= sources.fingerprint(self.sources, all_here=not self.job_size)
                self.outcomes[outcome.id] = outcome
                self._print_progress(outcome.id)

    def _pass_on(self) -> None:
        """In the order of the clauses, so that the result does not depend on which job came first."""
        for outcome in [self.outcomes[clause.id] for clause in self.clauses if clause.id in self.outcomes]:
            for finding in outcome.passed_on:
                if self.outcomes.setdefault(finding.owner, Outcome(finding.owner)).adopt(finding):
                    self._print_progress(finding.owner)

    def _print_progress(self, id: str) -> None:
        terminal.print_progress(self._entry(catalogue.CLAUSES[id]), len(self.outcomes), len(self.clauses))

    def _entry(self, clause: Clause) -> dict[str, Any]:
        outcome = self.outcomes.get(clause.id, Outcome(clause.id, not_run="the run ended before it"))
        all_cases = self.settings.profile != "quick" and not (clause.on_ranks and self.settings.sizes_left_out)
        return certificate.clause_entry(
            clause, outcome, self.known.get(clause.id), all_cases, known_failures.applying(self.known)
        )

    def _narrowed(self) -> list[str]:
        settings, ways = self.settings, []
        if self.clauses and (skipped := len(catalogue.select(settings.parts, settings.level)) - len(self.clauses)):
            ways.append(f"--only left out {skipped} clauses")
        if self.hardware.get("simulated_devices"):
            ways.append("the device was simulated, so no real kernels, streams or communication library were checked")
        if settings.profile == "quick":
            ways.append("the profile quick left out the generated cases")
        if any(clause.on_ranks for clause in self.clauses):
            ways += [f"world size {size} was left out" for size in settings.sizes_left_out]
        larger = [
            f"{c.id} ({n})" for c in self.clauses if c.id in self.outcomes and (n := self.outcomes[c.id].left_out)
        ]
        if larger:
            fewer = f" ({self._checkpoint_ranks()} with a checkpoint)" if self._checkpoint_ranks() else ""
            ways.append(f"cases for more than {settings.most_ranks} ranks{fewer} were left out of {', '.join(larger)}")
        return ways

    def _checkpoint_ranks(self) -> int | None:
        """The ranks of the first machine, if cases with a checkpoint had to keep to it."""
        used = any(case.uses_folder for clause in self.clauses for case in clause.pinned)
        most = self.settings.most_ranks_with_folder
        return most if used and most < self.settings.most_ranks else None

    def _certificate(self, trouble: str) -> certificate.Certificate:
        settings, entries = self.settings, [self._entry(clause) for clause in self.clauses]
        claimed = self.identity.get("parts", implementation.PARTS)
        result = {
            "format": certificate.FORMAT,
            "verdict": None,
            "level": settings.level,
            "implementation": {"name": printable(settings.impl), **self.identity},
            "parts": [part for part in implementation.PARTS if part in settings.parts],
            "unclaimed_parts": [part for part in implementation.PARTS if part not in claimed],
            "profile": settings.profile,
            "seed": settings.seed,
            "device": settings.placement.device,
            "backend": settings.placement.backend,
            "world_sizes": sorted({size for entry in entries for size in entry["world_sizes"]} - {1}),
            "launcher": "torchrun" if self.job_size else "local",
            "hardware": self.hardware,
            "checkpoints_on_one_machine": self._checkpoint_ranks(),
            "versions": _versions(),
            "distributions": distributions.versions(self.sources),
            "preloaded": list(settings.preload),
            "started": self.started.isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self.clock, 1),
            "narrowed": self._narrowed(),
            "incomplete": printable(trouble),
            "clauses": entries,
        }
        return result | {"verdict": certificate.verdict(result)}


def _terminated(*_: object) -> None:
    raise KeyboardInterrupt("the run was terminated from outside (under torchrun: another rank was lost)")


def _versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("hypothesis", "pytest")}
    return {"torchcert": __version__, "python": platform.python_version(), "torch": str(torch.__version__), **packages}
