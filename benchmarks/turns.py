"""Has pytest-benchmark time several calls in turn.

Its fixture runs all rounds of one call back to back, so a drift in the machine's speed would favour one contender.
Here each turn is a test of its own, and the order of the tests does the interleaving.
"""

import itertools
import os
from dataclasses import dataclass, field
from unittest import mock

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from conformance.errors import CannotRun

from .lineup import Call

# The session must take nothing from the user's pytest set-up, and leave the worker's streams and signals alone.
_OPTIONS = [
    *("-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider", "-p", "no:faulthandler"),
    *("-c", os.devnull, "--rootdir", os.path.dirname(__file__), "--noconftest", "--assert=plain", "--capture=no"),
    *("-qq", "--exitfirst", "--tb=no", "--no-summary", "--benchmark-quiet"),
]


def schedule(names: list[str], rounds: int) -> list[str]:
    """Each round takes the next order, and then its mirror image, so that no contender is always first."""
    orders = []
    for order in itertools.permutations(names):
        mirrored = order[::-1]
        if order <= mirrored:
            orders += [order, mirrored]
    turns: list[str] = []
    for number in range(rounds):
        turns += orders[number % len(orders)]
    return turns


def time_in_turns(calls: dict[str, Call], rounds: int, before: Call, after: Call) -> dict[str, list[float]]:
    """Seconds by name and round. `after` is timed with each call, and `before` is not."""
    turns = _Turns(calls, rounds, before, after)
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    with mock.patch.dict(os.environ, kept, clear=True, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"):
        status = pytest.main([__file__, *_OPTIONS], plugins=[turns])
    if turns.error is not None:
        raise turns.error
    if status != pytest.ExitCode.OK:
        raise CannotRun(f"the pytest-benchmark session ended with {status!r}")
    return turns.seconds


@dataclass(eq=False)
class _Turns:
    """The pytest plugin that feeds `test_turn`."""

    calls: dict[str, Call]
    rounds: int
    before: Call
    after: Call
    seconds: dict[str, list[float]] = field(default_factory=dict)
    error: BaseException | None = None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("turns, name", [(self, name) for name in schedule(list(self.calls), self.rounds)])

    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        self.error = call.excinfo.value if call.excinfo else None


def test_turn(benchmark: BenchmarkFixture, turns: _Turns, name: str) -> None:
    def turn() -> None:
        turns.calls[name]()
        turns.after()

    turns.before()
    benchmark.pedantic(turn)
    turns.seconds.setdefault(name, []).extend(benchmark.stats.stats.data)
