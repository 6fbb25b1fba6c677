"""A schedule scores each event exactly once."""

from dataclasses import dataclass, replace
from datetime import date
from itertools import count
from pathlib import Path

import pandas as pd
import pytest

import txnflow
from support.registry import register_model, registry_of
from support.tables import small_config
from txnflow.errors import ConfigError, DataError
from txnflow.inference.batch import score_to_file
from txnflow.inference.request import ScoreRequest
from txnflow.onboarding.simulator import simulate
from txnflow.ops.scheduled_scoring import ScheduledScoring
from txnflow.ops.scoring_log import ScoringLog


def april(day):
    return date(2025, 4, day)


@dataclass
class Feed:
    """The daily deployment, on a folder that has the small table's events until April 19."""

    table: pd.DataFrame
    daily: ScheduledScoring

    def days(self, first, last=None):
        return self.table[self.table["time"].dt.date.between(april(first), april(last or first))]

    def ids(self, first, last=None):
        return sorted(self.days(first, last)["transaction_id"])

    def export(self, name, events):
        events.to_parquet(f"events/{name}.parquet")

    def run(self, day, **changes):
        return replace(self.daily, **changes).run(april(day))


def scored(pattern="*.parquet", column="id"):
    files = sorted(Path("scores").glob(pattern))
    return sorted(
        value for file in files for value in (pd.read_csv if ".csv" in file.name else pd.read_parquet)(file)[column]
    )


