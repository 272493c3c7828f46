"""What earlier releases wrote still works. Only the paths of their machines were taken out of the files."""

import contextlib
import math
import runpy
import sys

import pytest
import torch

import reference
from conformance import cli, reproducer
from conformance.parts import catalogue
from conformance.ranks import Worlds
from conformance.reports import html, junit, terminal
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.selection import choose
from conformance.runner.settings import Settings
from conformance.verdict import certificate, known_failures

from .conftest import ROOT, suite_launcher

OLD = ROOT / "tests" / "stored" / "68b5b15"  # the first release, which "it" means below
SECOND = ROOT / "tests" / "stored" / "02aaae1"


def test_its_certificate_renders_and_compares(capsys):
    old = certificate.read(OLD)
    assert certificate.verdict(old) == old["verdict"] == "failed"
    assert "<polyline" in html.render(old, {})
    assert 'tests="6" failures="4" errors="0" skipped="1"' in junit.render(old)
    terminal.print_summary(old, OLD)
    assert "FAILED replicate.slice" in capsys.readouterr().out
    assert cli.main(["compare", str(OLD.parent), str(OLD)]) == 0
    assert "named.tied: failed (mismatch) -> known-failure (mismatch)" in capsys.readouterr().out


def test_the_same_sources_have_the_hash_that_it_gave():
    identity, _ = choose(suite_launcher(), Settings(str(OLD / "adapter.py")))
    assert identity["sha256"] == "e549d7c08aacd3f7a153bdbde7f4f6e89057e184510653dcad6c0f8d663d5035"


def test_its_known_failures_read_and_are_written_the_same():
    old = certificate.read(OLD)
    failed = {clause["id"] for clause in old["clauses"] if "failure" in clause}
    assert set(known_failures.read(OLD / "known.toml", "2.13.0+cpu")) == failed
    assert known_failures.starting_file(old) == (OLD / "known.toml").read_text()


def test_its_checkpoint_loads():
    """It is one step of Adam on the gradient [1, -2]."""
    weights = {name: torch.nn.Parameter(torch.ones(2)) for name in ("head.bias", "head.weight")}
    optimizer = reference.NamedOptimizer(weights, torch.optim.Adam, [{"params": one} for one in weights.values()])
    optimizer.init_state()
    optimizer.load_state_dict(torch.load(OLD / "checkpoint.pt", weights_only=True))
    assert [group["lr"] for group in optimizer.param_groups] == [0.25, 0.5]
    for state in optimizer.state.values():
        assert (state["step"], state["exp_avg"].tolist()) == (1, pytest.approx([0.1, -0.2]))


@pytest.mark.parametrize(
    ("release", "id"),
    [
        (OLD, "named.shards.layout"),
        (OLD, "functional.defaults"),
        (OLD, "replicate.buffers"),
        (SECOND, "named.tied"),
        (SECOND, "functional.defaults"),
        (SECOND, "replicate.buffers"),
        (SECOND, "trainer.reorder"),
    ],
)
def test_stored_reproducers_fail_until_the_fault_is_fixed(release, id, monkeypatch, capsys):
    monkeypatch.setattr("conformance.reproducer.LocalLauncher", lambda _: contextlib.nullcontext(suite_launcher()))
    for arguments, code, said in (([], 1, "mismatch"), (["reference"], 0, "this case passes")):
        monkeypatch.setattr(sys, "argv", ["script", *arguments])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(release / "reproducers" / f"{id}.txt"), run_name="__main__")
        assert stop.value.code == code
        assert f"{id}: {said}" in capsys.readouterr().out


def test_the_causes_that_the_second_release_listed_still_excuse_its_failures(certify):
    known = known_failures.read(SECOND / "known.toml", torch.__version__)
    assert known["named.load.stateless"].causes == ("ValueError in load_state_dict", "KeyError in load_state_dict")
    only = [f"--only={id}" for id in known]
    result = certify("--impl=torch", "--profile=quick", "--jobs=1", f"--known-failures={SECOND / 'known.toml'}", *only)
    assert result.code == 0, result.output
    for id, entry in known.items():
        assert result.clauses[id]["status"] == "known-failure"
        causes = [failure["cause"] for failure in certificate.failures(result.clauses[id])]
        assert tuple(causes) == entry.causes


def test_every_kind_of_its_cases_is_migrated_and_keeps_its_point():
    """The file has a case of each clause and variant."""
    stored = eval((OLD / "cases.txt").read_text(), {"inf": math.inf, "nan": math.nan})
    assert len(stored) > 200
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        runner = ClauseRunner(worlds, Settings())
        for id, case in sorted(stored, key=lambda pair: pair[1]["world_size"]):
            trial = reproducer.read_trials(catalogue.CLAUSES[id], [case], 1)[-1]
            assert getattr(trial.case.effective(), "ops", []) == getattr(trial.case, "ops", [])
            if not getattr(trial.case, "compiled", ""):
                assert runner.judge(catalogue.CLAUSES[id], trial).compared, (id, case)
