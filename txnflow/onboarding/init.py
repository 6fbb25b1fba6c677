"""`txnflow init`: propose a config that runs for a table."""

import glob
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from txnflow.config.addresses import is_address, is_query
from txnflow.config.data import UNSET
from txnflow.config.loading import parse_config
from txnflow.data.database import Connection, connect, one
from txnflow.data.events import EventTable, load_events
from txnflow.data.formats.columnar import SEVERAL_VALUES
from txnflow.data.headers import match_columns, missing_column, quoted
from txnflow.data.parsing.numbers import AmbiguousNumber
from txnflow.data.repeated_ids import RepeatedIds
from txnflow.data.sources.local_copies import copying_into
from txnflow.data.sources.source import sources_of
from txnflow.data.table import Table
from txnflow.errors import ConfigError, DataError
from txnflow.onboarding import names
from txnflow.onboarding.amounts import propose_amount
from txnflow.onboarding.draft import FIELD_ROLES, KEY_ROLES, Draft
from txnflow.onboarding.fields import propose_fields
from txnflow.onboarding.roles import id_candidates, propose_entity, propose_label, propose_latest, warn_of_no_label
from txnflow.onboarding.rows import propose_filter
from txnflow.onboarding.sample import ColumnProfile, profile_columns, take_sample
from txnflow.onboarding.split import propose_delay, propose_split
from txnflow.onboarding.targets import propose_targets
from txnflow.onboarding.time_columns import propose_time, propose_time_format
from txnflow.onboarding.time_of_day import complete_time

_IMPORTANT_WORDS = f"{names.AMOUNT} {names.OUTCOME} {names.CLOCK} {names.ZONE} timestamp date"


def draft_config(path: str, folder: Path, overrides: Sequence[str] = ()) -> Draft:
    """A config for the table at `path`, to be saved in `folder`. `overrides` fix settings of `data`."""
    for override in overrides:
        if not override.strip().startswith(("data.", "runtime.memory_limit", "runtime.threads")):
            raise ConfigError(f"--set {override}: init takes settings of data. Add others to the config it writes.")
    config = parse_config({"data": {"path": path, "entity": UNSET, "time": UNSET}}, overrides, origin="--set")
    settings = config.data.model_dump(mode="json", exclude_unset=True)
    fixed = {key: value for key, value in settings.items() if value != [UNSET]}
    draft = Draft(table_name(path), fixed, fixed_keys=frozenset(fixed))
    with (
        tempfile.TemporaryDirectory(prefix="txnflow-") as scratch,
        copying_into(Path(scratch)),
        connect(Path(scratch), config.runtime.memory_bytes, config.runtime.threads) as con,
    ):
        with sources_of(config.data)["data"].open(con, None) as table:
            profiles = _propose_roles(draft, table)
        event_table = _load_and_correct(draft, con, profiles)
        if draft.data.get("label") or draft.data.get("label_file"):
            propose_delay(draft, event_table)
        else:
            propose_targets(draft, con, event_table)
            warn_of_no_label(draft, profiles)
        propose_split(draft, con, parse_config({"data": draft.data}).data, event_table)

    for key in ("entity", "time"):
        if len(draft.columns(key)) == 1:
            draft.data[key] = draft.columns(key)[0]
    for section in filter(None, (draft.data, draft.data.get("label_file"))):
        section["path"] = _relative(section["path"], folder)
    return draft


def table_name(path: str) -> str:
    """`cards` for `exports/cards.csv.gz`, and `exports` for `exports/*.csv`."""
    if is_query(path):  # the table that it reads first
        path = [*re.findall(r"(?i)(?:#(?!select|with)|\bfrom\s+)(?:\w+\.)?(\w+)", path), "query"][0]
    location = Path(os.path.normpath(Path(path).absolute()))
    while glob.has_magic(location.name) and not location.exists():
        location = location.parent
    return re.sub(r"[^\w-]+", "-", location.name.lstrip(".").partition(".")[0]).strip("-")[:50] or "txnflow"


