"""The clauses in a user's own pytest run."""

import os
import sys
from pathlib import Path

import pytest

from conformance.ranks import run_on_ranks
from torchcert import clause_tests

from .conftest import run, write


@pytest.mark.slow
def test_one_line_gives_a_test_for_each_clause(tmp_path):
    write(tmp_path / "known.toml", '"named.load.shape" = "broadcasts"\n"named.construct" = "stale"')
    source = """
        from torchcert import clause_tests

        test_core = clause_tests("torch", only=["named.construct", "named.groups.invalid"], known_failures="known.toml")
        test_strict = clause_tests(
            "torch", only=["named.tied", "named.load.shape"], known_failures="known.toml", profile="quick"
        )
    """
    write(tmp_path / "test_mine.py", source)
    output = run([sys.executable, "-m", "pytest", "-v", "-W", "error"], tmp_path).output
    statuses = {"construct": "FAILED", "groups.invalid": "PASSED", "tied": "FAILED", "load.shape": "XFAIL"}
    for id, status in statuses.items():
        assert f"[named.{id}] {status}" in output
    assert "stepped once" in output
    assert "Warning" not in output
    assert "remove the entry" in output


def test_a_worker_that_imports_the_test_module_starts_no_processes_of_its_own():
    def children_after_import():
        clause_tests("reference")
        return Path(f"/proc/self/task/{os.getpid()}/children").read_text()

    assert run_on_ranks(children_after_import, world_size=1) == [""]
