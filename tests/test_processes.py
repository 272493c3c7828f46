"""What a worker inherits, and that no process outlives a run or is blamed for its pauses."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from functools import partial

import pytest
import torch.distributed as dist

from conformance.errors import CannotRun, RankFailed
from conformance.ranks import World, environment, run_on_ranks, shared_launcher, torchrun
from conformance.ranks.user_workers import Workers, describe

from .conftest import processes_in, torchcert, write


def in_a_worker(function, size=1, **options):
    with Workers(size, "cpu", 60, **options) as workers:
        workers.create(function)
        return workers.call(lambda result: result)


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds()


def job_variables(port, agent_store):
    numbers = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    elastic = {"RUN_ID": "old", "RESTART_COUNT": 0, "USE_AGENT_STORE": agent_store}
    variables = numbers | {f"TORCHELASTIC_{name}": value for name, value in elastic.items()}
    return {name: str(value) for name, value in variables.items()} | {"MASTER_ADDR": "127.0.0.1"}


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.mark.parametrize("size", [1, 3])
def test_workers_have_torchruns_variables_for_their_own_world(size, monkeypatch):
    for name, value in job_variables(1, True).items():
        monkeypatch.setenv(name, value)

    def rejoin():
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("gloo")  # by the variables alone
        names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")
        return dist.get_rank(), dist.get_world_size(), *map(os.environ.get, names)

    assert run_on_ranks(rejoin, size) == [(rank, size, str(rank), str(size), None) for rank in range(size)]


def test_local_ranks_count_within_a_machine():
    variables = environment.of_rank(3, [0, 0, 1, 1, 1], ("master", 7))
    assert (variables["LOCAL_RANK"], variables["LOCAL_WORLD_SIZE"], variables["WORLD_SIZE"]) == ("1", "3", "5")


def test_workers_never_change_their_world_size():
    with contextlib.closing(World(shared_launcher())) as world:
        assert set(world.run(os.getpid, 2)).isdisjoint(world.run(os.getpid, 3))


def test_each_call_has_the_callers_present_environment(monkeypatch):
    look = partial(os.getenv, "TORCHCERT_TEST_FLAG")
    assert in_a_worker(look) == [None]
    monkeypatch.setenv("TORCHCERT_TEST_FLAG", "on")
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    assert in_a_worker(look) == ["on"]


def test_neighbours_and_restarted_workers_order_a_set_differently():
    def order():
        return list({"weight", "bias"})

    first, second = in_a_worker(order, 2)
    assert first == second[::-1] == in_a_worker(order, restarted=True)[0][::-1]


def test_a_lambdas_traceback_shows_its_source():
    with pytest.raises(RankFailed) as caught:
        run_on_ranks(lambda: 1 / 0, 1)
    assert "lambda: 1 / 0" in describe(caught.value.failure)


def test_a_daemon_lives_as_long_as_its_worker_and_no_longer(tmp_path):
    daemon = partial(subprocess.call, ["setsid", "--fork", "sh", "-c", "setsid sleep 600 & sleep 600"], cwd=tmp_path)
    with contextlib.closing(World(shared_launcher())) as world:
        world.run(daemon)
        assert eventually(lambda: len(processes_in(tmp_path)) >= 2)
        run_on_ranks(int, 1)  # another worker ends
        assert len(processes_in(tmp_path)) >= 2
    assert processes_in(tmp_path) == []


@pytest.mark.slow
def test_a_pause_of_the_supervisor_is_no_hang_and_its_death_ends_all(tmp_path):
    source = """
        import pathlib, time, reference

        def NamedOptimizer(*args, **kwargs):
            pathlib.Path("entered").touch()
            while not pathlib.Path("go").exists():
                time.sleep(0.05)
            return reference.NamedOptimizer(*args, **kwargs)

    """
    write(tmp_path / "mine.py", source)
    options = ("--impl=mine.py", "--only=named.groups.generator", "--only=named.tied", "--jobs=1", "--timeout=5")
    with subprocess.Popen(
        torchcert("certify", *options), cwd=tmp_path, stdout=subprocess.PIPE, text=True, process_group=0
    ) as job:
        assert eventually((tmp_path / "entered").exists)
        os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(5.5)
        os.killpg(job.pid, signal.SIGCONT)
        time.sleep(0.2)
        (tmp_path / "go").touch()
        progress = next(line for line in job.stdout if "named." in line)
        job.kill()
    assert "passed" in progress
    assert eventually(lambda: not processes_in(tmp_path))


@pytest.mark.parametrize("missing", ["RANK", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", None])
def test_variables_that_are_left_over_are_no_job(missing, free_port, monkeypatch):
    for name, value in job_variables(free_port, True).items():
        if name != missing:
            monkeypatch.setenv(name, value)
    assert torchrun.job() is None
    assert (missing or "nothing listens") in torchrun.left_over()


def test_ranks_that_never_come_are_not_waited_for(free_port, monkeypatch):
    for name, value in job_variables(free_port, False).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torchrun, "_store", lambda: time.sleep(600))
    with pytest.raises(CannotRun, match="did not meet within 1 s"):
        torchrun.TorchrunLauncher(shared_launcher(), 2).connect(1)


def test_the_wait_for_ranks_obeys_sigterm(free_port, tmp_path):
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", free_port)) == 0

    env = os.environ | job_variables(free_port, False)
    with subprocess.Popen(torchcert("certify", "--only=named.tied"), cwd=tmp_path, env=env) as job:
        try:
            assert eventually(listens)
            job.terminate()
            assert job.wait(60) == 3
        finally:
            job.kill()
    assert processes_in(tmp_path) == []
