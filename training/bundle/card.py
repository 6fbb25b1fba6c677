"""What a model says of itself: what its test showed, and its card for those who must approve it."""

import re
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow.parquet as pq

from txnflow.training.bundle.drift import Profile, measure_drift
from txnflow.training.config import Config
from txnflow.training.config.values import format_duration
from txnflow.training.evaluation.policy import Policy
from txnflow.training.evaluation.results import Estimate, Metrics
from txnflow.training.features import prepared
from txnflow.training.features.periods import DAY, Periods, show_day
from txnflow.training.features.prepared import PreparedSummary, Sequences, places_between
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.store.files import Document
from txnflow.training.store.graph import METRICS, PREDICTIONS
from txnflow.training.store.manifest import Parent
from txnflow.training.text import literal

TESTED = "tested.json"
MODEL_CARD = "card.md"
_SCORE_QUANTILES = (0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.99)
_SENSITIVE = re.compile(
    r"age|ages|dob|birth\w*|sex|gender|race|ethnic\w*|religio\w*|nationality|citizenship|marital|married|disab\w*"
    r"|pregnan\w*|orientation|zip|zipcode|postcode|postal"
)
Card = dict[str, list[str]]
"""Paragraphs under headings, as plain text."""


class Tested(Document):
    """The shipped arm on fraud's test period, for monitoring to compare with. It has no id and no value of an event."""

    figures: dict[str, Estimate]
    daily_events: list[int]
    """Of each day, empty ones too."""
    score_edges: list[float]
    score_counts: list[int]
    drift: dict[str, float]
    """Each field's population stability index since training."""

    @classmethod
    def of(cls, measured: Path, prepare: Path, then: Profile) -> Self:
        metrics, sequences = Metrics.read(measured / METRICS), Sequences.open(prepare)
        tokenizer, periods = Tokenizer.read(prepare / prepared.TOKENIZER), Periods.read(prepare / prepared.PERIODS_FILE)
        scores = pq.read_table(measured / PREDICTIONS, columns=["score"])["score"].to_numpy()
        edges = np.unique(np.quantile(scores, _SCORE_QUANTILES)) if len(scores) else np.zeros(0)
        days = sequences.time[sequences.rows_between(*periods.bounds("test"))] // DAY
        now = Profile.of(tokenizer, sequences, places_between(sequences.time, *periods.bounds("test")))
        return cls(
            figures={name: metrics.estimate(metrics.shipped, name) for name in metrics.test[metrics.shipped]},
            daily_events=np.bincount(days - periods.test_start // DAY).tolist(),
            score_edges=edges.tolist(),
            score_counts=np.bincount(np.searchsorted(edges, scores), minlength=len(edges) + 1).tolist(),
            drift={each.field: each.psi for each in measure_drift(tokenizer, then, now)},
        )


def sensitive_inputs(config: Config) -> list[str]:
    """A remark, if an input is named like something that a person may not be treated differently for."""
    names = [column.name for column in config.data.columns]
    names += [name for target in config.targets.values() for name in (*target.numeric, *target.categorical)]
    found = []
    for name in dict.fromkeys(names):
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        is_of_a_thing = {"account", "card", "device", "merchant", "email", "domain", "days", "product"} & {*words}
        found += [f'"{name}"'] * (any(map(_SENSITIVE.fullmatch, words)) and not is_of_a_thing)
    if not found:
        return []
    return [
        f"The inputs include {', '.join(found)}, which may be or stand for a protected trait. Check that you may use "
        "them, and compare the alert rates of such groups with evaluate.slices."
    ]


def model_card(config: Config, prepare: Path, measured: Path | None, lineage: list[Parent]) -> Card:
    """`measured` has fraud's metrics, if the model has fraud's arms."""
    summary, periods = PreparedSummary.read(prepare / prepared.SUMMARY), Periods.read(prepare / prepared.PERIODS_FILE)
    data = config.data

    def shown(time: int) -> str:
        return str(show_day(time // DAY, data.time_unit))

    purpose = ["It gives each event its chance of fraud, to choose events for review."] * bool(measured)
    purpose += [f"It answers {name} for an entity at a time." for name in sorted(config.targets)]
    roles = {"Numbers": data.numbers, "Categories": data.categorical, "Counterparties": data.counterparties}
    roles["Attributes"] = [column.name for column in data.attribute_columns]
    card = {
        "Purpose": purpose or ["It turns events into vectors, and can be fine-tuned."],
        "Data": [
            f"{summary.rows:,} events of {summary.entities:,} entities ({', '.join(data.entity)}).",
            *(
                f"{name.capitalize()}: {' to '.join(map(shown, periods.bounds(name)))}, {counts.events:,} events"
                + (f" and {counts.positives:,} frauds." if measured else ".")
                for name, counts in summary.periods.items()
            ),
        ],
        "Features": [
            *(f"{role}: {', '.join(names)}." for role, names in roles.items() if names),
            "From these and the times it works out each entity's recent history. The entity's id is never an input.",
        ],
        "Limits": [
            "It has seen one table and one test period. Behaviour changes, so monitor it and retrain it.",
            "A reason says what raised a score, not what caused the outcome.",
            *sensitive_inputs(config),
        ],
        "Lineage": [
            *(f"Stage {parent.stage}, key {parent.key}." for parent in lineage),
            *(
                f"SHA-256 of the {role}: {files[0]}" + (f" and {len(files) - 1:,} more." if files[1:] else ".")
                for role, files in summary.sources.items()
                if files
            ),
        ],
    }
    if measured:
        metrics = Metrics.read(measured / METRICS)
        found, policy = metrics.estimate(metrics.shipped, metrics.metric), Policy(metrics.threshold, metrics.costs)
        card["Purpose"].insert(1, f"The arm {metrics.shipped} ships, and alerts {policy.describe()}.")
        if found.value is not None:
            interval = f" (95% interval {found.low:.3f} to {found.high:.3f})" if found.interval else ""
            card["Data"].append(f"Its test average precision is {found.value:.3f}{interval}.")
        card["Limits"] += [
            f"Labels are trusted after {format_duration(data.label_delay)}, and new fraud may pass until then.",
            *metrics.warnings,
        ]
    card["Limits"] += [FRESH] * config.refreshes
    return card


FRESH = (
    "After the test, LightGBM was fitted again on all ripe labels, the test's too. The test figures are of the model "
    "from before that, and the one that ships is unmeasured until monitoring has new labels."
)


def as_markdown(card: Card) -> str:
    sections = (
        f"## {title}\n\n" + "\n".join("- " + literal(line).replace("\\: ", ": ") for line in lines)
        for title, lines in card.items()
    )
    return "\n\n".join(["# Model card", *sections]) + "\n"
