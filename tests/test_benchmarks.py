"""The benchmark harness, at toy sizes. Only an implementation that is slow on purpose has its times judged."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from benchmarks.catalogue import OWN, WORKLOADS, select
from benchmarks.cli import main
from benchmarks.figures import Ratio, limits_for, paired_ratio
from benchmarks.turns import schedule

WASTEFUL = """
import copy, time
import torch
import reference

class NamedOptimizer(reference.NamedOptimizer):
    def step(self):
        time.sleep(0.2 if self.state else 0)
        super().step()

    def state_dict(self):
        return copy.deepcopy(super().state_dict())

    def load_state_dict(self, checkpoint):
        super().load_state_dict(copy.deepcopy(checkpoint))

def replicate(module):
    module.ballast = torch.zeros(10_000_000)
    return reference.replicate(module)
"""


def bench(folder: Path, *arguments: str, source: str | None = None) -> tuple[int, dict[str, Any]]:
    """The exit code and the saved results. In this process, so that all runs share one import of torch."""
    if source is not None:
        (folder / "candidate.py").write_text(source)
        arguments += ("--impl", str(folder / "candidate.py"))
    try:
        code = main(["--tiny", "--out", str(folder), *arguments])
    except SystemExit as stop:
        code = int(stop.code or 0)
    saved = folder / "results.json"
    return code, json.loads(saved.read_text()) if saved.exists() else {}


@pytest.mark.slow
def test_a_run_prints_saves_and_plots_every_figure(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    code, results = bench(tmp_path)
    expected = [name for workload in WORKLOADS if not workload.slow for name in workload.targets]
    assert code == 0
    assert [figure["id"] for figure in results["figures"]] == expected
    assert set(expected) <= set(capsys.readouterr().out.split())
    assert (tmp_path / "ratios.png").read_bytes().startswith(b"\x89PNG")
    for name, measured in results["workloads"].items():
        rivals = {"linear"} if name.endswith("growth") else {"pytorch", "baseline"}
        rivals -= {"pytorch"} if name == "trainer.step" else set()  # PyTorch has no trainer
        assert measured["seconds"].keys() == measured["peak_bytes"].keys() == {OWN, *rivals}
        assert all(len(times) == 2 for times in measured["seconds"].values())
    memory = {figure["id"]: figure["ratio"]["value"] for figure in results["figures"] if "memory" in figure["id"]}
    assert memory.pop("replicate.step.memory") == pytest.approx(1, abs=0.5)
    assert set(memory.values()) == {0}


def test_a_slow_and_wasteful_implementation_trips_the_gate(tmp_path: Path) -> None:
    chosen = ["--only=named.step", "--only=named.*.10000", "--only=replicate.*", "--only=functional.*"]
    limits = ["--max-ratio=named.step.time=5", "--max-ratio=named.*.memory=0.1", "--max-ratio=replicate.*.memory=10"]
    code, results = bench(tmp_path, *chosen, *limits, source=WASTEFUL)
    assert code == 1
    assert results["over_limit"] == [
        "named.step.time",
        "named.load.10000.memory",
        "named.save.10000.memory",
        "replicate.step.memory",
    ]
    assert not any(name.startswith("functional") for name in results["workloads"]), "it does not claim that part"


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise ValueError('no step today')", "no step today"), ("os._exit(7)", "code 7")]
)
def test_a_fault_on_the_clock_fails_its_workload_alone(tmp_path: Path, fault: str, cause: str) -> None:
    source = f"""
import os, reference

class NamedOptimizer(reference.NamedOptimizer):
    steps = 0

    def step(self):
        self.steps += 1
        if self.steps > 3:
            {fault}
        super().step()
"""
    code, results = bench(tmp_path, "--only=named.step", "--only=named.load.1000", source=source)
    assert code == 1
    assert cause in results["failed"]["named.step"]
    assert list(results["workloads"]) == ["named.load.1000"]


@pytest.mark.parametrize(
    ("arguments", "source", "cause"),
    [
        (["--only", "nothing"], None, "matches none of named.step"),
        (["--only", "certify.*"], None, "--slow"),
        (["--max-ratio", "nan"], None, "'nan' is not a finite ratio"),
        (["--max-ratio", "named.stpe.time=2"], None, "matches none of this run's figures"),
        (["--rounds", "0"], None, "above 0"),
        (["--impl", "no_such_module"], None, "No module named 'no_such_module'"),
        (["--out", __file__], None, "--out cannot be written"),
        ([], "", "claims no part"),
        (["--only", "named.*"], "from reference import replicate", "claims only replicate"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(
    tmp_path: Path, capsys: pytest.CaptureFixture[str], arguments: list[str], source: str | None, cause: str
) -> None:
    assert bench(tmp_path, *arguments, source=source) == (2, {})
    assert cause in capsys.readouterr().err


def test_the_command_exits_2_without_its_device(tmp_path: Path) -> None:
    ended = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--device", "cuda", "--out", str(tmp_path)],
        cwd=Path(__file__).parent.parent,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 2
    assert "no CUDA device" in ended.stderr


def test_turns_go_through_every_order_and_mirror_each() -> None:
    assert "".join(schedule(["a", "b"], 3)) == "abbaab"
    turns = "".join(schedule(["a", "b", "c"], 12))
    assert turns.startswith("abccba")
    assert list(Counter(turns[start : start + 3] for start in range(0, 36, 3)).values()) == [2] * 6


def test_pairing_cancels_drift_and_the_median_ignores_a_stall() -> None:
    other = [float(seconds) for seconds in range(1, 13)]
    own = [2 * seconds for seconds in other]
    own[3] *= 100
    assert paired_ratio(own, other) == Ratio(2, 2, 2)


@pytest.mark.parametrize(("rounds", "expected"), [(1, Ratio(1, 1, 1)), (6, Ratio(3.5, 1, 6)), (20, Ratio(10.5, 6, 15))])
def test_the_interval_is_that_of_the_sign_test(rounds: int, expected: Ratio) -> None:
    assert paired_ratio(range(1, rounds + 1), [1] * rounds) == expected


def test_a_given_ratio_overrides_a_target() -> None:
    replicate = select(["replicate.*"], slow=False)
    assert limits_for(replicate, [], targets=False) == {}
    assert limits_for(replicate, [("*.time", 2)], targets=True) == {
        "replicate.step.time": 2,
        "replicate.step.memory": 1.03,
    }
