"""Whether the history covers the time that the model needs: it may begin too late, have a hole, or end too early."""

import numpy as np

from txnflow.data.database import one
from txnflow.data.encoding.label_times import DAY_OF_TIME
from txnflow.errors import argument
from txnflow.evaluation.report.wording import count
from txnflow.features.holes import SHORTEST_HOLE, Hole, find_holes
from txnflow.features.input_profile import DailyCounts
from txnflow.features.periods import DAY, show_day
from txnflow.inference.input_tables import ALL_EVENTS
from txnflow.inference.validation.context import ValidationContext

NEARLY_EMPTY = 0.1
"""Days are nearly empty if they have less than this share of their usual events."""
SHORTEST_FINAL_HOLE = 7
"""In days. Just before a cutoff, even a short hole makes every entity look idle."""


def check_time_line(context: ValidationContext) -> None:
    """It stops at the first error, which the later checks would only repeat."""
    time_line = _TimeLine(context)
    for check in (time_line.check_start, time_line.check_end, time_line.check_holes, time_line.check_thin_start):
        if not context.has_error("history"):
            check()


class _TimeLine:
    def __init__(self, context: ValidationContext) -> None:
        self.context = context
        query = f"SELECT {DAY_OF_TIME} AS day, count(*) AS events FROM {ALL_EVENTS} GROUP BY day ORDER BY day"
        by_day = context.con.sql(query).fetchnumpy()
        self.days = by_day["day"]
        self.counts = by_day["events"]
        self.rate = context.profile.counts["events"]
        self.needed_from = context.first_day - context.needed_days
        table_start = context.periods.start // DAY
        if context.last_day >= table_start:  # there is no history to ask for before the training table began
            self.needed_from = max(self.needed_from, table_start)
        needed = self.days[(self.days >= self.needed_from) & (self.days <= context.last_day)]
        self.longest_gap = int(np.diff(needed).max(initial=1))
        """In days, from one day with events to the next."""
        self.may_be_idle = not context.needs_all_entities and context.are_few(context.entities)
        """A few entities may all be away."""

    def check_start(self) -> None:
        context = self.context
        first_day = int(self.days[0])
        has_history = first_day < context.first_day
        tolerance: float = 2 * self.longest_gap if has_history or self.may_be_idle else 1
        if has_history and self.rate.typical:  # the export may begin in a holiday, as long as training's longest
            tolerance = max(tolerance, min(self.rate.worst / self.rate.typical, SHORTEST_HOLE))
        if first_day - self.needed_from > tolerance:
            self._report_short(max(0, context.first_day - first_day))

    def check_end(self) -> None:
        context = self.context
        cutoff = context.examples.cutoff
        last = context.examples.input_events.last
        if cutoff is None or self.may_be_idle:
            return
        is_hole = any(hole.start > last - DAY and hole.end >= cutoff - DAY for hole in self._holes(SHORTEST_FINAL_HOLE))
        if is_hole or cutoff - last > 2 * max(context.examples.usual_silence, (self.longest_gap - 1) * DAY) + DAY:
            context.report(
                "error" if is_hole else "warning",
                "history",
                f"The last event is at {context.show_time(last)}, {(cutoff - last) // DAY:,} days before the cutoff, "
                "so every entity looks idle. Pass the events since, or choose an earlier cutoff with "
                f"{argument('at')}.",
                "entity",
            )

    def check_holes(self) -> None:
        context = self.context
        if self.may_be_idle:
            return
        for hole in self._holes(SHORTEST_HOLE):
            if hole.end_day <= self.needed_from or hole.first_day > context.last_day:
                continue
            # A hole that the training table had too cannot be filled, and the model was tested with it.
            days = np.arange(hole.first_day, hole.end_day)
            in_training = self._usual_events(days).sum()
            context.report(
                "error" if in_training > 2 * NEARLY_EMPTY * hole.expected else "warning",
                "history",
                f"The history has {hole.describe(context.data.time_unit)}. So entities look idle. Pass those days' "
                f"events, of all entities, with {argument('history')}.",
                "entity",
                days,
            )

    def check_thin_start(self) -> None:
        """A few old events do not make a history, and nor do those of a few entities."""
        context = self.context
        days = np.arange(self.needed_from, context.last_day)
        if not context.is_whole_table or not len(days):
            return
        usual = np.cumsum(self._usual_events(days))
        present = np.append(0, np.cumsum(self.counts))[np.searchsorted(self.days, days, side="right")]
        end = int((NEARLY_EMPTY * usual - present).argmax())
        total = DailyCounts(present[[end]], np.ones(1), NEARLY_EMPTY)
        if not self.rate.shortfall(total, usual[[end]]):
            return
        is_late = not context.are_few(context.entities) or present[end] == present[0]
        if is_late and days[end] < context.first_day:
            self._report_short(context.first_day - int(days[end]) - 1)
            return
        message = too_few_events_message(context, days[: end + 1], int(present[end]), round(usual[end]))
        context.report("error", "history", message, "entity")

    def _usual_events(self, days: np.ndarray) -> np.ndarray:
        return self.rate.expected(days - self.context.profile.first_day)

    def _holes(self, shortest: int) -> list[Hole]:
        """Days that may hold only a selection of their events count as ordinary ones, and so does a cutoff's."""
        context = self.context
        is_selection = context.examples.cutoff is None and not context.needs_all_entities
        days = context.result_days if is_selection else np.array([context.last_day])
        usual = np.full(len(days), np.median(self.counts))
        return find_holes(np.append(self.days, days), np.append(self.counts, usual), shortest)

    def _report_short(self, days: int) -> None:
        context = self.context
        examples = context.examples
        contents = f"only {count(days, 'day')} of history" if days else "no history"
        need = "looks back" if examples.history_needed == examples.reach else "was tested with"
        cure = f"Pass the earlier events with {argument('history')}"
        if examples.cutoff is None and context.last_day > context.first_day:
            cure += f", or score only the later ones with {argument('since')}"
        if self.may_be_idle:
            cure += ". If these entities are new, add the events of others, to show how far back the table goes"
        context.report(
            "error",
            "history",
            f"There is {contents} before {show_day(context.first_day, context.data.time_unit)}, and the model {need} "
            f"{-(-examples.history_needed // DAY):,} days, so entities look newer than they are. {cure}.",
            "entity",
        )


def too_few_events_message(context: ValidationContext, days: np.ndarray, events: int, expected: int) -> str:
    query = "SELECT count(DISTINCT entity) FROM merged WHERE time >= ? AND time < ?"
    (entities,) = one(context.con, query, [int(days[0]) * DAY, int(days[-1] + 1) * DAY])
    contents = f"only {count(events, 'event')}, of {count(entities, 'entity', 'entities')}," if events else "no event"
    return (
        f"The history has {contents} {context.show_days(days)}, where about {expected:,} are usual. So entities and "
        f"counterparties look idle. Pass those days' events, of all entities, with {argument('history')}."
    )
