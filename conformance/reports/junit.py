"""`junit.xml`: a test case for each clause."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from conformance.verdict.certificate import Certificate, excused, unexcused

from . import terminal, wording

_COUNTS = ("cases", "inapplicable", "compared", "rewritten", "refused")


def render(certificate: Certificate) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=f"torchcert {certificate['implementation']['name']}")
    for clause in certificate["clauses"]:
        case = SubElement(suite, "testcase", classname=clause["part"], name=clause["id"], time=str(clause["seconds"]))
        properties = SubElement(case, "properties")
        for name in _COUNTS:
            if name in clause:
                SubElement(properties, "property", name=name, value=str(clause[name]))
        if clause["status"] == "failed":
            most_severe = unexcused(clause)[0]
            failure = SubElement(case, "failure", type=most_severe["kind"], message=most_severe["message"])
            failure.text = terminal.describe(clause)
        elif clause.get("stale"):
            explain(case, "failure", wording.STALE, type="stale")
        elif clause["status"] == "known-failure":
            explain(case, "skipped", f"known failure: {wording.known_line(clause)}")
        elif clause["status"] == "not-run" and excused(clause, certificate["clauses"]):
            explain(case, "skipped", clause["reason"])
        elif clause["status"] == "not-run":
            explain(case, "error", clause["reason"])
    if certificate["incomplete"]:  # so that a reader of this file alone never sees green
        explain(SubElement(suite, "testcase", classname="torchcert", name="run"), "error", certificate["incomplete"])
    return finish(root, suite, certificate["seconds"])


def finish(root: Element, suite: Element, seconds: float) -> str:
    """Counts the suite's cases, and returns the file's text."""
    for attribute, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(attribute, str(len(list(suite.iter(tag)))))
    suite.set("time", str(seconds))  # last, as `folder.py` knows this file by how it begins
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True)


def explain(case: Element, tag: str, reason: str, **attributes: str) -> None:
    """Some CI systems show the attribute, and others only the text."""
    SubElement(case, tag, attributes, message=reason).text = reason
