"""From a table to a config that runs."""

import glob
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from txnflow.config import Config
from txnflow.config.addresses import is_address, is_query
from txnflow.config.data import UNSET
from txnflow.config.loading import parse_config
from txnflow.data.database import Connection, connect, one
from txnflow.data.events import EventTable, RepeatedIds, load_events
from txnflow.data.formats.columnar import SEVERAL_VALUES
from txnflow.data.headers import match_columns, missing_column, quoted
from txnflow.data.parsing.numbers import AmbiguousNumber
from txnflow.data.sources.local_copies import copying_into
from txnflow.data.sources.source import sources_of
from txnflow.data.table import Table
from txnflow.errors import ConfigError, DataError
from txnflow.onboarding import names
from txnflow.onboarding.draft import FIELDS, KEYS, Draft
from txnflow.onboarding.fields import propose_fields
from txnflow.onboarding.roles import propose_keys
from txnflow.onboarding.sample import describe_columns, take_sample
from txnflow.onboarding.split import propose_delay, propose_split
from txnflow.onboarding.targets import propose_targets
from txnflow.onboarding.time_columns import propose_time, settle_format
from txnflow.onboarding.time_of_day import complete_time

_WORTH_A_WARNING = f"{names.AMOUNT} {names.OUTCOME} {names.CLOCK} {names.ZONE} timestamp date"


def draft_config(path: str, folder: Path, overrides: Sequence[str] = ()) -> Draft:
    """A config for the table at `path`, to be saved in `folder`. `overrides` fix settings of `data`."""
    given = _given(path, overrides)
    settings = given.data.model_dump(mode="json", exclude_unset=True)
    fixed = {key: value for key, value in settings.items() if value != [UNSET]}
    draft = Draft(table_name(path), fixed, given=frozenset(fixed))
    with (
        tempfile.TemporaryDirectory(prefix="txnflow-") as scratch,
        copying_into(Path(scratch)),
        connect(Path(scratch), given.runtime.memory_bytes, given.runtime.threads) as con,
    ):
        with sources_of(given.data)["data"].open(con, None) as table:
            _propose_roles(draft, table)
        loaded = _try_out(draft, con)
        if draft.data.get("label") or draft.data.get("label_file"):
            propose_delay(draft, loaded)
        else:
            propose_targets(draft, con, loaded)
        propose_split(draft, con, parse_config({"data": draft.data}).data, loaded)

    for key in ("entity", "time"):
        if len(columns := draft.columns(key)) == 1:
            draft.data[key] = columns[0]
    for holder in filter(None, (draft.data, draft.data.get("label_file"))):
        holder["path"] = _relative(holder["path"], folder)
    return draft


def table_name(path: str) -> str:
    """`cards` for `exports/cards.csv.gz`, and `exports` for `exports/*.csv`."""
    if is_query(path):  # the table that it reads first
        path = [*re.findall(r"(?i)(?:#(?!select|with)|\bfrom\s+)(?:\w+\.)?(\w+)", path), "query"][0]
    place = Path(os.path.normpath(Path(path).absolute()))
    while glob.has_magic(place.name) and not place.exists():
        place = place.parent
    return re.sub(r"[^\w-]+", "-", place.name.lstrip(".").partition(".")[0]).strip("-")[:50] or "txnflow"


def _given(path: str, overrides: Sequence[str]) -> Config:
    for override in overrides:
        if not override.strip().startswith(("data.", "runtime.memory_limit", "runtime.threads")):
            raise ConfigError(f"--set {override}: init takes settings of data. Add others to the config it writes.")
    return parse_config({"data": {"path": path, "entity": UNSET, "time": UNSET}}, overrides, origin="--set")


