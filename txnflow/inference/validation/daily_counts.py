"""Runs of days that have fewer events, labels or values than training's days had, or amounts of another size."""

from dataclasses import replace

import numpy as np

from txnflow.data.database import one
from txnflow.data.encoding.profiling import LABEL_COUNTS, PRESENT, count_by_day
from txnflow.data.headers import quoted
from txnflow.data.shards import Shards
from txnflow.errors import argument
from txnflow.features.input_profile import DailyCounts, Shortfall
from txnflow.features.periods import DAY, microseconds
from txnflow.inference.validation.context import ValidationContext
from txnflow.inference.validation.findings import Severity
from txnflow.inference.validation.time_line import NEARLY_EMPTY, too_few_events_message

_PROFILED_DAY_TOLERANCE = 0.6
_SAME_EXPORT_DAYS = 7
"""Scored days that are no further apart are taken for one export, which may be a selection of their events."""
_STRAY_LABELS = 0.01
"""A history has no labels, or no frauds, if it has at most this share of the usual ones."""
_MIN_UNMATCHED_FRAUDS = 3


def check_daily_counts(context: ValidationContext) -> None:
    examples = context.examples
    scored_days = context.result_days if examples.cutoff is None else np.array([examples.input_events.last // DAY])
    first_day = min(scored_days[0], context.first_day) - context.needed_days + 1
    days = np.arange(first_day, scored_days[-1] + 1)
    if examples.cutoff is None:
        days = days[scored_days[np.searchsorted(scored_days, days)] - days < context.needed_days]
    counts = count_by_day(Shards.of_table(context.con, "merged"), examples.config, examples.model.tokenizer, days)

    events = counts.pop("events")
    if not context.has_error("history"):
        _check_events(context, events, days, scored_days)
    _check_listed_frauds(context)
    for name, daily in counts.items():
        rate = context.profile.counts.get(name)
        if rate is None:
            continue
        expected = rate.expected(days - context.profile.first_day) * daily.total
        if name in LABEL_COUNTS:
            _check_labels(context, name, daily, expected, days)
        elif not context.are_few(context.entities) and (shortfall := rate.shortfall(daily, expected)):
            _report_values(context, name, shortfall, days[shortfall.days], int(daily.total[shortfall.days].sum()))


def _check_events(context: ValidationContext, events: DailyCounts, days: np.ndarray, scored_days: np.ndarray) -> None:
    """Too few events are an error on the days that training had too. Later on they may be a holiday or a decline."""
    rate = context.profile.counts["events"]
    offsets = days - context.profile.first_day
    share = context.entity_share
    expected = rate.expected(offsets) * share * (days < scored_days[-1])
    following = np.searchsorted(scored_days, days)
    gaps = np.diff(scored_days, prepend=-np.inf)
    in_export = (scored_days[following] == days) | (gaps[following] <= _SAME_EXPORT_DAYS)
    exported = events.count[in_export & (expected > 0)].sum()
    expected[in_export] *= min(1, exported / max(1, expected[in_export].sum()))
    is_known = (offsets < len(rate.shares)) & ~in_export & (share == 1)
    tolerance = np.where(is_known, _PROFILED_DAY_TOLERANCE, events.tolerance)
    shortfall = rate.shortfall(replace(events, tolerance=tolerance), expected, share)
    if not shortfall:
        return
    run = days[shortfall.days]
    is_needed = run[-1] >= context.first_day - context.needed_days and run[0] <= context.last_day
    is_wrong = context.needs_all_entities or shortfall.count < NEARLY_EMPTY * shortfall.expected
    severity: Severity = "error" if is_known[shortfall.days][0] and is_needed and is_wrong else "warning"
    if severity == "warning" and any(finding.subject == "history" for finding in context.findings):
        return
    message = too_few_events_message(context, run, shortfall.count, shortfall.expected)
    context.report(severity, "history", message, "entity", run)


def _check_listed_frauds(context: ValidationContext) -> None:
    """The list may well hold none of the frauds of some entities."""
    unmatched = context.examples.input_events.unmatched_frauds
    if unmatched >= _MIN_UNMATCHED_FRAUDS and context.is_whole_table:
        message = f"None of the {unmatched:,} frauds that were reported lately is among the events."
        context.report("error", "labels", f"{message} {_wrong_labels_cure(context)}", "frauds")


def _check_labels(
    context: ValidationContext, name: str, daily: DailyCounts, expected: np.ndarray, days: np.ndarray
) -> None:
    """It is an error if the history has none of some kind. If only some days lack them, they may not be known yet."""
    is_mature = days < (context.examples.input_events.last - microseconds(context.data.label_delay)) // DAY
    expected = expected * is_mature
    if name == "labelled" and not daily.count.any() and expected.any():
        message = f"No earlier event has a label, so the scores know of no earlier fraud. {_label_cure(context)}"
        context.report("error", "labels", message)
        return
    shortfall = context.profile.counts[name].shortfall(daily, expected)
    if not shortfall or name in context.explained:
        return
    is_history = is_mature & (days < context.first_day)
    judged = is_history if expected[is_history].any() else is_mature
    severity: Severity = "error" if daily.count[judged].sum() <= _STRAY_LABELS * expected[judged].sum() else "warning"
    subject = _count_of(shortfall, int(daily.total[shortfall.days].sum()))
    when = context.show_days(days[shortfall.days])
    if name == "labelled":
        message = f"{subject} events {when} have a label, so the scores miss those days' frauds. {_label_cure(context)}"
    else:
        predicate = "are frauds" if name == "frauds" else "are not frauds"
        usual = f"where about {shortfall.expected:,} would be usual"
        message = f"{subject} labelled events {when} {predicate}, {usual}. {_wrong_labels_cure(context)}"
    context.report(severity, "labels", message, days=days[shortfall.days])


def _report_values(context: ValidationContext, name: str, shortfall: Shortfall, days: np.ndarray, total: int) -> None:
    when = context.show_days(days)
    amount = context.data.amount
    if name == "distinct":
        context.report(
            "error",
            "history",
            f"{total - shortfall.count:,} of the {total:,} events {when} repeat another in entity, time and every "
            "field. Some days may have been exported twice, which doubles their counts. Keep one copy.",
            days=days,
        )
    elif name.startswith(PRESENT):
        column = name.removeprefix(PRESENT)
        # The check of the scored events reports their own more precisely.
        if column not in context.explained and days[0] < context.first_day:
            context.report(
                "error" if column == amount and not shortfall.count else "warning",
                "values",
                f"{_count_of(shortfall, total)} events {when} have a value in {quoted(column)}, where about "
                f"{shortfall.expected:,} would be usual. Check the export.",
                column,
                days,
            )
    elif amount:
        context.report(
            "error",
            "values",
            f"The values of {quoted(amount)} {when} are far {'larger' if name == 'not large' else 'smaller'} than in "
            "training. They may be in another unit or currency, such as cents, or have lost their decimal mark. "
            "Export them as they were for training.",
            amount,
            days,
        )


def _count_of(shortfall: Shortfall, total: int) -> str:
    return f"Only {shortfall.count:,} of the {total:,}" if shortfall.count else f"None of the {total:,}"


def _wrong_labels_cure(context: ValidationContext) -> str:
    listing = context.examples.input_events.labels
    if not listing:
        return "The labels may be out of date, or filled in with one value. Check the export."
    (example,) = one(context.con, "SELECT arg_max(id, time) FROM merged")
    return f"Check that {quoted(listing)} is up to date, and spells ids as the events do, such as {quoted(example)}."


def _label_cure(context: ValidationContext) -> str:
    label = context.data.label
    option = argument("labels")
    return f"Include the column {quoted(label)}, or pass {option}." if label else f"Pass {option}."
