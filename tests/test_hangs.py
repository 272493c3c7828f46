"""An implementation that hangs in many clauses."""

import contextlib
from pathlib import Path

import pytest

from conformance.parts import catalogue
from conformance.ranks import Worlds
from conformance.runner import timeouts
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings

from .conftest import suite_launcher, write

SPINS = """
    def NamedOptimizer(*args, **kwargs):
        while True:
            pass
"""


@pytest.mark.parametrize(
    ("options", "waits"),
    [({}, [0.4, 0.2, 0.1, 0.1]), ({"timeout": 0.3}, [0.3] * 4), ({"known_failures": Path("known.toml")}, [0.4] * 4)],
)
@pytest.mark.slow
def test_the_wait_shrinks_only_once_the_verdict_is_decided(options, waits, tmp_path, monkeypatch):
    monkeypatch.setattr(timeouts, "USUAL_TIMEOUT", 0.4)
    monkeypatch.setattr(timeouts, "_LEAST_SECONDS", 0.1)
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        allowed, run = [], worlds.of(1).run
        monkeypatch.setattr(worlds.of(1), "run", lambda *args, **kw: allowed.append(args[2]) or run(*args, **kw))
        runner = ClauseRunner(worlds, Settings(str(write(tmp_path / "mine.py", SPINS)), **options))
        kinds = [runner.run(catalogue.CLAUSES["named.step"]).failure.kind for _ in waits]
    assert (kinds, allowed[::2]) == (["hang"] * 4, waits)  # between them the reference gives the transcript
