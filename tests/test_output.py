"""The report folder and the terminal: nothing of the user's is lost, and no trouble there changes a verdict."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conformance import cli
from conformance.causes import Cause
from conformance.errors import Failure, UsageError
from conformance.parts import catalogue
from conformance.reports import folder
from conformance.runner.certification import Certification
from conformance.runner.settings import Settings
from conformance.verdict.outcome import Outcome, Trial

from .conftest import ROOT, run, torchcert, write

OLD = ROOT / "tests" / "stored" / "68b5b15"
TIED = catalogue.CLAUSES["named.tied"]
FAILED = Outcome(
    TIED.id,
    1,
    failure=Failure("error", "m", Cause("E", "raises"), details="line\n" * 40 + "the end"),
    witness=[Trial(TIED.pinned[0], 1)],
)
PASSED = Outcome(TIED.id, 1, compared=1)


def finished(report, outcome):
    """A run that has only its reports left to write."""
    one = Certification(None, Settings(report=report, parts=("named_optimizer",)))
    one.clauses, one.outcomes = [TIED], {TIED.id: outcome}
    return one


def contents(report):
    return {str(file.relative_to(report)): file.read_bytes() for file in report.rglob("*") if file.is_file()}


def bad_usage(report):
    return cli.main(["certify", "--jobs=0", f"--report={report}"])


def test_only_what_a_run_wrote_is_removed(tmp_path):
    shutil.copytree(OLD, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    for script in list(tmp_path.glob("reproducers/*")):
        script.rename(script.with_suffix(".py"))
    edited = tmp_path / "reproducers" / "named.tied.py"
    shutil.copy(edited, edited.with_name("named.tied.mine.py"))
    edited.write_text(edited.read_text() + "# my notes")
    kept = {"cases.txt", "checkpoint.pt", "known.toml", "reproducers/named.tied.py", "reproducers/named.tied.mine.py"}
    assert bad_usage(tmp_path) == 2
    assert set(contents(tmp_path)) == kept

    assert finished(tmp_path, FAILED)._report("") == 1
    failure = json.loads((tmp_path / "certificate.json").read_text())["clauses"][0]["failure"]
    assert "replay('named.tied'" in (tmp_path / failure["reproducer"]).read_text()
    assert edited.read_text().endswith("# my notes")
    assert bad_usage(tmp_path) == 2
    assert set(contents(tmp_path)) == kept


def test_a_users_certificate_is_neither_removed_nor_replaced(tmp_path):
    write(tmp_path / "certificate.json", "torchcert")
    assert bad_usage(tmp_path) == 2
    with pytest.raises(UsageError, match="json was not written by torchcert"):
        finished(tmp_path, PASSED)._write_unfinished()
    assert finished(tmp_path, PASSED)._report("") == 3  # it appeared during the run
    assert contents(tmp_path) == {"certificate.json": b"torchcert"}


@pytest.mark.parametrize(("outcome", "code"), [(PASSED, 0), (FAILED, 1)])
@pytest.mark.parametrize("name", ["junit.xml", "report.html"])
def test_a_users_report_stays_and_ours_goes_beside_it(tmp_path, capsys, name, outcome, code):
    write(tmp_path / name, "torchcert")
    shutil.copy(OLD / name, tmp_path / name.replace(".", ".2."))  # a copy that the user keeps
    theirs, ours = contents(tmp_path), name.replace(".", ".3.")
    finished(tmp_path, outcome)._write_unfinished()
    assert finished(tmp_path, outcome)._report("") == code
    assert theirs.items() < contents(tmp_path).items()
    assert "did not finish" not in (tmp_path / ours).read_text()
    assert f"{name} is not torchcert's and stays as it is: this run's is {tmp_path / ours}" in capsys.readouterr().out
    assert bad_usage(tmp_path) == 2
    assert contents(tmp_path) == theirs


@pytest.mark.parametrize(
    "command",
    [torchcert("certify"), [sys.executable, ROOT / "ci" / "gate.py", "--impl=reference", "--part=functional"]],
)
def test_a_second_run_keeps_out_of_a_folder_in_use(tmp_path, command):
    with folder.taken(tmp_path):
        finished(tmp_path, PASSED)._write_unfinished()
        before = contents(tmp_path)
        result = run([*command, f"--report={tmp_path}/.", "--jobs=0"], tmp_path)
        assert contents(tmp_path) == before
    assert result.code == 2
    assert "another run is using it" in result.output


@pytest.mark.parametrize(("outcome", "code", "verdict"), [(FAILED, 1, "failed"), (PASSED, 3, "incomplete")])
def test_with_a_full_disk_the_terminal_has_it_all(tmp_path, monkeypatch, capsys, outcome, code, verdict):
    def full(path, *_, **__):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_text", full)
    one = finished(tmp_path, outcome)
    one._write_unfinished()
    assert one._report("") == code
    output = capsys.readouterr().out
    assert output.splitlines()[-1].startswith(verdict)
    assert "No space left" in output
    assert ("the end" in output) == (outcome is FAILED)
    assert contents(tmp_path) == {}


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def ended(command, output, cwd, env=None):
    done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True, cwd=cwd, env=env, timeout=900)
    return done.returncode, done.stderr


def test_a_closed_pipe_is_no_error_and_a_full_disk_is_one(closed_pipe, tmp_path):
    command = torchcert("compare", OLD, OLD)
    assert ended(command, closed_pipe, tmp_path) == (0, "")
    if os.path.exists("/dev/full"):
        with open("/dev/full", "w") as full:
            code, errors = ended(command, full, tmp_path)
        assert (code, errors.splitlines()[-1]) == (3, "no change")


@pytest.mark.slow
def test_a_closed_pipe_and_warnings_as_errors_leave_the_verdict_true(closed_pipe, tmp_path):
    command = torchcert("certify", "--impl=torch", "--only=named.tied", "--only=functional.invalid", "--jobs=1")
    assert ended(command, closed_pipe, tmp_path, os.environ | {"PYTHONWARNINGS": "error"}) == (1, "")
    result = json.loads((tmp_path / "torchcert-report" / "certificate.json").read_text())
    assert (result["incomplete"], [clause["status"] for clause in result["clauses"]]) == ("", ["failed", "passed"])
