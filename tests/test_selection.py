"""Loading an implementation, and choosing its clauses."""

import pytest

from conformance.errors import UsageError
from conformance.runner.selection import choose
from conformance.runner.settings import Settings

from .conftest import suite_launcher, write


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("x = (", {}, "SyntaxError"),
        ("import os; os._exit(0)", {}, "exited with code 0"),
        ("raise SystemExit(0)", {}, "SystemExit"),
        ("x = 1", {}, "claims no part"),
        ("replicate = None", {}, "cannot be called"),
        ("functional_optim_map = {}", {}, "lacks register_functional_optim, as_functional_optim"),
        ("from reference import replicate", {"parts": ("functional",)}, "does not claim functional"),
        ("from reference import replicate", {"only": ("named.*",)}, "matches no clause"),
        ("from reference import *", {"only": ("named.tied",), "level": "core"}, "matches no clause"),
    ],
)
def test_the_cause_is_named(tmp_path, source, options, cause):
    with pytest.raises(UsageError, match=cause):
        choose(suite_launcher(), Settings(str(write(tmp_path / "mine.py", source)), **options))


@pytest.mark.parametrize(("impl", "cause"), [("referense", "none of reference"), ("gone.py", "not a Python file")])
def test_an_implementation_that_is_not_there(impl, cause):
    with pytest.raises(UsageError, match=cause):
        choose(suite_launcher(), Settings(impl))


def test_our_reference_is_never_certified_in_place_of_the_users_own(tmp_path):
    write(tmp_path / "reference.py", "def replicate(module): ...")
    with pytest.raises(UsageError, match="name of one of torchcert's packages"):
        choose(suite_launcher(), Settings(str(write(tmp_path / "mine.py", "from reference import replicate"))))


def test_the_digest_follows_the_files_beside_the_adapter(tmp_path):
    adapter = write(tmp_path / "mine.py", "import helper\nfrom reference import replicate")
    digests = []
    for text in ("x = 1", "x = 22", "x = 1"):
        write(tmp_path / "helper.py", text)
        digests.append(choose(suite_launcher(), Settings(str(adapter)))[0]["sha256"])
    assert digests[0] == digests[2] != digests[1]
