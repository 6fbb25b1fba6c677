"""Context and tokens, held against their definitions worked out event by event."""

import hashlib
import math
from statistics import fmean, pstdev

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.stages import run_here
from txnflow.config.loading import parse_config
from txnflow.data.encoding import partition_tasks, segments
from txnflow.features import event_encoding
from txnflow.features.feature_groups import feature_groups
from txnflow.features.periods import DAY, Periods
from txnflow.features.prepared import Examples, PreparedSummary, Sequences
from txnflow.features.tokenizer import Tokenizer
from txnflow.pipeline.stages import prepare
from txnflow.store.home import Home

DELAY = 3


def table(seed):
    random, count = np.random.default_rng(seed), 500
    events = [
        {
            "id": index,
            "card": f"c{random.integers(6)}",
            "day": int(random.integers(240)),
            "shop": None if random.random() < 0.1 else f"s{min(random.geometric(0.5), 6)}",
            "amount": None if random.random() < 0.1 else float(random.integers(1, 200)),
        }
        for index in range(count)
    ]
    reports = {event["id"]: event["day"] + int(random.choice([0, 1, 3, 9, 70])) for event in events[:150]}
    return events, reports


def prepared(folder, events, reports, late, *overrides):
    folder.mkdir()
    data = {"path": "events.parquet", "id": "id", "entity": "card", "time": "day", "time_format": "day", "as_of": 400}
    data |= {"amount": "amount", "categorical": "shop", "counterparties": "shop", "label_delay": f"{DELAY}d"}
    if late:
        pq.write_table(pa.table({"id": list(reports), "known_at": list(reports.values())}), folder / "late.parquet")
    data |= {"label_file": {"path": "late.parquet"}} if late else {"label": "fraud"}
    rows = [event | {"fraud": int(event["id"] in reports)} for event in events]
    pq.write_table(pa.Table.from_pylist(rows), folder / "events.parquet")
    config = parse_config({"data": data, "features": {"min_count": 20}}, overrides, folder=folder)
    return run_here(Home(folder / "home"), config, "prepare")["prepare"].path


def verdicts(others, reports, late, now):
    """(when, is it a fraud, amount), for those that became known in the 30 days before now."""
    found = []
    for other in others:
        due = other["day"] + DELAY
        reported = (reports[other["id"]] if late else due) if other["id"] in reports else math.inf
        if reported > due:
            found.append((due, False, other["amount"]))
        if reported <= due + 60:
            found.append((reported, True, other["amount"]))
    return sorted((verdict for verdict in found if now - 30 <= verdict[0] < now), key=lambda verdict: verdict[:2])


def level(amounts, unit):
    """The logarithm-like scale of the mean of those that are there."""
    present = [amount / unit for amount in amounts if amount is not None]
    return math.asinh(4 * fmean(present)) if present else math.nan


def deviations(amount, amounts, unit):
    present = [other / unit for other in amounts if other is not None]
    if amount is None or not present:
        return math.nan
    return math.asinh((amount / unit - fmean(present)) / (pstdev(present) + 0.05))


