"""A failure is shown as the calls that were made."""

import contextlib
import dataclasses

import pytest
import torch

import reference
from conformance.clauses import transcript
from conformance.clauses.subject import Subject
from conformance.parts import catalogue
from conformance.parts.named.judge import run_operations
from conformance.parts.named.pair import OptimizerPair
from conformance.parts.named.side import OptimizerSide
from conformance.ranks import Worlds
from conformance.reports import html, terminal
from conformance.runner import reproducer_script
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.settings import Settings
from conformance.verdict import clause_entry

from .conftest import suite_launcher, write
from .faults.catalogue import FAULTS
from .test_causes import certified, entry


def outcome_of(impl, id, **settings):
    clause = catalogue.CLAUSES[id]
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        runner = ClauseRunner(worlds, Settings(impl, profile="deep", world_sizes=(2,), **settings))
        return runner.run(dataclasses.replace(clause, pinned=clause.pinned[:1]))


@pytest.mark.parametrize(
    ("impl", "id", "calls"),
    [
        (
            "torch",
            "named.load.live-groups",
            ["NamedOptimizer(params, optim.Adam", "optimizer.load_state_dict(checkpoint)"],
        ),
        ("torch", "functional.defaults", ["functional_optim_map[optim.SGD](params)", "optimizer.step(gradients)"]),
        ("torch", "replicate.buffers", ["nn.BatchNorm1d(4)", "replicated = replicate(model)"]),
        ("accelerated", "trainer.schedule", ["scheduler=warm_up", "make_trainer(model, recipe)", "trainer.step("]),
    ],
)
def test_every_report_ends_the_calls_with_the_value_that_differs(impl, id, calls, tmp_path):
    if impl == "accelerated":
        impl = next(fault for fault in FAULTS.values() if fault.clause == id and not fault.blind).plant(tmp_path)
    outcome = outcome_of(impl, id)
    found = entry(outcome)
    lines = found["failure"]["transcript"].splitlines()
    assert len(lines) <= 20
    assert lines[-1].startswith("# step ") and "expected" in lines[-1]
    script = reproducer_script.script(catalogue.CLAUSES[id], outcome.findings[0], Settings(impl))
    compile(script, "reproducer", "exec")
    for text in (terminal.describe(found), html.render(certified(found), {}), script):
        assert all(call in text for call in calls)


def test_a_transcript_run_again_gives_the_same_weights():
    subject = Subject(reference, torch.device("cpu"))
    cases = [
        case
        for clause in catalogue.select(["named_optimizer"], only=["*.resume", "*.tied", "*.add", "*.protocol"])
        if not clause.on_ranks
        for case in clause.pinned
    ]
    cases = [case for case in cases if not any(type(op).__name__ == "AddInvalid" for op in case.ops)]
    assert len(cases) > 30
    for case in cases:
        transcript.clear()
        pair = OptimizerPair(subject, case)
        pair.build_tested()
        run_operations(pair, case.ops)
        again = OptimizerSide(subject, case, reference.NamedOptimizer)
        exec("\n".join(transcript.lines()), again.names)
        assert all(torch.equal(again.params[name], param) for name, param in pair.tested.params.items())


def test_a_crash_has_the_calls_that_the_reference_takes(tmp_path):
    impl = write(tmp_path / "mine.py", "import os\ndef NamedOptimizer(*args, **kwargs): os._exit(7)")
    found = clause_entry.transcript(outcome_of(str(impl), "named.step").failure)
    assert "optimizer = NamedOptimizer(params, optim.Adam, lr=0.1)" in found
    assert found.endswith("ends in a crash: the process exited with code 7")
