"""Point-in-time features of an entity at a cutoff, for the network and LightGBM alike."""

from functools import partial
from typing import Annotated

import numpy as np
from pydantic import BaseModel
from scipy.special import expit

from txnflow.config.added_fields import Added
from txnflow.features.cutoff_histories import DistinctValues, Histories, Ranges, Values, divide
from txnflow.features.item_factors import FactorsByCategory, ItemFactors
from txnflow.features.lifetime import Activity, LifetimeModel
from txnflow.features.periods import DAY
from txnflow.features.prepared import Sequences
from txnflow.features.spec import LOG_COUNT, LOG_RATIO, ROOT_SHARE, Features, FeatureSpec, Unit, in_words
from txnflow.features.tokenizer import MISSING, CategoryField, FieldEncoder, NumberField, Tokenizer

LONGEST_HISTORY = 3653 * DAY
"""Ten years: how far back a newly trained target looks."""
_WINDOWS = (1, 7, 14, 30, 60, 90, 180, 365)
_RECENT = (30, 90)
_HALF_LIVES = (7, 30, 120)
_PRIOR_DAYS = 7
"""Added to the days that a rate is divided by, so that a newcomer's is not extreme."""
_ALL_SHARES = 96
_MOST_SHARES = 24
"""How many values get shares, over all categories and of one."""
_TRANSITIONS = 24
_RECENT_TEXT_FACTORS = 8
_SIGNIFICANT = 3.5
"""In standard errors. Of a thousand pairs that mean nothing, less than one passes."""
_DAYS = Unit("number", np.expm1)
_SHARE = Unit("share", float)
_TOTAL_COUNT = Unit("count", np.sinh)
_TOTAL_AMOUNT = Unit("amount", np.sinh)
_CHANCE = Unit("share", lambda value: expit(np.sinh(value)))
_Totals = dict[str, dict[int | None, np.ndarray]]
"""By measure, and by a window's days. None is the whole history."""


class Transition(BaseModel):
    field: int
    """Among the tokenizer's `categorical_fields`."""
    before: int
    after: int


class CutoffFeaturePlan(BaseModel):
    reach: int
    """How far before the cutoff an event can count."""
    fitted_history: Annotated[int | None, Added(was=None)] = None
    """From the table's start to the last cutoff that was fitted on. None where `reach` is just that."""
    typical_history: Annotated[int | None, Added(was=None)] = None
    """From the table's start to the median training cutoff. None where no total is replaced by a rate."""
    transitions: list[Transition] = []
    lifetime: Annotated[LifetimeModel | None, Added(was=None)] = None

    @property
    def longest_window(self) -> int:
        """A window of this length held the whole history of every example in fitting."""
        return min(self.fitted_history or self.reach, self.reach)

    def is_full(self, days: float | None) -> bool:
        """Whether the table was as old as a window for most training examples. None is the whole history."""
        return self.typical_history is None or (days is not None and days * DAY <= self.typical_history)


def declared(plan: CutoffFeaturePlan, tokenizer: Tokenizer, factors: FactorsByCategory) -> list[FeatureSpec]:
    """The columns of `compute`. Its functions are run on no examples, to learn which features they declare."""
    no_events = Sequences(**{name: np.zeros(0, dtype) for name, dtype in Sequences.layout(tokenizer).items()})
    empty = np.zeros(0, np.int64)
    return [feature for feature, _ in _features(plan, tokenizer, factors, Histories(no_events, empty, empty, empty))]


def compute(
    plan: CutoffFeaturePlan, tokenizer: Tokenizer, factors: FactorsByCategory, history: Histories
) -> np.ndarray:
    """[examples, features], of order one."""
    return np.stack([values.astype(np.float32) for _, values in _features(plan, tokenizer, factors, history)], axis=1)


def cutoff_feature(
    group: str, name: str, unit: Unit | None = None, description: str = "", days: int | None = None
) -> FeatureSpec:
    """`days` is its window, if it has one. Without a description, its name describes it."""
    description = description or name
    if days:
        description = description.replace(f" {days}d", f" {in_words(f'{days}d')}")
    return FeatureSpec(f"{group}: {name}", group, description, unit, days * DAY if days else None)


RECENCY = cutoff_feature("timing", "days since the last event", LOG_COUNT)
FREQUENCY = cutoff_feature("volume", "active days in all", _TOTAL_COUNT)
"""Every target has these two, and the baselines of the same names read them."""


