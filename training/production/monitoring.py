"""Monitoring: a period's events and their ripe labels, beside what the model's test showed. It trains nothing."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from txnflow.training.bundle.card import Tested
from txnflow.training.bundle.drift import Drift, measure_drift, stability_index
from txnflow.training.bundle.folder import StoredModel
from txnflow.training.errors import ConfigError
from txnflow.training.features.periods import DAY, SECOND, microseconds, show_day
from txnflow.training.features.prepared import Examples, Sequences
from txnflow.training.report.wording import count, percent
from txnflow.training.scoring.request import ScoreRequest, TimeArgument, parse_time
from txnflow.training.scoring.running import Results, run_model
from txnflow.training.scoring.writing import check_output
from txnflow.training.store.home import Home
from txnflow.training.store.job import Live, LiveWatcher
from txnflow.training.tracking.locating import locate_model

_ENOUGH_FOR_DRIFT = 500
_LARGE_DRIFT = 0.25
_FAR = 3.0
"""So many times more or less than in the test, and so many standard errors."""
_MOST_DAYS = 3_660


class Tally(BaseModel):
    events: int
    alerts: int
    alert_rate: float | None
    ripe: int
    """Events with a label that can be trusted. The rest counts only those."""
    frauds: int
    caught: int
    precision: float | None
    recall: float | None


class Monitoring(BaseModel):
    healthy: bool
    findings: list[str]
    notes: list[str]
    """What could not be checked."""
    output: Path
    model: str
    model_key: str
    policy: str
    total: Tally
    days: dict[str, Tally]
    test: dict[str, float | None]
    """The same figures of the model's test, with `events` a day."""
    score_drift: float | None
    drift: list[Drift]


def monitor(
    home: Home,
    model: str,
    data: str,
    output: Path,
    *,
    history: str | None = None,
    labels: str | None = None,
    since: TimeArgument | None = None,
    as_of: TimeArgument | None = None,
    overrides: Sequence[str] = (),
    on_live: Callable[[Live], None] | None = None,
) -> Monitoring:
    """`as_of` is when the labels were extracted, by default now."""
    check_output(output, data, history, labels, suffixes=(".html", ".htm"))
    stored = StoredModel(locate_model(home, model))
    if None not in stored.tasks:
        raise ConfigError(f"{model} has no fraud labels, and monitor is for fraud. Give a model that has.")
    config, tested = stored.card.config(overrides), stored.tested
    request, unit = ScoreRequest(data, history, labels, since), config.data.time_unit
    now = parse_time("as_of", as_of, config.data) or round(time.time() * SECOND)
    with run_model(stored, config, request, LiveWatcher(None, on_live)) as results:
        policy = results.policy
        assert policy
        period = _Period(results, now - microseconds(config.data.label_delay))
        drift = measure_drift(stored.tokenizer, stored.profile, results.profile)
        findings, notes = list(results.doubts), [each for each in results.warnings if each not in results.doubts]
    if not (total := period.tally()).events:
        findings, notes = ["The period has no events.", *notes], []
    days = {show_day(day, unit): period.tally(period.day == day) for day in period.days}
    score_drift, test = None, {}
    if tested is None:
        notes.append("The model is older than monitoring and does not know its test's figures. Train it again.")
    elif total.events:
        counts = np.bincount(np.searchsorted(tested.score_edges, period.score), minlength=len(tested.score_counts))
        score_drift = stability_index(np.array(tested.score_counts), counts) if any(tested.score_counts) else None
        test = {name: tested.figures[name].value for name in ("alert_rate", "precision", "recall")}
        test["events"] = float(np.median(tested.daily_events or [0]))
        findings += _volume(days, tested)
        if config.evaluate.left_to_decide:
            notes.append("The alert policy is not the model's own, so alerts are not compared with the test's.")
        else:
            findings += [*_alert_rate(period, total, tested), *_quality(period, total, tested)]
    findings += _drifted(total, len(days), score_drift, drift, tested)
    if total.events and not total.ripe:
        notes.append(
            "No label of the period is ripe yet, so precision and recall are not known. Monitor it again later."
        )
    found = Monitoring(
        healthy=not findings,
        findings=findings,
        notes=notes,
        output=output.absolute(),
        model=model,
        model_key=stored.manifest.key,
        policy=policy.describe(),
        total=total,
        days=days,
        test=test,
        score_drift=score_drift,
        drift=drift,
    )
    from txnflow.training.production.monitoring_page import write_page  # imports matplotlib

    write_page(found, output)
    return found


