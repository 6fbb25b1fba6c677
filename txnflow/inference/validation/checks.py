"""The checks of the tables as they were read. They find every error, and need no encoded event and no model run."""

import tempfile
from pathlib import Path

from txnflow.data.database import Connection, connect, one
from txnflow.data.encoding.profiling import PRESENT
from txnflow.data.headers import quoted
from txnflow.data.side_tables import JoinSummary
from txnflow.errors import argument
from txnflow.features.periods import DAY
from txnflow.inference.examples import ExampleBuilder
from txnflow.inference.validation.context import MIN_ENTITIES, ValidationContext
from txnflow.inference.validation.daily_counts import check_daily_counts
from txnflow.inference.validation.fields import check_amounts
from txnflow.inference.validation.findings import Finding
from txnflow.inference.validation.ids import check_listed_entities, check_recurrence, check_spelling
from txnflow.inference.validation.time_line import check_time_line

_HARDLY_ANY = 0.1
"""A side table matches nothing if it matches less than this share of what it did in training."""


def validate(examples: ExampleBuilder) -> list[Finding]:
    """Read the examples' tables only to check them."""
    runtime = examples.config.runtime
    with (
        tempfile.TemporaryDirectory(prefix="txnflow-") as scratch,
        connect(Path(scratch), runtime.memory_bytes, runtime.threads) as con,
    ):
        examples.read(con)
        return check_tables(con, examples).findings


def check_tables(con: Connection, examples: ExampleBuilder) -> ValidationContext:
    """Call it after `examples.read`. The result has the `findings`."""
    context = ValidationContext(con, examples)
    for join in examples.input_events.table.joins:
        _check_side_table(context, join, "given")
    for join in examples.input_events.history_joins:
        _check_side_table(context, join, "history")
    if not examples.input_events.rows:
        context.report("error", "history", _no_events_message(context), "entity")
        return context
    check_spelling(context)
    check_time_line(context)
    check_daily_counts(context)
    check_recurrence(context)
    check_listed_entities(context)
    check_amounts(context)
    return context


def _no_events_message(context: ValidationContext) -> str:
    examples = context.examples
    if not examples.input_events.table.rows or examples.cutoff is None:
        return f"There is no history, so every entity looks new. Pass the earlier events with {argument('history')}."
    return (
        f"There is no event in the {examples.reach // DAY:,} days before {context.show_time(examples.cutoff)}, so "
        f"every history is empty. Check {argument('at')} and {argument('data')}."
    )


def _check_side_table(context: ValidationContext, join: JoinSummary, table: str) -> None:
    """`table` has the events that it was joined to."""
    if context.explained.issuperset(join.columns) or (join.has_values and not join.unmatched):
        return
    rates = [context.profile.counts.get(PRESENT + column) for column in join.columns]
    share_in_training = max(rate.typical if rate else 1 for rate in rates)
    if not join.rows:
        cause = f"{join.name} has no rows"
    elif not join.has_values:
        if not share_in_training:
            return
        cause = f"{join.name} has no values in {', '.join(map(quoted, join.columns))}"
    else:
        events, entities = one(context.con, f"SELECT count(*), count(DISTINCT entity) FROM {table}")
        expected = events * share_in_training
        if expected < MIN_ENTITIES or context.are_few(entities) or events - join.unmatched >= _HARDLY_ANY * expected:
            return
        cause = join.mismatch
    message = f"{cause}, so the model lacks its columns. Export it again, with the keys that the events have."
    context.report("error", "side table", message)
    context.explained.update(join.columns)
