"""Cases that compared nothing or were rewritten, and the floor on the share of those that compared something."""

import contextlib
import sys
from xml.etree import ElementTree

import pytest

from conformance import reproducer
from conformance.parts import catalogue
from conformance.parts.replicate.cases import Training
from conformance.parts.replicate.operations import InferFirst, Train
from conformance.ranks import Worlds
from conformance.reports import html, junit, terminal
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings
from conformance.verdict import certificate
from conformance.verdict.clause_entry import clause_entry
from conformance.verdict.outcome import Outcome
from properties.user_tests import clause_tests

from .conftest import ROOT, suite_launcher, write

LACKING = """
    import contextlib, torch, reference

    class NamedOptimizer(reference.NamedOptimizer):
        def add_param_group(self, group):
            with contextlib.suppress(Exception):
                super().add_param_group(group)

        def load_state_dict(self, checkpoint):
            with contextlib.suppress(Exception):
                super().load_state_dict(checkpoint)

    def replicate(module):
        reference.replicate(module)
        return torch.nn.Sequential(module) if isinstance(module, torch.nn.Linear) else Hookless(module)

    class Hookless(torch.nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, *args):
            return self.module(*args)
"""
LATE, HOOK = "replicate.comm-hook.late", "replicate.comm-hook"


@pytest.fixture(scope="module")
def lacking(tmp_path_factory):
    impl = str(write(tmp_path_factory.mktemp("lacking") / "mine.py", LACKING))
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        yield ClauseRunner(worlds, Settings(impl, profile="quick", world_sizes=(2,)))


def entry(outcome, listed=()):
    return clause_entry(catalogue.CLAUSES[outcome.id], outcome, None, True, listed)


def certified(*entries):
    result = certificate.read(ROOT / "tests" / "stored") | {"clauses": list(entries), "narrowed": []}
    return result | {"verdict": certificate.verdict(result)}


@pytest.mark.parametrize(
    ("id", "owner"),
    [
        ("named.groups.add-atomic", "named.groups.add"),
        ("named.load.atomic", "named.load.mismatch"),
        ("named.shards.atomic", "named.shards.count"),
        (LATE, HOOK),
    ],
)
def test_a_clause_that_compared_nothing_did_not_run(lacking, id, owner):
    found = entry(lacking.run(catalogue.CLAUSES[id]))
    assert (found["status"], found["compared"]) == ("not-run", 0)
    assert owner in found["reason"]
    assert certified(found)["verdict"] == "incomplete"


@pytest.mark.parametrize(
    ("counts", "status"),
    [
        ({"cases": 50, "compared": 50, "inapplicable": 50}, "not-run"),
        ({"cases": 0, "inapplicable": 5}, "not-run"),
        ({"cases": 100, "compared": 50}, "not-run"),
        ({"cases": 100, "compared": 51, "rewritten": 51}, "passed"),
    ],
)
def test_the_floor(counts, status):
    found = entry(Outcome(LATE, **counts))
    assert (found["status"], "capped" in found) == (status, False)


@pytest.mark.parametrize(
    ("left_to_it", "listed", "status", "verdict"),
    [
        (10, [HOOK], "known-failure", "known-failures"),
        (10, [HOOK], "passed", "incomplete"),
        (10, [], "failed", "failed"),
        (10, ["replicate.slice"], "known-failure", "incomplete"),
        (5, [HOOK], "known-failure", "incomplete"),
    ],
)
def test_only_a_known_failure_excuses_a_clause_that_it_blocks(left_to_it, listed, status, verdict):
    blocked = entry(Outcome(LATE, cases=10, left_to={HOOK: left_to_it}), listed)
    owner = entry(Outcome(HOOK, cases=1, compared=1)) | {"status": status}
    assert (blocked["status"], certified(blocked, owner)["verdict"]) == ("not-run", verdict)


def test_every_report_shows_the_counts(lacking, capsys, tmp_path):
    generated = [Training(static_graph=True, ops=[InferFirst(), Train()])]
    runner = ClauseRunner(lacking.worlds, lacking.settings, lambda id: generated)
    rewritten = entry(runner.run(catalogue.CLAUSES["replicate.inference-first"]))
    assert [rewritten[key] for key in ("status", "cases", "compared", "rewritten")] == ["passed", 2, 2, 1]
    assert rewritten["rewritten_for"] == {"replicate.options": 1}
    result = certified(rewritten, entry(lacking.run(catalogue.CLAUSES[LATE]), [HOOK]))
    terminal.print_summary(result, tmp_path)
    for text in (capsys.readouterr().out, html.render(result, {})):
        assert "Rewritten: 1 of 8 cases ran without a feature that the implementation lacks: replicate.options" in text
        assert "Not compared: 6 of 8 cases" in text
    first, second = ElementTree.fromstring(junit.render(result)).iter("testcase")
    assert first.find("properties/property[@name='rewritten']").get("value") == "1"
    assert HOOK in second.find("skipped").get("message")
    assert second.find("skipped").text == second.find("skipped").get("message")


@pytest.mark.slow
def test_a_reproducer_and_clause_tests_do_not_call_it_passed(lacking, monkeypatch, tmp_path):
    impl, id = lacking.settings.impl, "named.groups.add-atomic"
    monkeypatch.setattr(sys, "argv", ["script"])
    case = {"variant": "foreign", "ops": [{}]}
    assert reproducer.replay(id, [{"world_size": 1, "case": case}], format=1, impl=impl) == 3
    known = write(tmp_path / "known.toml", '"named.groups.add" = "it accepts anything"')
    for listed, ending in ((None, pytest.fail.Exception), (known, pytest.xfail.Exception)):
        with pytest.raises(ending, match="only 0 of its 5 cases") as caught:
            clause_tests(impl, only=id, profile="quick", known_failures=listed)(catalogue.CLAUSES[id])
        assert caught.type is ending
