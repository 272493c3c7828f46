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
from pathlib import Path
from typing import Any

import torch

from conformance import __version__
from conformance.clauses.case import Case
from conformance.clauses.clause import Clause
from conformance.errors import CannotRun, UsageError
from conformance.loading import implementation, sources
from conformance.parts import catalogue
from conformance.ranks import devices
from conformance.ranks.launcher import Launcher
from conformance.reports import folder, terminal
from conformance.text import printable
from conformance.verdict import certificate, known_failures
from conformance.verdict.clause_entry import clause_entry
from conformance.verdict.outcome import Outcome

from . import distributions, jobs, reproducer_script
from .selection import choose
from .settings import Settings

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Certification:
    """One run of `certify`. `job_size` is the size of the torchrun job, if there is one. It may span machines."""

    def __init__(self, launcher: Launcher, settings: Settings, job_size: int | None = None) -> None:
        self.launcher, self.settings, self.job_size = launcher, settings, job_size
        self.started, self.clock = datetime.now(UTC), time.monotonic()
        self.identity: dict[str, Any] = {}
        self.sources: frozenset[sources.LoadedCode] = frozenset()
        self.hardware: dict[str, Any] = {}
        self.clauses: list[Clause] = []
        self.outcomes: dict[str, Outcome] = {}
        self.known: dict[str, known_failures.KnownFailure] = {}

    def run(self, test_file: Path) -> int:
        """Run the clauses through the test in `test_file`, write the reports, and return the exit code.

        Whatever ends the run early gives an incomplete certificate, except a `UsageError`, which is raised.
        """
        why_incomplete = ""
        try:
            signal.signal(signal.SIGTERM, _terminated)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGINT, signal.SIGTERM))
            self._choose_clauses()
            self._write_unfinished()
            self._place_ranks()
            self._run_clauses(test_file)
        except UsageError:
            folder.clear(self.settings.report)
            raise
        except KeyboardInterrupt as interrupt:
            why_incomplete = str(interrupt) or "the run was interrupted"
        except CannotRun as error:
            why_incomplete = str(error)
        except Exception:
            why_incomplete = f"an internal error in torchcert:\n{traceback.format_exc()}"
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)  # a second interrupt must not cost the certificate
        self._pass_on_findings()
        return self._report(why_incomplete)

    def _write_unfinished(self) -> None:
        """Write the certificate that remains if the run is killed. On a full disk the run goes on, and only prints."""
        try:
            folder.write(self.settings.report, self._certificate("the run did not finish"), {})
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise folder.unusable(self.settings.report, error) from None

    def _report(self, why_incomplete: str) -> int:
        """Write the report folder, print the summary, and return the exit code."""
        report = self.settings.report
        result = self._certificate(why_incomplete)
        scripts = self._reproducers(result)
        try:
            result = folder.write(report, result, scripts)
        except OSError as error:
            if why_incomplete:
                why_incomplete += "; "
            result = self._certificate(f"{why_incomplete}cannot write to {report}: {error}")
            terminal.print_summary(result, None)
        else:
            terminal.print_summary(result, report)
        return certificate.EXIT_CODES[result["verdict"]]

    def _reproducers(self, result: certificate.Certificate) -> dict[str, str]:
        """The script of each failure, by file name. Where a user's file has that name, `result` gets another."""
        scripts = {}
        for entry in result["clauses"]:
            if "failure" not in entry:
                continue
            clause = catalogue.CLAUSES[entry["id"]]
            for failure, finding in zip(certificate.failures(entry), self.outcomes[clause.id].findings, strict=True):
                name = folder.free_name(self.settings.report, failure["reproducer"])
                failure["reproducer"] = name
                scripts[name] = reproducer_script.script(clause, finding, self.settings)
        return scripts

    def _choose_clauses(self) -> None:
        settings = self.settings
        if settings.known_failures:
            self.known = known_failures.read_all(settings.known_failures, torch.__version__)
        self.identity, self.clauses = choose(self.launcher, settings, self.job_size or 1)
        self.sources = self.identity.pop("sources")
        self.settings = dataclasses.replace(settings, parts=settings.parts or tuple(self.identity["parts"]))

    def _place_ranks(self) -> None:
        """Check that the hardware can hold the ranks, and choose their backend."""
        settings = self.settings
        cases_on_ranks: list[Case] = []
        for clause in self.clauses:
            if clause.on_ranks:
                cases_on_ranks += clause.pinned
        ranks = 1
        if cases_on_ranks:
            ranks = settings.most_ranks  # generated cases may need the largest world even where no pinned one does
            if all(clause.on_ranks for clause in self.clauses) and not any(map(settings.sizes_for, cases_on_ranks)):
                raise UsageError(f"every chosen case needs more than {settings.most_ranks} ranks")
        placement, self.hardware = devices.settle(self.launcher, settings.placement, ranks, not self.job_size)
        self.settings = dataclasses.replace(settings, placement=placement)
        if self.job_size and settings.shared_folder:
            devices.require_shared(self.launcher, settings.shared_folder, ranks)

    def _run_clauses(self, test_file: Path) -> None:
        terminal.print_start(self.settings.impl, len(self.clauses), self.settings.profile, self.settings.seed)
        with contextlib.closing(jobs.outcomes(self.launcher, self.settings, self.clauses, test_file)) as outcomes:
            for outcome in outcomes:
                if outcome.usage_error:
                    raise UsageError(outcome.usage_error)
                # This raises if a source file changed during the run, and then the outcome must not count.
                self.sources |= outcome.sources
                self.identity |= sources.fingerprint(self.sources, all_here=not self.job_size)
                self.outcomes[outcome.id] = outcome
                self._print_progress(outcome.id)

    def _pass_on_findings(self) -> None:
        """Give each finding that one clause blamed on another to that other clause.

        It goes in the order of the clauses, so that the result does not depend on which job finished first.
        """
        for clause in self.clauses:
            if clause.id not in self.outcomes:
                continue
            for finding in self.outcomes[clause.id].passed_on:
                owner = self.outcomes.setdefault(finding.owner, Outcome(finding.owner))
                if owner.adopt(finding):
                    self._print_progress(finding.owner)

    def _print_progress(self, id: str) -> None:
        terminal.print_progress(self._entry(catalogue.CLAUSES[id]), len(self.outcomes), len(self.clauses))

    def _entry(self, clause: Clause) -> dict[str, Any]:
        outcome = self.outcomes.get(clause.id, Outcome(clause.id, not_run="the run ended before it"))
        all_cases = self.settings.profile != "quick" and not (clause.on_ranks and self.settings.sizes_left_out)
        return clause_entry(clause, outcome, self.known.get(clause.id), all_cases, known_failures.applying(self.known))

    def _narrowed(self) -> list[str]:
        """The ways in which this run covers less than a full one."""
        settings = self.settings
        ways = []
        if self.clauses:
            skipped = len(catalogue.select(settings.parts, settings.level)) - len(self.clauses)
            if skipped:
                ways.append(f"--only left out {skipped} clauses")
        if self.hardware.get("simulated_devices"):
            ways.append("the device was simulated, so no real kernels, streams or communication library were checked")
        if settings.profile == "quick":
            ways.append("the profile quick left out the generated cases")
        if any(clause.on_ranks for clause in self.clauses):
            for size in settings.sizes_left_out:
                ways.append(f"world size {size} was left out")

        capped = []
        for clause in self.clauses:
            outcome = self.outcomes.get(clause.id)
            if outcome is not None and outcome.left_out:
                capped.append(f"{clause.id} ({outcome.left_out})")
        if capped:
            cap = f"{settings.most_ranks} ranks"
            if self._checkpoint_ranks():
                cap += f" ({self._checkpoint_ranks()} with a checkpoint)"
            ways.append(f"cases for more than {cap} were left out of {', '.join(capped)}")
        return ways

    def _checkpoint_ranks(self) -> int | None:
        """The ranks of the first machine, if cases with a checkpoint had to keep to it."""
        most = self.settings.most_ranks_with_folder
        if most < self.settings.most_ranks:
            for clause in self.clauses:
                if any(case.uses_folder for case in clause.pinned):
                    return most
        return None

    def _certificate(self, why_incomplete: str) -> certificate.Certificate:
        settings = self.settings
        entries = []
        world_sizes: set[int] = set()
        for clause in self.clauses:
            entry = self._entry(clause)
            entries.append(entry)
            world_sizes.update(entry["world_sizes"])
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
            "world_sizes": sorted(world_sizes - {1}),
            "launcher": "torchrun" if self.job_size else "local",
            "hardware": self.hardware,
            "checkpoints_on_one_machine": self._checkpoint_ranks(),
            "versions": _versions(),
            "distributions": distributions.versions(self.sources),
            "preloaded": list(settings.preload),
            "started": self.started.isoformat(timespec="seconds"),
            "seconds": round(time.monotonic() - self.clock, 1),
            "narrowed": self._narrowed(),
            "incomplete": printable(why_incomplete),
            "clauses": entries,
        }
        return result | {"verdict": certificate.verdict(result)}


def _terminated(*_: object) -> None:
    raise KeyboardInterrupt("the run was terminated from outside (under torchrun: another rank was lost)")


def _versions() -> dict[str, str]:
    return {
        "torchcert": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "hypothesis": importlib.metadata.version("hypothesis"),
        "pytest": importlib.metadata.version("pytest"),
    }
