"""How much of what was scored is new or missing, and the summary that says so."""

from pathlib import Path

from pydantic import BaseModel

from txnflow.training.bundle.drift import Profile
from txnflow.training.config import Config
from txnflow.training.features.tokenizer import MISSING, Tokenizer
from txnflow.training.report.wording import number, percent
from txnflow.training.scoring.gathering import Gathered
from txnflow.training.sources.database import Connection, one
from txnflow.training.text import literal

_EARLIER = "(FROM history WHERE time < $first UNION ALL FROM given WHERE time < $first)"


class Novelty(BaseModel):
    """Shares of the events that got a result."""

    new_entities: float = 0.0
    """Whose entity has no event before the first of them."""
    new_counterparties: dict[str, float] = {}
    new_categories: dict[str, float] = {}
    """With a value that was absent or rare in training."""
    missing: dict[str, float] = {}


def measure_novelty(con: Connection, config: Config, found: Gathered, tokenizer: Tokenizer, now: Profile) -> Novelty:
    def shares(column: str) -> tuple[float, float]:
        mine = f"SELECT {column} FROM given SEMI JOIN chosen USING (position)"
        seen, present = one(
            con,
            f"""SELECT (SELECT count(*) FROM ({mine}) SEMI JOIN {_EARLIER} USING ({column})),
                (SELECT count({column}) FROM ({mine}))""",
            {"first": found.first},
        )
        return (present - seen) / found.rows, (found.rows - present) / found.rows

    data = config.data
    parties = {name: shares(f"p{index}") for index, name in enumerate(data.counterparties)}
    return Novelty(
        new_entities=shares("entity")[0],
        new_counterparties={name: new for name, (new, _) in parties.items()},
        new_categories={
            field.name: sum(now.counts[field.name][1 + len(field.values) :]) / found.rows
            for field in tokenizer.categories
        },
        missing={field.name: now.counts[field.name][MISSING] / found.rows for field in tokenizer.columns}
        | {name: missing for name, (_, missing) in parties.items()},
    )


class Summary(Novelty):
    output: Path | str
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
    policy: str
    """Which scores are alerts: those that are at least `threshold`, unless the model has costs."""
    written: int
    """The rows of the output, which for a queue are fewer."""

    def facts(self) -> list[tuple[str, str]]:
        alerts = f"{self.alerts:,} {self.policy} ({self.shipped} arm)"
        return [("Alerts", alerts), *super().facts()]

    def markdown(self) -> str:
        return _markdown(self, "Events")


class TargetSummary(BaseModel):
    output: Path | str
    model: str
    model_key: str
    target: str
    kind: str
    classes: list[str] | None
    shipped: str
    at: int | float | str
    rows: int
    mean: float | None
    """Of the scores, unless they are of classes."""
    skipped: int
    warnings: list[str]

    def facts(self) -> list[tuple[str, str]]:
        return [
            ("Target", f"{self.target} ({self.shipped} arm)"),
            ("Asked at", str(self.at)),
            ("Classes", ", ".join(self.classes)) if self.classes else ("Mean score", number(self.mean)),
            *([("Skipped rows", f"{self.skipped:,}")] if self.skipped else []),
        ]

    def markdown(self) -> str:
        return _markdown(self, "Entities")


def _markdown(summary: ScoringSummary | TargetSummary, what: str) -> str:
    rows = [("Model", summary.model), ("Output", str(summary.output)), *summary.facts()]
    table = markdown_table((what, f"{summary.rows:,}"), rows)
    return "\n\n".join(["# Scores", table, *(f"**Warning.** {literal(note)}" for note in summary.warnings)])


class EmbeddingSummary(Summary):
    width: int
    pretrained: bool
    """Whether the vectors are the pretrained backbone's. Else nothing was pretrained, and they have seen labels."""


def markdown_table(header: tuple[str, ...], rows: list) -> str:
    lines = [map(literal, header), ["---"] * len(header), *(map(literal, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
