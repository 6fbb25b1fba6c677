"""What input validation finds, and the one rule for when that stops a job."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from txnflow.errors import DataError, switch_argument

Severity = Literal["error", "warning"]
Subject = Literal["history", "labels", "ids", "values", "side table"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    """An error means that results would be wrong, and a warning that the data has only drifted."""
    subject: Subject
    message: str
    """It names the cause and the cure."""
    days: range | None = None
    """If it concerns only a run of days, those. They count from 1970."""

    @property
    def is_error(self) -> bool:
        return self.severity == "error"


class InvalidInput(DataError):
    """The tables can be read, but would give wrong results."""


def refuse_errors(findings: Sequence[Finding], force: bool, how_to_force: str = "") -> None:
    """Raise if any finding is an error. With `force` the caller goes on, and shows them all as warnings."""
    errors = [finding.message for finding in findings if finding.is_error]
    if errors and not force:
        how_to_force = how_to_force or switch_argument("force")
        raise InvalidInput("\n".join([*errors, f"To accept wrong results and go on: {how_to_force}"]))
