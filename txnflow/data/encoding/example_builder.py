"""A target's examples, as SQL over the `events` table: each one's entity, cutoff, label and part.

They end up in `examples`: number, who (the entity's number), entity, cutoff, part, answer (the label as text), label,
and the label file's columns fn0.. and fc0.. An example that is an event has its `id`, and its time as the cutoff.
"""

from dataclasses import dataclass, field
from datetime import timedelta

import numpy as np

from txnflow.config import Config
from txnflow.config.targets import Kind, Target
from txnflow.config.values import format_duration, same_column
from txnflow.data.database import Connection, literal, one
from txnflow.data.encoding.label_times import hash_sql, keeps_labels
from txnflow.data.event_labels import refuse_unknown_spellings, with_labels
from txnflow.data.headers import quoted
from txnflow.data.label_files import LabelFileFacts, label_file_columns
from txnflow.data.leakage import refuse_leaking_inputs, suspects
from txnflow.data.shards import Shards
from txnflow.data.time_line import TimeLine
from txnflow.errors import DataError
from txnflow.features.holes import SHORTEST_HOLE
from txnflow.features.periods import (
    DAY,
    NEVER,
    PERIODS,
    PartCounts,
    Periods,
    labels_as_of,
    microseconds,
    show_day,
    show_time,
    time_of,
)
from txnflow.prediction.outputs import OUTPUT_TYPES, UNSEEN

MOST_EXAMPLES = 5_000_000
MOST_CLASSES = 1_000
_MOST_SCORES = 100_000_000
"""Validation and the test hold each model's probability of every class for every example in memory."""
_FEW_EXAMPLES = 20
_MISSING_FROM_HORIZON = 0.05
"""A horizon falls into a hole if more than this share of it lies there."""
_PART_NAMES = ("training", "validation", "test")
_TOTAL = "coalesce(sum(value::DECIMAL(38, 8)), 0)::VARCHAR::DOUBLE"  # exact, in whatever order it is added up
_CLASS_NUMBER = "list_position($classes::VARCHAR[], answer) - 1"
_AGGREGATES = {
    "count": "count(time)",
    "sum": _TOTAL,
    "mean": f"{_TOTAL} / nullif(count(value), 0)",
    "max": "max(value)",
    "distinct": "count(DISTINCT value)",
}


def aggregate_sql(target: Target, periods_back: int) -> str:
    """Each example's `number` and `value`: the aggregate over the horizon from its cutoff, or over one before that."""
    assert target.aggregate and target.horizon
    horizon = microseconds(target.horizon)
    start = f"cutoff - {periods_back * horizon}"
    return f"""SELECT number, ({_AGGREGATES[target.aggregate]})::DOUBLE AS value
        FROM examples LEFT JOIN (FROM events WHERE {_where_sql(target)}) event
        ON event.entity = examples.entity AND time >= {start} AND time < {start} + {horizon} GROUP BY number"""


def label_sql(target: Target) -> str:
    """The label that follows from an aggregate's `value`, or NULL if there is none."""
    limits = (("<=", target.at_most), (">=", target.at_least))
    conditions = [f"value {sign} {limit!r}::DOUBLE" for sign, limit in limits if limit is not None]
    label = " AND ".join(conditions) or "value"
    if conditions and target.aggregate == "max":  # with no event, none was that large
        label = f"coalesce({label}, {target.at_least is None})"
    return f"({label})::DOUBLE"


def last_match_sql(target: Target, reach: int) -> str:
    """Each example's `number` and `value`: the time since its last event that `where` lets count."""
    return f"""SELECT number, CASE WHEN cutoff - time <= {reach} THEN cutoff - time END AS value
        FROM examples ASOF LEFT JOIN (SELECT entity, time FROM events WHERE {_where_sql(target)}) event
        ON event.entity = examples.entity AND cutoff > time"""


def _normalized(value: str) -> str:
    return rf"regexp_replace(trim({literal(value)}), '^(-?\d+)\.0+$', '\1')"


def _where_sql(target: Target) -> str:
    lists = [", ".join(map(_normalized, values)) for values in target.where.values()]
    return " AND ".join(f"w{index} IN ({values})" for index, values in enumerate(lists)) or "true"


