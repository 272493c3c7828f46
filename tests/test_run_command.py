"""`torchcert run` around its engine: the command line, the exit codes and the reports. Two tests start real ranks."""

import json
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import psutil
import pytest

from ci import run_script
from conformance import cli
from conformance.checks.script import examine
from conformance.cli import run as command
from conformance.errors import CannotRun, UsageError
from conformance.record import records
from conformance.reports import folder
from conformance.reports.script import page, samples
from conformance.result import Result
from conformance.training.driver import Checkpoint, Plan, TrainingRun
from conformance.training.layout import ALONE, Layout
from conformance.verdict import certificate

from .conftest import ROOT, run, torchcert, write

HOSTILE = "</pre><script>alert(1)</script>]]>\"'&\x1b[2J\x00\udc80"
ALL_FILES = ["junit.xml", "report.html", "report.json", "runs/01.txt"]


class Engine:
    """Stands for `examine`. Its one run has printed `text`, and it ends with `error` if that is set."""

    def __init__(self):
        self.statuses, self.text, self.error = {"ranks": "holds"}, "all is well", None
        self.distances, self.modules, self.options = {}, {}, None

    def __call__(self, options, at_the_end):
        self.options, result = options, Result(notes=[self.text], arranged=[self.text])
        for name, status in self.statuses.items():
            result.add(name, status, self.text)
        assignment = SimpleNamespace(plan=Plan(ALONE), words=options.words, read_output=lambda rank: self.text)
        driver = SimpleNamespace(
            wanted=["ranks"],
            runs={},
            assignments={assignment.plan: assignment},
            distances=self.distances,
            module_stages=self.modules,
        )
        at_the_end(driver, result)
        if self.error is not None:
            raise self.error
        return result


