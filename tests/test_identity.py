"""A verdict is about the user's code: not about a package of ours with its name, and not about another version."""

import contextlib
import os
import py_compile
import shutil
import subprocess

import pytest

from conformance.errors import UsageError
from conformance.parts import catalogue
from conformance.ranks import Worlds
from conformance.runner.clause_runner import ClauseRunner
from conformance.runner.selection import choose
from conformance.runner.settings import Settings
from properties.user_tests import clause_tests

from .conftest import ROOT, Result, suite_launcher, torchcert, write

CLASH = "name of one of torchcert's packages"
ON_PATH = "import importlib, importlib.util, pkgutil, sys; sys.path.append(__file__.replace('mine.py', 'lib'))\n"
OWN = "def replicate(module): ..."
LAZY = """
    import reference

    def NamedOptimizer(*args, **kwargs):
        import helper
        return reference.NamedOptimizer(*args, **kwargs)
"""
STEP = catalogue.CLAUSES["named.step"]


def identity(impl, folder="."):
    return choose(suite_launcher(), Settings(str(impl), str(folder)))[0]


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("reference/__init__.py", "from reference import replicate"),
        ("reference.py", "importlib.import_module('reference')"),
        ("reference/named.py", "import reference.named"),
        ("reference/named.py", "importlib.import_module('.named', 'reference')"),
        ("reference.py", "importlib.__import__('reference')"),
        ("reference.py", "importlib.util.find_spec('reference')"),
        ("reference.py", "pkgutil.resolve_name('reference:replicate')"),
        ("reference.py", "exec('import reference', {})"),
        ("reference.py", "try:\n  import reference\nexcept Exception:\n  pass"),
        ("conformance/errors.py", "from conformance import errors"),
        ("properties.py", "import properties"),
        ("torchcert.py", "import torchcert"),
    ],
)
def test_an_import_that_may_mean_the_users_package_is_refused(tmp_path, file, source):
    write(tmp_path / "lib" / file, OWN)
    with pytest.raises(UsageError, match=f"{tmp_path}/lib/.*{CLASH}"):
        identity(write(tmp_path / "mine.py", f"{ON_PATH}{source}\n{OWN}"))


def test_a_folder_of_notes_and_a_copy_of_ours_do_no_harm(tmp_path):
    write(tmp_path / "reference" / "plot.py", "")
    shutil.copytree(ROOT / "reference", tmp_path / "lib" / "reference")
    write(tmp_path / "properties.py", "raise SystemExit")
    assert identity(write(tmp_path / "mine.py", f"{ON_PATH}from reference import replicate"))["parts"] == ["replicate"]
    assert identity("reference", tmp_path)["path"] == str(ROOT / "reference" / "__init__.py")


def test_a_package_called_reference_is_certified_only_by_its_path(tmp_path):
    package = tmp_path / "reference"
    write(package / "named.py", OWN)
    write(package / "__init__.py", "from .named import replicate")
    assert (identity(package)["path"], identity(package)["parts"]) == (str(package / "__init__.py"), ["replicate"])
    for impl, cause in (("reference.named", CLASH), ("reference", "give its path")):
        with pytest.raises(UsageError, match=cause):
            identity(impl, tmp_path)
    write(package / "__init__.py", "from reference import replicate")
    with pytest.raises(UsageError, match=CLASH):
        identity(package)


def test_an_import_within_a_check_is_refused_too(tmp_path):
    write(tmp_path / "lib" / "reference.py", OWN)
    body = f"  {ON_PATH}  return importlib.import_module('reference').NamedOptimizer(*args, **kwargs)"
    source = f"def NamedOptimizer(*args, **kwargs):\n{body}"
    with contextlib.closing(Worlds(suite_launcher())) as worlds:
        outcome = ClauseRunner(worlds, Settings(str(write(tmp_path / "mine.py", source)))).run(STEP)
    assert (outcome.failure, outcome.cases) == (None, 0)
    assert CLASH in outcome.usage_error


def test_a_stale_pyc_is_not_what_runs(tmp_path):
    adapter = write(tmp_path / "mine.py", "from reference import replicate  ")
    py_compile.compile(adapter)
    before = adapter.stat()
    write(adapter, "raise SystemError('the new text')")
    os.utime(adapter, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert adapter.stat().st_size == before.st_size
    with pytest.raises(UsageError, match="the new text"):
        identity(adapter)


@pytest.mark.parametrize("name", ["mine.py", "helper.py"])
def test_an_edit_that_ran_counts_though_it_is_undone(tmp_path, name):
    adapter = write(tmp_path / "mine.py", LAZY)
    write(tmp_path / "helper.py", "")
    test = clause_tests(adapter, only=STEP.id, profile="quick")
    file = tmp_path / name
    write(file, f"{file.read_text()}\nopen(__file__, 'w').write({file.read_text()!r})")
    with pytest.raises(pytest.fail.Exception, match=f"{name} changed during the run"):
        test(STEP)


def test_a_run_hashes_what_is_imported_late_and_stops_at_an_edit(tmp_path):
    write(tmp_path / "helper.py", f"{ON_PATH.replace('mine.py', 'helper.py')}import late")
    for name in ("late", "unused"):
        write(tmp_path / "lib" / f"{name}.py", "")
        write(tmp_path / "lib" / f"{name}_lib-1.2.dist-info" / "METADATA", f"Name: {name}-lib\nVersion: 1.2")
        write(tmp_path / "lib" / f"{name}_lib-1.2.dist-info" / "top_level.txt", name)
    in_named_construct = "'eps' in kwargs"
    editing = f"""\
        if {in_named_construct}:
            while not __import__("os").path.exists("counted"): __import__("time").sleep(0.01)
            open(helper.__file__, "w").write("edited = True")
        return"""
    write(tmp_path / "mine.py", LAZY.replace("        return", editing))
    options = ("--impl=mine.py", "--only=named.construct", "--only=named.step", "--profile=quick", "--jobs=1")
    with subprocess.Popen(torchcert("certify", *options), cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if "named.step" in line)
        (tmp_path / "counted").touch()
        output = job.stdout.read()
    result = Result(job.returncode, output, tmp_path / "torchcert-report")
    assert (result.code, result.certificate["verdict"]) == (3, "incomplete"), result.output
    assert "helper.py changed during the run" in result.certificate["incomplete"]
    assert [clause["status"] for clause in result.clauses.values()] == ["passed", "not-run"]
    assert result.certificate["implementation"]["source_files"] == 2  # the adapter and its helper
    assert {name: version for name, version in result.certificate["distributions"].items() if "-lib" in name} == {
        "late-lib": "1.2"
    }
