"""The checks in a user's project: its modules, its import path, and its packages that have the names of ours."""

import importlib
import os
import shutil
import sys

import pytest
import torch

import torchcert
from conformance.ranks.user_workers import Workers

from .conftest import ROOT, run, write

MODULE = """
    import dataclasses, enum, functools, os, threading, typing, uuid
    from math import floor

    class Mode(enum.Enum):
        FAST = 1
        EXACT = "exact"

    class Bits(enum.IntFlag):
        ONE = 1

    class Pair(typing.NamedTuple):
        first: int = 1

    @dataclasses.dataclass(slots=True)
    class Config:
        rate: float = 0.5

    class Base:
        factor = 1

        def scale(self):
            return self.factor

        @staticmethod
        def offset():
            return 0

    class Rule(Base):
        pass

    @functools.cache
    def cached():
        return 1

    RATE, NAMES, LOCK, CACHE, _ready = 1, {"b", "a"}, threading.Lock(), {}, False
    RANK, FLAG, TOKEN = os.environ.get("RANK"), os.environ.get("TORCHCERT_TEST_FLAG"), uuid.uuid4().hex

    def set_up():
        global _ready
        _ready = CACHE["ready"] = True

    def product():
        members = Mode.FAST.value * Bits.ONE * Pair().first * Config().rate * 2
        return members * RATE * Rule().scale() * cached() * floor(1.5) + Rule.offset()

    def state():
        return {"rank": RANK, "flag": FLAG, "token": TOKEN, "set up": _ready or bool(CACHE)}
"""
CHECKS = """
    import sys, torch
    import properties, reference
    from torchcert import CannotRun, Setup, UsageError, check_model, check_optimizer, check_training

    class Loop:
        def __init__(self, setup: Setup):
            import properties, reference
            assert (reference.WHOSE, properties.WHOSE) == ("mine", "mine")
            self.model = torch.nn.Linear(2, 1)
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

        def step(self, batches):
            self.optimizer.zero_grad()
            for rows in batches:
                (self.model(rows).square().mean() / len(batches)).backward()
            self.optimizer.step()

        def weights(self):
            return self.model.state_dict()

    check_training(Loop, lambda step: torch.randn(4, 2), steps=2, world_sizes=[1], only="split")
    check_optimizer("optimizers:build", dtypes=["float32"], steps=4)
    check_model(
        lambda: torch.nn.Linear(2, 1), lambda rank, step: torch.randn(4, 2), reference.loss,
        torch.nn.parallel.DistributedDataParallel, world_size=2, steps=1,
    )
    print("checked")
"""


def in_workers(function, size=1):
    with Workers(size, "cpu", 60) as workers:
        workers.create(function)
        return workers.call(lambda result: result)


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    folder = str(write(tmp_path_factory.mktemp("project") / "my_project.py", MODULE).parent)
    sys.path.append(folder)
    yield importlib.import_module("my_project")
    sys.path.remove(folder)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("RATE", 3),
        ("cached", lambda: 3),
        ("floor", lambda value: 3),
        ("Base.factor", 3),
        ("Base.offset", staticmethod(lambda: 2)),
        ("Rule.scale", lambda self: 3),
        ("Rule", type("Other", (), {"scale": lambda self: 3, "offset": lambda: 0})),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_the_caller_replaced_reaches_the_workers(mine, name, value, monkeypatch):
    monkeypatch.setattr(f"my_project.{name}", value)
    assert in_workers(mine.product) == [3]


def test_what_belongs_to_a_process_stays_its_own(mine, monkeypatch):
    mine.set_up()
    monkeypatch.setenv("TORCHCERT_TEST_FLAG", "on")
    assert in_workers(mine.product) == [1]
    first, second = in_workers(mine.state, 2)
    assert (first["rank"], second["rank"], first["flag"], first["set up"]) == ("0", "1", "on", False)
    assert len({first["token"], second["token"], mine.TOKEN}) == 3


def test_the_checks_need_no_package_called_reference_or_properties(tmp_path):
    write(tmp_path / "reference.py", "WHOSE = 'mine'\ndef loss(model, rows): return model(rows).square().mean()")
    write(tmp_path / "properties.py", "WHOSE = 'mine'")
    source = "import reference, torch\ndef build(groups): return reference.WHOSE and torch.optim.Adam(groups)"
    write(tmp_path / "optimizers.py", source)
    result = run([sys.executable, write(tmp_path / "check.py", CHECKS)], tmp_path)
    assert (result.code, result.output) == (0, "checked\n")


def test_an_installed_copy_does_not_put_its_neighbours_before_pythonpath(tmp_path):
    """`typing_extensions` stands for torch: the fork servers import it, and it is small enough to copy."""
    installed, patched = tmp_path / "site-packages", tmp_path / "patched"
    for name in ("conformance", "properties", "reference", "torchcert"):
        shutil.copytree(ROOT / name, installed / name)
    original = importlib.import_module("typing_extensions").__file__
    for folder in (installed, patched):
        folder.mkdir(exist_ok=True)
        shutil.copy(original, folder)
    write(tmp_path / "mine.py", "import typing_extensions\nraise SystemError(typing_extensions.__file__)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (patched, installed)))}
    result = run([sys.executable, "-P", "-m", "conformance", "certify", "--impl=mine.py"], tmp_path, environment)
    assert f"SystemError: {patched}/typing_extensions.py" in result.output


@pytest.mark.slow
def test_workers_follow_a_path_that_the_caller_changes(tmp_path, monkeypatch):
    def origins():
        import typing_extensions

        return typing_extensions.__file__, torch.__file__

    before = in_workers(origins)[0]
    shutil.copy(before[0], tmp_path)
    write(tmp_path / "torch.py", "raise SystemError('the caller has imported another')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "typing_extensions")
    assert in_workers(origins) == [(str(tmp_path / "typing_extensions.py"), before[1])]


def test_the_errors_and_setup_are_exported():
    with pytest.raises(torchcert.UsageError):
        torchcert.check_training(None, None)
    assert issubclass(torchcert.CannotRun, Exception)
    assert torchcert.Setup(0, 1, 2, torch.device("cpu")).micro_batches == 2
