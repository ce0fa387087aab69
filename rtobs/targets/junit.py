"""A verdict as JUnit XML, which CI servers display."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rtobs.report.page import Page


def junit_xml(page: Page) -> bytes:
    name = _legal(f"rtobs.{page.title}")
    suite = Element("testsuite", name=name)
    for check in page.checks:
        unjudged = check.detail.startswith(("not judged", "not certified"))
        if check.passed is None and not unjudged:
            continue
        case = SubElement(suite, "testcase", classname=name, name=_legal(check.name))
        if not check.passed:
            SubElement(case, "skipped" if unjudged else "failure", message=_legal(check.detail))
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
