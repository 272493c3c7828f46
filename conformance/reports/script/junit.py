"""`junit.xml`: a test case for each property."""

from xml.etree.ElementTree import Element, SubElement

from ..junit import explain, finish
from .report import Report

_TAGS = {"fails": "failure", "cannot be judged": "error", "not checked": "skipped"}


def render(report: Report) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=f"torchcert run {report['script']}")
    for name, one in report["properties"].items():
        case = SubElement(suite, "testcase", classname=report["script"], name=name)
        if one["status"] == "holds":
            SubElement(case, "system-out").text = one["text"]
        else:
            explain(case, _TAGS[one["status"]], one["text"])
    reason = report["incomplete"]
    if not reason and report["verdict"] == "incomplete" and suite.find("testcase/error") is None:
        reason = "no property was checked"
    if reason:  # so that a reader of this file alone never sees green
        explain(SubElement(suite, "testcase", classname="torchcert", name="run"), "error", reason)
    return finish(root, suite, report["seconds"])
