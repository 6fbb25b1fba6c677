"""Warnings about what is scored: how it departs from what the model remembers, and the likely cause.

One fault moves many features, so the warnings that could follow from one already given are left out.
"""

import re
from dataclasses import dataclass, replace

import numpy as np

from txnflow.training.config import Config
from txnflow.training.encoding.tally import DAY_OF_TIME, PRESENT, tally
from txnflow.training.features.periods import DAY, microseconds, show_day, show_time
from txnflow.training.features.tokenizer import CategoryField, NumberField, Tokenizer
from txnflow.training.features.usual import Departure, Lack, Sample, Tally, Usual, departures
from txnflow.training.scoring.gathering import Gathered
from txnflow.training.sources.database import Connection, one
from txnflow.training.sources.headers import quoted
from txnflow.training.sources.shards import Shards
from txnflow.training.text import plain_ids

_FEW_EVENTS, _FEW_ENTITIES = 10, 20
"""Fewer than these may be unusual in any way."""
_RESPELT = 0.1
"""A smaller share of the new ids may resemble old ones by chance."""
_LEAST_OF_A_REMEMBERED_DAY = 0.6
_SAME_FILE = 7
"""Scored days that are no further apart are taken for one export, which may be a selection of their events."""
_PLAIN, _LOOSE = 0.2, 0.6
"""How far a sign must depart: one of missing values, and one that also follows the seasons."""
_BY_THE_CALENDAR = re.compile(": (age of|labels since|known labels|recency of the last known)")
_BY_THE_CLOCK = re.compile(r"(recency of the last event|in the last hour|in the last \d+ events)$")


