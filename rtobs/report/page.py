"""A report: checks that make up the verdict, then sections of text, tables and figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from importlib.metadata import version

from jinja2 import Environment, PackageLoader, StrictUndefined

from rtobs.certificates.claim import Claim


class Outcome(Enum):
    PASSED = auto()
    FAILED = auto()
    WARNING = auto()
    """It fails nothing, but the page is no plain pass."""
    NOT_JUDGED = auto()
    INFORMATION = auto()

    @classmethod
    def of(cls, passed: bool) -> "Outcome":
        return cls.PASSED if passed else cls.FAILED


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Outcome
    detail: str

    def facts(self) -> dict[str, str | bool | None]:
        """As report.json holds it."""
        passed = {Outcome.PASSED: True, Outcome.FAILED: False}.get(self.outcome)
        return {"name": self.name, "passed": passed, "detail": self.detail}


def failed(checks: Sequence[Check]) -> list[Check]:
    return [check for check in checks if check.outcome is Outcome.FAILED]


@dataclass(frozen=True)
class Bullets:
    title: str
    entries: Sequence[str]


@dataclass(frozen=True)
class ReportTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Picture:
    """Made by `plots.picture`."""

    png_base64: str
    caption: str


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[str | Bullets | ReportTable | Picture]


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    checks: Sequence[Check]
    sections: Sequence[Section] = ()

    @property
    def passed(self) -> bool:
        return not failed(self.checks)

    @property
    def warnings(self) -> list[str]:
        return [check.detail for check in self.checks if check.outcome is Outcome.WARNING]

    @property
    def is_judged(self) -> bool:
        idle = Outcome.NOT_JUDGED, Outcome.INFORMATION
        return any(check.outcome not in idle for check in self.checks)

    @property
    def verdict(self) -> str:
        return "FAILED" if not self.passed else "PASSED" + " WITH WARNINGS" * bool(self.warnings)

    def html(self) -> str:
        environment = Environment(
            loader=PackageLoader("rtobs.report"), autoescape=True, undefined=StrictUndefined
        )
        return environment.get_template("page.html.j2").render(page=self, version=version("rtobs"))


def certificate_check(claim: Claim | None) -> Check:
    if claim is None:
        return Check("Certificate", Outcome.NOT_JUDGED, "not certified")
    outcome = Outcome.WARNING if claim.only_convergence else Outcome.PASSED
    return Check("Certificate", outcome, claim.headline)


def certificate_section(claim: Claim | None) -> Section:
    if claim is None:
        return Section(
            "Certificate", ["This estimator is not certified: nothing proves that it converges."]
        )
    return Section(
        "Certificate",
        [
            f"{'Regional' if claim.regional else 'Global'}: {claim.headline} The proof was checked"
            " again from the stored numbers.",
            Bullets("It assumes that", claim.assumptions),
            Bullets("It concludes that", claim.conclusions),
        ],
    )