def _of_field(field: FieldEncoder, name: str, days: int | None = None) -> FeatureSpec:
    """A feature of a field whose value has no simple meaning to show."""
    return cutoff_feature(field.name, name, None, f"{name} of {field.name}", days)


def _features(
    plan: CutoffFeaturePlan, tokenizer: Tokenizer, factors: FactorsByCategory, history: Histories
) -> Features:
    windows = [days for days in _WINDOWS if days * DAY < plan.longest_window]
    recent = [days for days in _RECENT if days in windows] or windows[-1:]
    numbers = [_number(tokenizer, history, field) for field in tokenizer.number_columns]
    amount = np.nan_to_num(numbers[0] / tokenizer.amount_unit) if tokenizer.amount_unit else None
    yield from _timing(tokenizer, history)
    totals = _totals(history, windows, amount)
    day_amounts = None if amount is None else history.day_totals(amount)
    yield from _volume(plan, totals)
    yield from _rates(plan, totals, history.day_ages.earliest())
    yield from _decayed_rates(history.day_ages, day_amounts)
    if day_amounts:
        yield from _amounts_of_days(day_amounts)
    if plan.lifetime:
        yield from _lifetime(plan.lifetime, Activity.of(history), day_amounts)
    for field, values in zip(tokenizer.number_columns, numbers, strict=True):
        yield from _number_features(history, field, values, recent)
    for index, category in enumerate(tokenizer.categorical_fields):
        tokens = _tokens(tokenizer, history, category)
        seen = history.distinct(tokens)
        top = _share_count(tokenizer, category)
        yield from _variety(history, category, tokens, seen, recent)
        yield from _shares(history, category, tokens, top, recent, amount)
        # In a short list the rare values are the informative ones, such as a state of arrears.
        if top == len(category.values):
            yield from _days_since_each_value(category, seen)
        if index in factors:
            yield from _factor_features(category, factors[index], seen)
    yield from _text_features(tokenizer, history, recent)
    for index in sorted({transition.field for transition in plan.transitions}):
        category = tokenizer.categorical_fields[index]
        counts = _transitions(tokenizer, history, category)
        for transition in (transition for transition in plan.transitions if transition.field == index):
            before = category.describe(transition.before)
            after = category.describe(transition.after)
            description = f"times that {category.name} {after} came right after {before}"
            feature = cutoff_feature(category.name, f"{before} then {after}", LOG_COUNT, description)
            yield feature, np.log1p(counts[:, transition.before - 1, transition.after - 1])


def _number(tokenizer: Tokenizer, history: Histories, field: NumberField) -> np.ndarray:
    """As in the table, to the precision of its scaled value."""
    values = field.unscaled(history.sequences.values[history.rows, tokenizer.place(field)])
    # Else a zero would come back as a tiny number of either sign.
    values = np.where(np.abs(values) < 1e-5 * abs(field.centre), 0, values)
    return np.where(_tokens(tokenizer, history, field) == MISSING, np.nan, values)


def _tokens(tokenizer: Tokenizer, history: Histories, field: FieldEncoder) -> np.ndarray:
    return history.sequences.tokens[history.rows, tokenizer.place(field)]


