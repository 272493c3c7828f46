"""Generated cases for the clauses."""

from pathlib import Path

# The test that each job of `certify` runs. The command line hands it to the runner, which is a layer below.
CLAUSE_TEST_FILE = Path(__file__).resolve().with_name("test_clauses.py")
