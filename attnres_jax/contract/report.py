"""What the checks report."""

from typing import Literal

from attnres_jax.records.files import Record


class SourceLine(Record):
    """A line of a scheme's source."""

    member: str
    """The method that it belongs to, such as `read`."""

    file: str
    """The file, or the cell of a notebook."""

    line: int
    """It counts from 1."""


class Finding(Record):
    severity: Literal["failure", "warning"]
    """A failure breaks the contract. A warning is something that the author may not have meant."""

    place: SourceLine

    message: str
    """What is wrong, and then the remedy."""

    def __str__(self) -> str:
        return f"{self.place.file}:{self.place.line}, in {self.place.member}: {self.message}"


class Report(Record):
    """What the checks found in one scheme, sublayer or optimizer."""

    scheme: str
    """Its name."""

    kind: str = "scheme"

    findings: dict[str, list[Finding]]
    """The findings of each check that ran, by its name. A check that had nothing to say has an empty list."""

    skipped: list[str]
    """The checks that could not run, as the scheme failed before them."""

    @property
    def failures(self) -> list[Finding]:
        """The findings that break the contract."""
        return [finding for found in self.findings.values() for finding in found if finding.severity == "failure"]

    @property
    def warnings(self) -> list[Finding]:
        """The other findings."""
        return [finding for found in self.findings.values() for finding in found if finding.severity == "warning"]


def failure(place: SourceLine, message: str) -> Finding:
    """Returns a finding that breaks the contract."""
    return Finding(severity="failure", place=place, message=message)


def warning(place: SourceLine, message: str) -> Finding:
    """Returns a finding that does not."""
    return Finding(severity="warning", place=place, message=message)
