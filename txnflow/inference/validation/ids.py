"""Ids that should match and do not: of new events and earlier ones, and of a list of entities and the events."""

import numpy as np
import pyarrow as pa

from txnflow.data.database import one
from txnflow.data.headers import quoted
from txnflow.errors import argument
from txnflow.features.periods import DAY, microseconds
from txnflow.inference.input_tables import ALL_EVENTS
from txnflow.inference.validation.context import MIN_ENTITIES, ValidationContext
from txnflow.inference.validation.findings import Finding
from txnflow.text import normalized_ids

_BY_CHANCE = 0.1
"""This share of some ids may match, or resemble others, by chance."""
_MIN_RESPELT = 5


def _id_columns(context: ValidationContext) -> list[tuple[str, str, str]]:
    """For each, its column in `merged`, its name in a message, and what a finding about it explains."""
    columns = [("entity", " and ".join(map(quoted, context.data.entity)), "entity")]
    if context.needs_all_entities:
        columns += [(f"p{index}", quoted(party), party) for index, party in enumerate(context.data.counterparties)]
    return columns


def _lifetimes(context: ValidationContext, column: str) -> pa.Table:
    """Each id, the times of its first and last event, and whether one of its events is current."""
    return context.con.sql(
        f"""SELECT {column} AS id, min(time) AS first, max(time) AS last, bool_or(position >= 0) AS is_current
        FROM merged WHERE {column} IS NOT NULL GROUP BY {column}"""
    ).to_arrow_table()


def _with_normalized(ids: pa.Table) -> pa.Table:
    return ids.append_column("normalized", normalized_ids(ids["id"].combine_chunks()))


def check_spelling(context: ValidationContext) -> None:
    """From some time on, the new ids are old ones in another spelling. The old spelling may last another day."""
    for column, name, explains in _id_columns(context):
        context.con.register("ids", _with_normalized(_lifetimes(context, column)))
        current, new, respelt, replaced, current_respelt, example = one(
            context.con,
            f"""WITH paired AS (
                SELECT *, nullif(first_value(id) OVER alike, id) AS old_id, first_value(last) OVER alike AS old_last
                FROM ids WINDOW alike AS (PARTITION BY normalized ORDER BY first, id)
            )
            SELECT (SELECT count_if(is_current) FROM ids), count(*), count(old_id),
                count(old_id) FILTER (old_last <= first + {DAY}), count(old_id) FILTER (is_current),
                min([id, old_id]) FILTER (old_id NOT NULL)
            FROM paired WHERE first >= (SELECT quantile_disc(first, {_BY_CHANCE}) FROM paired WHERE old_id NOT NULL)""",
        )
        context.con.unregister("ids")
        if not current_respelt or respelt <= _BY_CHANCE * new:
            continue
        is_systematic = respelt >= min(_MIN_RESPELT, current) and replaced >= (1 - _BY_CHANCE) * respelt
        context.report(
            "error" if is_systematic else "warning",
            "ids",
            f"{respelt:,} ids in {name} are spelt differently in earlier events, such as {quoted(example[0])} and "
            f"{quoted(example[1])}, so they look new. Export all events alike, with ids as text.",
            explains,
        )


def check_recurrence(context: ValidationContext) -> None:
    """From some time on hardly any id is an earlier one, although until then ids came back."""
    if context.has_error("history", "ids"):
        return
    for column, name, explains in _id_columns(context):
        ids = _lifetimes(context, column)
        times, begun = np.unique(np.sort(ids["first"].to_numpy()), return_index=True)
        ended = np.searchsorted(np.sort(ids["last"].to_numpy()), times)
        later = len(ids) - ended
        returning = begun - ended
        is_enough = later >= max(MIN_ENTITIES, _BY_CHANCE * ids["is_current"].to_numpy().sum())
        expected = np.maximum.accumulate(is_enough * returning / later) * later
        breaks = np.flatnonzero(is_enough & (expected >= MIN_ENTITIES) & (returning <= _BY_CHANCE / 2 * expected))
        if not len(breaks):
            continue
        place = breaks[(returning / later)[breaks].argmin()]
        time = int(times[place])
        # The model was fitted and tested with what happened within its training table.
        is_new = time >= min(context.periods.validation_end, context.first_day * DAY)
        context.report(
            "error" if is_new else "warning",
            "ids",
            f"{f'Only {returning[place]:,}' if returning[place] else 'None'} of the {later[place]:,} ids in {name} "
            f"from {context.show_time(time)} on occur in earlier events, so they all look new. The ids may have "
            "changed, or the history may be of other ones. Export all events with the same ids.",
            explains,
        )


def check_listed_entities(context: ValidationContext) -> None:
    """The entities that a table lists for a target. Some are always new or inactive, so a few are no finding."""
    examples = context.examples
    if not examples.task or examples.cutoff is None or not examples.count:
        return
    con = context.con
    (listed,) = one(con, "SELECT count(DISTINCT entity) FROM scored")
    unknown = con.sql(
        f"SELECT DISTINCT entity AS id FROM scored ANTI JOIN {ALL_EVENTS} USING (entity)"
    ).to_arrow_table()
    if len(unknown):
        known = con.sql(f"SELECT DISTINCT entity AS id FROM {ALL_EVENTS} ORDER BY id").to_arrow_table()
        finding = judge_unknown_entities(unknown, known, listed)
        if finding.is_error:
            context.findings.append(finding)
        else:
            examples.warnings.append(finding.message)
    target = examples.task.target_spec.target
    if not target.aggregate or context.has_error("history", "ids"):
        return
    activity = microseconds(target.activity)
    (inactive,) = one(
        con,
        f"""SELECT count(DISTINCT scored.entity) FROM scored ASOF JOIN (SELECT entity, time FROM merged) events
        ON scored.entity = events.entity AND scored.time > events.time WHERE scored.time - events.time > {activity}""",
    )
    if inactive:
        examples.warnings.append(
            f"{inactive:,} of the {listed:,} listed entities had no event in the {activity / DAY:g} days before their "
            f"cutoff. The model was trained only on active ones, which it scores without {argument('entities')}."
        )


def judge_unknown_entities(unknown: pa.Table, known: pa.Table, listed: int) -> Finding:
    """Of `listed` entities, those in `unknown` have no event. Both tables have the one column `id`."""
    spellings = (
        _with_normalized(unknown).join(_with_normalized(known), "normalized", right_suffix="_known").sort_by("id")
    )
    respelt = spellings.drop_null()
    if len(respelt):
        example = f"{quoted(respelt['id'][0])}, which the events spell {quoted(respelt['id_known'][0])}"
    else:
        example = quoted(spellings["id"][0])
        example += f"; the events have ids such as {quoted(known['id'][0])}" if len(known) else ""
    message = f"{len(unknown):,} of the {listed:,} listed entities have no event, such as {example}."
    if len(unknown) > (1 - _BY_CHANCE) * listed or len(respelt) > len(unknown) / 2:
        cure = "List them as the events name them, with ids as text."
        return Finding("error", "ids", f"{message} So they would be scored as new ones. {cure}")
    return Finding("warning", "ids", f"{message} They are scored as new ones.")