class _Period:
    def __init__(self, results: Results, ripe_until: int) -> None:
        assert results.alerts is not None
        rows, self.score, self.alert = results.numbers, np.array(results.values), results.alerts
        self.entity = self.label = self.day = days = rows
        if len(rows):
            sequences, label = Sequences.open(results.folder), Examples.open(results.folder).label[rows]
            self.entity, self.day = sequences.entity[rows], sequences.time[rows] // DAY
            self.label = np.where(sequences.time[rows] <= ripe_until, label, -1)
            is_long = np.ptp(self.day) > _MOST_DAYS
            days = np.unique(self.day) if is_long else np.arange(self.day.min(), self.day.max() + 1)
        self.days: list[int] = days.tolist()

    def tally(self, which: np.ndarray | slice = slice(None)) -> Tally:
        alert, label = self.alert[which], self.label[which]
        judged, frauds, caught = (int(each.sum()) for each in (alert & (label >= 0), label == 1, alert & (label == 1)))
        return Tally(
            events=len(alert),
            alerts=int(alert.sum()),
            alert_rate=alert.mean() if len(alert) else None,
            ripe=int((label >= 0).sum()),
            frauds=frauds,
            caught=caught,
            precision=caught / judged if judged else None,
            recall=caught / frauds if frauds else None,
        )

    def independent(self, which: np.ndarray) -> float:
        """How many independent cases some events are worth. One entity's come together."""
        sizes = np.bincount(self.entity[which])
        return sizes.sum() ** 2 / max((sizes**2).sum(), 1)


def _volume(days: dict[str, Tally], tested: Tested) -> Iterator[str]:
    """The first and the last day may be parts of days, there as here."""
    usual = np.array(tested.daily_events[1:-1] or tested.daily_events or [0])
    least, most = usual.min() / _FAR - _FAR * math.sqrt(usual.min() / _FAR), _FAR * (usual.max() + 10)
    few = [day for day in list(days)[1:-1] if days[day].events < least]
    many = [day for day, own in days.items() if own.events > most]
    for odd, words, cause in (
        (few, "few", "Part of the export may be missing."),
        (many, "many", "Check for an attack, or a repeated export."),
    ):
        if odd:
            others = f" and {count(len(odd) - 1, 'other day')}" * (len(odd) > 1)
            yield (
                f"There are too {words} events on {odd[0]}{others}: {days[odd[0]].events:,}, against "
                f"{usual.min():,} to {usual.max():,} a day in the test. {cause}"
            )


def _alert_rate(period: _Period, total: Tally, tested: Tested) -> Iterator[str]:
    then = tested.figures["alert_rate"]
    if then.value is None:
        return
    low, high = (bound * total.events for bound in then.interval or (then.value, then.value))
    together = total.alerts / period.independent(period.alert) if total.alerts else _FAR
    noise = _FAR * math.sqrt(max(total.alerts, high) * together)
    is_high = total.alerts > max(_FAR * then.value * total.events, high + noise)
    if is_high or total.alerts < min(then.value * total.events / _FAR, low - _FAR * math.sqrt(low * together)):
        cause = (
            "Fraud or the inputs have changed: look at the alerts' reasons."
            if is_high
            else "Check the inputs and their labels."
        )
        yield f"The alert rate is {percent(total.alert_rate)}, against {percent(then.value)} in the test. {cause}"


def _quality(period: _Period, total: Tally, tested: Tested) -> Iterator[str]:
    among = {"precision": period.alert & (period.label >= 0), "recall": period.label == 1}
    for name, which in among.items():
        now, then = getattr(total, name), tested.figures[name]
        if now is None or not then.value:
            continue
        cases, square = period.independent(which), _FAR**2
        at_most = (now * cases + square / 2 + _FAR * math.sqrt(cases * now * (1 - now) + square / 4)) / (cases + square)
        if now < 0.75 * then.value and at_most < (then.low or then.value):
            yield (
                f"{name.capitalize()} has fallen to {percent(now)}, from {percent(then.value)} in the test. If the "
                "labels are whole, train again."
            )


def _drifted(
    total: Tally, days: int, scores: float | None, fields: list[Drift], tested: Tested | None
) -> Iterator[str]:
    """A field counts if it has moved much further than it had by the test. A day or two have a mixture of their own."""
    if total.events < _ENOUGH_FOR_DRIFT:
        return
    bound = _LARGE_DRIFT * (1 if days > 2 else 4)
    if scores is not None and scores >= 2 * bound:  # most scores are near 0, where a shift changes no alert
        yield f"The scores are spread otherwise than in the test (a stability index of {scores:.2f})."
    for each in fields:
        if each.psi >= bound + 2 * (tested.drift.get(each.field, 0) if tested else bound):
            yield (
                f'"{each.field}" has drifted (a stability index of {each.psi:.2f}): {each.values} is '
                f"{percent(each.share_now)} of the events, against {percent(each.share_then)} in training."
            )
