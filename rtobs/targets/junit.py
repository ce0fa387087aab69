"""A verdict as JUnit XML, which CI servers display."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rtobs.report.page import Outcome, Page

_TAGS = {Outcome.FAILED: "failure", Outcome.NOT_JUDGED: "skipped"}


def junit_xml(page: Page) -> bytes:
    name = _legal(f"rtobs.{page.title}")
    suite = Element("testsuite", name=name)
    for check in page.checks:
        if check.outcome is Outcome.INFORMATION:
            continue
        case = SubElement(suite, "testcase", classname=name, name=_legal(check.name))
        if check.outcome in _TAGS:
            SubElement(case, _TAGS[check.outcome], message=_legal(check.detail))
        SubElement(case, "system-out").text = _legal(check.detail)
    counts = {
        "tests": "testcase",
        "failures": "*/failure",
        "skipped": "*/skipped",
        "errors": "*/error",
    }
    suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counts.items()}
    root = Element("testsuites")
    root.append(suite)
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _legal(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
