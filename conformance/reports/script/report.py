"""`report.json`, and the text of `runs/NN.txt`."""

import importlib.metadata
import math
import platform
import shlex
import time
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from conformance import __version__
from conformance.result import Result
from conformance.text import printable
from conformance.training.driver import BrokeDown, TrainingRun
from conformance.training.layout import counted
from conformance.training.scripts.assignment import Assignment
from conformance.training.scripts.driver import ScriptDriver

from . import samples

FILE = "report.json"
FORMAT = 1
MOST_CHARACTERS = 40_000  # of one rank's output
Report = dict[str, Any]


@dataclass
class Evidence:
    """What a check has shown so far. It outlives the records of the runs."""

    result: Result = field(default_factory=Result)
    runs: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)  # one for each of `runs`
    distances: dict[str, list[float | None]] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    modules: dict[str, dict[str, str]] = field(default_factory=dict)
    started: float = field(default_factory=time.time)

    def collect(self, driver: ScriptDriver, result: Result) -> None:
        self.result = result
        for name in driver.wanted:
            if name not in result.properties:
                result.add(name, "cannot be judged", "the check ended before it")
        for number, (plan, assignment) in enumerate(driver.assignments.items(), 1):
            outcome = driver.runs.get(plan)
            run = {
                "file": f"runs/{number:02}.txt",
                "description": str(plan),
                "words": assignment.words,
                "outcome": _outcome(outcome),
            }
            self.runs.append(run)
            self.outputs.append(_output(number, run, assignment))
        for layout, distances in driver.distances.items():
            self.distances[layout] = list(map(_finite, distances))
        self.modules = driver.module_stages
        self.samples = samples.collect(driver)


def build(evidence: Evidence, script: str, arguments: list[str], verdict: str, incomplete: str | None) -> Report:
    """`arguments` are those of `torchcert run`. `incomplete` says why the check ended early."""
    result = evidence.result
    report = {
        "format": FORMAT,  # `folder.py` knows this file by its first two keys
        "kind": "torchcert run",
        "verdict": verdict,
        "incomplete": incomplete,
        "script": script,
        "arguments": arguments,
        "started": datetime.fromtimestamp(evidence.started, UTC).isoformat(timespec="seconds"),
        "seconds": round(time.time() - evidence.started, 1),
        "versions": _versions(),
        "properties": {name: asdict(one) for name, one in result.properties.items()},
        "notes": result.notes,
        "arranged": result.arranged,
        "runs": evidence.runs,
        "distances": evidence.distances,
        "modules": evidence.modules,
        "samples": evidence.samples,
    }
    return _all_printable(report)


def verdict_line(report: Report) -> str:
    return f"{report['verdict']}: {report['script']} ({tally(report)})"


def tally(report: Report) -> str:
    names_by_status: dict[str, list[str]] = {}
    for name, one in report["properties"].items():
        names_by_status.setdefault(one["status"], []).append(name)
    parts = []
    for status, words in (("fails", "failing"), ("cannot be judged", "not judged"), ("holds", "holding")):
        if status in names_by_status:
            parts.append(f"{words}: {', '.join(names_by_status[status])}")
    if report["incomplete"]:
        parts.append("the check ended early")
    parts.append(f"{counted(len(report['runs']), 'run')} in {report['seconds']:.0f} s")
    return "; ".join(parts)


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    if not math.isfinite(number):
        return None
    return float(number)


def _outcome(outcome: TrainingRun | BrokeDown | None) -> str:
    if outcome is None:
        return "the check ended in this run"
    if isinstance(outcome, BrokeDown):
        headline = outcome.details.partition("\n")[0]
        return f"{outcome.kind} {outcome.when}: {headline}"
    updates = counted(outcome.record.updates, "update")
    if outcome.record.facts[0].ended_by_itself:
        return f"ended after {updates}"
    return f"stopped after {updates}"


def _output(number: int, run: dict[str, Any], assignment: Assignment) -> str:
    lines = [f"torchcert run {number}: {run['description']}"]  # `folder.py` knows the file by this and the next line
    lines += [f"command: {shlex.join(run['words'])}", f"outcome: {run['outcome']}"]
    for rank in range(assignment.plan.layout.ranks):
        lines += ["", f"--- rank {rank} ---", _shortened(assignment.read_output(rank)).rstrip("\n")]
    return printable("\n".join(lines) + "\n")


def _shortened(text: str) -> str:
    if len(text) <= MOST_CHARACTERS:
        return text
    half = MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - MOST_CHARACTERS:,} characters are left out]\n{text[-half:]}"


def _versions() -> dict[str, str]:
    versions = {"torchcert": __version__, "python": platform.python_version()}
    try:
        versions["torch"] = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:  # a source tree on the path
        versions["torch"] = "unknown"
    return versions


def _all_printable(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {printable(key): _all_printable(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_all_printable(one) for one in value]
    return value