@pytest.mark.parametrize(("late", "has_plan"), [(False, True), (True, True), (True, False)])
def test_context_is_what_was_known_strictly_before_each_event(tmp_path, monkeypatch, late, has_plan):
    if not has_plan:  # as for a model of format 1
        monkeypatch.setattr(prepare, "feature_groups", lambda *fitted: feature_groups(*fitted[:-1], None))
    events, reports = table(seed=1)
    out = prepared(tmp_path / "a", events, reports, late)
    names, unit = PreparedSummary.read(out / "summary.json").context, Tokenizer.read(out / "tokenizer.json").amount_unit
    ids = pq.read_table(out / "events.parquet")["id"].to_pylist()
    assert len(ids) == len(events)
    for row, event_id in zip(Examples.open(out).context, ids, strict=True):
        event, context = events[int(event_id)], dict(zip(names, row.tolist(), strict=True))
        now = event["day"]
        for prefix, key in (("entity", "card"), ("shop", "shop")):
            own = {name.removeprefix(f"{prefix}: "): context[name] for name in names if name.startswith(f"{prefix}: ")}
            if event[key] is None:
                assert np.isnan(list(own.values())).all()
                continue
            others = [other for other in events if other[key] == event[key]]
            week = [other for other in others if now - 7 <= other["day"] < now]
            lately, amount = level([other["amount"] for other in week], unit), level([event["amount"]], unit)
            known = verdicts(others, reports, late, now)
            cleared, stolen = ([spent for _, fraud, spent in known if fraud == which] for which in (False, True))
            known = [verdict[:2] for verdict in known]
            frauds = [at for at, (_, fraud) in enumerate(known) if fraud]
            run = known[max((at + 1 for at, (_, fraud) in enumerate(known) if not fraud), default=0) :]
            expected = {
                "events in 7d": math.log1p(len(week)) / 3,
                "mean amount in 7d": lately - 2,
                "known frauds in 7d": math.log1p(sum(fraud for when, fraud in known if when >= now - 7)),
                "fraud rate in 30d": fmean(fraud for _, fraud in known) ** 0.5 if known else math.nan,
                "last known label is a fraud": float(known[-1][1]) if known else math.nan,
                "length of the run of frauds": math.log1p(len(run)),
                "age of the run of frauds": (now - run[0][0]) / 15 if run else math.nan,
                "fraud rate of the last 3 known labels": fmean(fraud for _, fraud in known[-3:]) if known else math.nan,
                "labels since the last known fraud": math.log(len(known) - frauds[-1]) if frauds else math.nan,
                "age of the first known fraud": (now - known[frauds[0]][0]) / 15 if frauds else math.nan,
                "amount over that of known frauds": amount - level(stolen, unit),
                "amount over that of cleared events": amount - level(cleared, unit),
                "amount of known frauds over that of cleared events": level(stolen, unit) - level(cleared, unit),
                "recent amounts over those of cleared events": lately - level(cleared, unit),
            }
            assert {name: own[name] for name in expected} == pytest.approx(expected, abs=1e-4, nan_ok=True)
            # The variance of a single amount is rounding alone, which the root magnifies.
            assert own["amount in deviations from cleared events"] == pytest.approx(
                deviations(event["amount"], cleared, unit), abs=0.15 if len(cleared) < 4 else 2e-3, nan_ok=True
            )
            if has_plan:
                other, what = ("shop", "shop") if key == "card" else ("card", "entities")
                assert own[f"distinct {what} in 7d"] == pytest.approx(
                    math.log1p(len({e[other] for e in week} - {None}))
                )
                assert own["share of known frauds"] == pytest.approx(2 * math.sqrt(len(frauds) / (len(known) + 5)))
        if event["shop"] and not has_plan:
            met = [other for other in others if other["card"] == event["card"] and now - 30 <= other["day"] < now]
            assert context["entity with shop: earlier events"] == pytest.approx(math.log1p(len(met)))


def test_where_batches_are_cut_changes_no_byte(tmp_path, monkeypatch):
    events, reports = table(seed=2)
    events = [event | {"shop": event["shop"] and event["shop"].replace("s", "c")} for event in events]  # payees
    whole = prepared(tmp_path / "whole", events, reports, late=True)
    for module in (segments, partition_tasks):
        monkeypatch.setattr(module, "BATCH_ROWS", 7)
    monkeypatch.setattr(event_encoding, "_QUERIES_AT_ONCE", 5)
    monkeypatch.setattr(event_encoding, "_stride", lambda *_: 0)
    cut = prepared(tmp_path / "cut", events, reports, True, "runtime.partitions=4")
    assert pq.ParquetFile(cut / "events.parquet").num_row_groups > 50
    for name in ("sequences.arrow", "labels.arrow"):
        assert (cut / name).read_bytes() == (whole / name).read_bytes()


def context_of(out):
    table = pq.read_table(out / "events.parquet", columns=["entity", "time", "p0"]).to_pandas()
    return table.join(
        pd.DataFrame(Examples.open(out).context, columns=PreparedSummary.read(out / "summary.json").context)
    )


def steady(days, shops):
    """Each shop has that many events every day."""
    rows = [(day, shop) for day in range(days) for shop, count in shops.items() for _ in range(count)]
    return [
        {"id": i, "card": f"c{i % 97}", "day": day, "shop": shop, "amount": 1.0 + i % 11}
        for i, (day, shop) in enumerate(rows)
    ]


def test_a_busy_counterparty_gets_only_what_does_not_name_a_moment_but_a_surge_of_frauds_shows(tmp_path):
    events = steady(60, {"mall": 40, "kiosk": 2})
    frauds = {e["id"]: 0 for e in events if e["id"] % 101 == 0 or (e["day"] == 40 and e["shop"] == "mall")}
    found = context_of(prepared(tmp_path / "a", events, frauds, late=False)).query(f"time >= {10 * DAY}")
    mall, kiosk = (found[found["p0"] == shop] for shop in ("mall", "kiosk"))
    assert mall["shop: known frauds in 7d"].isna().all() and kiosk["shop: known frauds in 7d"].notna().all()
    assert mall["shop: mean amount in 1d"].nunique() == 1 < kiosk["shop: mean amount in 1d"].nunique()
    surging = mall[mall["shop: surge of known frauds in 7d"] > 0]["time"] // DAY
    assert set(surging) == set(range(40 + DELAY + 1, 40 + DELAY + 8))


