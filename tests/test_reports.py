"""The reports, the pages that are generated, and files that an earlier release stored."""

import copy
import dataclasses
import inspect
import json
import runpy
import sys

import pytest

from conformance import cli
from conformance.clauses import case
from conformance.parts import catalogue
from conformance.parts.functional import cases as functional
from conformance.parts.named import cases as named
from conformance.parts.replicate import cases as replicate
from conformance.ranks.launcher import Placement
from conformance.reports import comparison, html
from conformance.reproducer import replay
from conformance.runner.reproducer_script import _replay_keywords
from conformance.runner.settings import Settings
from conformance.verdict import certificate

from .conftest import ROOT, write

STORED = ROOT / "tests" / "stored"


def test_the_specification_page_is_current(capsys):
    assert cli.main(["clauses", "--markdown"]) == 0
    assert capsys.readouterr().out == (ROOT / "docs" / "specification.md").read_text()


def test_clauses_are_listed_and_explained(capsys):
    assert cli.main(["clauses"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(catalogue.CLAUSES)
    assert cli.main(["clauses", "named.load.atomic"]) == 0
    assert "A refused load changes nothing." in capsys.readouterr().out
    assert cli.main(["clauses", "named.atomic"]) == 2


def test_compare_shows_what_changed_and_ignores_times():
    before = certificate.read(STORED)
    after = copy.deepcopy(before) | {"seconds": 0}
    assert comparison.changes(before, after) == []
    after["versions"]["torch"] = "9"
    mended = next(clause for clause in after["clauses"] if clause["id"] == "named.tied")
    del mended["failure"]
    mended["status"] = "passed"
    assert comparison.changes(before, after) == [
        f"versions.torch: {before['versions']['torch']} -> 9",
        "named.tied: failed (mismatch) -> passed",
    ]


@pytest.mark.parametrize("text", ["", "[]", '{"format": 99, "verdict": "failed", "clauses": []}'])
def test_what_is_no_certificate_is_exit_2(tmp_path, text):
    assert cli.main(["compare", str(STORED), str(write(tmp_path / "other.json", text))]) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"clauses": None}, "clauses must be a list, not null"),
        ({"clauses": [3]}, "clauses[0] must be an object"),
        ({"clauses": [{"id": "a"}]}, "lacks clauses[0].status"),
        ({"clauses": [{"id": [], "status": "passed", "cases": 1}]}, "clauses[0].id must be a string"),
        ({"clauses": [{"id": "a", "status": "failed", "cases": 1, "failure": {"kind": "hang"}}]}, "failure.message"),
        ({"clauses": [{"id": "a", "status": "passed", "cases": 1}] * 2}, "a twice"),
        ({"versions": None}, "versions must be an object"),
    ],
)
def test_a_malformed_certificate_is_refused_with_the_place(tmp_path, capsys, change, cause):
    file = str(write(tmp_path / "other.json", json.dumps(certificate.read(STORED) | change)))
    for arguments in (["compare", str(STORED), file], ["known-failures", file]):
        assert cli.main(arguments) == 2
        assert cause in capsys.readouterr().err


def test_the_plot_puts_zero_low_and_infinity_high():
    chart = html.plot([[0.0, 1e-6], [1e-3, 1e-6], [None, 1e-6]])
    zero, small, infinite = (y for _, y in chart["error"])
    assert zero > chart["tolerance"][0][1] > small > infinite  # y grows downwards


def test_a_stored_certificate_still_renders():
    assert "<polyline" in html.render(certificate.read(STORED), {})


def test_a_stored_reproducer_still_runs(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(STORED / "reproducer.txt"), run_name="__main__")
    assert stop.value.code == 1


def test_a_reproducer_for_a_device_passes_only_keywords_that_replay_takes():
    keywords = _replay_keywords(Settings("reference", placement=Placement("cuda", "nccl", shared=True)))
    given = inspect.signature(replay).bind("named.step", [], format=2, **keywords).arguments
    assert (given["device"], given["backend"], given["shared"]) == ("cuda", "nccl", True)


def case_defaults():
    kinds = [*case.kinds_of(case.Case).values(), *all_kinds(case.Operation), named.Param, named.Shard]
    return {
        f"{kind.__module__.split('.')[2]}.{kind.__name__}.{field.name}": repr(case.to_data(getattr(kind(), field.name)))
        for kind in (*kinds, functional.Weight, replicate.Block)
        for field in dataclasses.fields(kind)
    }


def all_kinds(base):
    return [kind for one in base.__subclasses__() for kind in (one, *all_kinds(one))]


def test_clause_ids_and_the_defaults_that_stored_cases_omit_stay():
    stored = json.loads((STORED / "names.json").read_text())
    assert set(stored["clauses"]) <= set(catalogue.CLAUSES)
    assert json.loads((STORED / "defaults-2.json").read_text()).items() <= case_defaults().items()
