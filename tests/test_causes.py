"""A clause goes on after a failure, and names each cause. Known failures and the reports work with those names."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path

import pytest
import torch

from ci import gate
from conformance import causes
from conformance.errors import CannotRun, Failure, UsageError
from conformance.parts import catalogue
from conformance.parts.named.cases import Param, Program
from conformance.ranks import Worlds
from conformance.ranks.exceptions import as_failure
from conformance.reports import html, junit, terminal
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings
from conformance.verdict import certificate, known_failures
from conformance.verdict.clause_entry import clause_entry
from conformance.verdict.known_failures import KnownFailure
from conformance.verdict.outcome import Outcome, PassedCase, Trial

from .conftest import ROOT, suite_launcher, write
from .test_known_failures import read
from .test_output import finished

STEP = catalogue.CLAUSES["named.step"]
WRONG = Failure("mismatch", "step 2, after step: weights['b'] at [0, 1]: expected 0.25, got 0.5", causes.WRONG_VALUE)
LOST = Failure("mismatch", "step 1, after resume: param_groups[0]['lr']: expected 0.1, got 0.77", causes.LOST_VALUE)
ACCEPTED = Failure("mismatch", "SGD with {'lr': -0.5} was accepted, and must be refused", causes.ACCEPTED_ARGUMENT)
ACCIDENT = Failure("mismatch", "a checkpoint raised KeyError (0)", causes.refusal_by(KeyError()))
HANG = Failure("hang", "no answer after 60 s", causes.HANG)
CRASH = Failure("crash", "the process exited with code 0", causes.CRASH)


def raised(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return as_failure(error)


def step(error):
    raise error


RAISES = raised(step, TypeError("no"))


class Scripted(ClauseRunner):
    """The result of a case is the one at its seed. No process is started."""

    def __init__(self, results, fresh=None):
        super().__init__(Worlds(None), Settings(profile="quick"))
        self.results, self.fresh, self.seen = results, fresh or {}, set()

    def judge(self, clause, trial, timeout=None):
        seed = trial.case.seed
        result = self.fresh.get(seed, self.results[seed]) if seed in self.seen else self.results[seed]
        self.seen.add(seed)
        if isinstance(result, Exception):
            raise result
        return dataclasses.replace(result) if result else PassedCase(True)

    def collect_sources(self, size):
        pass

    def judge_reference(self, clause, trial):
        pass


def ran(*results, clause=STEP, fresh=None, explain=True):
    cases = [type(clause.pinned[0])(seed=seed) for seed in range(len(results))]
    return Scripted(results, fresh).run(dataclasses.replace(clause, pinned=cases), explain)


def entry(outcome, known=None):
    return clause_entry(catalogue.CLAUSES[outcome.id], outcome, known, True)


def names(outcome):
    found = entry(outcome)
    return [failure["cause"] for failure in (found["failure"], *found.get("further_failures", []))]


def test_an_exception_hides_no_wrong_number(tmp_path):
    source = """
        import torch, reference

        def NamedOptimizer(params, cls, groups=None, **options):
            if cls is torch.optim.Adam:
                raise TypeError(f"there is no Adam for {list(params)}")
            options |= {"momentum": 0.5} if "momentum" in options else {}
            return reference.NamedOptimizer(params, cls, groups, **options)
    """
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        outcome = ClauseRunner(worlds, Settings(str(write(tmp_path / "mine.py", source)), profile="quick")).run(STEP)
    assert names(outcome) == ["wrong value", "TypeError in NamedOptimizer: there is no Adam for"]
    assert finished(tmp_path, dataclasses.replace(outcome, id="named.tied"))._report("") == 1
    (found,) = json.loads((tmp_path / "certificate.json").read_text())["clauses"]
    for failure, optimizer in ((found["failure"], "SGD"), (found["further_failures"][0], "Adam")):
        assert f"NamedOptimizer(params, optim.{optimizer}, lr=0.1" in (tmp_path / failure["reproducer"]).read_text()
    assert "there is no Adam" in (tmp_path / "junit.xml").read_text()


def test_each_cause_comes_once_and_the_silent_ones_first():
    outcome = ran(RAISES, None, RAISES, ACCIDENT, ACCEPTED, WRONG, None)
    assert names(outcome) == ["wrong value", "accepted", "TypeError in step", "refusal by KeyError"]
    assert (outcome.cases, entry(outcome)["further_failures"][1]["cases"]) == (7, 2)


def test_a_hang_ends_the_clause_and_a_hunt_ends_at_once():
    outcome = ran(RAISES, HANG, WRONG)
    assert (outcome.cases, names(outcome), entry(outcome)["not_tried"]) == (2, ["hang", "TypeError in step"], 1)
    assert ran(RAISES, WRONG, explain=False).cases == 1


def test_what_an_earlier_failure_left_behind_is_no_cause():
    assert names(ran(RAISES, WRONG, fresh={1: None})) == ["TypeError in step"]


def test_a_failure_stands_if_the_rest_cannot_run():
    found = entry(ran(RAISES, CannotRun("a rank was lost"), WRONG))
    assert (found["status"], found["not_tried"]) == ("failed", 2)


def test_failures_that_cost_new_workers_thin_the_cases_out_to_the_last():
    outcome = ran(*[CRASH] * 150, *[WRONG] * 50)
    assert names(outcome) == ["wrong value", "crash"]
    assert outcome.cases + outcome.not_tried == 200
    assert outcome.cases < 100
    assert ran(*[RAISES] * 200).cases == 200


def test_the_name_of_a_cause_has_no_path_number_or_parameter():
    class Bad(Exception):
        pass

    def load(name, at):
        if at > 9:
            raise Bad("too late")
        raise Bad(f"no state for {name} at {at}")

    def update(inside_torch):
        return torch.nn.Linear(3, 1)(torch.ones(4)) if inside_torch else torch.ones(3) + torch.ones(4)

    failures = [raised(load, "b", 3), raised(load, "w.0", 7), raised(load, "b", 10)]
    assert names(ran(*failures, raised(update, False), raised(update, True))) == [
        "Bad in load: no state for",
        "Bad in load: too late",
        "RuntimeError in update",
    ]
    assert raised(torch.optim.Optimizer.zero_grad, Bad()).cause == ("AttributeError: no defaults", "not-offered")


def test_the_cause_does_not_depend_on_the_words_of_a_message_or_a_name(tmp_path):
    source = """
        import reference

        def NamedOptimizer(params, cls, groups=None, **options):
            return reference.NamedOptimizer(params, cls, groups, **options | {"lr": 0.5})
    """
    cases = [Program(params=[Param(name)]) for name in ("load_balancer.saved", "x was accepted, and must be refused")]
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        runner = ClauseRunner(worlds, Settings(str(write(tmp_path / "conformance" / "mine.py", source))))
        failures = [runner.attempt(STEP, Trial(case, 1)) for case in cases]
    assert [failure.cause for failure in failures] == [("wrong value", "wrong-numbers")] * 2


@pytest.mark.parametrize(
    ("results", "known", "status"),
    [
        ((RAISES, WRONG), KnownFailure("r"), "known-failure"),
        ((RAISES, HANG), KnownFailure("r"), "known-failure"),
        ((WRONG, CRASH), KnownFailure("r"), "known-failure"),
        ((CRASH, WRONG), KnownFailure("r"), "failed"),
        ((CRASH, HANG), KnownFailure("r", ("crash",)), "known-failure"),
        ((RAISES, WRONG), KnownFailure("r", causes=("TypeError in step",)), "failed"),
        ((RAISES, WRONG), KnownFailure("r", causes=("wrong value",)), "failed"),
        ((RAISES, HANG), KnownFailure("r", causes=("TypeError in step",)), "failed"),
        ((RAISES, HANG), KnownFailure("r", ("hang",), causes=("TypeError in step", "accepted")), "known-failure"),
    ],
)
def test_an_entry_excuses_the_causes_that_it_names(results, known, status):
    assert entry(ran(*results), known)["status"] == status


def certified(*entries):
    result = certificate.read(ROOT / "tests" / "stored") | {"clauses": list(entries), "narrowed": []}
    return result | {"verdict": certificate.verdict(result)}


def test_a_new_cause_is_what_the_reports_show(capsys):
    result = certified(entry(ran(WRONG, RAISES), KnownFailure("r", causes=("wrong value",))))
    terminal.print_summary(result, Path("report"))
    for text in (capsys.readouterr().out, terminal.describe(result["clauses"][0])):
        assert "the entry does not name this cause" in text
        assert "expected 0.25" not in text
    assert 'message="TypeError: no"' in junit.render(result)


def test_a_starting_file_names_the_causes(tmp_path):
    outcome = ran(RAISES, WRONG, HANG)
    known = read(tmp_path, known_failures.starting_file(certified(entry(outcome))))[STEP.id]
    assert (known.causes, known.allow) == (("wrong value", "hang", "TypeError in step"), ("hang",))
    assert entry(outcome, known)["status"] == "known-failure"
    for listed in ('"wrong value"', "[]", "[1]"):
        with pytest.raises(UsageError, match="has causes"):
            read(tmp_path, f'["named.step"]\nreason = "r"\ncauses = {listed}')


def failing(id, failure):
    clause = catalogue.CLAUSES[id]
    return entry(Outcome(id, 1, failure=failure, witness=[Trial(clause.pinned[0], 1)]))


def test_many_clauses_with_one_cause_are_shown_as_one(capsys):
    ids = [id for id in catalogue.CLAUSES if id.startswith("named.")]
    result = certified(*(failing(id, raised(step, ValueError(f"no <group> {at}"))) for at, id in enumerate(ids)))
    terminal.print_summary(result, Path("report"))
    page = re.sub(r"<details.*?</details>", "", html.render(result, {}), flags=re.DOTALL)
    for text in (capsys.readouterr().out, gate.summary(result, 1), page):
        assert f"{len(ids)} clauses" in text
        assert len(set(re.findall(r"group\S+ \d+", text))) == 1
        assert all(id in text for id in ids)
    assert "<group>" not in page + gate.summary(result, 1)


def test_wrong_numbers_that_only_read_alike_stay_apart(capsys):
    ids = ["functional.defaults", "functional.positional", "functional.complex"]
    found = [
        Failure("mismatch", f"step 1: parameter 0: expected 1, got {value}", causes.WRONG_VALUE) for value in (2, 3, 4)
    ]
    terminal.print_summary(certified(*map(failing, ids, found)), Path("report"))
    assert capsys.readouterr().out.count("FAILED functional.") == 3


def test_the_page_opens_with_four_answers():
    found = {
        "named.init-state": raised(getattr, torch.nn.Module(), "init_state"),
        "named.construct": RAISES,
        "named.load.resume": LOST,
        "named.step": WRONG,
    }
    page = html.render(certified(*map(failing, found, found.values())), {})
    order = ["wrong numbers", "named.step", "lose state", "named.load.resume", "raise?", "named.construct"]
    places = [page.index(text) for text in (*order, "not offer", "named.init-state", "SHA-256")]
    assert places == sorted(places)
    assert "<code>state</code> is keyed" in page
    assert "`" not in page


def test_an_answer_does_not_say_no_for_what_was_not_seen():
    page = html.render(certified(failing("named.step", RAISES)), {})
    assert page.count("Not seen, but") == 3
    assert "None found" not in html.render(certified(entry(Outcome("named.step", not_run="lost"))), {})