@pytest.fixture
def report(tmp_path, monkeypatch):
    """The default report folder, in a working folder that has a `train.py`."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.py", "")
    return tmp_path / "torchcert-report"


@pytest.fixture
def engine(report, monkeypatch):
    monkeypatch.setattr(command, "examine", Engine())
    return command.examine


def exit_code(line):
    try:
        return cli.main(shlex.split(line))
    except SystemExit as stop:  # from argparse
        return stop.code


def files_in(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())


def content_of(report):
    return json.loads((report / "report.json").read_text())


# The command line


@pytest.mark.parametrize("value", ["--resume {folder}", "--continue", "", "-m", "--help", "init_from=resume"])
def test_resume_takes_any_value(value):
    for own in (["--resume", value], [f"--resume={value}"]):
        options = command.parse([*own, "train.py"])
        assert (options.resume, options.words) == (value, ["train.py"])


@pytest.mark.parametrize("script", [["train.py"], ["-m", "package.train"]])
def test_all_after_the_script_is_the_scripts(script):
    words = [*script, "--resume", "x", "--report", "y", "--help", "--", "-m", "--standalone"]
    options = command.parse(["--share-devices", *words])
    assert (options.words, options.resume, options.share_devices) == (words, None, True)
    assert command.report_path(words) == Path("torchcert-report")


def test_each_option_reaches_the_engine():
    line = (
        "--metric a --metric b --only ranks,data --only split --preload x --preload y --global-batch 24 --updates 5 "
        "--world-size 2,4 --micro-batches 1,3 --model-parallel 2 --device cuda --timeout 7.5 -- train.py"
    )
    assert vars(command.parse(line.split())) == {
        "words": ["train.py"],
        "resume": None,
        "metric": ["a", "b"],
        "only": ["ranks", "data", "split"],
        "preload": ["x", "y"],
        "global_batch": 24,
        "updates": 5,
        "world_sizes": [2, 4],
        "micro_batches": [1, 3],
        "model_parallel": 2,
        "device": "cuda",
        "share_devices": False,
        "timeout": 7.5,
    }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--nproc-per-node 2 train.py", "--world-size"),
        ("--nproc_per_node=2 train.py", "--world-size"),
        ("--standalone train.py", "--standalone is torchrun's"),
        ("--lr 0.1 train.py", "after the script"),
        ("--resume train.py", "pass --resume ''"),
        ("--world-size two train.py", "as 2,3"),
        ("--updates --only data train.py", "--updates: expected one argument"),
        ("--only speed train.py", "not 'speed'"),
        ("train.py {bacth}", "no placeholder"),
        ("missing.py", "there is no script"),
        ("-m", "name a script"),
        ("", "name a script"),
    ],
)
def test_bad_usage_exits_with_2_and_leaves_nothing(report, capsys, line, words):
    assert exit_code(f"run {line}") == 2
    assert words in capsys.readouterr().err
    assert not report.exists()


def test_help_leaves_the_last_report(engine, report, capsys):
    exit_code("run train.py")
    assert exit_code("run --help") == 0
    assert "{checkpoint}" in capsys.readouterr().out
    assert files_in(report) == ALL_FILES


@pytest.mark.parametrize(
    ("statuses", "error", "code", "verdict", "tags"),
    [
        ({"ranks": "holds", "split": "not checked"}, None, 0, "passed", ["skipped"]),
        ({"ranks": "fails", "split": "cannot be judged"}, None, 1, "failed", ["failure", "error"]),
        ({"ranks": "holds", "split": "cannot be judged"}, None, 3, "incomplete", ["error"]),
        ({"ranks": "not checked"}, None, 3, "incomplete", ["skipped", "error"]),
        ({}, UsageError("the script cannot run"), 2, "incomplete", ["error", "error"]),
        ({"ranks": "holds"}, CannotRun("the disk is full"), 3, "incomplete", ["error"]),
        ({"ranks": "fails"}, CannotRun("the disk is full"), 1, "failed", ["failure", "error"]),
        ({"ranks": "holds"}, KeyError("ours"), 3, "incomplete", ["error"]),
        ({"ranks": "fails"}, KeyboardInterrupt(), 3, "incomplete", ["failure", "error"]),
    ],
)
def test_the_exit_code_and_all_reports_agree(engine, report, capsys, statuses, error, code, verdict, tags):
    engine.statuses, engine.error = statuses, error
    assert exit_code("run train.py") == code

    *_, path_line, last_line = capsys.readouterr().out.splitlines()
    assert path_line == "report: torchcert-report/report.html"
    assert last_line.startswith(f"{verdict}: train.py")
    content = content_of(report)
    assert (content["format"], content["verdict"], bool(content["incomplete"])) == (1, verdict, error is not None)
    assert str(error or "") in (content["incomplete"] or "")
    assert ("is incomplete" in (report / "report.html").read_text()) == (error is not None)
    outcomes = ElementTree.parse(report / "junit.xml").findall("testsuite/testcase/*")
    assert [one.tag for one in outcomes if one.tag != "system-out"] == tags


def test_a_pass_without_its_report_is_incomplete(engine, monkeypatch, capsys):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    assert exit_code("run train.py") == 3
    assert "No space left" in capsys.readouterr().err


# The report folder


@pytest.mark.parametrize(
    "line",
    [
        "run --report out missing.py",
        "run --nproc-per-node 2 --report out train.py",
        "run --updates many --report=out train.py",
        "certify --report out --level none",
    ],
)
def test_bad_usage_removes_an_earlier_report(engine, monkeypatch, line):
    exit_code("run --report out train.py")
    assert files_in(Path("out")) == ALL_FILES
    monkeypatch.setattr(command, "examine", examine)
    assert exit_code(line) == 2
    assert os.listdir("out") == []


def test_an_earlier_certificate_goes(engine, report):
    stored = next((ROOT / "tests" / "stored").rglob("certificate*.json"))
    folder.write(report, certificate.read(stored), {})
    exit_code("run train.py")
    assert files_in(report) == ALL_FILES


def test_the_users_files_stay(engine, report):
    mine = ["junit.xml", "report.html", "runs/01.txt", "runs/notes.txt"]
    for name in mine:
        write(report / name, "mine")
    for _ in range(2):
        assert exit_code("run train.py") == 0
        assert files_in(report) == sorted([*mine, "junit.2.xml", "report.2.html", "report.json", "runs/01.2.txt"])
    assert 'href="./runs/01.2.txt"' in (report / "report.2.html").read_text()
    shutil.copy(report / "report.2.html", report / "report.9.html")
    exit_code("run --standalone train.py")
    assert files_in(report) == sorted([*mine, "report.9.html"])
    assert {(report / name).read_text() for name in mine} == {"mine"}


def test_nothing_outside_the_folder_is_written_or_removed(engine, report):
    exit_code("run train.py")
    kept = (report / "runs").rename("kept")
    (report / "runs").symlink_to("../kept")
    (report / "report.json").write_text(json.dumps(content_of(report) | {"runs": [{"file": "../kept/01.txt"}]}))
    for _ in range(2):
        exit_code("run train.py")
    assert files_in(kept) == ["01.txt"]
    assert content_of(report)["runs"][0]["file"] == "runs.2/01.txt"


def test_a_report_json_of_the_users_stops_it_before_any_run(engine, report):
    write(report / "report.json", '{"format": 1, "accuracy": 0.9}')
    assert (exit_code("run train.py"), engine.options) == (2, None)
    assert content_of(report)["accuracy"] == 0.9


def test_the_scripts_text_stays_text(engine, report, capsys):
    engine.statuses, engine.text, engine.error = {"ranks": "fails", "data": "holds"}, HOSTILE, CannotRun(HOSTILE)
    engine.modules, engine.distances = {HOSTILE: {"output": "differs first"}}, {HOSTILE: [1.5]}
    assert cli.main(["run", HOSTILE, HOSTILE]) == 1

    for text in (*capsys.readouterr(), *((report / name).read_text() for name in ALL_FILES)):
        assert "alert(1)" in text
        assert not re.search("[\x00\x1b]", text)
    assert not re.search("<script|https?:|src=", (report / "report.html").read_text())
    assert "<script>alert(1)" in ElementTree.parse(report / "junit.xml").find(".//failure").text
    assert "<script" not in run_script.summary(content_of(report), 1)


def test_the_page_is_made_from_the_json_alone_and_stays_small(engine, report):
    engine.distances = {"2 ranks": [0.0, 0.5, float("inf")], "3 ranks": [0.1] * 1000, "4 ranks": []}
    engine.modules = {f"layers.{number}": {"input": "same", "output": "same"} for number in range(200)}
    engine.modules["layers.150"]["output"] = "differs first"
    engine.text = "a line\n" * 10_000
    exit_code("run train.py")

    text = (report / "report.html").read_text()
    assert page.render(content_of(report)) == text
    assert content_of(report)["distances"]["2 ranks"] == [0.0, 0.5, None]
    shown = text.partition("<details>")[0]
    assert 'class="differs first"' in shown
    assert "layers.0<" not in shown
    assert (report / "runs" / "01.txt").stat().st_size < 41_000


# The samples


def recorded(path, plan, by_update, updates_an_epoch=2, has_loader=True):
    """A run whose ranks trained on these indices."""
    path.mkdir()
    for rank in range(plan.layout.ranks):
        records.facts_file(path, rank).write_bytes(pickle.dumps(records.RankFacts(updates=len(by_update))))
        for done, by_rank in enumerate(by_update):
            update = records.Update(model_rows=[b"%d" % index for index in by_rank[rank]])
            if has_loader:
                epoch = records.Epoch(0, done // updates_an_epoch + 1, b"data", updates_an_epoch, 0, True, True)
                found = tuple(records.Sample(b"%d" % index, index) for index in by_rank[rank])
                update.batches = [records.LoadedBatch(done, done % updates_an_epoch, epoch, found)]
            records.update_file(path, rank, done + 1).write_bytes(pickle.dumps(update))
    return TrainingRun(plan, records.RunRecord(path, plan.layout.ranks))


def samples_of(*runs):
    return samples.collect(SimpleNamespace(runs={one.plan: one for one in runs}, chooses_rows=True))


@pytest.mark.parametrize("has_loader", [True, False])
def test_ranks_with_the_same_share_show_as_repeats_and_gaps(tmp_path, has_loader):
    alone = recorded(tmp_path / "1", Plan(ALONE), [[[7, 5]], [[6, 4]], [[4, 5]]], has_loader=has_loader)
    two = recorded(tmp_path / "2", Plan(Layout(2)), [[[7], [7]], [[6], [6]], [[4], [5]]], has_loader=has_loader)
    first, second = samples_of(alone, two)
    assert [update["repeated"] for update in first["updates"]] == [[[]]] * 3
    assert second["updates"] == [
        {"new": [[0], []], "repeated": [[], [0]], "missed": [], "ends_epoch": False},
        {"new": [[2], []], "repeated": [[], [2]], "missed": [1, 3], "ends_epoch": True},
        {"new": [[3], [1]], "repeated": [[], []], "missed": [], "ends_epoch": False},
    ]


@pytest.mark.parametrize(("after", "repeated", "missed"), [([2, 3], [], []), ([0, 1], [0, 1], [2, 3])])
def test_a_lost_position_shows_after_the_restart(tmp_path, after, repeated, missed):
    unbroken = recorded(tmp_path / "1", Plan(ALONE), [[[0, 1]], [[2, 3]], [[3, 0]]])
    unbroken.checkpoints = [Checkpoint(1, tmp_path)]
    resumed = recorded(tmp_path / "2", Plan(ALONE, start=unbroken.checkpoints[0]), [[after], [[3, 0]]])
    _, entry = samples_of(unbroken, resumed)
    assert entry["restarted_after"] == 1
    assert [update["repeated"] for update in entry["updates"]] == [[[]], [repeated], [[]]]
    assert entry["updates"][1]["missed"] == missed


def test_the_map_of_a_big_run_is_small(engine, report, tmp_path):
    by_update = [[range(500 * done, 500 * done + 500)] for done in range(100)]
    exit_code("run train.py")
    entries = samples_of(recorded(tmp_path / "1", Plan(ALONE), by_update, updates_an_epoch=100))
    text = page.render(content_of(report) | {"samples": entries})
    assert "the first 20 of 100 updates" in text
    assert len(text) < 20_000


# The action, and real runs


def test_the_action_expands_nothing_and_writes_a_summary(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    assert run_script.main("--resume '--resume {folder}' \\\n  train.py $HOME * ';' `id`\n", "out") == 0
    assert engine.options.resume == "--resume {folder}"
    assert engine.options.words == ["train.py", "$HOME", "*", ";", "`id`"]
    assert "ranks holds: all is well" in (tmp_path / "summary.md").read_text()
    assert run_script.main("train.py 'unclosed", "out") == 2


def test_the_readmes_example(engine, report, tmp_path):
    example = (ROOT / "README.md").read_text().partition("## Example")[2]
    code, session = example.split("```")[1:4:2]
    line, _, output = session.strip().partition("\n")
    script = (ROOT / "examples" / "train.py").read_text()
    assert code.removeprefix("python\n") in script
    write(tmp_path / "train.py", script)
    exit_code("run train.py")  # an earlier report, within the folder that each run gets a copy of

    without_torch = "import sys, conformance.cli as cli; print(cli.main(), 'torch' in sys.modules, file=sys.stderr)"
    done = run([sys.executable, "-P", "-c", without_torch, *line.removeprefix("$ torchcert").split()], tmp_path)

    assert re.sub(r"\d+ s\)", "", done.output).split() == [*re.sub(r"\d+ s\)", "", output).split(), "1", "False"]
    assert sorted(os.listdir(tmp_path)) == ["torchcert-report", "train.py"]
    assert [entry["ranks"] for entry in content_of(report)["samples"]] == [[0], [0, 1], [0, 1]]
    assert "--- rank 1 ---\nepoch 0: loss" in (report / "runs" / "02.txt").read_text()


def test_sigterm_ends_all_processes_and_leaves_a_report(report, tmp_path):
    started = tmp_path / "started"
    write(tmp_path / "train.py", f"import time; print('waiting'); open({str(started)!r}, 'w'); time.sleep(600)")
    with subprocess.Popen(torchcert("run", "--only=ranks", "--world-size=2", "train.py")) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 3
    assert children
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    assert content_of(report)["incomplete"] == "interrupted"
    assert "waiting" in (report / "runs" / "01.txt").read_text()