def _propose_roles(draft: Draft, table: Table) -> dict[str, ColumnProfile]:
    if not table.rows or not (table.columns or table.unread):
        raise DataError(f"{table.name} has no rows. Export it again.")
    sample = take_sample(table)
    profiles = profile_columns(sample)
    unread = dict(table.unread)
    for name in sample.columns:
        # In a text file, a list can only be recognised by its brackets.
        if profiles[name].shares["list"] > 0.9 and name not in draft.columns("categorical"):
            unread[name] = SEVERAL_VALUES
            del profiles[name]
    _match_fixed_columns(draft, table, unread)

    propose_time(draft, sample, profiles)
    _require(draft, "time", "when an event happened", table, unread)
    propose_time_format(draft, sample, profiles)
    complete_time(draft, sample, profiles)
    propose_label(draft, profiles)
    propose_entity(draft, profiles)
    _require(draft, "entity", "whose history an event belongs to", table, unread)
    propose_amount(draft, table.con, profiles)
    propose_fields(draft, sample, profiles)
    draft.left_out |= unread
    for name, reason in unread.items():
        if names.mentions(name, _IMPORTANT_WORDS):
            draft.warnings.append(f"Column {quoted(name)} {reason}, so it is left out. {_cure(reason)}")
    return profiles


def _match_fixed_columns(draft: Draft, table: Table, unread: dict[str, str]) -> None:
    """Spell the columns that the user named as the table does."""
    headers = [*table.columns, *table.unread]
    for key in (*KEY_ROLES, *FIELD_ROLES):
        requested = draft.columns(key)
        matched = []
        for name, index in zip(requested, match_columns(headers, requested, table.name), strict=True):
            if index is None:
                raise missing_column(name, f"data.{key}", headers, table.name)
            if reason := unread.get(headers[index]):
                raise DataError(
                    f"{table.name}: column {quoted(name)}, which data.{key} names, {reason}. {_cure(reason)}"
                )
            matched.append(headers[index])
        if matched:
            draft.data[key] = matched[0] if isinstance(draft.data[key], str) else matched


def _require(draft: Draft, key: str, meaning: str, table: Table, unread: dict[str, str]) -> None:
    if draft.data.get(key):
        return
    listed = ", ".join(map(quoted, [name for name in table.columns if name not in unread][:30]))
    message = f"No column of {table.name} seems to say {meaning}." + (f" It has {listed}." if listed else "")
    for reason in list(dict.fromkeys(unread.values()))[:3]:
        columns = [quoted(name) for name in unread if unread[name] == reason]
        message += f" {'Each of' if columns[1:] else 'Column'} {', '.join(columns[:30])} {reason}. {_cure(reason)}"
    raise DataError(
        f"{message} {'Or name' if unread else 'Name'} the column: txnflow init DATA --set data.{key}=COLUMN"
    )


def _cure(reason: str) -> str:
    if reason == SEVERAL_VALUES:
        return "If they are lists of events, export a row per event."
    return "A config can name a column only if every file has it, once."


def _load(draft: Draft, con: Connection, **trial: str) -> EventTable:
    con.execute("DROP TABLE IF EXISTS events")
    try:
        return load_events(con, parse_config({"data": draft.data | {"on_bad_rows": "skip"} | trial}).data, None)
    except AmbiguousNumber as error:
        draft.propose("decimal", error.likely, "the numbers fit both point (1,234.5) and comma (1.234,5)")
        return _load(draft, con, **trial)


def _load_with_id(draft: Draft, con: Connection, profiles: dict[str, ColumnProfile]) -> EventTable:
    for column in id_candidates(draft, profiles):
        try:
            event_table = _load(draft, con, id=column.name)
        except RepeatedIds as error:
            if propose_latest(draft, con, profiles, column.name, error):
                break
        else:
            draft.assign("id", column.name)
            return event_table
    return _load(draft, con)


def _load_and_correct(draft: Draft, con: Connection, profiles: dict[str, ColumnProfile]) -> EventTable:
    """Read every row with the draft, which so far rests on a sample, and correct the draft where that fails."""
    event_table = _load_with_id(draft, con, profiles)
    propose_filter(draft, con, parse_config({"data": draft.data}).data, profiles)
    if "where" in draft.guesses:
        event_table = _load(draft, con)
    if event_table.skipped:
        draft.propose("on_bad_rows", "skip", f"bad rows: {event_table.skipped:,}; `txnflow check` lists them")
    (entities,) = one(con, "SELECT count(DISTINCT entity) FROM events")
    if entities > event_table.rows / 2 > 10:
        frequency = "every value occurs once" if entities == event_table.rows else "most values occur once or twice"
        draft.mark_guess("entity", f"{frequency}, which leaves little history to learn from")
    draft.warnings += event_table.warnings
    return event_table


def _relative(path: str, folder: Path) -> str:
    if is_address(path):
        return path
    if glob.has_magic(path) and not Path(path).exists():
        return os.path.relpath(path, glob.escape(str(folder.absolute())))
    return os.path.relpath(path, folder.absolute())