def test_no_count_grows_with_the_calendar_where_the_history_is_shorter_than_a_window(tmp_path):
    events = steady(28, {"kiosk": 5})
    found = context_of(prepared(tmp_path / "a", events, dict.fromkeys(range(0, 140, 4), 0), late=False))
    assert "shop: events in 7d" in found and not {"shop: events in 30d", "shop: known labels"} & {*found}
    assert np.ptp(found.query(f"time >= {7 * DAY}")["shop: how common"]) < 0.1


@pytest.mark.parametrize(("prefix", "is_a_payee"), [("c", True), ("", False)])
def test_a_payee_that_is_an_entity_too_brings_its_own_history_unless_ids_overlap_by_chance(
    tmp_path, prefix, is_a_payee
):
    events, reports = table(seed=5)
    events = [e | {"card": prefix + e["card"][1:], "shop": e["shop"] and prefix + e["shop"][1:]} for e in events]
    found = context_of(prepared(tmp_path / "a", events, reports, late=False)).dropna(subset="p0")
    assert ("shop as an entity: events in 7d" in found) == is_a_payee
    for payee, time, value in found.filter(["p0", "time", "shop as an entity: events in 7d"]).to_numpy()[
        : 999 * is_a_payee
    ]:
        week = [e for e in events if e["card"] == payee and time - 7 * DAY <= e["day"] * DAY < time]
        assert value == pytest.approx(math.log1p(len(week)) / 3)


def test_hours_and_weekdays_are_local_in_summer_and_winter():
    hour, weekday = Tokenizer.of([], [], None, "Pacific/Auckland").calendar
    times = np.array(["2024-01-07T11:30", "2024-07-07T11:30"], "M8[us]").astype(np.int64)
    assert list(map(hour.describe, hour.tokens(times))) == ["00:00", "23:00"]
    assert list(map(weekday.describe, weekday.tokens(times))) == ["Mon", "Sun"]


def test_tokens_keep_frequent_values_hash_the_rest_and_set_missing_apart(tmp_path):
    events, reports = table(seed=3)
    out = prepared(tmp_path / "a", events, reports, late=False)
    tokenizer, sequences = Tokenizer.read(out / "tokenizer.json"), Sequences.open(out)
    ordered = sorted(events, key=lambda event: (event["card"], event["day"], event["id"]))
    assert pq.read_table(out / "events.parquet")["id"].to_pylist() == [str(event["id"]) for event in ordered]
    assert [field.name for field in tokenizer.fields] == ["amount", "gap", "shop", "hour", "weekday"]
    frequent = tokenizer.categories[0].values
    assert frequent[:2] == ["s1", "s2"]
    assert "s6" not in frequent
    for event, before, (amount, gap, shop, _, weekday) in zip(
        ordered, [None, *ordered], sequences.tokens, strict=False
    ):
        if event["shop"] is None or event["shop"] in frequent:
            assert shop == [None, *frequent].index(event["shop"])
        else:
            assert shop == 1 + len(frequent) + int(hashlib.md5(event["shop"].encode()).hexdigest()[:8], 16) % 64
        edges = tokenizer.numbers[0].edges
        assert amount == (0 if event["amount"] is None else 1 + sum(edge <= event["amount"] for edge in edges))
        assert (gap == 0) == (before is None or before["card"] != event["card"] or event["day"] - before["day"] > 30)
        assert tokenizer.calendar[1].describe(weekday) == np.datetime64(event["day"], "D").item().strftime("%a")


def test_labels_count_only_once_they_are_known(tmp_path):
    events, reports = table(seed=4)
    out = prepared(tmp_path / "a", events, reports, late=True)
    periods, labels = Periods.read(out / "periods.json"), Examples.open(out)
    ids = pq.read_table(out / "events.parquet")["id"].to_pylist()
    hidden = 0
    for event_id, label, target in zip(map(int, ids), labels.label, labels.target, strict=True):
        assert label == (event_id in reports)
        fitted = events[event_id]["day"] * DAY < periods.validation_end
        assert target == (reports.get(event_id, math.inf) * DAY < periods.test_start if fitted else -1)
        hidden += label == 1 and target == 0
    assert hidden
