"""Input validation: how what is scored departs from the model's reference profile, and the likely cause.

One fault moves many features, so a warning that could follow from one already given is left out.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from txnflow.data.database import Connection, one
from txnflow.data.encoding.label_times import DAY_OF_TIME
from txnflow.data.encoding.profiling import LABEL_COUNTS, PRESENT, count_by_day
from txnflow.data.headers import quoted
from txnflow.data.shards import Shards
from txnflow.errors import argument
from txnflow.features.input_profile import MAX_SAMPLE, DailyCounts, Shift, Shortfall, field_columns, find_shifts
from txnflow.features.periods import DAY, microseconds, show_day, show_time
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.spec import Trait
from txnflow.features.tokenizer import CategoryField, NumberField
from txnflow.inference.examples import ExampleBuilder
from txnflow.inference.validation.findings import Finding, Severity, Subject
from txnflow.text import normalized_ids

# Fewer events or entities than these may be unusual in any way, so a small file is judged by its history alone.
_MIN_EVENTS = 10
_MIN_ENTITIES = 20
_RESPELT_BY_CHANCE = 0.1
"""This share of the new ids may resemble old ones by chance."""
_PROFILED_DAY_TOLERANCE = 0.6
_SAME_EXPORT_DAYS = 7
"""Scored days that are no further apart are taken for one export, which may be a selection of their events."""
# How far a share must shift. That of high values needs more, because it also follows the seasons.
_MISSING_SHIFT = 0.2
_VALUE_SHIFT = 0.6


def _is_missing_more(shift: Shift) -> bool:
    return shift.reference.cut is None and shift.has_risen and shift.distance > _MISSING_SHIFT


def _field_warning(column: NumberField | CategoryField, shift: Shift) -> str | None:
    name = quoted(column.name)
    cut = shift.reference.cut
    if _is_missing_more(shift):
        return f"{name} is missing {shift}. Check the export."
    if cut is None or shift.distance <= _VALUE_SHIFT:
        return None
    if isinstance(column, NumberField):
        edge = column.edges[min(int(cut), len(column.edges)) - 1] if column.edges else column.centre
        return (
            f"{name} is {edge:g} or more {shift}. It may be in another unit or currency, such as cents, or have "
            "another sign or decimal mark."
        )
    if cut != len(column.values):
        common = quoted(column.values[0]) + (" and the next most common values" if cut > 1 else "")
        return f"{name} is other than {common} {shift}. The export may be filtered, or fill it with one value."
    return f"{name} has a rare or new value {shift}. The export may spell it differently." if shift.has_risen else None


class InputValidation:
    """Call `check_tables` while the table `merged` exists, and `check_events` once the events are encoded."""

    def __init__(self, con: Connection, examples: ExampleBuilder) -> None:
        self.con = con
        self.examples = examples
        self.config = examples.config
        self.tokenizer = examples.model.tokenizer
        self.profile = examples.model.reference.inputs
        self.table_start = examples.model.info.periods.start
        """When the training table began. There is no history to ask for before that."""
        self.findings: list[Finding] = []
        self._explained: set[str] = set()
        """The columns that a warning names, and `entity` if one explains why entities look new."""

    def check_tables(self) -> None:
        events = self.examples.input_events
        if not events.rows:
            self._error("history", f"There is no history. Pass the earlier events with {argument('history')}.")
            return
        for join in events.table.joins:
            if (
                events.table.rows
                and join.unmatched == events.table.rows
                and (events.table.rows >= 100 or not join.rows)
            ):
                self._error("side table", f"No event has a row in {join.name}. Export it again, with the events' keys.")
        data = self.config.data
        self._check_spelling("entity", " and ".join(map(quoted, data.entity)), "entity")
        for index, party in enumerate(data.counterparties):
            self._check_spelling(f"p{index}", quoted(party), party)

        query = f"SELECT DISTINCT {DAY_OF_TIME} FROM merged WHERE position >= 0 ORDER BY 1"
        scored_days = np.array(self.con.execute(query).fetchall())[:, 0]
        needed_days = self.examples.history_needed // DAY
        days = np.arange(scored_days[0] - needed_days + 1, scored_days[-1] + 1)
        days = days[scored_days[np.searchsorted(scored_days, days)] - days < needed_days]
        counts = count_by_day(Shards.of_table(self.con, "merged"), self.config, self.tokenizer, days)
        entities, earlier_events = one(self.con, "SELECT count(DISTINCT entity), count_if(position < 0) FROM merged")

        if shortfall := self._event_shortfall(counts.pop("events"), days, scored_days, entities):
            report = self._warn if shortfall.count > shortfall.expected / 10 else self._error
            report("history", self._too_few_events_warning(shortfall, days, scored_days), "entity")
        elif not earlier_events and events.first > self.table_start + DAY:
            self._error("history", self._short_history_warning(0, events.first), "entity")

        is_mature = days < (events.last - microseconds(data.label_delay)) // DAY
        for name, daily in counts.items():
            rate = self.profile.counts.get(name)
            if rate is None or (name not in LABEL_COUNTS and entities < _MIN_ENTITIES):
                continue
            expected = rate.expected(days - self.profile.first_day) * daily.total
            if name in LABEL_COUNTS:
                expected[~is_mature] = 0
            if name == "labelled" and not daily.count.any() and expected.any():
                self._error(
                    "labels",
                    f"No earlier event has a label, so the scores know of no earlier fraud. {self._label_cure}",
                )
            elif shortfall := rate.shortfall(daily, expected):
                self._explain_shortfall(name, shortfall, days, int(daily.total[shortfall.days].sum()), scored_days[0])

    def _event_shortfall(
        self, events: DailyCounts, days: np.ndarray, scored_days: np.ndarray, entities: int
    ) -> Shortfall | None:
        rate = self.profile.counts["events"]
        offsets = days - self.profile.first_day
        # Without counterparties an entity's features are its own, so the table may be one of some entities only.
        may_be_partial = self.profile.entities and not self.config.data.counterparties
        scale = min(1, entities / self.profile.entities) if may_be_partial else 1
        expected = rate.expected(offsets) * scale * (days < scored_days[-1])
        following = np.searchsorted(scored_days, days)
        gaps = np.diff(scored_days, prepend=-np.inf)
        in_export = (scored_days[following] == days) | (gaps[following] <= _SAME_EXPORT_DAYS)
        exported = events.count[in_export & (expected > 0)].sum()
        expected[in_export] *= min(1, exported / max(1, expected[in_export].sum()))
        is_known = (offsets < len(rate.shares)) & ~in_export & (scale == 1)
        tolerance = np.where(is_known, _PROFILED_DAY_TOLERANCE, events.tolerance)
        return rate.shortfall(replace(events, tolerance=tolerance), expected, scale)

    def _too_few_events_warning(self, shortfall: Shortfall, days: np.ndarray, scored_days: np.ndarray) -> str:
        first, last = days[shortfall.days][[0, -1]].tolist()
        end = (last + 1) * DAY
        needed_days = self.examples.history_needed // DAY
        needed_from = max(self.profile.first_day, scored_days[scored_days > last][0] - needed_days)
        if first - needed_from <= _SAME_EXPORT_DAYS and shortfall.count < (last - first) / 10:
            (time,) = one(self.con, "SELECT min(time) FROM merged WHERE position >= 0 AND time >= ?", [end])
            return self._short_history_warning(time // DAY - last - 1, time)
        query = "SELECT count(DISTINCT entity) FROM merged WHERE time >= ? AND time < ?"
        (entities,) = one(self.con, query, [first * DAY, end])
        contents = f"only {shortfall.count:,} events, of {entities:,} entities," if shortfall.count else "no event"
        when = self._describe_days(shortfall, days)
        return (
            f"The history has {contents} {when}, where about {shortfall.expected:,} are usual. So entities and "
            f"counterparties look idle. Pass those days' events, of all entities, with {argument('history')}."
        )

    def _short_history_warning(self, days: int, first: int) -> str:
        contents = f"only {days} days of history" if days else "no history"
        needed = self.examples.history_needed
        need = "looks back up to" if needed == self.examples.reach else "was tested with"
        return (
            f"There is {contents} before {show_time(first, self.config.data.time_unit)}, and the model {need} "
            f"{-(-needed // DAY)} days. Results differ from those with the full history. Pass the earlier events with "
            f"{argument('history')}."
        )

    def _explain_shortfall(
        self, name: str, shortfall: Shortfall, days: np.ndarray, total: int, first_scored_day: int
    ) -> None:
        when = self._describe_days(shortfall, days)
        subject = f"Only {shortfall.count:,} of the {total:,}" if shortfall.count else f"None of the {total:,}"
        expected = f"about {shortfall.expected:,} would be usual"
        if name == "distinct":
            self._error(
                "history",
                f"{total - shortfall.count:,} of the {total:,} events {when} repeat another in entity, time and every "
                "field. Some days may have been exported twice, which doubles their counts. Keep one copy.",
            )
        elif name == "labelled":
            (self._warn if shortfall.count else self._error)(
                "labels",
                f"{subject} events {when} have a label, so the scores miss those days' frauds. {self._label_cure}",
            )
        elif name in LABEL_COUNTS:
            predicate = "are frauds" if name == "frauds" else "are not frauds"
            self._warn(
                "labels", f"{subject} labelled events {when} {predicate}, where {expected}. {self._wrong_labels_cure()}"
            )
        elif days[shortfall.days][0] >= first_scored_day:
            return  # the check of the scored events reports it more precisely
        elif name.startswith(PRESENT):
            column = name.removeprefix(PRESENT)
            self._warn(
                "values",
                f"{subject} events {when} have a value in {quoted(column)}, where {expected}. Check the export.",
                column,
            )
        else:
            amount = str(self.config.data.amount)
            self._error(
                "values",
                f"The values of {quoted(amount)} {when} are far {'larger' if name == 'not large' else 'smaller'} than "
                "in training. They may be in another unit or currency, or have lost their decimal mark.",
                amount,
            )

    def check_events(self, folder: Path) -> None:
        """Check a sample of the current events, which are encoded in `folder`, and their point-in-time features."""
        stride = sum(map(len, self.examples.current_rows(folder))) // MAX_SAMPLE + 1
        sample = np.concatenate([rows[::stride] for rows in self.examples.current_rows(folder)])
        if len(sample) < _MIN_EVENTS:
            return
        events = Sequences.open(folder)
        fields = field_columns(self.tokenizer, events.tokens[sample])
        entity = events.entity[sample]
        time = events.time[sample]
        self._check_fields(find_shifts(self.profile.fields, fields, entity, {}))

        gap = self.tokenizer.gap.name
        has_past = time >= self.profile.since  # early in the training table, everyone was new
        columns = {gap: fields[gap]}
        if names := [feature.name for feature in self.examples.event_features]:
            columns |= zip(names, Examples.open(folder).context[sample].T, strict=False)
        columns = {name: values[has_past] for name, values in columns.items()}
        ranges = {gap: self.profile.fields.get(gap, [])} | self.profile.context
        self._check_new_entities(find_shifts(ranges, columns, entity[has_past], {}), gap)
        if not self.findings:
            parties = self.profile.parties
            features = self.examples.event_features
            sources = {feature.name: parties[feature.subject] for feature in features if feature.subject in parties}
            self._check_features(find_shifts(ranges, columns, entity[has_past], sources), gap, np.ptp(time))

    def _check_fields(self, shifts: list[Shift]) -> None:
        columns = {column.name: column for column in self.tokenizer.columns}
        for shift in shifts:
            is_unexplained = shift.column in columns and shift.column not in self._explained
            warning = _field_warning(columns[shift.column], shift) if is_unexplained else None
            if warning:
                self._warn("values", warning, shift.column)

    def _check_new_entities(self, shifts: list[Shift], gap: str) -> None:
        """Entities and counterparties that are missing or have no past."""
        missing = {shift.column: shift for shift in shifts if _is_missing_more(shift)}
        for party in self.config.data.counterparties:
            shift = missing.get(f"{party}: events in the last hour")
            if shift and party not in self._explained:
                self._warn("values", f"{quoted(party)} is missing {shift}. Check the export.", party)
        recencies = {"entity": gap} | {party: f"{party}: recency of the last event" for party in self.profile.parties}
        for name, recency in recencies.items():
            if recency in missing and not self._explained & {name, "entity"}:
                self._warn(
                    "ids",
                    f"{'The entity' if recency == gap else quoted(name)} has no recent event before it "
                    f"{missing[recency]}. {argument('data')} and the history may name the same ones differently, or "
                    "the history may hold only some of them.",
                    name,
                )

    def _features_with(self, trait: Trait) -> set[str]:
        return {feature.name for feature in self.examples.event_features if trait in feature.traits}

    def _check_features(self, shifts: list[Shift], gap: str, duration: int) -> None:
        expected_to_differ = set()
        if duration < DAY // 2:  # a part of a day, such as the small hours, has a rhythm of its own
            expected_to_differ |= {gap} | self._features_with(Trait.FOLLOWS_THE_CLOCK)
        # If training's windows were not yet full, some ages and counts have grown since.
        if self.profile.since - self.table_start < microseconds(self.config.features.context_windows[-1]):
            expected_to_differ |= self._features_with(Trait.GROWS_WITH_THE_TABLE)
        shifts = [shift for shift in shifts if shift.distance > _VALUE_SHIFT and shift.column not in expected_to_differ]
        if not shifts:
            return
        worst = shifts[0]
        predicate = "is missing" if worst.reference.cut is None else "is high"
        others = len({shift.column for shift in shifts}) - 1
        more = f", and so are {others} more features" if others else ""
        self._warn(
            "values",
            f"The feature {quoted(worst.column)} {predicate} {worst}. That is unlike any day of training{more}. Check "
            "that the history and its labels are complete. If they are, the business has changed: train again.",
        )

    def _check_spelling(self, column: str, shown_as: str, explains: str) -> None:
        """Ids that only the scored events have, but that earlier ones have in another spelling."""
        ids = self.con.sql(
            f"""SELECT {column} AS id, bool_or(position >= 0) AS scored FROM merged WHERE {column} IS NOT NULL
            GROUP BY {column} HAVING bool_or(position >= 0) <> bool_or(position < 0)"""
        ).to_arrow_table()
        ids = ids.append_column("plain", normalized_ids(ids["id"].combine_chunks()))
        [(new, respelt, example)] = (
            self.con.from_arrow(ids)
            .aggregate("min(id) FILTER (scored) AS new, min(id) FILTER (NOT scored) AS old", "plain")
            .aggregate("count(new), count(new || old), min([new, old]) FILTER (new || old NOT NULL)")
            .fetchall()
        )
        if respelt > new * _RESPELT_BY_CHANCE:
            self._warn(
                "ids",
                f"{respelt:,} ids in {shown_as} are spelt differently in the history, such as {quoted(example[0])} and "
                f"{quoted(example[1])}, so they look new. Export both alike, with ids as text.",
                explains,
            )

    def _warn(self, subject: Subject, message: str, explains: str = "") -> None:
        self._report("warning", subject, message, explains)

    def _error(self, subject: Subject, message: str, explains: str = "") -> None:
        self._report("error", subject, message, explains)

    def _report(self, severity: Severity, subject: Subject, message: str, explains: str) -> None:
        self.findings.append(Finding(severity, subject, message))
        self._explained.add(explains)

    def _describe_days(self, shortfall: Shortfall, days: np.ndarray) -> str:
        first, last = (show_day(day, self.config.data.time_unit) for day in days[shortfall.days][[0, -1]].tolist())
        return f"on {first}" if first == last else f"between {first} and {last}"

    def _wrong_labels_cure(self) -> str:
        if not self.examples.input_events.labels:
            return "The labels may be out of date, or filled in with one value. Check the export."
        (example,) = one(self.con, "SELECT arg_max(id, time) FROM merged")
        listing = quoted(self.examples.input_events.labels)
        return f"Check that {listing} is up to date, and spells ids as the events do, such as {quoted(example)}."

    @property
    def _label_cure(self) -> str:
        label = self.config.data.label
        option = argument("labels")
        return f"Include the column {quoted(label)}, or pass {option}." if label else f"Pass {option}."
