"""The bundled adapters, their survey, and the adapter that the manual shows."""

import json

import pytest

from conformance.implementation import ADAPTERS, PARTS, bundled

from . import survey_implementations as survey
from .conftest import ROOT, write

EXAMPLE = ROOT / "examples" / "my_trainer.py"


def test_the_documented_trainer_passes_the_core(certify):
    result = certify(f"--impl={EXAMPLE}", "--profile=quick", "--level=core")
    assert result.certificate["parts"] == ["trainer"]
    assert {clause["status"] for clause in result.clauses.values()} == {"passed"}, result.output
    assert result.code == 0


def test_the_manual_shows_that_trainer():
    code = EXAMPLE.read_text().partition("\n\n")[2]
    assert f"```python\n{code}```" in (ROOT / "docs" / "certify-a-trainer.md").read_text()


@pytest.mark.parametrize("name", sorted(bundled().keys() - {"reference"}))
def test_each_adapter_has_its_known_failures_and_its_row(name):
    assert (ADAPTERS / "known_failures" / f"{name}.toml").exists()
    assert f"`{name}`" in (ROOT / "docs" / "implementations.md").read_text().partition("\n## ")[0]


def test_the_matrix_leads_with_silent_failures_and_shows_blocked_clauses():
    def clause(name, status, harm=None):
        return {"id": name, "part": "trainer", "level": "strict", "status": status, "failure": {"harm": harm}}

    harms = {"c": "not-offered", "d": "raises", "e": "lost-state", "f": "wrong-numbers"}
    clauses = [clause("a", "passed"), clause("b", "not-run")]
    clauses += [clause(name, "known-failure", harm) for name, harm in harms.items()]
    assert survey.part_table("trainer", {"mine": {"parts": ["trainer"], "clauses": clauses}}).splitlines()[2:] == [
        "| `f` | strict | **wrong** |",
        "| `e` | strict | **lost** |",
        "| `d` | strict | raises |",
        "| `c` | strict | not offered |",
        "| `a` | strict | pass |",
        "| `b` | strict | blocked |",
        "| passed |  | 1 of 6 |",
    ]


@pytest.fixture
def surveyed(monkeypatch, tmp_path):
    """Runs the survey with made-up certificates. Returns the names that it certified, and the page."""
    page = write(tmp_path / "page.md", f"{survey.BEGIN}old\n{survey.END}")

    def run(*names, verdict="certified"):
        certified = []

        def certify(name, folder, jobs):
            certified.append(name)
            found = {"format": 1, "verdict": verdict, "implementation": {"name": name}, "clauses": []}
            found |= {"level": "strict", "parts": list(PARTS), "unclaimed_parts": [], "profile": "certify"}
            write(folder / "certificate.json", json.dumps(found | {"versions": {"torch": "2"}, "device": "cpu"}))

        monkeypatch.setattr(survey, "certify", certify)
        survey.main([f"--reports={tmp_path}", f"--page={page}", *names])
        return certified, page.read_text()

    return run


def test_a_survey_of_some_names_writes_the_matrix_only_with_all_certificates(surveyed):
    *others, last = survey.names()
    certified, page = surveyed(*others)
    assert certified == others and "old" in page
    certified, page = surveyed(last)
    assert certified == [last] and "old" not in page


def test_a_survey_reuses_good_certificates_and_makes_an_interrupted_one_again(surveyed):
    surveyed("fabric")
    with pytest.raises(SystemExit, match="incomplete"):
        surveyed("megatron", verdict="incomplete")
    certified, _ = surveyed("--reuse", "fabric", "megatron")
    assert certified == ["megatron"]


def test_a_survey_of_some_names_fails_for_a_bad_verdict_or_name(surveyed):
    with pytest.raises(SystemExit, match=r"^fabric: its verdict is failed[^\n]*$"):
        surveyed("fabric", verdict="failed")
    with pytest.raises(SystemExit, match=r"^2$"):
        surveyed("fabrik")
