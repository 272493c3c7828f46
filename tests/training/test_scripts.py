"""`check_script` on whole scripts: each mistake fails its own property, and bad input gets a clear answer."""

import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from conformance.errors import UsageError
from conformance.ranks import shared_launcher
from conformance.training.scripts.driver import WORKER_MODULES
from torchcert import check_script

from ..conftest import processes_in, write
from .verdicts import failing, result_of

SCRIPTS = Path(__file__).parent / "scripts"
TRAIN = "train.py --batch-size {batch} --accumulate {micro_batches} --out {folder}"
SMALL = {"world_sizes": [2], "micro_batches": [1]}
TINY = """
    import sys, torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        model(torch.randn(12, 2)).mean().backward()
        optimizer.step()
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The user's folder. No check may change it, or leave a process in it."""
    shutil.copytree(SCRIPTS, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    write(tmp_path / "log.txt", "the user's own")
    shared_launcher(WORKER_MODULES)  # its servers stay, in the folder that they were started in
    monkeypatch.chdir(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    yield tmp_path
    assert {file: file.read_bytes() for file in tmp_path.iterdir() if file.name not in ("mine.py", "data")} == before
    assert processes_in(tmp_path) == [os.getpid()]


def test_a_correct_script_holds_every_property():
    options = {"resume": "--resume {folder}", "metric": "validation_loss", "world_sizes": [2], "micro_batches": [2]}
    result = check_script(TRAIN, **options)
    assert [one.status for one in result.properties.values()] == ["holds"] * 7
    assert result.notes == []


@pytest.mark.parametrize(
    ("fault", "name", "message"),
    [
        ("same-rows", "data", "ranks 0 and 1 train on the same samples"),
        ("local-rank", "data", "of 2 machines, .* LOCAL_RANK"),
        ("no-set-epoch", "data", "epoch 2 has the order of epoch 1"),
        ("same-noise", "data", r"same noise to different rows in update 1 \(train.py:\d+\)"),
        ("sum-of-micro-batches", "split", r"Every gradient is 2\.0 times"),
        ("position-lost", "resume", "after a restart from update 4, update 5 trains on the batch of update 1"),
        ("skips-too-little", "resume", "update 5 trains on the batch of update 3"),
        ("scheduler-lost", "resume", "StepLR is not restored"),
        ("two-files", "crash", "written weights.pt, and before it writes state.pt, .* without the optimizer's state"),
        ("own-share-metric", "metric", "validation_loss is .* after update 5"),
    ],
)
def test_each_mistake_fails_its_property(fault, name, message):
    sizes = {"world_sizes": [1], "micro_batches": [2]} if name in ("split", "resume") else SMALL
    options = {"resume": "--resume {folder}", "metric": "validation_loss", "updates": 10, **sizes}
    result = result_of(check_script, f"{TRAIN} --fault {fault}", only=name, **options)
    assert failing(result) == [name], result
    assert re.search(f"(?s){message}", result.properties[name].text), result


def test_reshard_alone_compares_what_follows_the_load(project):
    source = (project / "train.py").read_text().replace('"done": done}', '"done": done, "world": world}')
    rescale = 'optimizer.param_groups[0]["lr"] *= world / saved["world"]\n    return saved["done"]'
    write(project / "mine.py", source.replace('return saved["done"]', rescale))
    command = TRAIN.replace("train.py", "mine.py")
    result = result_of(check_script, command, resume="--resume {folder}", only="reshard", updates=6, **SMALL)
    assert (failing(result), result.properties["reshard"].stage) == (["reshard"], "rates"), result


def test_a_script_for_cuda_without_a_loader_is_redirected_and_fed():
    result = result_of(check_script, "on_cuda.py {batch} none", resume="", **SMALL)
    assert result.verdict == "passed", result
    for words in ("redirected to cpu and gloo", "torch.compile is left out", "fed the baseline's at the model"):
        assert words in str(result)
    assert "the only checkpoint is lost" in str(result)


@pytest.mark.parametrize(
    ("fault", "name", "status", "message"),
    [
        ("sum", "split", "fails", r"Every gradient is 2\.0 times"),
        ("targets-pass-by", "split", "cannot be judged", "feeding it does not work"),
        ("one-seed", "data", "fails", "train on the same samples"),
        ("same-batches-again", "resume", "fails", "update 3 trains on the batch of update 1"),
    ],
)
def test_mistakes_without_a_loader(fault, name, status, message):
    found = result_of(check_script, f"on_cuda.py {{batch}} {fault}", resume="", only=name, **SMALL).properties[name]
    assert found.status == status, found
    assert re.search(message, found.text), found


@pytest.mark.slow
def test_loader_workers_fsdp_closures_and_an_asynchronous_checkpoint():
    result = result_of(check_script, "streaming.py {batch} {folder} none", resume="", metric="validation", **SMALL)
    assert result.verdict == "passed", result
    result = result_of(check_script, "streaming.py 6 {folder} workers-repeat", only="data", **SMALL)
    assert "workers yield the same batches" in result.properties["data"].text


@pytest.mark.parametrize(
    ("count", "status", "message"),
    [
        ("torch.accelerator.device_count()", "fails", "the shares overlap|leaves samples out"),
        ("dist.get_world_size()", "cannot be judged", "share samples within an epoch"),
    ],
)
def test_an_unseeded_split_in_a_script_that_wants_two_devices(count, status, message, project):
    source = f"""
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, random_split
    dist.init_process_group("gloo")
    assert {count} >= 2
    data, _ = random_split(torch.arange(80.0).view(80, 1), [72, 8])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    sampler = DistributedSampler(data)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for rows in DataLoader(data, 12, sampler=sampler):
            model(rows).mean().backward()
            optimizer.step()
    """
    write(project / "mine.py", source)
    found = result_of(check_script, "mine.py", only="data", **SMALL).properties["data"]
    assert (found.status, bool(re.search(message, found.text))) == (status, True), found


def test_batches_that_were_fetched_ahead_of_the_stop_are_not_missed(project):
    source = """
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler
    dist.init_process_group("gloo")
    data = torch.arange(48.0).view(48, 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    sampler = DistributedSampler(data)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for rows in list(DataLoader(data, 12 // dist.get_world_size(), sampler=sampler)):
            model(rows).mean().backward()
            optimizer.step()
    """
    write(project / "mine.py", source)
    assert result_of(check_script, "mine.py", only="data", updates=6, **SMALL).verdict == "passed"


def test_writes_through_links_stay_in_the_scratch_folder(project):
    large = write(project / "data" / "large.bin", "0" * 2_000_000)
    old = write(project / "data" / "old" / "best.pt", "weeks of training")
    for number in range(600):
        (project / "data" / str(number)).touch()
    writes = """
    import os, pathlib, shutil
    torch.save(1, pathlib.Path("data/large.bin").resolve())
    open("data/large.bin", "w").write("changed")
    torch.save(1, "data/new.pt")
    if os.environ["RANK"] == "0":
        shutil.rmtree("data/old")
    open("log.txt", "a").write("more")
    assert sys.argv[1] == '{"braces": {"of": "json"}}', sys.argv
    """
    write(project / "mine.py", TINY + writes)
    result = result_of(check_script, "mine.py", '{"braces": {"of": "json"}}', "{folder}", only="ranks", **SMALL)
    assert "they drift apart" in result.properties["ranks"].text  # so it ran to its end
    assert (large.stat().st_size, (project / "data" / "new.pt").exists(), old.exists()) == (2_000_000, False, True)


@pytest.mark.parametrize(
    "statement",
    [
        "torch.save(1, file)",
        "open(file, 'w')",
        "os.remove(file)",
        "os.truncate(file, 0)",
        "os.open(file, os.O_WRONLY | os.O_APPEND | os.O_TRUNC)",
        "os.replace('log.txt', file)",
        "shutil.rmtree(os.path.dirname(file))",
        "os.symlink(file, link := f'link{os.getpid()}'); open(link, 'w')",
        "os.utime(file); torch.save(1, file)",
        "os.chmod(file, 0o600); torch.save(1, file)",
        "os.link(file, f'{file}.{os.getpid()}'); torch.save(1, file)",
        "os.link(file, link := f'link{os.getpid()}'); torch.save(1, link)",
        "os.link(file, link := f'{file}.{os.getpid()}'); open(link, 'w')",
        "shutil.move(os.path.dirname(file), 'old')",
        "os.remove('best.pt', dir_fd=os.open(os.path.dirname(file), os.O_RDONLY))",
        "os.replace('log.txt', 'best.pt', dst_dir_fd=os.open(os.path.dirname(file), os.O_RDONLY))",
        "os.open('best.pt', os.O_WRONLY | os.O_TRUNC, dir_fd=os.open(os.path.dirname(file), os.O_RDONLY))",
    ],
)
def test_a_file_outside_the_scratch_folder_is_not_destroyed(statement, project):
    best = write(project / "data" / "best.pt", "weeks of training")
    write(project / "mine.py", f"import os, shutil, sys, torch\nfile = sys.argv[1]\ntry: {statement}\nexcept: pass")
    with pytest.raises(UsageError, match=rf"would overwrite or remove {re.escape(str(best))} \(mine.py:3\)"):
        check_script("mine.py", str(best), **SMALL)
    assert best.read_text() == "weeks of training"


@pytest.mark.parametrize(
    "statement",
    [
        "open(file, 'a+').truncate(0)",
        "os.ftruncate(os.open(file, os.O_WRONLY | os.O_APPEND), 3)",
        "log = open(file, 'a'); log.truncate(0); log.write('longer than it was before'); log.close(); 1 / 0",
    ],
)
def test_a_file_that_is_truncated_while_open_is_restored(statement, project):
    log = write(project / "data" / "log", "weeks of training")
    write(project / "mine.py", f"import os, sys\nfile = sys.argv[1]\n{statement}")
    with pytest.raises(UsageError, match=f"truncated {re.escape(str(log))}, outside"):
        check_script("mine.py", str(log), **SMALL)
    assert log.read_text() == "weeks of training"


def test_a_file_is_still_guarded_after_an_append(project):
    log = write(project / "data" / "log", "weeks of training")
    write(project / "mine.py", "import sys\nfor mode in 'aw':\n    with open(sys.argv[1], mode) as f: f.write('!')")
    with pytest.raises(UsageError, match="would overwrite or remove"):
        check_script("mine.py", str(log), **SMALL)
    assert log.read_text().startswith("weeks of training!")


@pytest.mark.parametrize(
    ("command", "statement"),
    [("echo more >> $0", "open(file, 'w')"), ("cp $0 $0.new; mv $0.new $0", "os.remove(file)")],
)
def test_a_file_that_another_program_writes_meanwhile_is_not_destroyed(command, statement, project):
    best = write(project / "data" / "best.pt", "weeks of training")
    source = f"""
    import os, subprocess, sys
    file = sys.argv[1]
    subprocess.run(["sh", "-c", {command!r}, file])
    {statement}
    """
    write(project / "mine.py", source)
    with pytest.raises(UsageError, match="would overwrite or remove"):
        check_script("mine.py", str(best), world_sizes=[1])
    assert best.read_text().startswith("weeks of training")


def test_a_file_that_another_program_moves_to_the_scripts_folder_is_not_destroyed(project):
    best, backup = write(project / "data" / "old" / "best.pt", "weeks of training"), project / "data" / "backup"
    source = """
    import os, shutil, subprocess, sys
    os.mkdir(sys.argv[2])
    subprocess.run(["mv", *sys.argv[1:]])
    shutil.rmtree(sys.argv[2])
    """
    write(project / "mine.py", source)
    with pytest.raises(UsageError, match="would overwrite or remove"):
        check_script("mine.py", str(best.parent), str(backup), world_sizes=[1])
    assert (backup / "old" / "best.pt").read_text() == "weeks of training"


def test_a_link_outside_the_scratch_folder_is_not_removed(project):
    best, latest = write(project / "data" / "best.pt", "weeks of training"), project / "data" / "latest"
    latest.symlink_to(best)
    write(project / "mine.py", "import os, sys\nos.remove(sys.argv[1])")
    with pytest.raises(UsageError, match="would overwrite or remove"):
        check_script("mine.py", str(latest), **SMALL)
    assert latest.readlink() == best


def test_a_script_may_move_and_remove_what_it_made_elsewhere(project, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    old = write(elsewhere / "old", "weeks of training")
    writes = """
    import os, shutil, subprocess, tempfile
    draft = tempfile.mkdtemp(dir=sys.argv[1])
    subprocess.run(["sh", "-c", "echo unseen > $0/built", draft])
    os.link(f"{sys.argv[1]}/old", f"{draft}/linked")
    os.rename(draft, final := f"{draft}.done")
    open(f"{final}/built", "w").write("changed")
    os.symlink(final, latest := f"{draft}.latest")
    os.remove(latest)
    shutil.rmtree(final)
    """
    write(project / "mine.py", TINY + writes)
    result = result_of(check_script, "mine.py", str(elsewhere), only="ranks", **SMALL)
    assert "they drift apart" in result.properties["ranks"].text  # so it ran to its end
    assert (list(elsewhere.iterdir()), old.read_text()) == ([old], "weeks of training")


def test_a_script_may_add_to_a_log_and_a_database_elsewhere(project):
    log, database = write(project / "data" / "log", "weeks of training"), project / "data" / "runs.db"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("create table runs (name)")
    writes = """
    import sqlite3
    with open(sys.argv[1], "a") as log: log.write("!")
    with sqlite3.connect(sys.argv[2]) as connection: connection.execute("insert into runs values ('new')")
    """
    write(project / "mine.py", TINY + writes)
    result = result_of(check_script, "mine.py", str(log), str(database), "{folder}", only="ranks", **SMALL)
    assert "they drift apart" in result.properties["ranks"].text  # so it ran to its end
    assert log.read_text().startswith("weeks of training!")
    with closing(sqlite3.connect(database)) as connection:
        assert ("new",) in connection.execute("select name from runs").fetchall()


def test_a_script_may_rewrite_a_cache_and_its_own_files_elsewhere(project, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    files = [write(elsewhere / ".cache" / "index", "old"), elsewhere / "new"]
    write(project / "mine.py", TINY + r"    for file in sys.argv[1:]: open(file, 'w').write('new\0')")
    result = result_of(check_script, "mine.py", *map(str, files), only="ranks", **SMALL)
    assert [file.read_text() for file in files] == ["new\0", "new\0"]
    assert f"left 1 file outside the scratch folder, such as {files[1]}." in str(result)


@pytest.mark.parametrize(
    ("source", "arguments", "options", "message"),
    [
        ("print('last words'); 1 / 0", "", {}, r"(?s)ZeroDivisionError.*last words.*mine.py\", line 1"),
        ("import time; print('waiting'); time.sleep(99)", "", {"timeout": 2}, r"(?s)hangs.*mine.py.*waiting"),
        ("print('done')", "", {}, "ends without an update"),
        ("import os; assert os.environ['WORLD_SIZE'] == '2'", "", {"model_parallel": 2}, "ends without an update"),
        ("import torch.multiprocessing as mp; mp.spawn(print)", "", {}, "starts its own ranks"),
        (TINY, "{batch}", {}, "ignores {batch}"),
        (TINY, "{rows}", {}, "{rows} is no placeholder"),
        (TINY, "{checkpoint}", {}, "only at a restart"),
        (TINY, "", {"metric": "loss"}, "--metric needs {batch}"),
        (TINY.replace("12", "int(sys.argv[1])"), "{batch}", {"metric": "loss"}, "prints no number after"),
        (TINY, "", {"only": "resume"}, "resume needs --resume"),
        (TINY, "", {"steps": 3}, "no option steps"),
    ],
)
def test_bad_input(source, arguments, options, message, project):
    write(project / "mine.py", source)
    with pytest.raises(UsageError, match=message):
        check_script(f"mine.py {arguments}", **SMALL | options)


def test_a_script_that_never_saves_does_not_pass(project):
    write(project / "mine.py", TINY)
    result = result_of(check_script, "mine.py", resume="", only=["resume", "crash"], world_sizes=[1])
    assert result.verdict == "incomplete"
    assert "it saves nothing" in result.properties["resume"].text


def test_a_model_or_a_working_folder_that_is_too_large_is_refused(project, monkeypatch):
    write(project / "mine.py", TINY + "\n")
    write(
        project / "mine.py",
        "import psutil, types\npsutil.virtual_memory = lambda: types.SimpleNamespace(available=1)\n"
        + (project / "mine.py").read_text(),
    )
    with pytest.raises(UsageError, match="GB of memory on 3 ranks"):
        check_script("mine.py")
    monkeypatch.setattr("conformance.training.scripts.workspace.MOST_COPIED_FILES", 2)
    with pytest.raises(UsageError, match=r"pass \{folder\}"):
        check_script("mine.py")
