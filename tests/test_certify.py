"""The command, end to end."""

import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from xml.etree import ElementTree

import pytest

from conformance import cli
from conformance.parts import catalogue

from .conftest import ROOT, processes_in, run, torchcert, write
from .faults.catalogue import INDEPENDENT

UNRULY = """
    import ctypes, os, subprocess, time
    import torch.distributed as dist
    import reference

    def replicate(module, **options):
        if dist.get_rank() == 1 and "device_id" in options:
            subprocess.Popen(["sleep", "600"])
            time.sleep(600)
        if dist.get_rank() == 1 and "no_such_option" in options:
            os._exit(0)
        if isinstance(options.get("ignored_modules"), list):
            ctypes.string_at(0)
        if "Sequential" in type(module).__name__:
            raise RuntimeError("<script>alert(1)</script> \\x1b[31m \\x00 ]]> \\udc80")
        os.write(1, b"flood" * 1_000_000)
        return reference.replicate(module, **options)
"""


@pytest.fixture(scope="module")
def unruly(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unruly")
    write(folder / "mine.py", UNRULY)
    write(
        folder / "known.toml",
        '"replicate.device-id.none" = "hangs"\n["replicate.ignored"]\nreason = "r"\nallow = ["crash"]',
    )
    only = [f"--only=replicate.{name}" for name in ("device-id.none", "bad-option", "ignored", "slice", "refusals")]
    options = ["--impl=mine.py", "--timeout=6", "--world-size=2", "--known-failures=known.toml"]
    return run(torchcert("certify", *options, *only), folder)


def test_a_hang_an_exit_and_a_segfault_each_fail_one_clause(unruly):
    failures = {id: clause.get("failure", {}) for id, clause in unruly.clauses.items()}
    assert {id.removeprefix("replicate."): failure.get("kind") for id, failure in failures.items()} == {
        "device-id.none": "hang",
        "bad-option": "crash",
        "ignored": "crash",
        "slice": "error",
        "refusals": None,
    }
    hang = failures["replicate.device-id.none"]
    assert (hang["rank"], unruly.clauses["replicate.device-id.none"]["cases"]) == (1, 1)
    assert "mine.py" in hang["details"]
    assert "exited with code 0" in failures["replicate.bad-option"]["message"]
    assert "mine.py" in failures["replicate.ignored"]["details"]
    assert (unruly.code, unruly.certificate["verdict"]) == (1, "failed")


def test_an_entry_excuses_a_hang_or_crash_only_if_it_says_so(unruly):
    assert unruly.clauses["replicate.device-id.none"]["status"] == "failed"
    assert unruly.clauses["replicate.ignored"]["status"] == "known-failure"


def test_output_is_captured_and_no_process_is_left(unruly):
    assert len(unruly.output) < 30_000
    assert processes_in(unruly.report.parent) == []


def test_text_from_an_implementation_stays_text(unruly):
    page = (unruly.report / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert "\x1b" not in unruly.output
    suite = ElementTree.parse(unruly.report / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("5", "3", "1")
    assert float(suite.get("time")) == unruly.certificate["seconds"]
    assert "<script>" in suite.find("testcase[@name='replicate.slice']/failure").get("message")


@pytest.mark.slow
def test_a_reproducer_fails_from_any_folder_until_the_fault_is_mended(unruly, tmp_path):
    script = unruly.report / unruly.clauses["replicate.bad-option"]["failure"]["reproducer"]
    assert run([sys.executable, script], tmp_path).code == 1
    write(unruly.report.parent / "mine.py", "from reference import replicate")
    assert run([sys.executable, script], tmp_path).code == 0


@pytest.mark.slow
def test_the_users_pytest_set_up_and_packages_have_no_effect(certify, tmp_path):
    write(tmp_path / "conftest.py", "raise SystemExit('conftest')")
    write(tmp_path / "pytest.ini", "[pytest]\naddopts = --no-such-option")
    for name in ("properties", "reference"):
        write(tmp_path / name / "__init__.py", "raise SystemExit('shadow')")
    write(tmp_path / "mine.py", "from conformance.adapters.torch import *\ndel NamedOptimizer, replicate")
    hostile = {"PYTEST_ADDOPTS": "-k nothing", "PYTEST_PLUGINS": "no_such_plugin", "PYTHONPATH": str(tmp_path)}
    before = set(tmp_path.iterdir())
    result = certify("--impl=mine", "--only=functional.invalid", env=os.environ | hostile)
    assert (result.code, result.certificate["verdict"]) == (0, "partial"), result.output
    assert result.clauses["functional.invalid"]["cases"] > len(catalogue.CLAUSES["functional.invalid"].pinned)
    assert "unclaimed named_optimizer, replicate, trainer" in result.output.splitlines()[-1]
    assert {path.name for path in set(tmp_path.iterdir()) - before} <= {"torchcert-report", "__pycache__"}


@pytest.mark.slow
def test_the_certificate_does_not_depend_on_the_number_of_jobs(certify):
    def essence(jobs):
        clauses = certify("--only=named.groups.[fg]*", "--only=named.shards.count", f"--jobs={jobs}").clauses
        return {id: clause | {"seconds": 0} for id, clause in clauses.items()}

    alone = essence(1)
    assert alone == essence(3)
    assert all(clause["status"] == "passed" and clause["cases"] > 15 for clause in alone.values())


def test_an_interrupt_leaves_an_incomplete_certificate_and_no_process(tmp_path):
    # A background job inherits an ignored SIGINT, and a terminal's foreground job does not.
    listening = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = torchcert("certify", "--part=functional")
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, process_group=0, preexec_fn=listening
    ) as job:
        next(line for line in job.stdout if "passed" in line)
        os.killpg(job.pid, signal.SIGINT)
        assert job.stdout.read().splitlines()[-1].startswith("incomplete: reference")
    assert job.returncode == 3
    assert '"verdict": "incomplete"' in (tmp_path / "torchcert-report" / "certificate.json").read_text()
    assert processes_in(tmp_path) == []


@pytest.mark.slow
def test_a_run_that_is_killed_outright_leaves_the_same(tmp_path):
    command = torchcert("certify", "--only=named.shards.load", "--only=replicate.gradients")
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if "passed" in line)
        job.kill()
    deadline = time.monotonic() + 60
    while processes_in(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert processes_in(tmp_path) == []
    assert '"verdict": "incomplete"' in (tmp_path / "torchcert-report" / "certificate.json").read_text()


@pytest.mark.parametrize("option", ["--world-size=1", "--world-size=2,x", "--timeout=0", "--level=best", "--jobs=0"])
def test_bad_usage_is_exit_2_and_removes_the_earlier_certificate(option, tmp_path):
    earlier = write(tmp_path / "certificate.json", (ROOT / "tests" / "stored" / "certificate.json").read_text())
    theirs = write(tmp_path / "junit.xml", "<testsuites/>")
    with pytest.raises(SystemExit) as stop:
        sys.exit(cli.main(["certify", option, "--report", str(tmp_path)]))
    assert stop.value.code == 2
    assert not earlier.exists()
    assert theirs.exists()


def test_an_implementation_that_cannot_be_imported_is_exit_2(certify, tmp_path):
    write(tmp_path / "mine.py", "import no_such_dependency")
    result = certify("--impl=mine.py")
    assert result.code == 2
    assert "no_such_dependency" in result.output
    assert not (result.report / "certificate.json").exists()


@pytest.mark.slow
def test_pytorch_fails_every_strict_clause_and_no_other(certify):
    known = ROOT / "conformance" / "adapters" / "known_failures" / "torch.toml"
    result = certify("--impl=torch", "--profile=quick", f"--known-failures={known}")
    statuses = {(clause["level"], clause["status"]) for clause in result.clauses.values()}
    assert statuses == {("core", "passed"), ("strict", "known-failure")}, result.output
    assert result.code == 0


@pytest.mark.slow
def test_an_implementation_built_differently_raises_no_alarm(certify):
    result = certify(f"--impl={INDEPENDENT}", "--profile=quick")
    assert {clause["status"] for clause in result.clauses.values()} == {"passed"}, result.output
    assert len(result.clauses) == len(catalogue.CLAUSES)


def test_the_documented_adapter_passes_under_a_cap_from_an_installed_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    assert run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], source).code == 0
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site]
    assert run([*install, *(source / "dist").glob("*.whl")], tmp_path).code == 0
    assert (site / "reference" / "py.typed").exists()
    options = ["--impl", ROOT / "examples" / "my_impl.py", "--profile=quick", "--world-size=2"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("COVERAGE")}
    result = run(
        [sys.executable, site / "bin" / "torchcert", "certify", *options], tmp_path, env | {"PYTHONPATH": str(site)}
    )
    assert {clause["status"] for clause in result.clauses.values()} == {"passed"}, result.output
    assert (result.code, result.certificate["world_sizes"]) == (0, [2])
    assert "named.dtensor.resume (1)" in result.certificate["narrowed"][-1]
    adapter = (ROOT / "examples" / "my_impl.py").read_text().partition("def NamedOptimizer")[2]
    assert adapter in (ROOT / "docs" / "adapters.md").read_text()
