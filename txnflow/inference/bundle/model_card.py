"""The model card: a model's purpose, data, features, limits and lineage, for those who must approve it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from txnflow.config import Config
from txnflow.config.values import format_duration
from txnflow.evaluation.policy import Policy
from txnflow.evaluation.results import Metrics
from txnflow.features import prepared
from txnflow.features.periods import DAY, Periods, show_day
from txnflow.features.prepared import PreparedSummary
from txnflow.store.graph import METRICS
from txnflow.store.manifest import Parent
from txnflow.text import escape_markdown

MODEL_CARD = "card.md"
REFRESH_WARNING = (
    "After the test, LightGBM was fitted again on all mature labels, the test's too. The test figures are of the model "
    "from before that, and the stored one is unmeasured until monitoring has new labels."
)
_SENSITIVE = re.compile(
    r"age|ages|dob|birth\w*|sex|gender|race|ethnic\w*|religio\w*|nationality|citizenship|marital|married|disab\w*"
    r"|pregnan\w*|orientation|zip|zipcode|postcode|postal"
)
_NOT_A_PERSON = {"account", "card", "device", "merchant", "email", "domain", "days", "product"}
"""With one of these words, a name such as `account_age` does not describe a person."""
Card = dict[str, list[str]]
"""Paragraphs under headings, as plain text."""


def sensitive_inputs(config: Config) -> list[str]:
    """A warning, if the name of an input suggests a protected trait."""
    names = [column.name for column in config.data.columns]
    names += [name for target in config.targets.values() for name in (*target.numeric, *target.categorical)]
    sensitive = [f'"{name}"' for name in dict.fromkeys(names) if _is_sensitive(name)]
    if not sensitive:
        return []
    return [
        f"The inputs include {', '.join(sensitive)}, which may be or stand for a protected trait. Check that you may "
        "use them, and compare the alert rates of such groups with evaluate.slices."
    ]


def _is_sensitive(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return any(map(_SENSITIVE.fullmatch, words)) and _NOT_A_PERSON.isdisjoint(words)


def model_card(config: Config, prepare: Path, results: Mapping[str | None, Path], lineage: list[Parent]) -> Card:
    """`results` has the folder with each task's metrics: by target, and fraud's under None."""
    summary = PreparedSummary.read(prepare / prepared.SUMMARY)
    data = config.data
    roles = {"Numbers": data.numbers, "Categories": data.categorical, "Free text": data.text}
    roles["Counterparties"] = data.counterparties
    roles["Attributes"] = [column.name for column in data.attribute_columns]
    purpose = []
    limits = [
        "It has seen one table and one test period. Behaviour changes, so monitor it and retrain it.",
        "A reason says what raised a score, not what caused the outcome.",
        *sensitive_inputs(config),
    ]
    if None in results:
        limits.append(
            f"Labels are trusted after {format_duration(data.label_delay)}, and new fraud may pass until then."
        )
    for task in sorted(results, key=lambda task: task or ""):
        metrics = Metrics.read(results[task] / METRICS)
        purpose.append(" ".join(_describe_task(config, task, metrics)))
        limits += metrics.warnings
    if config.refreshes:
        limits.append(REFRESH_WARNING)
    return {
        "Purpose": purpose or ["It turns events into vectors, and can be fine-tuned."],
        "Data": list(_describe_data(config, summary, Periods.read(prepare / prepared.PERIODS_FILE), None in results)),
        "Features": [
            *(f"{role}: {', '.join(names)}." for role, names in roles.items() if names),
            "From these and the times it works out each entity's recent history. The entity's id is never an input.",
        ],
        "Limits": list(dict.fromkeys(limits)),
        "Lineage": list(_describe_lineage(lineage, summary)),
    }


def _describe_lineage(lineage: list[Parent], summary: PreparedSummary) -> Iterator[str]:
    for parent in lineage:
        yield f"Stage {parent.stage}, key {parent.key}."
    for role, checksums in summary.sources.items():
        if checksums:
            others = f" and {len(checksums) - 1:,} more" if len(checksums) > 1 else ""
            yield f"SHA-256 of the {role}: {checksums[0]}{others}."


def _describe_task(config: Config, target: str | None, metrics: Metrics) -> Iterator[str]:
    if target:
        example = "each event" if config.targets[target].event_label else "an entity at a cutoff"
        yield f"It predicts {target} for {example}."
    else:
        yield "It gives each event its chance of fraud, to choose events for review."
    yield f"The selected model is {metrics.shipped}."
    if metrics.threshold is not None:
        yield f"It alerts {Policy(metrics.threshold, metrics.costs).describe()}."
    estimate = metrics.estimate(metrics.shipped, metrics.metric)
    if estimate.value is not None:
        interval = f" (95% interval {estimate.low:.3f} to {estimate.high:.3f})" if estimate.interval else ""
        yield f"Its test {metrics.metric.replace('_', ' ')} is {estimate.value:.3f}{interval}."


def _describe_data(config: Config, summary: PreparedSummary, periods: Periods, has_frauds: bool) -> Iterator[str]:
    yield f"{summary.rows:,} events of {summary.entities:,} entities ({', '.join(config.data.entity)})."
    for name, counts in summary.periods.items():
        days = " to ".join(show_day(time // DAY, config.data.time_unit) for time in periods.bounds(name))
        frauds = f" and {counts.positives:,} frauds" if has_frauds else ""
        yield f"{name.capitalize()}: {days}, {counts.events:,} events{frauds}."


def as_markdown(card: Card) -> str:
    sections = (
        f"## {title}\n\n" + "\n".join("- " + escape_markdown(line).replace("\\: ", ": ") for line in lines)
        for title, lines in card.items()
    )
    return "\n\n".join(["# Model card", *sections]) + "\n"
