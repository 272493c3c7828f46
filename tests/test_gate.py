"""Devices and the gate. No test here has a GPU: the decisions are tested on described machines."""

import sys
from xml.etree import ElementTree

import pytest
import torch

from conformance import reproducer
from conformance.errors import CannotRun, UsageError
from conformance.parts import catalogue
from conformance.ranks import devices, shared_launcher
from conformance.ranks.launcher import Placement
from conformance.runner.settings import Settings
from conformance.runner.timeouts import Timeouts
from torchcert import clause_tests

from .conftest import ROOT, run

GATE = [sys.executable, ROOT / "ci" / "gate.py", "--impl=reference", "--part=functional", "--summary=summary.md"]


def machine(cards, host="a"):
    described = [{"name": "Card", "id": f"{host}{index}", "simulated": False} for index in range(cards)]
    return {"host": host, "cards": described, "backend": "nccl", "backends": {"nccl": True, "mpi": False}, "torch": "2"}


@pytest.mark.parametrize(
    ("machines", "opted_in", "physical", "shared"),
    [
        ([machine(8)] * 4, False, 4, False),
        ([machine(4)] * 4, True, 4, False),
        ([machine(1)] * 4, True, 1, True),
        ([machine(1), machine(1, "b")], False, 2, False),
    ],
)
def test_the_certificate_counts_the_cards_in_use(machines, opted_in, physical, shared):
    placement, facts = devices.place(Placement("cuda", shared=opted_in), machines)
    assert placement == Placement("cuda", "nccl", shared)
    assert (facts["physical_devices"], facts["ranks_shared_devices"]) == (physical, shared)


@pytest.mark.parametrize(
    ("wanted", "machines", "error", "cause"),
    [
        (Placement("cuda"), [machine(2)] * 3, CannotRun, "--share-devices"),
        (Placement("cuda"), [machine(1), machine(1), machine(8, "b")], CannotRun, "--share-devices"),
        (Placement("cuda", shared=True), [machine(1), machine(0, "b")], CannotRun, "finds no cuda device"),
        (Placement("cuda", "mpi"), [machine(1)], CannotRun, "no backend mpi"),
        (Placement("cuda", "ncl"), [machine(1)], UsageError, "knows no backend"),
    ],
)
def test_what_cannot_run_says_why(wanted, machines, error, cause):
    with pytest.raises(error, match=cause):
        devices.place(wanted, machines)


def test_ranks_that_share_fall_back_to_gloo_unless_a_backend_was_named():
    unusable = Placement("cpu", "nccl", shared=True)
    assert devices.connectable(shared_launcher(), unusable, 2, may_fall_back=True).backend == "gloo"
    with pytest.raises(CannotRun):
        devices.connectable(shared_launcher(), unusable, 2, may_fall_back=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_the_gate_is_red_without_a_gpu(tmp_path):
    result = run([*GATE, "--allow-partial"], tmp_path)
    assert (result.code, result.certificate["verdict"]) == (3, "incomplete")
    assert {clause["status"] for clause in result.clauses.values()} == {"not-run"}
    assert "finds no cuda device" in (tmp_path / "summary.md").read_text()
    errors = list(ElementTree.parse(result.report / "junit.xml").iter("error"))
    assert all(error.text for error in errors)
    assert "finds no cuda device" in errors[-1].text


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_clause_tests_say_that_there_is_no_gpu():
    with pytest.raises(CannotRun, match="finds no cuda device"):
        clause_tests("reference", only="named.step", device="cuda")(catalogue.CLAUSES["named.step"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_reproducer_says_that_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script"])
    cases = [{"world_size": 1, "case": {}}]
    assert reproducer.replay("named.step", cases, format=reproducer.FORMAT, impl="reference", device="cuda") == 3
    assert "finds no cuda device" in capsys.readouterr().err


@pytest.mark.parametrize(("device", "seconds"), [("cpu", 60), ("cuda", 15)])
def test_where_ranks_never_rest_the_variants_of_a_hang_get_the_shortened_wait(device, seconds):
    assert Timeouts(Settings(placement=Placement(device)), waited_out=2).limit(60) == seconds


@pytest.mark.parametrize(("options", "code"), [([], 3), (["--allow-partial"], 0)])
@pytest.mark.slow
def test_the_gate_accepts_partial_only_by_opt_in(tmp_path, options, code):
    result = run([*GATE, "--device=cpu", "--only=functional.map", *options], tmp_path)
    assert (result.code, result.certificate["verdict"]) == (code, "partial")
    assert ("gate: green" in (tmp_path / "summary.md").read_text()) == (code == 0)
