"""What a run may be asked for, and what narrows it."""

import argparse
import math
import sys

import pytest

from conformance import cli, reproducer
from conformance.cli import certify, launching
from conformance.errors import UsageError
from conformance.parts import catalogue
from conformance.runner.certification import Certification
from conformance.verdict.known_failures import KnownFailure
from conformance.verdict.outcome import Outcome
from properties import user_tests


@pytest.fixture
def no_processes(monkeypatch):
    for module, name in ((launching, "LocalLauncher"), (reproducer, "LocalLauncher"), (user_tests, "shared_launcher")):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("a process would have started"))
    monkeypatch.setattr(sys, "argv", ["script"])


def settings(*arguments, job_size=None):
    parser = argparse.ArgumentParser()
    certify.add_arguments(parser)
    return certify.settings_from(parser.parse_args(arguments), job_size)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--world-size=1000", "from 2 to 16, not 1000"),
        ("--world-size=1,2", "from 2 to 16, not 1"),
        ("--jobs=1000", "from 1 to 64"),
        ("--jobs=0", "from 1 to 64"),
        ("--timeout=nan", "not nan"),
        ("--timeout=0", "above 0"),
        (f"--seed={2**63}", "seed"),
        ("--device=cuda:0", "its own card"),
        ("--impl=", "not empty"),
    ],
)
def test_the_command_refuses_at_once(option, cause, tmp_path, capsys, no_processes):
    assert cli.main(["certify", option, f"--report={tmp_path}"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("timeout", value) for value in (-1, 0, math.nan, math.inf, True, "60")),
        *(("seed", value) for value in (1.5, True, None)),
        *(("parts", value) for value in (["named"], None)),
        ("only", [1]),
        ("level", "best"),
        ("profile", None),
        ("device", 0),
        ("known_failures", 3),
    ],
)
def test_clause_tests_refuses_at_once(name, value, no_processes):
    with pytest.raises(UsageError, match=name.removesuffix("s")):
        user_tests.clause_tests("reference", **{name: value})


@pytest.mark.parametrize(
    ("cases", "options"),
    [
        *(([{"world_size": size, "case": {}}], {}) for size in (1000, 1, True)),
        ([{"world_size": 2, "case": {}}], {"timeout": -1}),
        ([{"world_size": 2, "case": {}}], {"shared": "no"}),
        ([{"world_size": 2, "case": {"groups": "mesh-rows", "blocks": 3}}], {}),
        ([{"case": {}}], {}),
        ([], {}),
    ],
)
def test_a_reproducer_refuses_at_once(cases, options, no_processes):
    assert reproducer.replay("replicate.gradients", cases, format=1, impl="reference", **options) == 2


def test_a_torchrun_job_may_be_larger_than_one_machine():
    assert settings(job_size=64).world_sizes == (2, 3, 64)
    assert settings("--world-size=2,3,32", job_size=64).most_ranks == 32


@pytest.mark.parametrize(("sizes", "left_out"), [("2,4", [3]), ("3,4", [2]), ("4", [2, 3]), ("2", [3]), ("2,3,4", [])])
def test_a_list_that_leaves_out_a_usual_size_narrows_the_run(sizes, left_out):
    run = Certification(None, settings(f"--world-size={sizes}", "--part=replicate"))
    run.clauses = catalogue.select(["replicate"])
    run.outcomes = {clause.id: Outcome(clause.id, cases=1, compared=1) for clause in run.clauses}
    result = run._certificate("")
    assert result["narrowed"] == [f"world size {size} was left out" for size in left_out]
    assert result["verdict"] == ("partial" if left_out else "certified")
    run.known = {"replicate.gradients": KnownFailure("it fails on three ranks")}
    assert run._certificate("")["verdict"] == ("partial" if left_out else "failed")