@pytest.fixture
def feed(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("events").mkdir()
    table = pd.read_parquet(finished_run.config.data.path)
    request = ScoreRequest("events", since="{yesterday}")
    feed = Feed(table, ScheduledScoring(finished_run.home, finished_run.id, request, "scores/{yesterday}.parquet"))
    feed.export("00", table[table["time"] < "2025-04-20"])
    return feed


def test_skipped_days_and_late_events_are_scored_by_the_next_run_and_nothing_twice(feed, finished_run):
    late = feed.days(20)[:3]
    feed.export("20", feed.days(20, 21).drop(late.index))
    feed.run(21)
    assert scored() == sorted(feed.days(20)[3:]["transaction_id"])

    feed.export("19-late", late)
    feed.export("22", feed.days(22, 30))
    summary = feed.run(24)
    assert scored() == feed.ids(20, 23)
    expected = txnflow.load_model(finished_run.folder).score(feed.table, since="2025-04-20").to_pandas()
    scores = pd.read_parquet(summary.output).set_index("id")["score"]
    assert scores.to_dict() == pytest.approx(expected.set_index("id")["score"][scores.index].to_dict(), abs=1e-5)


def test_a_repeated_run_leaves_the_days_file_alone_and_writes_late_events_beside_it(feed):
    feed.export("20", feed.days(20)[2:])
    first = Path(feed.run(21).output)
    written = first.read_bytes()
    repeated = feed.run(21)
    assert (repeated.rows, repeated.output) == (0, str(first))
    feed.export("20-late", feed.days(20)[:2])
    assert Path(feed.run(21).output).name == "2025-04-20.2.parquet"
    assert first.read_bytes() == written
    assert scored() == feed.ids(20)


def test_a_first_run_that_failed_is_made_up_for(feed):
    feed.export("20", feed.days(20, 21))
    with pytest.raises(ConfigError, match="no model"):
        feed.run(21, model="absent")
    feed.run(22)
    assert scored() == feed.ids(20, 21)


def test_a_days_events_are_not_written_over_those_of_the_day_before(feed):
    with pytest.raises(ConfigError, match="has no date"):
        feed.run(20, output="scores/latest.parquet")


def test_of_two_runs_at_once_only_one_scores_an_event(feed):
    feed.export("20", feed.days(20, 21))
    rivals = [21]

    def let_the_rival_finish_first(live):
        while rivals and live.doing == "writing":
            feed.run(rivals.pop())

    feed.run(22, on_live=let_the_rival_finish_first)
    assert not rivals
    assert (scored("*-20.parquet"), scored("*-21.parquet")) == (feed.ids(20), feed.ids(21))
    assert not list(Path("scores").rglob("*.pending"))


@pytest.mark.slow
@pytest.mark.parametrize("writes", [1, 2, 3])
@pytest.mark.parametrize("next_day", [21, 22])
def test_a_run_that_dies_after_any_write_loses_and_doubles_nothing(feed, monkeypatch, writes, next_day):
    feed.export("20", feed.days(20, 21))
    flush = ScoringLog._flush
    counter = count(1)

    def write_and_die(*arguments):
        flush(*arguments)
        if next(counter) == writes:
            raise SystemExit

    monkeypatch.setattr(ScoringLog, "_flush", write_and_die)
    with pytest.raises(SystemExit):
        feed.run(21)
    assert scored() == []
    feed.run(next_day)
    assert scored() == feed.ids(20, next_day - 1)
    assert not list(Path("scores").rglob("*.pending"))


@pytest.mark.slow
def test_events_that_a_queue_left_out_or_whose_file_was_taken_away_are_not_scored_again(feed):
    feed.export("20", feed.days(20, 21))
    queue = {"request": replace(feed.daily.request, top=3), "output": "scores/{yesterday}/queue.csv.gz"}
    Path(feed.run(21, **queue).output).unlink()
    assert feed.run(21, **queue).rows == 0
    assert feed.run(22, **queue).rows == len(feed.ids(21))
    assert set(scored("*/queue*", "transaction_id")) < set(feed.ids(21))


@pytest.mark.slow
def test_without_ids_a_late_file_that_shifts_the_rows_and_an_equal_payment_are_scored_once(feed):
    without_ids = {"request": replace(feed.daily.request, columns=["transaction_id"]), "overrides": ["data.id=null"]}
    feed.export("20", feed.days(20)[2:])
    feed.run(21, **without_ids)
    feed.export("19-late", feed.days(20)[:2])
    feed.export("21", pd.concat([feed.days(21), feed.days(20)[-1:].assign(transaction_id=10**6)]))
    feed.run(22, **without_ids)
    assert scored(column="transaction_id") == [*feed.ids(20, 21), 10**6]
    with pytest.raises(ConfigError, match="cannot know which are new"):
        feed.run(23)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_scores_that_were_written_without_a_log_are_not_repeated(feed, suffix):
    feed.export("20", feed.days(20)[:5])
    request = ScoreRequest("events", since="2025-04-19")
    score_to_file(feed.daily.home, feed.daily.model, request, f"scores/2025-04-19.{suffix}")
    feed.export("20", feed.days(20, 21))
    for day in (21, 22):
        feed.run(day, output=f"scores/{{yesterday}}.{suffix}")
    assert scored(f"*.{suffix}") == feed.ids(19, 21)


@pytest.mark.slow
def test_a_file_for_each_day_is_scored_once_it_is_there_and_can_be_read(feed):
    request = ScoreRequest("events/{yesterday}.parquet", history="archive.parquet")
    feed.table.to_parquet("archive.parquet")
    with pytest.raises(DataError, match="does not exist"):
        feed.run(21, request=request)
    feed.export("2025-04-20", feed.days(20).drop(columns="amount"))
    feed.export("2025-04-22", feed.days(22))
    assert "2025-04-20.parquet has not been scored" in feed.run(23, request=request).warnings[0]
    for day in (20, 21, 23):
        feed.export(f"2025-04-{day}", feed.days(day))
    feed.run(24, request=request)
    assert [scored(f"*-{day}.parquet") for day in range(20, 24)] == [feed.ids(day) for day in range(20, 24)]


@pytest.mark.slow
def test_a_new_champion_scores_only_new_events_with_the_label_file_of_its_training(feed, project, trained_once):
    simulate(Path("payments.parquet"), 3000, label_file=Path("frauds.csv"))
    listed = ["data.label=null", "data.label_file={path: frauds.csv, id: transaction_id}"]
    runs = [trained_once(project.home, small_config(project.folder, *settings)) for settings in ([], listed)]
    feed.export("20", feed.days(20, 21))
    for day, run in zip((21, 22), runs, strict=True):
        registry_of(run).move("champion", register_model(run))
        summary = feed.run(day, home=project.home, model="small@champion")
    assert scored() == feed.ids(20, 21)
    expected = txnflow.load_model(run.folder).score(feed.table, labels="frauds.csv", since="2025-04-21")
    scores = pd.read_parquet(summary.output)["score"]
    assert scores.tolist() == pytest.approx(expected["score"].to_pylist()[: len(scores)], abs=1e-5)


@pytest.mark.networked
def test_the_log_lies_in_the_bucket_with_the_scores(feed, s3):
    output = "s3://cards/daily scores/day={yesterday}/scores.parquet"
    feed.export("20", feed.days(20, 21))
    rivals = [21]

    def let_the_rival_finish_first(live):
        while rivals and live.doing == "writing":
            feed.run(rivals.pop(), output=output)

    summary = feed.run(22, output=output, on_live=let_the_rival_finish_first)
    assert summary.output == "s3://cards/daily scores/day=2025-04-21/scores.parquet"
    feed.export("22", feed.days(22, 23))
    assert [feed.run(24, output=output).rows for _ in range(2)] == [len(feed.ids(22, 23)), 0]
    assert sorted(pd.read_parquet("cards/daily scores", filesystem=s3)["id"]) == feed.ids(20, 23)
    assert [path.name for path in Path().iterdir()] == ["events"]
