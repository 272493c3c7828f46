"""How the command for a machine with a GPU treats its steps."""

import os
import sys

import pytest

from .conftest import ROOT, run
from .on_device import results

COMMAND = [sys.executable, "-m", "tests.on_device"]


@pytest.mark.parametrize(
    ("source", "outcome"),
    [("", "passed"), ("exit(1)", "failed"), ("exit(3)", "incomplete"), ("import time; time.sleep(60)", "out of time")],
)
def test_a_step_passes_only_by_ending_well_in_time(source, outcome, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_ENDING_SECONDS", 1)  # in a background job, the step ignores the interrupt
    results.run([sys.executable, "-c", source], tmp_path / "one", os.environ, limit=2)
    results.summarise(tmp_path, ["one", "other"])
    rows = [row.split(" | ")[:2] for row in (tmp_path / results.SUMMARY).read_text().splitlines()[2:]]
    assert rows == [["| one", outcome], ["| other", "not run"]]


def test_it_goes_on_after_a_step_fails(tmp_path):
    assert run([*COMMAND, "--step=reference.[ft]*", f"--out={tmp_path}", "--no-such-option"], ROOT).code == 1
    assert (tmp_path / results.SUMMARY).read_text().count("| failed |") == 2
