"""Nothing may know the future: whole pipelines, run on a table and on the same table with another future."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.cases import slow_after
from support.stages import run_here
from support.tables import small_config
from txnflow.features.prepared import Examples, Sequences
from txnflow.onboarding.simulator import simulate
from txnflow.store.home import Home
from txnflow.training.engine.inference import embed_rows
from txnflow.training.model.loading import load_network

SPLIT = ("split.validation_start=2025-03-05", "split.test_start=2025-04-01", "split.test_end=2025-04-22")
TEST_START, MIDWAY = np.datetime64("2025-04-01"), np.datetime64("2025-04-12")
DELAY = np.timedelta64(7, "D")


class Pipeline:
    def __init__(self, folder, table, reports=None):
        folder.mkdir(exist_ok=True)
        pq.write_table(table, folder / "payments.parquet")
        settings = [*SPLIT, "data.as_of=2025-12-01"]
        if reports is not None:
            pq.write_table(reports, folder / "reports.parquet")
            settings += [f"data.label_file.path={folder / 'reports.parquet'}", "data.label_file.id=transaction_id"]
        # A home of its own, so that whatever comes out the same was computed again and not reused.
        results = run_here(Home(folder / "home"), small_config(folder, *settings), until="evaluate")
        self.folders = {stage: result.path for stage, result in results.items()}
        events = pq.read_table(self.folders["prepare"] / "events.parquet")
        self.ids, self.entities = np.array(events["id"].to_pylist(), int), np.array(events["entity"].to_pylist())
        self.times = events["time"].to_numpy().astype("datetime64[us]")

    def fitted(self):
        files = [self.folders["prepare"] / "tokenizer.json"]
        files += [self.folders[stage] / "model.safetensors" for stage in ("pretrain", "finetune")]
        return [file.read_bytes() for file in files]

    def context_before(self, time):
        return Examples.open(self.folders["prepare"]).context[self.times < time]

    def scores(self, start, end):
        predictions = pq.read_table(self.folders["evaluate"] / "predictions.parquet").sort_by("id")
        wanted = np.isin(predictions["id"], self.ids[(self.times >= start) & (self.times < end)])
        assert wanted.sum() > 20
        return np.stack([predictions[name].to_numpy()[wanted] for name in predictions.schema.names if "score" in name])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    simulate(folder / "table.parquet", 3000, label_file=folder / "reports.parquet")
    return pq.read_table(folder / "table.parquet"), pq.read_table(folder / "reports.parquet")


@pytest.fixture(scope="module")
def original(source, tmp_path_factory):
    return Pipeline(tmp_path_factory.mktemp("original"), source[0])


def changed(table, where, **columns):
    for name, values in columns.items():
        mixed = np.where(where, values, table[name].to_numpy(zero_copy_only=False))
        table = table.set_column(table.schema.get_field_index(name), name, pa.array(mixed).cast(table[name].type))
    return table


def assert_same_until(time, pipeline, other):
    assert pipeline.fitted() == other.fitted()
    np.testing.assert_array_equal(pipeline.context_before(time), other.context_before(time))
    if time > TEST_START:
        np.testing.assert_allclose(pipeline.scores(TEST_START, time), other.scores(TEST_START, time), atol=1e-6, rtol=0)


def test_changing_later_events_changes_nothing_earlier(source, original, tmp_path):
    table = source[0]
    later, rows = table["time"].to_numpy() >= MIDWAY, np.arange(len(table))
    table = changed(table, later, amount=rows * 3.0, category="unheard of", merchant=table["merchant"][0].as_py())
    table = changed(table, later & (rows % 3 == 0), customer="a newcomer").filter(~later | (rows % 5 > 0))
    other = Pipeline(tmp_path, table)
    assert_same_until(MIDWAY, original, other)
    assert original.scores(MIDWAY, MIDWAY + DELAY).mean() != other.scores(MIDWAY, MIDWAY + DELAY).mean()


@pytest.mark.parametrize("now", slow_after(1, [TEST_START, MIDWAY]), ids=["at the test's start", "midway"])
def test_changing_labels_that_are_not_yet_known_changes_nothing_earlier(source, original, tmp_path, now):
    table = source[0]
    flipped = 1 - table["is_fraud"].to_numpy().astype(int)
    other = Pipeline(tmp_path, changed(table, table["time"].to_numpy() >= now - DELAY, is_fraud=flipped))
    assert_same_until(now, original, other)
    tomorrow = now + np.timedelta64(1, "D")
    assert not np.array_equal(original.context_before(tomorrow), other.context_before(tomorrow), equal_nan=True)


def test_frauds_that_are_reported_later_change_nothing_earlier(source, tmp_path):
    table, reports = source
    listed = np.isin(table["transaction_id"], reports["transaction_id"])
    old = table["transaction_id"].filter(~listed)[::4]
    news = pa.table({"transaction_id": old, "known_at": [datetime(2025, 4, 12)] * len(old)}).cast(reports.schema)
    news = news.filter(np.isin(old, table["transaction_id"].filter(table["time"].to_numpy() < MIDWAY)))
    before = Pipeline(tmp_path / "before", table, reports)
    after = Pipeline(tmp_path / "after", table, pa.concat_tables([reports, news]))
    assert_same_until(MIDWAY, before, after)
    assert (before.scores(MIDWAY, MIDWAY + DELAY) != after.scores(MIDWAY, MIDWAY + DELAY)).any()


def test_shuffling_the_rows_changes_nothing(source, original, tmp_path):
    other = Pipeline(tmp_path, source[0].take(np.random.default_rng(0).permutation(len(source[0]))))
    assert other.fitted() == original.fitted()
    for stage, name in (
        ("prepare", "sequences.arrow"),
        ("prepare", "labels.arrow"),
        ("evaluate", "predictions.parquet"),
    ):
        assert (other.folders[stage] / name).read_bytes() == (original.folders[stage] / name).read_bytes()


def test_one_entitys_events_never_reach_anothers_state(original):
    network, sequences = load_network(original.folders["finetune"]), Sequences.open(original.folders["prepare"])
    rows, odd = np.arange(len(sequences)), sequences.entity % 2 == 1
    tokens, values = np.where(odd[:, None], 1, sequences.tokens), np.where(odd[:, None], 9, sequences.values)
    before = embed_rows(network, sequences, rows)
    after = embed_rows(network, Sequences(sequences.entity, sequences.time, tokens, values), rows)
    np.testing.assert_array_equal(before[~odd], after[~odd])
    assert (before[odd] != after[odd]).any(axis=1).all()
