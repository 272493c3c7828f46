"""`certify --preload`."""

import os

import pytest

from .conftest import write

QUICK = ("--only=trainer.step", "--profile=quick")
NOTES_ITS_IMPORT = 'import os\nopen("imports", "a").write(f"{os.environ.get(\'RANK\')}\\n")\n'


@pytest.fixture
def env(tmp_path):
    path = [str(tmp_path / "lib"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)}


def library(tmp_path, name, code=""):
    write(tmp_path / "lib" / f"{name}.py", code)
    write(tmp_path / "lib" / f"{name}_lib-1.2.dist-info" / "METADATA", f"Name: {name}-lib\nVersion: 1.2")
    write(tmp_path / "lib" / f"{name}_lib-1.2.dist-info" / "top_level.txt", name)


@pytest.mark.slow
def test_only_the_fork_servers_import_it_and_the_certificate_lists_it(certify, tmp_path, env):
    library(tmp_path, "slow", f"{NOTES_ITS_IMPORT}import below\nvalue = 1")
    for name in ("below", "second", "unused"):
        library(tmp_path, name)
    write(tmp_path / "mine.py", "from slow import value\nfrom reference import make_trainer")
    result = certify("--impl=mine.py", "--preload=slow", "--preload=second", *QUICK, env=env)
    assert (result.code, result.certificate["preloaded"]) == (0, ["slow", "second"]), result.output
    assert (tmp_path / "imports").read_text().split() == ["None", "None"]
    assert {name for name in result.certificate["distributions"] if "-lib" in name} == {
        "slow-lib",
        "below-lib",
        "second-lib",
    }


def test_an_edit_after_the_preload_is_noticed(certify, tmp_path, env):
    library(tmp_path, "mine", "from reference import make_trainer\nopen(__file__, 'a').write('\\n')")
    result = certify("--impl=mine", "--preload=mine", *QUICK, env=env)
    assert result.code == 3, result.output
    assert "mine.py changed during the run" in result.output


@pytest.mark.parametrize(
    ("module", "code", "words"),
    [
        ("absent", "", "--preload absent failed: ModuleNotFoundError: No module named 'absent'"),
        ("bad", "import os\nos.environ['RANK']", "--preload bad failed: KeyError: 'RANK'"),
        ("bad", "raise SystemExit(0)", "--preload bad failed: SystemExit: 0"),
        ("bad", "import torch\ntorch.cuda.is_initialized = lambda: True", "--preload bad failed: it starts CUDA"),
        ("bad", "import signal, time\nsignal.alarm(1)\ntime.sleep(60)", "it was not imported within 120 s"),
        ("lib/bad.py", "", "preload takes the name of a module"),
    ],
)
@pytest.mark.slow
def test_a_module_that_cannot_be_preloaded_is_bad_usage(certify, tmp_path, env, module, code, words):
    library(tmp_path, "bad", code)
    result = certify(f"--preload={module}", *QUICK, env=env)
    assert result.code == 2, result.output
    assert words in result.output and "Traceback" not in result.output
    assert not (result.report / "certificate.json").exists()
