"""What `score` and `embed` say about the file that they wrote."""

import re
from pathlib import Path

from txnflow.training.report.wording import percent
from txnflow.training.scoring.coverage import Novelty


class Summary(Novelty):
    output: Path
    model: str
    model_key: str
    rows: int
    skipped: int
    warnings: list[str]

    def facts(self) -> list[tuple[str, str]]:
        def listed(shares: dict[str, float]) -> str:
            return ", ".join(f"{name} {percent(share)}" for name, share in shares.items() if share) or "none"

        return [
            *([("Skipped rows", f"{self.skipped:,}")] if self.skipped else []),
            ("New entities", percent(self.new_entities) if self.new_entities else "none"),
            *([("New counterparties", listed(self.new_counterparties))] if self.new_counterparties else []),
            *([("Rare or new categories", listed(self.new_categories))] if self.new_categories else []),
            ("Missing values", listed(self.missing)),
        ]


class ScoringSummary(Summary):
    shipped: str
    threshold: float
    alerts: int
    """How many scores are at least `threshold`."""

    def facts(self) -> list[tuple[str, str]]:
        alerts = f"{self.alerts:,} at or above the threshold of {self.threshold:.4g} ({self.shipped} arm)"
        return [("Alerts", alerts), *super().facts()]

    def markdown(self) -> str:
        rows = [("Model", self.model), ("Output", str(self.output)), *self.facts()]
        table = markdown_table(("Events", f"{self.rows:,}"), rows)
        return "\n\n".join(["# Scores", table, *(f"**Warning.** {literal(note)}" for note in self.warnings)])


class EmbeddingSummary(Summary):
    width: int
    pretrained: bool
    """Whether the vectors are the pretrained backbone's. Else nothing was pretrained, and they have seen labels."""


def literal(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~$!#@:]", lambda found: f"\\{found[0]}", " ".join(text.split()))


def markdown_table(header: tuple[str, ...], rows: list) -> str:
    lines = [map(literal, header), ["---"] * len(header), *(map(literal, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