def _share_count(tokenizer: Tokenizer, category: CategoryField) -> int:
    allowed = min(max(_ALL_SHARES // len(tokenizer.categorical_fields), 2), _MOST_SHARES)
    return min(len(category.values), allowed)


def _timing(tokenizer: Tokenizer, history: Histories) -> Features:
    timing = partial(cutoff_feature, "timing")
    ages = history.visit_ages
    recency = ages.latest()
    tenure = ages.earliest()
    yield RECENCY, np.log1p(recency)
    yield timing("days since the first event", LOG_COUNT), np.log1p(tenure)
    yield timing("mean age of the events", _DAYS, "the mean age of the events, in days"), np.log1p(ages.mean)
    name = "share of the time since the first event that has passed since the last"
    yield timing("idle share", Unit("share", np.exp), f"the {name}"), np.log1p(recency) - np.log1p(tenure)
    days = history.day_ages
    name = "share of the days that were active"
    yield timing(name, Unit("share", np.exp), f"the {name}"), np.log(days.count.clip(1) / (tenure + 1))
    for back in (2, 3, 5):
        yield timing(f"days since the {back} latest active days began", LOG_COUNT), np.log1p(days.latest(back))
    gaps = history.gaps.all_statistics()
    for statistic, values in gaps.items():
        name = f"{statistic} gap between active days"
        yield timing(name, _DAYS, f"the {name}, in days"), np.log1p(values)
    for statistic in ("mean", "largest"):
        name = f"days since the last event over the {statistic} gap"
        yield timing(name, LOG_RATIO, f"the {name}"), np.log1p(recency) - np.log1p(gaps[statistic])
    events = history.events
    quarter_of_day = (_tokens(tokenizer, history, tokenizer.hour) - 1) // 6
    weekday = _tokens(tokenizer, history, tokenizer.weekday) - 1
    yield timing("share at weekends", _SHARE, "the share of events at weekends"), events.share(weekday >= 5)
    for quarter in range(4):
        when = f"from {6 * quarter:02}:00"
        yield timing(f"share {when}", _SHARE, f"the share of events {when}"), events.share(quarter_of_day == quarter)


def _totals(history: Histories, windows: list[int], amount: np.ndarray | None) -> _Totals:
    events = history.events
    starts = np.stack([*(history.within(days).start for days in windows), events.start])
    spans = Ranges(starts, events.stop)
    totals = {
        "events": spans.count,
        "visits": spans.where(history.starts_visit).count,
        "active days": spans.where(history.starts_day).count,
    }
    if amount is not None:
        bands = map(Ranges, starts, [events.stop, *starts[:-1]])
        totals["amount"] = np.cumsum([band.total(amount) for band in bands], axis=0)
    return {measure: dict(zip([*windows, None], total, strict=True)) for measure, total in totals.items()}


def _volume(plan: CutoffFeaturePlan, totals: _Totals) -> Features:
    """Totals over the windows that were full in training, and each window beside the one twice as long."""
    volume = partial(cutoff_feature, "volume")
    for measure, by_window in totals.items():
        for days, total in by_window.items():
            name = f"{measure} in {days}d" if days else f"{measure} in all"
            if measure == "amount":
                feature = volume(name, _TOTAL_AMOUNT, f"the {name}", days)
            else:
                feature = volume(name, _TOTAL_COUNT, days=days)
            if plan.is_full(days) or feature == FREQUENCY:
                yield feature, np.arcsinh(total)
        for days, total in by_window.items():
            if days and 2 * days in by_window and plan.is_full(2 * days):
                before = by_window[2 * days] - total
                feature = cutoff_feature("trend", f"{measure} in {days}d over the {days}d before", LOG_RATIO, days=days)
                yield feature._replace(look_back=2 * days * DAY), np.arcsinh(total) - np.arcsinh(before)


def _rate_feature(measure: str, when: str, days: int | None = None) -> FeatureSpec:
    """Its value is the arcsinh of 30 days' worth."""
    name = f"{measure} a day {when}"
    unit = Unit("amount" if measure == "amount" else "number", lambda value: np.sinh(value) / 30)
    return cutoff_feature("volume", name, unit, f"the {name}", days)


def _rates(plan: CutoffFeaturePlan, totals: _Totals, tenure: np.ndarray) -> Features:
    """Totals per day since the entity's first event. They stand in for those that would grow with the calendar."""
    observed_days = tenure + _PRIOR_DAYS
    for measure, by_window in totals.items():
        for days, total in by_window.items():
            if days is None:
                yield _rate_feature(measure, "since the first event"), np.arcsinh(30 * (total / observed_days))
            elif not plan.is_full(days):
                yield _rate_feature(measure, f"in {days}d", days), np.arcsinh(30 * total / observed_days.clip(max=days))


def _decayed_rates(ages: Values, day_amounts: Values | None) -> Features:
    """Rates in which recent days weigh more, and no day is left out."""
    observed_days = ages.earliest() + _PRIOR_DAYS
    for half_life in _HALF_LIVES:
        weights = 0.5 ** (ages.values / half_life)
        weighted_days = half_life / np.log(2) * (1 - 0.5 ** (observed_days / half_life))
        measures = {"active days": weights} | ({"amount": weights * day_amounts.values} if day_amounts else {})
        for measure, values in measures.items():
            feature = _rate_feature(measure, f"with a half-life of {half_life} days")
            yield feature, np.arcsinh(30 * ages.ranges.total(values) / weighted_days)


def _amounts_of_days(day_amounts: Values) -> Features:
    for statistic, values in day_amounts.all_statistics().items():
        name = f"{statistic} amount of an active day"
        yield cutoff_feature("volume", name, _TOTAL_AMOUNT, f"the {name}"), np.arcsinh(values)


def _lifetime(model: LifetimeModel, activity: Activity, day_amounts: Values | None) -> Features:
    def feature(name: str, unit: Unit) -> FeatureSpec:
        return cutoff_feature("lifetime", name, unit, f"the {name}")

    ahead = f"in the next {model.horizon_days:g} days"
    log_expected_days = model.log_expected_days(activity)
    yield feature("estimated chance of having left", _CHANCE), np.arcsinh(model.log_odds_of_leaving(activity))
    yield feature(f"estimated chance of no event {ahead}", _CHANCE), np.arcsinh(model.log_odds_of_silence(activity))
    yield feature("usual share of days that are active", Unit("share", np.exp)), np.log(model.rate(activity))
    expected_days = feature(f"expected active days {ahead}", Unit("number", lambda value: np.exp(np.sinh(value))))
    yield expected_days, np.arcsinh(log_expected_days)
    if day_amounts:
        yield (
            feature(f"expected amount {ahead}", _TOTAL_AMOUNT),
            np.arcsinh(day_amounts.mean * np.exp(log_expected_days)),
        )


def _number_features(history: Histories, field: NumberField, values: np.ndarray, recent: list[int]) -> Features:
    def scaled(numbers: np.ndarray) -> np.ndarray:
        return np.arcsinh((numbers - field.centre) / field.spread)

    unit = Unit("number", field.unscaled)
    present = ~np.isnan(values)
    overall = Values.where(history.events, values, present)
    for statistic, numbers in (overall.statistics() | {"last": overall.latest()}).items():
        yield cutoff_feature(field.name, statistic, unit, f"the {statistic} {field.name}"), scaled(numbers)
    yield _of_field(field, "deviation"), np.arcsinh(overall.deviation / field.spread)
    yield _of_field(field, "share below zero"), np.sqrt(overall.ranges.share(overall.values < 0))
    above = overall.values > field.centre + 1e-5 * field.spread
    yield _of_field(field, "share above the usual"), overall.ranges.share(above)
    for days in recent:
        latest = Values(history.within(days).where(present), overall.values)
        for statistic, numbers in latest.statistics().items():
            description = f"the {statistic} {field.name} in {days}d"
            yield cutoff_feature(field.name, f"{statistic} in {days}d", unit, description, days), scaled(numbers)
        feature = _of_field(field, f"mean in {days}d over that of all", days)
        yield feature._replace(look_back=None), scaled(latest.mean) - scaled(overall.mean)


def _variety(
    history: Histories, field: CategoryField, tokens: np.ndarray, seen: DistinctValues, recent: list[int]
) -> Features:
    for days in (None, *recent):
        window = f" in {days}d" if days else ""
        count = seen.ranges.where(seen.age <= days).count if days else seen.ranges.count
        feature = cutoff_feature(
            field.name, f"distinct values{window}", LOG_COUNT, f"distinct {field.name}{window}", days
        )
        yield feature, np.log1p(count)
    is_present = tokens != MISSING
    rarity = Values(history.events.where(is_present), np.log(tokens[is_present]))
    yield _of_field(field, "rarity of the last"), rarity.latest(1)
    yield _of_field(field, "rarity of the one before"), rarity.latest(2)
    yield _of_field(field, "mean rarity"), rarity.mean
    repeats = Values.where(history.events, np.diff(tokens, prepend=0) == 0, history.has_previous)
    yield _of_field(field, "share that repeat"), repeats.ranges.share(repeats.values)


def _shares(
    history: Histories, field: CategoryField, tokens: np.ndarray, top: int, recent: list[int], amount: np.ndarray | None
) -> Features:
    """Of the `top` commonest values."""
    # Each kind of share: its name, its window, and the events' weights.
    kinds: list[tuple[str, int | None, np.ndarray | None]] = [("share", None, None)]
    kinds += [(f"share in {days}d", days, None) for days in recent[-1:]]
    if amount is not None:
        kinds.append(("share of the amount", None, np.abs(amount)))
    for share, days, weights in kinds:
        events = history.within(days) if days else history.events
        counts = events.histogram(np.minimum(tokens, top + 1), top + 2, weights)
        shares = np.sqrt(divide(counts, counts.sum(axis=1, keepdims=True)))
        listed = top if share == "share" or top <= 8 else (top + 1) // 2
        for token, value in enumerate(field.values[:listed], 1):
            description = f"the {share} with {field.name} {value}"
            yield cutoff_feature(field.name, f"{share} of {value}", ROOT_SHARE, description, days), shares[:, token]


def _days_since_each_value(field: CategoryField, seen: DistinctValues) -> Features:
    examples = len(seen.ranges.count)
    since = np.full((examples, field.first_rare_token + 1), np.nan)
    since[seen.ranges.repeat(np.arange(examples)), np.minimum(seen.token, field.first_rare_token)] = seen.age
    for token, value in enumerate(field.values, 1):
        description = f"days since {field.name} was {value}"
        yield cutoff_feature(field.name, f"days since {value}", LOG_COUNT, description), np.log1p(since[:, token])


def _factor_features(field: CategoryField, factors: ItemFactors, seen: DistinctValues) -> Features:
    for number, values in enumerate(factors.project(seen).T, 1):
        description = f"the mix of {field.name} values, as factor {number}"
        yield cutoff_feature(field.name, f"factor {number}", None, description), values


def _text_features(tokenizer: Tokenizer, history: Histories, recent: list[int]) -> Features:
    """The mean factors of the events' texts, and the leading ones of recent events."""
    if history.sequences.ngrams is None:
        return
    for field, factors in tokenizer.text_factors(history.sequences.ngrams.take(history.rows, axis=0)):
        is_present = ~np.isnan(factors[:, 0])
        present_factors = factors[is_present]
        for days in (None, *recent[:1]):
            events = (history.within(days) if days else history.events).where(is_present)
            sums = events.total(present_factors[:, :_RECENT_TEXT_FACTORS] if days else present_factors)
            window = f" in {days}d" if days else ""
            for number, values in enumerate(divide(sums, events.count[:, None]).T, 1):
                description = f"the wording of {field.name}{window}, as factor {number}"
                yield cutoff_feature(field.name, f"text factor {number}{window}", None, description, days), values


def _transitions(tokenizer: Tokenizer, history: Histories, category: CategoryField) -> np.ndarray:
    """[examples, before, after]: how often one of the most frequent values came right after another."""
    top = _share_count(tokenizer, category)
    tokens = _tokens(tokenizer, history, category) - 1
    before = np.roll(tokens, 1)
    is_counted = history.has_previous & (np.minimum(tokens, before) >= 0) & (np.maximum(tokens, before) < top)
    cells = np.where(is_counted, before * top + tokens, top * top)
    return history.events.histogram(cells, top * top + 1)[:, :-1].reshape(len(history), top, top)


def significant_transitions(tokenizer: Tokenizer, train: Histories, correlates: np.ndarray) -> list[Transition]:
    """The pairs of values that go with the label's [examples, columns] `correlates`, beyond their separate counts."""
    centred = correlates - correlates.mean(axis=0)
    centred /= centred.std(axis=0).clip(1e-9)
    significant: list[tuple[float, Transition]] = []
    for index, category in enumerate(tokenizer.categorical_fields):
        top = _share_count(tokenizer, category)
        if top < 2:
            continue
        start = 0
        products, squares = np.zeros((2, top, top, correlates.shape[1]))
        for chunk in train.chunks():
            counts = _transitions(tokenizer, chunk, category)
            labels = centred[start : start + len(chunk)]
            start += len(chunk)
            expected = counts.sum(2, keepdims=True) * counts.sum(1, keepdims=True)
            excess = np.sqrt(counts) - np.sqrt(expected / counts.sum((1, 2), keepdims=True).clip(1))
            products += np.einsum("eab,ec->abc", excess, labels)
            squares += np.einsum("eab,ec->abc", excess**2, labels**2)
        strength = (np.abs(products) / np.sqrt(squares).clip(1e-9)).max(axis=2).round(6)
        for before, after in np.argwhere(strength > _SIGNIFICANT).tolist():
            significant.append((-strength[before, after], Transition(field=index, before=before + 1, after=after + 1)))
    return [transition for _, transition in sorted(significant, key=lambda pair: pair[0])[:_TRANSITIONS]]
