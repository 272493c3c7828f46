"""Two torchrun agents on loopback, as two machines would run them."""

import json
import os
import socket
import subprocess
import sys

import pytest

from .conftest import processes_in, write


def job(folder, *options, ranks=(1, 1), address="127.0.0.1"):
    with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as free:
        port = free.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        f"--master-addr={address}",
        f"--master-port={port}",
    ]
    agents = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", f"--nproc-per-node={count}", "-m", "conformance", "certify", *options],
            cwd=folder,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for node, count in enumerate(ranks)
    ]
    try:
        codes = [agent.wait(300) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    certificate = json.loads((folder / "torchcert-report" / "certificate.json").read_text())
    return codes, certificate, {clause["id"]: clause for clause in certificate["clauses"]}


def test_the_jobs_size_caps_the_run(tmp_path):
    only = ["--only=replicate.groups", "--only=replicate.tensor-parallel", "--only=named.dcp.*", "--only=named.tied"]
    only += ["--only=trainer.reorder"]
    codes, certificate, clauses = job(tmp_path, "--profile=quick", *only, ranks=(2, 1))
    assert (codes, certificate["verdict"], certificate["launcher"]) == ([0, 0], "partial", "torchrun")
    assert clauses["replicate.groups"]["world_sizes"] == [2, 3]
    assert [id for id, clause in clauses.items() if clause["status"] != "passed"] == ["replicate.tensor-parallel"]
    assert (clauses["trainer.reorder"]["world_sizes"], certificate["checkpoints_on_one_machine"]) == ([2], 2)
    assert processes_in(tmp_path) == []


@pytest.mark.slow
def test_the_master_address_may_be_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    codes, _, clauses = job(tmp_path, "--profile=quick", "--only=replicate.device-id.none", address="::1")
    assert (codes, clauses["replicate.device-id.none"]["status"]) == ([0, 0], "passed")


@pytest.mark.slow
def test_a_hang_and_a_crash_on_the_other_machine_fail_the_job(tmp_path):
    source = """
        import os, time, reference
        from reference import make_trainer

        def replicate(module, **options):
            if os.environ["RANK"] == "1":
                time.sleep(600) if "device_id" in options else os._exit(0)
            return reference.replicate(module, **options)
    """
    write(tmp_path / "mine.py", source)
    only = ["--only=replicate.device-id.none", "--only=replicate.refusals"]
    only += ["--only=trainer.reorder", f"--shared-folder={tmp_path}"]
    codes, certificate, clauses = job(tmp_path, "--impl=mine.py", "--timeout=4", "--profile=quick", *only)
    assert all(codes)
    assert certificate["verdict"] == "failed"
    shared = clauses.pop("trainer.reorder")
    assert (shared["status"], shared["world_sizes"], certificate["checkpoints_on_one_machine"]) == ("passed", [2], None)
    assert {(clause["failure"]["kind"], clause["failure"]["rank"]) for clause in clauses.values()} == {
        ("hang", 1),
        ("crash", 1),
    }
    assert "mine.py" in clauses["replicate.device-id.none"]["failure"]["details"]


@pytest.mark.slow
def test_a_lost_rank_makes_the_run_incomplete(tmp_path):
    source = """
        import os, pathlib, time, reference

        def replicate(module, **options):
            if os.environ["RANK"] == "1":  # the fork server's parent is the torchrun rank
                os.kill(int(pathlib.Path(f"/proc/{os.getppid()}/stat").read_text().split()[3]), 9)
                time.sleep(600)
            return reference.replicate(module, **options)
    """
    write(tmp_path / "mine.py", source)
    codes, certificate, clauses = job(tmp_path, "--impl=mine.py", "--only=replicate.[rs]*")
    assert all(codes)
    assert certificate["verdict"] == "incomplete"
    assert all("rank 1 of the torchrun job was lost" in clause["reason"] for clause in clauses.values())