def number_examples(con: Connection, query: str, order: str = "") -> None:
    """Make `examples` of a query's rows. `order` decides among those of one entity and cutoff."""
    con.execute(
        f"""CREATE OR REPLACE TABLE examples AS
        SELECT row_number() OVER (ORDER BY entity, cutoff{order}) - 1 AS number,
            (dense_rank() OVER (ORDER BY entity) - 1)::INTEGER AS who, * FROM ({query})"""
    )


@dataclass
class TargetExampleBuilder:
    """Makes `examples`. Too little to train on is noted in `problems`: an error for `run`, a warning for `check`."""

    con: Connection
    config: Config
    name: str
    periods: Periods
    label_file: LabelFileFacts | None = None
    """For a target with an `event_label`, or with a label file, whose rows are then in the table `listed`."""
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.target = self.config.targets[self.name]
        self.last_time: int = one(self.con, "SELECT max(time) FROM events")[0]
        self._parts_in_holes: set[int] = set()
        if self.target.event_label:
            kind = self._from_event_labels()
        else:
            kind = self._from_file() if self.target.labels else self._from_later_events()
        labels_from = self.config.split.labels_from
        first = -NEVER if labels_from is None else self._time(labels_from, "split.labels_from")
        is_kept = f"part = 2 OR (cutoff >= {first} AND {keeps_labels(self.config)})"
        columns = "".join(f", {column.alias}" for column in label_file_columns(self.name, self.target))
        order = f"{columns}, answer, part"
        if self.target.event_label:
            columns = ", id"
            order = ", length(id), id"
        query = f"SELECT entity, cutoff, part, answer, label{columns} FROM unfiltered WHERE {is_kept}"
        number_examples(self.con, query, order)
        self.con.execute("DROP TABLE unfiltered")
        self.output = OUTPUT_TYPES[kind].fitted(self.target.metric, self._find_classes, self.training_labels)
        self.counts = {part: self._count(number) for number, part in enumerate(PERIODS)}
        if self.output.problem:
            self.problems.append(f"targets.{self.name}: {self.output.problem}")
        # A class gets its number only now, so that the counts take no mean of such numbers.
        self.con.execute(
            f"UPDATE examples SET label = {_CLASS_NUMBER} WHERE label IS NULL", {"classes": self.output.classes}
        )
        if self.target.labels:
            self._refuse_leaking_inputs()
        if self.target.event_label:
            self._refuse_leaking_fields()
            self.con.execute(f"UPDATE examples SET label = {UNSEEN} WHERE label IS NULL")

    def _refuse_leaking_fields(self) -> None:
        """A text may well decide the label, as a keyword decides a category."""
        data = self.config.data
        inputs = [column for column in suspects(data.columns, data) if column.setting != "data.text"]
        selected = "".join(f", {column.alias}" for column in inputs)
        query = f"SELECT number AS position, examples.entity, label{selected} FROM examples JOIN events USING (id)"
        rows = sum(count.examples for count in self.counts.values())
        examples = Shards.of_table(self.con, f"({query})")
        refuse_leaking_inputs(examples, rows, inputs, f"the label of {self.name}", self.output.correlates)

    def _refuse_leaking_inputs(self) -> None:
        """An event's own fields were known at a later cutoff, but attributes describe the entity."""
        data = self.config.data
        of_events = suspects(data.attribute_columns if self.target.has_cutoffs else data.columns, data)
        inputs = [*suspects(label_file_columns(self.name, self.target), data), *of_events]
        selected = "".join(f", {column.alias}" for column in inputs)
        last_events = """ASOF LEFT JOIN (
            FROM events QUALIFY row_number() OVER (PARTITION BY entity, time ORDER BY position DESC) = 1
        ) event ON examples.entity = event.entity AND cutoff > time"""
        query = f"SELECT number AS position, examples.entity, examples.label{selected} FROM examples"
        examples = Shards.of_table(self.con, f"({query} {last_events if of_events else ''})")
        rows = sum(count.examples for count in self.counts.values())
        refuse_leaking_inputs(examples, rows, inputs, f"the label of {self.name}", self.output.correlates)

    def training_labels(self) -> np.ndarray:
        return self.con.sql("SELECT label FROM examples WHERE part = 0 ORDER BY number").fetchnumpy()["label"]

    def _time(self, moment: int | float | str, setting: str) -> int:
        return time_of(moment, self.config.data.time_unit, setting)

    def _show(self, time: int) -> str:
        return str(show_time(time, self.config.data.time_unit)).removesuffix("T00:00:00Z")

    def _part_by_time(self, known_at: str) -> str:
        periods = self.periods
        return f"""CASE WHEN cutoff >= {periods.test_start} THEN CASE WHEN cutoff < {periods.test_end} THEN 2 END
            WHEN cutoff >= {periods.validation_start} THEN CASE WHEN {known_at} <= {periods.test_start} THEN 1 END
            WHEN {known_at} <= {periods.validation_start} THEN 0 END::TINYINT"""

    @property
    def _known_until(self) -> int:
        if self.config.data.as_of is not None:
            return self._time(self.config.data.as_of, "data.as_of")
        # A test period that is counted back from the end of the data has its last event in it.
        is_rolling = self.config.split.test_start is None and self.config.split.test_end is None
        return max(self.last_time, self.periods.test_end) if is_rolling else self.last_time

    @property
    def label_delay(self) -> timedelta:
        return self.config.label_delay_of(self.name)

    def _from_event_labels(self) -> Kind:
        """As for fraud, all is fitted on the labels that were known when the test began."""
        facts = self.label_file
        assert facts and facts.kind
        self.warnings += facts.warnings
        target = self.target.model_copy(update={"kind": facts.kind})
        refuse_unknown_spellings(self.con, "events", self.name, target)
        periods = self.periods
        known_at = f"time + {microseconds(self.label_delay)}"
        part = f"""CASE WHEN time >= {periods.test_start} THEN CASE WHEN time < {periods.test_end} THEN 2 END
            WHEN {known_at} < {periods.test_start} THEN (time >= {periods.validation_start})::TINYINT END::TINYINT"""
        self.con.execute(
            f"""CREATE TABLE unfiltered AS FROM (
                SELECT id, entity, time AS cutoff, {part} AS part, answer, label FROM {with_labels("events", target)}
                WHERE {known_at} <= {labels_as_of(self.config.data, self.last_time)}
            ) WHERE part IS NOT NULL AND answer IS NOT NULL"""
        )
        labels_from = self.config.split.labels_from
        first = -NEVER if labels_from is None else self._time(labels_from, "split.labels_from")
        self._refuse_too_many(one(self.con, f"SELECT count(*) FROM unfiltered WHERE cutoff >= {first}")[0])
        return facts.kind

    def _from_later_events(self) -> Kind:
        con = self.con
        target = self.target
        origin = self.periods.test_start
        assert target.horizon and target.implied_kind
        horizon, step, active = map(microseconds, (target.horizon, target.step, target.activity))
        self._check_where()
        self._refuse_codes()
        last = (min(self.periods.test_end - 1, self._known_until - horizon) - origin) // step

        def step_of(time: str) -> str:
            return f"(({time} - {origin}) - (({time} - {origin}) % {step} + {step}) % {step}) // {step}"

        # An event makes its entity active at a run of cutoffs. Each run is cut off where the next begins.
        con.execute(
            f"""CREATE TABLE runs AS SELECT entity, opens,
                least(closes, lead(opens) OVER (PARTITION BY entity ORDER BY opens), {last + 1}) AS closes
            FROM (SELECT entity, {step_of("time")} + 1 AS opens, max({step_of(f"time + {active}")}) + 1 AS closes
                FROM events GROUP BY entity, opens)"""
        )
        self._refuse_too_many(one(con, "SELECT sum(closes - opens) FROM runs WHERE closes > opens")[0] or 0)
        cutoffs = f"SELECT entity, {origin} + {step} * unnest(range(opens, closes)) AS cutoff FROM runs"
        part = self._part_by_time(f"cutoff + {horizon}")
        number_examples(con, f"SELECT *, {part} AS part FROM ({cutoffs}) WHERE part IS NOT NULL")
        self._drop_horizons_without_events(horizon)
        con.execute(
            f"""CREATE TABLE unfiltered AS SELECT entity, cutoff, part, NULL::VARCHAR AS answer,
                {label_sql(target)} AS label
            FROM examples JOIN ({aggregate_sql(target, 0)}) USING (number) WHERE label IS NOT NULL; DROP TABLE runs"""
        )
        return target.implied_kind

    def _drop_horizons_without_events(self, horizon: int) -> None:
        """Where the table has a hole or has ended, every entity would look idle."""
        time_line = TimeLine.of(Shards.of_table(self.con))
        # A week or more is a hole if it is most of a horizon, since it then decides the label.
        shortest = int(np.clip(np.ceil(2 / 3 * horizon / DAY), 7, SHORTEST_HOLE))
        for hole in time_line.holes(shortest):
            overlap = f"least(cutoff + {horizon}, {hole.end}) - greatest(cutoff, {hole.start})"
            first, last = (show_day(day, self.config.data.time_unit) for day in (hole.first_day, hole.end_day - 1))
            cause = f"falls into a hole in the table, from {first} to {last}"
            self._drop_cutoffs(f"{overlap} > {int(_MISSING_FROM_HORIZON * horizon)}", cause)
        covered = self.last_time + max(horizon // 4, time_line.usual_gap)
        self._drop_cutoffs(
            f"cutoff + {horizon} > {covered}", f"ends long after the events do, at {self._show(self.last_time)}"
        )

    def _drop_cutoffs(self, condition: str, cause: str) -> None:
        query = f"SELECT count(*), count(DISTINCT cutoff), list(DISTINCT part) FROM examples WHERE {condition}"
        examples, cutoffs, parts = one(self.con, query)
        if examples:
            self.con.execute(f"DELETE FROM examples WHERE {condition}")
            self._parts_in_holes.update(parts)
            self.warnings.append(
                f"The target {self.name} leaves out {cutoffs:,} cutoff{'s' * (cutoffs > 1)} ({examples:,} examples) "
                f"whose horizon {cause}."
            )

    def _refuse_codes(self) -> None:
        data = self.config.data
        target = self.target
        codes = [
            data.id,
            *data.entity,
            *data.categorical,
            *data.text,
            *data.counterparties,
            *data.attributes.categorical,
        ]
        is_arithmetic = target.aggregate != "distinct" and target.at_least is None and target.at_most is None
        if target.column and is_arithmetic and not target.kind and any(same_column(target.column, c) for c in codes):
            raise DataError(
                f"The target {self.name} is the {target.aggregate} of column {quoted(target.column)}, which the config "
                f"reads as codes. To predict a code's events, count them with targets.{self.name}.where. If its values "
                f"are amounts, set targets.{self.name}.kind: regression."
            )

    def _check_where(self) -> None:
        for index, (column, values) in enumerate(self.target.where.items()):
            tests = ", ".join(f"coalesce(bool_or(w{index} = {_normalized(value)}), false)" for value in values)
            occurs = one(self.con, f"SELECT {tests} FROM events")
            if not all(occurs):
                query = f"SELECT w{index} FROM events WHERE w{index} NOTNULL GROUP BY 1 ORDER BY count(*) DESC, 1"
                common = ", ".join(quoted(value) for (value,) in self.con.sql(query).limit(6).fetchall()) or "none"
                absent = values[occurs.index(False)]
                findings = self.warnings if any(occurs) else self.problems
                findings.append(
                    f"No event has {quoted(absent)} in column {quoted(column)}, which targets.{self.name}.where "
                    f"lists. Its most common values are {common}. Spell it as the table does."
                )

    def _refuse_too_many(self, count: int) -> None:
        if count > MOST_EXAMPLES:
            cure = "Take a sample of its label file" if self.target.labels else f"Raise targets.{self.name}.every"
            cure = "Set split.labels_from, to fit on the latest labels" if self.target.event_label else cure
            problem = f"The target {self.name} has {count:,} examples, and the limit is {MOST_EXAMPLES:,}"
            raise DataError(f"{problem}. {cure}.")

    def _from_file(self) -> Kind:
        data = self.config.data
        file = self.target.labels
        facts = self.label_file
        assert file and facts and facts.kind
        self._check_entities(facts.name)
        self.warnings += facts.warnings
        known_at = f"coalesce(known_at, cutoff + {microseconds(data.label_delay)})"
        if file.part:
            part = "part"
        elif file.cutoff_column:
            known = "true" if data.as_of is None else f"{known_at} <= {self._known_until}"
            part = f"CASE WHEN {known} THEN {self._part_by_time(known_at)} END"
        else:
            # Not the hash of the entity alone, which makes the folds; nor the seed, so that all models share a test.
            entity_hash = hash_sql("'part:' || entity")
            part = f"(({entity_hash} % 100 >= 70)::TINYINT + ({entity_hash} % 100 >= 85)::TINYINT)"
        after_all = self.last_time + (data.time_unit or 1)
        self.con.execute(
            f"""CREATE TABLE unfiltered AS SELECT * REPLACE ({part} AS part, coalesce(cutoff, {after_all}) AS cutoff)
            FROM listed WHERE answer IS NOT NULL AND ({part}) IS NOT NULL; DROP TABLE listed"""
        )
        if file.part and file.cutoff_column:
            self._drop_leaking_examples(facts.name)
        return facts.kind

    def _check_entities(self, file: str) -> None:
        rows, labelled, without_events, example, repeats = one(
            self.con,
            """SELECT count(*), count(answer), count(answer) FILTER (known IS NULL),
                arg_min(entity, position) FILTER (known IS NULL AND answer IS NOT NULL),
                count(*) - count(DISTINCT (entity, cutoff, answer, *COLUMNS('^(entity|f[nc][0-9]+)$')))
            FROM listed LEFT JOIN (SELECT DISTINCT entity, true AS known FROM events) USING (entity)""",
        )
        self._refuse_too_many(labelled)
        if not labelled:
            spelling = f", as targets.{self.name}.label_values spells it" if self.target.label_values else ""
            raise DataError(f"No row of {file} has a label{spelling}. Check targets.{self.name}.labels.label.")
        if labelled < rows:
            self.warnings.append(f"{rows - labelled:,} of the {rows:,} rows of {file} have no label, and are left out.")
        if repeats:
            self.warnings.append(f"{repeats:,} rows of {file} repeat another. Each counts as an example.")
        if without_events:
            (event_entity,) = one(self.con, "SELECT arg_min(entity, position) FROM events")
            finding = (
                f"{without_events:,} of the {labelled:,} examples in {file} are of entities with no event, such as "
                f"{quoted(example)}; events have entities such as {quoted(event_entity)}."
            )
            if without_events == labelled:
                raise DataError(f"{finding} Check targets.{self.name}.labels.entity, and export the ids alike.")
            self.warnings.append(f"{finding} They are kept, with an empty history.")

    def _drop_leaking_examples(self, file: str) -> None:
        (dropped,) = one(
            self.con,
            """DELETE FROM unfiltered USING (
                SELECT entity, min(time) AS hidden FROM events
                JOIN (SELECT entity, min(cutoff) AS cutoff FROM unfiltered WHERE part = 2 GROUP BY entity)
                USING (entity) WHERE time >= cutoff GROUP BY entity
            ) tested WHERE unfiltered.entity = tested.entity AND part < 2 AND cutoff > hidden""",
        )
        if dropped:
            self.warnings.append(
                f"{dropped:,} training and validation examples of {file} are left out: they would see events that "
                "come after a test example of the same entity."
            )

    def _find_classes(self) -> list[str]:
        query = "SELECT DISTINCT answer FROM examples WHERE part < 2 ORDER BY try_cast(answer AS DOUBLE), answer"
        classes = [answer for (answer,) in self.con.sql(query).limit(MOST_CLASSES + 1).fetchall()]
        if len(classes) > MOST_CLASSES:
            raise DataError(
                f"The target {self.name} has more than the limit of {MOST_CLASSES:,} classes, such as "
                f"{quoted(classes[-1])}. Merge some, or for amounts set targets.{self.name}.kind: regression."
            )
        query = f"SELECT count(*), min(answer) FROM examples WHERE {_CLASS_NUMBER} IS NULL"
        unseen, example = one(self.con, query, {"classes": classes})
        if unseen and classes:
            effect = "count as misses" if self.target.event_label else "are scored, and left out of the metrics"
            self.warnings.append(
                f"{unseen:,} test examples of {self.name} have a class that no other example has, such as "
                f"{quoted(example)}. They {effect}."
            )
        return classes

    def _count(self, part: int) -> PartCounts:
        """It also notes if the part has too little to train or to measure on."""
        examples, entities, mean, distinct_labels, as_read = one(
            self.con,
            f"""SELECT count(*), count(DISTINCT entity), sum(label::DECIMAL(38, 12))::DOUBLE / count(label),
                count(DISTINCT coalesce(label, {_CLASS_NUMBER})), min(coalesce(label::VARCHAR, answer))
            FROM examples WHERE part = {part}""",
            {"classes": self.output.classes},
        )
        labels = self.con.sql(f"SELECT coalesce(label, 'nan') AS label FROM examples WHERE part = {part}").fetchnumpy()
        informative = self.output.informative(labels["label"]).sum()
        subject = f"The target {self.name} has"
        if not examples:
            self.problems.append(f"{subject} no {_PART_NAMES[part]} examples. {self._why_empty(PERIODS[part])}")
        elif part and examples * self.output.width > _MOST_SCORES:
            self.problems.append(
                f"{subject} {examples:,} {_PART_NAMES[part]} examples, and with {self.output.width:,} classes the "
                f"limit is {_MOST_SCORES // self.output.width:,}. Shorten split.{PERIODS[part]}."
            )
        elif distinct_labels < 2:
            only = self.output.label_in_words(mean, quoted(as_read))
            settings = "label_values or the label file" if self.target.labels else "horizon, where, at_most or at_least"
            settings = "event_label or label_values" if self.target.event_label else settings
            findings = self.warnings if PERIODS[part] == "test" else self.problems
            findings.append(
                f"{subject} only one class in {_PART_NAMES[part]}: all {examples:,} labels are {only}. "
                f"Change its {settings}, or move split."
            )
        elif informative < _FEW_EXAMPLES:
            few = f"{informative} examples of its rarer class" if informative < examples else f"{examples} examples"
            self.warnings.append(f"{subject} only {few} in {_PART_NAMES[part]}, so results will be noisy.")
        return PartCounts(examples=examples, entities=entities, mean=mean)

    def _why_empty(self, part: str) -> str:
        target = self.target
        periods = self.periods
        file = target.labels
        if file and file.part:
            return f"No row with a label has {part} in column {quoted(file.part)}. Give it some, or remove labels.part."
        if PERIODS.index(part) in self._parts_in_holes:
            return (
                "Its horizons fall where the table has a hole or has ended. Export the missing events, or move split."
            )
        if not target.has_cutoffs:
            return "Its entities are split 70/15/15 by a hash, and there are too few. Bring more labels."
        start, end = {
            "train": (periods.start, periods.validation_start),
            "validation": (periods.validation_start, periods.test_start),
            "test": (periods.test_start, periods.test_end if file else self._known_until),
        }[part]
        span = f"{self._show(start)} to {self._show(end)}"
        if target.event_label:
            known = "data.as_of, or else the last event" if part == "test" else "the start of the test"
            return (
                f"No event from {span} has a value in column {quoted(target.event_label)} that is known, "
                f"{format_duration(self.label_delay)} later, by {known}. Move split, or check "
                f"targets.{self.name}.label_delay."
            )
        if file:
            known = "" if part == "test" else " and is known by then, by labels.known_at or else data.label_delay"
            return f"No cutoff lies in {span}{known}. Move split, or give the file a part column."
        assert target.horizon
        # The last cutoff of validation is the first whole step before the test that leaves room for the horizon.
        validation = -(-target.horizon // target.step) * target.step
        covered = self._known_until - periods.start
        horizon = format_duration(target.horizon)
        cause = f"No entity is active at a cutoff whose horizon of {horizon} fits into {span}."
        delay = self.config.data.label_delay if self.config.data.labelled else timedelta(0)
        if microseconds(target.horizon + 2 * validation + 2 * delay) >= covered:
            days = format_duration(timedelta(days=covered // DAY))
            return (
                f"{cause} Training, validation and test need a horizon each, and the data covers {days}. "
                f"Shorten targets.{self.name}.horizon, or bring a longer history."
            )
        split = f"{{validation: {format_duration(validation)}, test: {horizon}}}"
        return f"{cause} Give each part room for it, such as split: {split}."
