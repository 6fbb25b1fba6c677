"""How the fields and features of the current events have shifted from the ranges of training's days."""

from pathlib import Path

import numpy as np

from txnflow.data.headers import quoted
from txnflow.errors import argument
from txnflow.features.input_profile import MAX_SAMPLE, Shift, field_columns, find_shifts
from txnflow.features.periods import DAY, microseconds
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.spec import Trait
from txnflow.features.tokenizer import CategoryField, NumberField
from txnflow.inference.validation.context import MIN_EVENTS, ValidationContext

# How far a share must shift. That of high values needs more, because it also follows the seasons.
_MISSING_SHIFT = 0.2
_VALUE_SHIFT = 0.6
_UNIT_FACTOR = 20
"""Amounts that have shifted are in another unit if their median is this many times larger or smaller."""


def check_amounts(context: ValidationContext) -> None:
    """It needs fewer events than the daily counts do. Amounts that have merely drifted are left to `check_drift`."""
    tokenizer = context.examples.model.tokenizer
    if not tokenizer.amount_unit or context.data.amount in context.explained:
        return
    sample = context.con.sql(
        f"""SELECT coalesce(n0, 'nan') AS amount, dense_rank() OVER (ORDER BY entity) AS entity
        FROM (SELECT n0, entity FROM merged WHERE position >= 0 ORDER BY hash(id) LIMIT {MAX_SAMPLE})"""
    ).fetchnumpy()
    amounts = sample["amount"]
    field = tokenizer.numbers[0]
    if len(amounts) < MIN_EVENTS:
        return
    present = amounts[~np.isnan(amounts)]
    if len(present):
        sizes = np.abs(present[present != 0])
        factor = np.median(sizes) / tokenizer.amount_unit if len(sizes) else 0
        if 1 / _UNIT_FACTOR < factor < _UNIT_FACTOR and np.median(present) * field.centre >= 0:
            return
    columns = field_columns(tokenizer, field.tokens(amounts)[:, None])
    for shift in find_shifts(context.profile.fields, columns, sample["entity"], {}):
        if message := _field_message(field, shift):
            context.report("error", "values", message, field.name)
            return


def check_drift(context: ValidationContext, folder: Path) -> None:
    """Warn about a sample of the current events, which are encoded in `folder`, and their point-in-time features."""
    examples = context.examples
    profile = context.profile
    tokenizer = examples.model.tokenizer
    stride = sum(map(len, examples.current_rows(folder))) // MAX_SAMPLE + 1
    sample = np.concatenate([rows[::stride] for rows in examples.current_rows(folder)])
    if len(sample) < MIN_EVENTS:
        return
    events = Sequences.open(folder)
    fields = field_columns(tokenizer, events.tokens[sample])
    entity = events.entity[sample]
    time = events.time[sample]
    _check_fields(context, find_shifts(profile.fields, fields, entity, {}))
    if examples.reader.last_event_only:  # among last events, those of one-time entities are far more common
        return

    gap = tokenizer.gap.name
    has_past = time >= profile.since  # early in the training table, everyone was new
    columns = {gap: fields[gap]}
    if names := [feature.name for feature in examples.event_features]:
        columns |= zip(names, Examples.open(folder).context[sample].T, strict=False)
    columns = {name: values[has_past] for name, values in columns.items()}
    ranges = {gap: profile.fields.get(gap, [])} | profile.context
    _check_new_entities(context, find_shifts(ranges, columns, entity[has_past], {}), gap)
    if not context.findings:
        parties = profile.parties
        features = examples.event_features
        sources = {feature.name: parties[feature.subject] for feature in features if feature.subject in parties}
        _check_features(context, find_shifts(ranges, columns, entity[has_past], sources), gap, np.ptp(time))


def _is_missing_more(shift: Shift) -> bool:
    return shift.reference.cut is None and shift.has_risen and shift.distance > _MISSING_SHIFT


def _field_message(column: NumberField | CategoryField, shift: Shift) -> str | None:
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
            "another sign or decimal mark. Check the export."
        )
    name = column.subject.format(name)
    name = name[0].upper() + name[1:]
    if cut != len(column.values):
        common = quoted(column.values[0]) + (" and the next most common values" if cut > 1 else "")
        return f"{name} is other than {common} {shift}. The export may be filtered, or fill it with one value."
    return f"{name} has a rare or new value {shift}. The export may spell it differently." if shift.has_risen else None


def _check_fields(context: ValidationContext, shifts: list[Shift]) -> None:
    columns = {column.name: column for column in context.examples.model.tokenizer.columns}
    for shift in shifts:
        is_unexplained = shift.column in columns and shift.column not in context.explained
        message = _field_message(columns[shift.column], shift) if is_unexplained else None
        if message:
            context.report("warning", "values", message, shift.column)


def _check_new_entities(context: ValidationContext, shifts: list[Shift], gap: str) -> None:
    """Entities and counterparties that are missing or have no past."""
    missing = {shift.column: shift for shift in shifts if _is_missing_more(shift)}
    for party in context.data.counterparties:
        shift = missing.get(f"{party}: events in the last hour")
        if shift and party not in context.explained:
            context.report("warning", "values", f"{quoted(party)} is missing {shift}. Check the export.", party)
    recencies = {"entity": gap} | {party: f"{party}: recency of the last event" for party in context.profile.parties}
    for name, recency in recencies.items():
        if recency in missing and not context.explained & {name, "entity"}:
            context.report(
                "warning",
                "ids",
                f"{'The entity' if recency == gap else quoted(name)} has no recent event before it "
                f"{missing[recency]}. {argument('data')} and the history may name the same ones differently, or "
                "the history may hold only some of them.",
                name,
            )


def _check_features(context: ValidationContext, shifts: list[Shift], gap: str, duration: int) -> None:
    def features_with(trait: Trait) -> set[str]:
        return {feature.name for feature in context.examples.event_features if trait in feature.traits}

    expected_to_differ = set()
    if duration < DAY // 2:  # a part of a day, such as the small hours, has a rhythm of its own
        expected_to_differ |= {gap} | features_with(Trait.FOLLOWS_THE_CLOCK)
    # If training's windows were not yet full, some ages and counts have grown since.
    longest_window = microseconds(context.examples.config.features.context_windows[-1])
    if context.profile.since - context.periods.start < longest_window:
        expected_to_differ |= features_with(Trait.GROWS_WITH_THE_TABLE)
    shifts = [shift for shift in shifts if shift.distance > _VALUE_SHIFT and shift.column not in expected_to_differ]
    if not shifts:
        return
    worst = shifts[0]
    predicate = "is missing" if worst.reference.cut is None else "is high"
    others = len({shift.column for shift in shifts}) - 1
    more = f", and so are {others} more features" if others else ""
    context.report(
        "warning",
        "values",
        f"The feature {quoted(worst.column)} {predicate} {worst}. That is unlike any day of training{more}. Check "
        "that the history and its labels are complete. If they are, the business has changed: train again.",
    )
