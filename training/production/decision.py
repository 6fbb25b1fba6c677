"""promotion.json: whether a challenger became the champion, and the evidence."""

from datetime import datetime

from pydantic import BaseModel

from txnflow.training.bundle.drift import Drift
from txnflow.training.report.wording import count, number, percent, signed
from txnflow.training.scoring.summary import literal, markdown_table
from txnflow.training.store.files import Document
from txnflow.training.tracking.registry import Version

PROMOTION = "promotion.json"


class Comparison(BaseModel):
    """Average precision on the matured events of the challenger's test period that neither was fitted on."""

    start: int | float | str
    end: int | float | str
    events: int
    frauds: int
    entities_with_fraud: int
    challenger: float | None = None
    champion: float | None = None
    difference: float | None = None
    at_least: float | None = None
    """The difference was at least this in `confidence` of the resamples of the entities."""
    resamples: int = 0


class Decision(Document):
    decided: datetime
    promoted: bool
    qualifies: bool
    """Whether the challenger earned the alias. It gets it only if promotion is enabled."""
    reason: str
    enabled: bool
    margin: float
    confidence: float
    challenger: Version
    champion: Version | None
    """As it was before the decision."""
    comparison: Comparison | None = None
    drift: list[Drift] = []
    """From the champion's training period to the events since the comparison's start."""
    warnings: list[str] = []

    @property
    def headline(self) -> str:
        if self.promoted:
            return f"{self.challenger} is the new champion"
        return f"{self.champion} stays the champion" if self.champion else "There is no champion yet"

    def evidence(self) -> list[tuple[str, str]]:
        found = self.comparison
        if not found or not self.champion:
            return []
        rows = [
            ("Compared on", f"{count(found.events, 'event')} and {count(found.frauds, 'fraud')}"),
            ("From", f"{_short(found.start)} to {_short(found.end)}"),
            (f"Average precision of the challenger, {self.challenger}", number(found.challenger)),
            (f"Average precision of the champion, {self.champion}", number(found.champion)),
            ("Difference", signed(found.difference)),
            (f"At least, with {100 * self.confidence:g}% confidence", signed(found.at_least)),
            ("Needed", f"above {signed(self.margin)}"),
        ]
        return rows if found.difference is not None else rows[: 2 if found.events else 0]

    def drift_table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        return ("Field", "Drift", "PSI", "Values that moved most", "In training", "Now"), [
            (d.field, d.level, number(d.psi), d.values, percent(d.share_then), percent(d.share_now)) for d in self.drift
        ]

    def markdown(self) -> str:
        parts = [f"# {literal(self.headline)}", literal(self.reason)]
        parts += [f"**Warning.** {literal(warning)}" for warning in self.warnings]
        if rows := self.evidence():
            parts.append(markdown_table(rows[0], rows[1:]))
        if self.drift:
            parts += ["## Drift since the champion's training", markdown_table(*self.drift_table())]
        return "\n\n".join(parts) + "\n"


def _short(moment: int | float | str) -> str:
    return moment[:16].replace("T", " ") if isinstance(moment, str) else str(round(moment, 2))