@dataclass
class Doubts:
    usual: Usual
    config: Config
    tokenizer: Tokenizer
    found: Gathered
    reach: int
    """How far back an event can matter."""

    def __post_init__(self) -> None:
        self.warnings: list[str] = []
        self._is_young = False
        """Whether training's windows were not yet full, so that some ages and counts have grown since."""
        self._explained: set[str] = set()
        """The columns that a warning names, and `entity` if one explains why entities look new."""

    def check_history(self, con: Connection, table_began: int) -> None:
        """Call it while `merged` exists. Before `table_began` there is no history to ask for."""
        rows = con.execute(f"SELECT DISTINCT {DAY_OF_TIME} FROM merged WHERE position >= 0 ORDER BY 1").fetchall()
        scored = np.array(rows)[:, 0]
        self._is_young = self.usual.since - table_began < microseconds(self.config.features.context_windows[-1])
        days = np.arange(scored[0] - self.reach // DAY + 1, scored[-1] + 1)
        days = days[scored[np.searchsorted(scored, days)] - days < self.reach // DAY]
        tallies = tally(Shards.whole(con, "merged"), self.config, self.tokenizer, days)
        entities, earlier = one(con, "SELECT count(DISTINCT entity), count_if(position < 0) FROM merged")

        data = self.config.data
        self._check_spelling(con, "entity", " and ".join(map(quoted, data.entity)), "entity")
        for index, party in enumerate(data.counterparties):
            self._check_spelling(con, f"p{index}", quoted(party), party)

        lack = self._lacking_events(tallies.pop("events"), days, scored, entities)
        if lack:
            self._warn(self._too_few(con, lack, days, scored), "entity")
        elif not earlier and self.found.first > table_began + DAY:
            self._warn(self._too_short(0, self.found.first), "entity")

        ripe = days < (self.found.last - microseconds(data.label_delay)) // DAY
        for name, counted in tallies.items():
            of_labels = name in ("labelled", "frauds", "genuine")
            if (count := self.usual.counts.get(name)) and (of_labels or entities >= _FEW_ENTITIES):
                expected = count.expected(days - self.usual.first_day) * counted.among * (ripe if of_labels else 1)
                lack = count.lack(counted, expected)
                if name == "labelled" and not counted.found.any() and expected.any():
                    self._warn(f"No earlier event has a label, so the scores know of no earlier fraud. {self._cure}")
                elif lack:
                    self._name_lack(con, name, lack, days, int(counted.among[lack.days].sum()), scored[0])

    def _lacking_events(self, events: Tally, days: np.ndarray, scored: np.ndarray, entities: int) -> Lack | None:
        count, ages = self.usual.counts["events"], days - self.usual.first_day
        # Without counterparties an entity's context is its own, so the table may be one of some entities only.
        scale = 1 if self.config.data.counterparties else min(1, entities / (self.usual.entities or np.inf) or 1)
        expected = count.expected(ages) * scale * (days < scored[-1])
        following = np.searchsorted(scored, days)
        own = (scored[following] == days) | (np.diff(scored, prepend=scored[0] - 1e9)[following] <= _SAME_FILE)
        expected[own] *= min(1, events.found[own & (expected > 0)].sum() / max(1, expected[own].sum()))
        whole = (ages < len(count.shares)) & ~own & (scale == 1)
        return count.lack(
            replace(events, least=np.where(whole, _LEAST_OF_A_REMEMBERED_DAY, events.least)), expected, scale
        )

    def _too_few(self, con: Connection, lack: Lack, days: np.ndarray, scored: np.ndarray) -> str:
        first, last = days[lack.days][[0, -1]].tolist()
        begins_late = first - max(self.usual.first_day, scored[scored > last][0] - self.reach // DAY) <= _SAME_FILE
        if begins_late and lack.found < (last - first) / 10:
            (time,) = one(con, "SELECT min(time) FROM merged WHERE position >= 0 AND time >= ?", [(last + 1) * DAY])
            return self._too_short(time // DAY - last - 1, time)
        span = {"start": first * DAY, "end": (last + 1) * DAY}
        (entities,) = one(con, "SELECT count(DISTINCT entity) FROM merged WHERE time >= $start AND time < $end", span)
        has = f"only {lack.found:,} events, of {entities:,} entities," if lack.found else "no event"
        return (
            f"The history has {has} {self._between(lack, days)}, where about {lack.usual:,} are usual. So entities and "
            "counterparties look idle. Pass those days' events, of all entities, with --history."
        )

    def _too_short(self, days: int, first: int) -> str:
        has = f"only {days} days of history" if days else "no history"
        return (
            f"There is {has} before {show_time(first, self.config.data.time_unit)}, and the model looks back up to "
            f"{-(-self.reach // DAY)} days. Results differ from those with the full history. Pass the earlier events "
            "with --history."
        )

    def _name_lack(self, con: Connection, name: str, lack: Lack, days: np.ndarray, among: int, first: int) -> None:
        data, when = self.config.data, self._between(lack, days)
        of = f"{lack.found:,} of the {among:,}"
        some, usual = f"Only {of}" if lack.found else f"None of the {among:,}", f"about {lack.usual:,} would be usual"
        if name == "distinct":
            self._warn(
                f"{among - lack.found:,} of the {among:,} events {when} repeat another in entity, time and every "
                "field. Some days may have been exported twice, which doubles their counts. Keep one copy."
            )
        elif name == "labelled":
            self._warn(f"{some} events {when} have a label, so the scores miss the frauds of those days. {self._cure}")
        elif name in ("frauds", "genuine"):
            what = "are frauds" if name == "frauds" else "are not frauds"
            self._warn(f"{some} labelled events {when} {what}, where {usual}. {self._bad_labels(con)}")
        elif days[lack.days][0] < first:  # else the scored events tell it better
            column = name.removeprefix(PRESENT) if name.startswith(PRESENT) else str(data.amount)
            said = (
                f"{some} events {when} have a value in {quoted(column)}, where {usual}. Check the export."
                if name.startswith(PRESENT)
                else f"The values of {quoted(column)} {when} are far {'larger' if name == 'not large' else 'smaller'} "
                "than in training. They may be in another unit or currency, or have lost their decimal mark."
            )
            self._warn(said, column)

    def check_events(self, sample: Sample) -> None:
        """The scored events themselves."""
        if len(sample.time) < _FEW_EVENTS:
            return
        gap = self.tokenizer.numbers[-1].name
        fields = {field.name: field for field in self.tokenizer.columns}
        found = sorted(departures(self.usual.fields, sample.fields, sample.entity, {}), key=_order)
        for each in (each for each in found if each.column in fields and each.column not in self._explained):
            if said := _of_a_field(fields[each.column], each):
                self._warn(said, each.column)

        # Early in the training table, everyone was new.
        late = sample.time >= self.usual.since
        columns = {name: values[late] for name, values in ({gap: sample.fields[gap]} | sample.context).items()}
        signs, parties = {gap: self.usual.fields.get(gap, [])} | self.usual.context, self.usual.parties
        shared = {name: size for party, size in parties.items() for name in columns if name.startswith(f"{party}: ")}
        risen = {
            each.column: each
            for each in departures(signs, columns, sample.entity[late], {})
            if each.sign.cut is None and each.share > each.sign.high and each.distance > _PLAIN
        }
        for party in self.config.data.counterparties:
            if (empty := risen.get(f"{party}: events in the last hour")) and party not in self._explained:
                self._warn(f"{quoted(party)} is missing {_against(empty)}. Check the export.", party)
        for column, what, name in [
            (gap, "The entity", "entity"),
            *((f"{party}: recency of the last event", quoted(party), party) for party in parties),
        ]:
            if column in risen and not self._explained & {name, "entity"}:
                self._warn(
                    f"{what} has no recent event before it {_against(risen[column])}. DATA and the history may name "
                    "the same ones differently, or the history may hold only some of them.",
                    name,
                )

        moved = [each for each in departures(signs, columns, sample.entity[late], shared) if each.distance > _LOOSE]
        if np.ptp(sample.time) < DAY // 2:  # a part of a day, such as the small hours, has a rhythm of its own
            moved = [each for each in moved if each.column != gap and not _BY_THE_CLOCK.search(each.column)]
        if self._is_young:
            moved = [each for each in moved if not _BY_THE_CALENDAR.search(each.column)]
        if moved and not self.warnings:
            worst = min(moved, key=_order)
            what = "is missing" if worst.sign.cut is None else "is high"
            others = len({each.column for each in moved}) - 1
            more = f", and so are {others} more features" if others else ""
            self._warn(
                f"The context {quoted(worst.column)} {what} {_against(worst)}. That is unlike any day of training"
                f"{more}. Check that the history and its labels are whole. If they are, the business has changed: "
                "train again."
            )

    def _check_spelling(self, con: Connection, column: str, what: str, name: str) -> None:
        """Ids that only the scored events have, but that earlier ones have in another spelling."""
        ids = con.sql(
            f"""SELECT {column} AS id, bool_or(position >= 0) AS scored FROM merged WHERE {column} IS NOT NULL
            GROUP BY {column} HAVING bool_or(position >= 0) <> bool_or(position < 0)"""
        ).to_arrow_table()
        ids = ids.append_column("plain", plain_ids(ids["id"].combine_chunks()))
        [(new, respelt, example)] = (
            con.from_arrow(ids)
            .aggregate("min(id) FILTER (scored) AS mine, min(id) FILTER (NOT scored) AS theirs", "plain")
            .aggregate("count(mine), count(mine || theirs), min([mine, theirs]) FILTER (mine || theirs NOT NULL)")
            .fetchall()
        )
        if respelt > new * _RESPELT:
            self._warn(
                f"{respelt:,} ids in {what} are spelt differently in the history, such as {quoted(example[0])} and "
                f"{quoted(example[1])}, so they look new. Export both alike, with ids as text.",
                name,
            )

    def _warn(self, message: str, explained: str = "") -> None:
        self.warnings.append(message)
        self._explained.add(explained)

    def _between(self, lack: Lack, days: np.ndarray) -> str:
        first, last = (show_day(day, self.config.data.time_unit) for day in days[lack.days][[0, -1]].tolist())
        return f"on {first}" if first == last else f"between {first} and {last}"

    def _bad_labels(self, con: Connection) -> str:
        if not self.found.labels:
            return "The labels may be out of date, or filled in with one value. Check the export."
        (example,) = one(con, "SELECT arg_max(id, time) FROM merged")
        listing = quoted(self.found.labels)
        return f"Check that {listing} is up to date, and spells ids as the events do, such as {quoted(example)}."

    @property
    def _cure(self) -> str:
        label = self.config.data.label
        return f"Include the column {quoted(label)}, or pass --labels." if label else "Pass --labels."


def _order(each: Departure) -> tuple[float, str]:
    return -each.distance, each.column


def _against(each: Departure) -> str:
    return f"in {each.share:.0%} of the events, against {each.sign.share:.0%} in training"


def _of_a_field(field: NumberField | CategoryField, each: Departure) -> str | None:
    name, cut, rose = quoted(field.name), each.sign.cut, each.share > each.sign.high
    if cut is None:
        return f"{name} is missing {_against(each)}. Check the export." if rose and each.distance > _PLAIN else None
    if each.distance <= _LOOSE:
        return None
    if isinstance(field, NumberField):
        edge = field.edges[min(int(cut), len(field.edges)) - 1] if field.edges else field.centre
        return (
            f"{name} is {edge:g} or more {_against(each)}. It may be in another unit or currency, such as cents, or "
            "have another sign or decimal mark."
        )
    if cut == len(field.values):
        return (
            f"{name} has a rare or new value {_against(each)}. The export may spell it differently." if rose else None
        )
    return (
        f"{name} is other than {quoted(field.values[0])}{' and the next most common values' * (cut > 1)} "
        f"{_against(each)}. The export may be filtered, or fill it with one value."
    )
