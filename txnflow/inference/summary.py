"""What `score` and `embed` report about a job, such as how much of its input was new or missing."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from txnflow.data.database import one
from txnflow.evaluation.report.wording import number, percent
from txnflow.features.periods import DAY, show_time
from txnflow.features.tokenizer import MISSING
from txnflow.inference.scorer import SCORE, Results
from txnflow.text import escape_markdown

_EARLIER = "(FROM history WHERE time < $first UNION ALL FROM given WHERE time < $first)"
_NEW_FOR = 30 * DAY


class ScoringSummary(BaseModel):
    """Its JSON has only the fields that apply to the job."""

    output: str
    model: str
    model_key: str
    rows: int
    skipped: int
    warnings: list[str]
    filtered: int = 0
    """The rows that `data.where` left out, and those that a later row with the same id replaced."""
    superseded: int = 0

    # For scores.
    shipped: str | None = None
    written: int | None = None
    """The rows of the output, which for a queue are fewer than were scored."""

    # Where there are alerts.
    threshold: float | None = None
    alerts: int | None = None
    policy: str | None = None
    """Which scores are alerts: those that are at least `threshold`, unless the model has costs."""

    # For events, as shares of those that got a result.
    new_entities: float | None = None
    """Whose entity has no event before the first of them; or with a result for each entity, before the last 30 days."""
    new_counterparties: dict[str, float] = {}
    new_categories: dict[str, float] = {}
    """With a value that was absent or rare in training."""
    missing: dict[str, float] = {}

    # For a target.
    target: str | None = None
    kind: str | None = None
    classes: list[str] | None = None
    at: int | float | str | None = None
    mean: float | None = None
    """Of the scores that were written, unless they are of classes."""

    # For embeddings.
    width: int | None = None
    pretrained: bool | None = None
    """Whether the vectors are the pretrained backbone's. Else nothing was pretrained, and they have seen labels."""

    @property
    def noun(self) -> str:
        return "events" if self.at is None else "entities"

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def facts(self) -> list[tuple[str, str]]:
        facts = []
        if self.target:
            facts.append(("Target", f"{self.target} ({self.shipped} model)"))
        if self.at is not None:
            facts.append(("Cutoff", str(self.at)))
        if self.classes and self.at is not None:  # they are the order of an entity's probabilities
            facts.append(("Classes", ", ".join(self.classes)))
        if self.mean is not None:
            facts.append(("Mean score", number(self.mean)))
        if self.alerts is not None:
            facts.append(("Alerts", f"{self.alerts:,} {self.policy} ({self.shipped} model)"))
        if self.skipped:
            facts.append(("Skipped rows", f"{self.skipped:,}"))
        if self.filtered:
            facts.append(("Left out by data.where", f"{self.filtered:,}"))
        if self.superseded:
            facts.append(("Replaced by a later row", f"{self.superseded:,}"))
        if self.new_entities is None:
            return facts
        facts.append(("New entities", percent(self.new_entities) if self.new_entities else "none"))
        if self.new_counterparties:
            facts.append(("New counterparties", _format_shares(self.new_counterparties)))
        if self.new_categories:
            facts.append(("Rare or new categories", _format_shares(self.new_categories)))
        return [*facts, ("Missing values", _format_shares(self.missing))]

    def markdown(self) -> str:
        rows = [("Model", self.model), ("Output", self.output), *self.facts()]
        table = markdown_table((self.noun.capitalize(), f"{self.rows:,}"), rows)
        warnings = [f"**Warning.** {escape_markdown(warning)}" for warning in self.warnings]
        return "\n\n".join(["# Scores", table, *warnings])


def summarize(results: Results) -> dict[str, Any]:
    """The fields of `ScoringSummary` that come from the results."""
    examples = results.examples
    fields: dict[str, Any] = {"rows": examples.count}
    table = examples.input_events.table
    if table.filtered_rows:
        fields |= {"filtered": table.filtered, "superseded": table.superseded}
    if examples.cutoff is None:
        fields |= _novelty(results)
    if examples.task is None:
        return fields | {"width": results.values.shape[1], "pretrained": examples.model.is_pretrained}
    fields |= {"shipped": examples.task.candidates.shipped, "written": examples.count}
    if examples.task.target:
        output = examples.task.output
        fields |= {"target": examples.task.target, "kind": output.kind, "classes": output.classes}
    if results.policy and results.alerts is not None:
        policy = results.policy
        fields |= {"threshold": policy.threshold, "policy": policy.describe(), "alerts": int(results.alerts.sum())}
    return fields


def summarize_output(results: Results, output: pa.Table) -> dict[str, Any]:
    """The fields that come from the rows of a queue or of a target."""
    if results.examples.cutoff is None:
        return {"written": len(output)}
    task = results.task
    return {
        "at": show_time(results.examples.cutoff, results.examples.config.data.time_unit),
        "rows": len(output),
        "written": len(output),
        "mean": pc.mean(output[SCORE]).as_py() if task.output.is_scalar else None,
    }


def _novelty(results: Results) -> dict[str, Any]:
    events = results.examples.input_events
    if not events.rows:
        return {"new_entities": 0.0, "new_counterparties": {}, "new_categories": {}, "missing": {}}

    reader = results.examples.reader
    start = events.first
    if reader.last_event_only and reader.since is None:  # The first of the last events may be years old.
        start = (events.last if reader.at is None else reader.at) - _NEW_FOR

    def new_and_missing(column: str) -> tuple[float, float]:
        scored = f"SELECT {column} FROM given SEMI JOIN chosen USING (position)"
        seen, present = one(
            results.con,
            f"""SELECT (SELECT count(*) FROM ({scored}) SEMI JOIN {_EARLIER} USING ({column})),
                (SELECT count({column}) FROM ({scored}))""",
            {"first": start},
        )
        return (present - seen) / events.rows, (events.rows - present) / events.rows

    tokenizer = results.examples.model.tokenizer
    counts = results.token_counts
    counterparties = results.examples.config.data.counterparties
    parties = {name: new_and_missing(f"p{index}") for index, name in enumerate(counterparties)}
    return {
        "new_entities": new_and_missing("entity")[0],
        "new_counterparties": {name: new for name, (new, _) in parties.items()},
        "new_categories": {
            field.name: sum(counts[field.name][field.first_rare_token :]) / events.rows
            for field in tokenizer.categorical_fields
        },
        "missing": {field.name: counts[field.name][MISSING] / events.rows for field in tokenizer.columns}
        | {name: missing for name, (_, missing) in parties.items()},
    }


def _format_shares(shares: dict[str, float]) -> str:
    return ", ".join(f"{name} {percent(share)}" for name, share in shares.items() if share) or "none"


def markdown_table(header: tuple[str, ...], rows: list) -> str:
    lines = [map(escape_markdown, header), ["---"] * len(header), *(map(escape_markdown, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
