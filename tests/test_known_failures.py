"""Known-failure files, and the verdicts that follow from them."""

import tomllib
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from conformance import cli
from conformance.causes import Cause
from conformance.errors import Failure, UsageError
from conformance.parts import catalogue
from conformance.reports import html, junit, terminal, wording
from conformance.verdict import certificate, known_failures
from conformance.verdict.clause_entry import clause_entry
from conformance.verdict.known_failures import KnownFailure
from conformance.verdict.outcome import Outcome, Trial

from .conftest import ROOT

TIED = catalogue.CLAUSES["named.tied"]


def read(tmp_path, content, torch="2.13.0+cpu"):
    (tmp_path / "known.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return known_failures.read(tmp_path / "known.toml", torch)


@pytest.mark.parametrize(
    "content",
    [
        '["named.init-state"]\nreason = "é"\n["named.init-state.pure"]\nreason = "é"',
        '\ufeff["named.init-state"]\r\nreason = """\r\né\r\n"""\r\n["named.init-state.pure"]\r\nreason = "é"',
        '[named.init-state]\nreason = "é"\n[named.init-state.pure]\nreason = "é"',
        '"named.init-state" = "é"\nnamed.init-state.pure = "é"',
    ],
)
def test_spellings_read_the_same(tmp_path, content):
    assert read(tmp_path, content) == {
        "named.init-state": KnownFailure("é"),
        "named.init-state.pure": KnownFailure("é"),
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('"named.load.atomik" = "r"', "nearest is 'named.load.atomic'"),
        ('["named.tied"]', "needs a reason"),
        ('"named.tied" = " "', "needs a reason"),
        ('["named.tied"]\nreason = "r"\nreson = "r"', "unknown key 'reson'"),
        ('["named.tied"]\nreason = "r"\ntorch = 2.13', "takes a range"),
        ('["named.tied"]\nreason = "r"\nallow = "hang"', "takes a list"),
        ('["named.tied"]\nreason = "r"\ncategory = "bug"', "one of defect, by-design, not-offered, set-up"),
        ('["named.tied"]\nreason = "r"\ncategory = true', "category = True: it takes a text"),
        ('["named.tied"]\nreason = "r"\ncategory = "by-design"', "needs documented"),
        ('["named.tied"]\nreason = "r"\ndocumented = " "', "not empty"),
        ('["named.tied"]\nreason = "r"\nupstream = 2343', "upstream = 2343"),
        ('["named.tied"]\nreason = "r"\nupstream = "javascript:alert(1)"', "takes one address"),
        ('["named.tied"]\nreason = "r"\nupstream = "https://a.example https://b.example"', "takes one address"),
        ('"named.tied" = "r"\nnamed.tied = "r"', "twice"),
        ("format = 2", "format 2"),
        ("[", "known.toml"),
        ('"named.tied" = "r"'.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(("torch", "applies"), [("2.12.1", False), ("2.13.0a0+git1", True), ("2.14.0", False)])
def test_an_entry_may_be_for_some_versions(tmp_path, torch, applies):
    assert bool(read(tmp_path, '["named.tied"]\nreason = "r"\ntorch = ">=2.13,<2.14"', torch)) == applies


@pytest.mark.parametrize(
    ("versions", "torch", "applies"),
    [
        ("==2.13.0+cpu", "2.13.0+cpu", True),
        ("==2.13.0+cpu", "2.13.0+cu128", False),
        ("!=2.13.0+cpu", "2.13.0+cpu", False),
        ("===2.13.0+cpu", "2.13.0+cpu", True),
        ("==2.13.0a0", "2.13.0a0+git1", True),
        (">=2.13,<2.14.0.dev5", "2.14.0.dev4+cpu", True),
        ("==2.13.*", "2.13.1+cpu", True),
    ],
)
def test_a_version_may_name_a_build_or_a_pre_release(tmp_path, versions, torch, applies):
    assert bool(read(tmp_path, f'["named.tied"]\nreason = "r"\ntorch = "{versions}"', torch)) == applies


def test_an_entry_for_another_torch_excuses_nothing_and_is_shown(tmp_path):
    read(tmp_path, '["named.tied"]\nreason = "r"\ntorch = "<2"')
    known = known_failures.read_all(tmp_path / "known.toml", "2.13.0")[TIED.id]
    failing, passing = (clause_entry(TIED, outcome, known, True) for outcome in (failed(), PASSED))
    assert (failing["status"], passing["status"], "stale" in passing) == ("failed", "passed", False)
    assert "only for torch <2" in terminal.describe(failing)
    assert wording.caveats({"clauses": [passing], "narrowed": [], "incomplete": ""}) == [
        "Not applied: named.tied: its known-failure entry is only for torch <2"
    ]


def failed(kind="mismatch", message="m"):
    return Outcome(
        TIED.id, 1, failure=Failure(kind, message, Cause(kind, "raises")), witness=[Trial(TIED.pinned[0], 1)]
    )


PASSED, LOST, CAPPED = Outcome(TIED.id, 5, compared=5), Outcome(TIED.id, not_run="lost"), Outcome(TIED.id, left_out=1)


@pytest.mark.parametrize(
    ("outcomes", "narrowed", "verdict"),
    [
        ([(PASSED, None)], False, "certified"),
        ([(PASSED, None), (failed(), KnownFailure("r"))], False, "known-failures"),
        ([(failed(), KnownFailure("r"))], True, "partial"),
        ([(PASSED, None), (CAPPED, None)], True, "partial"),
        ([(PASSED, KnownFailure("r"))], True, "partial"),  # it has not passed all of its cases
        ([(PASSED, None), (LOST, KnownFailure("r"))], True, "incomplete"),
        ([], False, "incomplete"),
        ([(LOST, None), (failed(), None)], True, "failed"),
        ([(failed("crash"), KnownFailure("r", ("hang",)))], False, "failed"),
        ([(PASSED, KnownFailure("r"))], False, "failed"),
    ],
)
def test_the_first_verdict_that_applies_wins(outcomes, narrowed, verdict):
    entries = [clause_entry(TIED, outcome, known, not narrowed) for outcome, known in outcomes]
    assert certificate.verdict({"clauses": entries, "incomplete": "", "narrowed": narrowed}) == verdict


def test_a_starting_file_excuses_what_failed(tmp_path):
    entry = clause_entry(TIED, failed("hang", 'a "quote" \\ 😀\nmore'), None, True)
    assert read(tmp_path, known_failures.starting_file({"clauses": [entry]})) == {
        TIED.id: KnownFailure('a "quote" \\ 😀', ("hang",), causes=("hang",))
    }


REPORT = "https://tracker.example/?id=1&all"
EXPLAINED = KnownFailure("It steps twice.", category="by-design", documented="its <manual>", upstream=REPORT)


def test_what_explains_a_failure_goes_through_the_certificate_and_back(tmp_path):
    entry = clause_entry(TIED, failed(), EXPLAINED, True)
    assert entry["status"] == "known-failure"
    assert {key: value for key, value in entry.items() if key.startswith("known_failure")} == {
        "known_failure": "It steps twice.",
        "known_failure_category": "by-design",
        "known_failure_documented": "its <manual>",
        "known_failure_upstream": REPORT,
    }
    again = read(tmp_path, known_failures.starting_file({"clauses": [entry]}))[TIED.id]
    assert again == replace(EXPLAINED, causes=("mismatch",))


def test_a_plain_entry_adds_no_key_and_no_words():
    entry = clause_entry(TIED, failed(), KnownFailure("r"), True)
    assert [key for key in entry if key.startswith("known_failure")] == ["known_failure"]
    assert wording.known_line(entry) == "r"


def test_a_category_excuses_nothing():
    assert clause_entry(TIED, failed("crash"), EXPLAINED, True)["status"] == "failed"


@pytest.mark.parametrize("category", known_failures.CATEGORIES)
def test_each_category_has_its_words(category):
    assert wording.known_reason({"known_failure": "r", "known_failure_category": category}) != "r"


def test_the_reports_show_what_explains_a_failure():
    found = certificate.read(ROOT / "tests" / "stored" / "68b5b15")
    found["clauses"] = [clause_entry(TIED, failed(), EXPLAINED, True)]
    skipped = ElementTree.fromstring(junit.render(found)).find(".//skipped")
    assert skipped.text == (
        f"known failure: By design. It steps twice. (Documented in: its <manual>) Upstream report: {REPORT}"
    )
    assert (
        "By design. It steps twice. (Documented in: its &lt;manual&gt;) "
        '<a href="https://tracker.example/?id=1&amp;all">Upstream report</a>'
    ) in html.render(found, {})


def test_the_command_never_overwrites(tmp_path):
    arguments = ["known-failures", str(ROOT / "tests" / "stored"), "-o", str(tmp_path / "known.toml")]
    assert cli.main(arguments) == 0
    assert "named.tied" in tomllib.loads((tmp_path / "known.toml").read_text())
    assert cli.main(arguments) == 2


def test_the_bundled_files_are_valid():
    files = list((ROOT / "conformance" / "adapters" / "known_failures").glob("*.toml"))
    assert files
    assert all(known_failures.read(file, "2.13.0") for file in files)


def test_each_bundled_entry_says_whether_it_is_a_defect():
    for file in (ROOT / "conformance" / "adapters" / "known_failures").glob("*.toml"):
        for id, entry in known_failures.read_all(file, "2.13.0").items():
            assert entry.category, f"{file.name}: {id}"