def _propose_roles(draft: Draft, table: Table) -> None:
    if not table.rows or not (table.columns or table.unread):
        raise DataError(f"{table.name} has no rows. Export it again.")
    sample = take_sample(table)
    facts = {column.name: column for column in describe_columns(sample)}
    # Text files spell their lists out.
    lists = [
        name
        for name, column in facts.items()
        if column.shapes["list"] > 0.9 and name not in draft.columns("categorical")
    ]
    unread = table.unread | dict.fromkeys(lists, SEVERAL_VALUES)
    facts = {name: column for name, column in facts.items() if name not in lists}
    _spell_as_the_table_does(draft, table, unread)

    propose_time(draft, sample, facts)
    _require(draft, "time", "when an event happened", table, unread)
    settle_format(draft, sample, facts)
    complete_time(draft, sample, facts)
    propose_keys(draft, facts)
    _require(draft, "entity", "whose history an event belongs to", table, unread)
    propose_fields(draft, sample, facts)
    draft.left_out |= unread
    for name, reason in unread.items():
        if names.mentions(name, _WORTH_A_WARNING):
            draft.warnings.append(f"Column {quoted(name)} {reason}, so it is left out. {_cure(reason)}")


def _spell_as_the_table_does(draft: Draft, table: Table, unread: dict[str, str]) -> None:
    known = [*table.columns, *table.unread]
    for key in (*KEYS, *FIELDS):
        given = draft.columns(key)
        found = []
        for name, index in zip(given, match_columns(known, given, table.name), strict=True):
            if index is None:
                raise missing_column(name, f"data.{key}", known, table.name)
            if reason := unread.get(known[index]):
                raise DataError(
                    f"{table.name}: column {quoted(name)}, which data.{key} names, {reason}. {_cure(reason)}"
                )
            found.append(known[index])
        if found:
            draft.data[key] = found[0] if isinstance(draft.data[key], str) else found


def _require(draft: Draft, key: str, meaning: str, table: Table, unread: dict[str, str]) -> None:
    if draft.data.get(key):
        return
    listed = ", ".join(map(quoted, [name for name in table.columns if name not in unread][:30]))
    message = f"No column of {table.name} seems to say {meaning}." + (f" It has {listed}." if listed else "")
    for reason in list(dict.fromkeys(unread.values()))[:3]:
        alike = [quoted(name) for name in unread if unread[name] == reason]
        message += f" {'Each of' if alike[1:] else 'Column'} {', '.join(alike[:30])} {reason}. {_cure(reason)}"
    raise DataError(
        f"{message} {'Or name' if unread else 'Name'} the column: txnflow init DATA --set data.{key}=COLUMN"
    )


def _cure(reason: str) -> str:
    if reason == SEVERAL_VALUES:
        return "If they are lists of events, export a row per event."
    return "A config can name a column only if every file has it, once."


def _try_out(draft: Draft, con: Connection) -> EventTable:
    """Read every row with the draft, which so far rests on a sample, and mend what that shows."""
    while True:
        data = parse_config({"data": draft.data | {"on_bad_rows": "skip"}}).data
        con.execute("DROP TABLE IF EXISTS events")
        try:
            loaded = load_events(con, data, None)
        except RepeatedIds:
            if data.label_file or "id" in draft.given:
                raise
            draft.left_out[draft.data.pop("id")] = "named like an id, but some of its values repeat"
        except AmbiguousNumber as doubt:
            draft.propose("decimal", doubt.likely, "the numbers fit both point (1,234.5) and comma (1.234,5)")
        else:
            break
    if loaded.skipped:
        draft.propose("on_bad_rows", "skip", f"bad rows: {loaded.skipped:,}; `txnflow check` lists them")
    (entities,) = one(con, "SELECT count(DISTINCT entity) FROM events")
    if entities > loaded.rows / 2 > 10:
        each = "every value occurs once" if entities == loaded.rows else "most values occur once or twice"
        draft.doubt("entity", f"{each}, which leaves little history to learn from")
    draft.warnings += loaded.warnings
    return loaded


def _relative(path: str, folder: Path) -> str:
    if is_address(path):
        return path
    if glob.has_magic(path) and not Path(path).exists():
        return os.path.relpath(path, glob.escape(str(folder.absolute())))
    return os.path.relpath(path, folder.absolute())
