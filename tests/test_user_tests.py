"""The clauses in a user's own pytest run."""

import sys

from .conftest import run, write


def test_one_line_gives_a_test_for_each_clause(tmp_path):
    write(tmp_path / "known.toml", '"named.load.shape" = "broadcasts"\n"named.construct" = "stale"')
    source = """
        from torchcert import clause_tests

        only = ["named.construct", "named.groups.invalid", "named.tied", "named.load.shape"]
        test_conformance = clause_tests("torch", only=only, known_failures="known.toml")
    """
    write(tmp_path / "test_mine.py", source)
    output = run([sys.executable, "-m", "pytest", "-v", "-W", "error"], tmp_path).output
    statuses = {"construct": "FAILED", "groups.invalid": "PASSED", "tied": "FAILED", "load.shape": "XFAIL"}
    for id, status in statuses.items():
        assert f"test_conformance[named.{id}] {status}" in output
    assert "stepped once" in output
    assert "Warning" not in output
    assert "remove the entry" in output
