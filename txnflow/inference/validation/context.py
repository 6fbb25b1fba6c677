"""What all checks share: some facts about the tables, and the findings so far."""

import numpy as np

from txnflow.data.database import Connection, one
from txnflow.features.periods import DAY, show_day, show_time
from txnflow.inference.examples import ExampleBuilder
from txnflow.inference.validation.findings import Finding, Severity, Subject

# Fewer events or entities than these may be unusual in any way.
MIN_EVENTS = 10
MIN_ENTITIES = 20
_STRAY_SHARE = 0.01
"""This share of the results may have a wrong date at either end, and not stop the others."""


class ValidationContext:
    """Create it once the examples are read, while the table `merged` exists."""

    def __init__(self, con: Connection, examples: ExampleBuilder) -> None:
        self.con = con
        self.examples = examples
        self.data = examples.config.data
        self.profile = examples.model.reference.inputs
        self.periods = examples.model.info.periods
        self.findings: list[Finding] = list(examples.findings)
        self.explained: set[str] = set()
        """The columns that a finding names, and `entity` if one explains why entities look new or idle."""

        self.result_days, results = examples.results_by_day(con)
        stray = _STRAY_SHARE * results.sum()
        self.first_day = int(self.result_days[np.cumsum(results) > stray][0])
        self.last_day = int(self.result_days[np.cumsum(results) >= results.sum() - stray][0])
        """The days of the first and the last result, without the stray ones."""
        self.needed_days = max(1, examples.history_needed // DAY)

        (self.entities,) = one(con, "SELECT count(DISTINCT entity) FROM merged")
        self.needs_all_entities = bool(examples.event_features and self.data.counterparties)
        """Otherwise an entity's features are its own, and a table of some entities gives the right results."""
        self.entity_share = 1.0
        """Of training's entities, the share that the table is expected to hold."""
        if self.profile.entities and not self.needs_all_entities:
            self.entity_share = min(1.0, self.entities / self.profile.entities)

    def are_few(self, entities: int) -> bool:
        """Whether so many are too few to compare with training. They are not if training had hardly more."""
        return entities < min(MIN_ENTITIES, self.profile.entities / 2 or MIN_ENTITIES)

    @property
    def is_whole_table(self) -> bool:
        """Whether it should have about as many events a day as training's."""
        return self.needs_all_entities or (self.profile.entities > 0 and self.entity_share >= 0.5)

    def has_error(self, *subjects: Subject) -> bool:
        return any(finding.is_error and finding.subject in subjects for finding in self.findings)

    def report(
        self, severity: Severity, subject: Subject, message: str, explains: str = "", days: np.ndarray | None = None
    ) -> None:
        """One fault moves many features, so later checks leave out what could follow from the one that it explains."""
        run = None if days is None else range(days[0], days[-1] + 1)
        self.findings.append(Finding(severity, subject, message, run))
        self.explained.add(explains)

    def show_time(self, time: int) -> int | float | str:
        return show_time(time, self.data.time_unit)

    def show_days(self, days: np.ndarray) -> str:
        first, last = (show_day(day, self.data.time_unit) for day in days[[0, -1]].tolist())
        return f"on {first}" if first == last else f"between {first} and {last}"
