"""A model with a row filter and an amount that is a product is served, monitored and compared as it is scored."""

from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import txnflow
from support.models import shipping, trained
from support.stages import run_here
from support.tables import SMALL
from support.transfers import LIVE, START, transfers
from txnflow.config.loading import parse_config
from txnflow.data.sources.source import Files
from txnflow.errors import ConfigError, DataError, MismatchError
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.request import ScoreRequest
from txnflow.ops.comparison import compare
from txnflow.ops.monitoring import monitor
from txnflow.ops.tracking.packaging import save_pyfunc
from txnflow.store.home import Home
from txnflow.store.job import LiveReporter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")]
STATUSES = ["paid", " FAILED ", None, "Paid", "failed", "paid", "0.0"]


@pytest.fixture(scope="module")
def rows():
    """The history, and the events that follow it. A failed one has no card."""
    events, _ = transfers()
    for event in events:
        number = event["id"]
        event |= {"status": STATUSES[number % 7], "units": 1 + number % 3, "currency": "JPY" if number % 5 else "EUR"}
        event |= {"deleted": number % 11 == 0, "card": None if number % 7 == 4 else event["card"]}
    history = [event for event in events if event["time"] < LIVE.isoformat()]
    return history, events[len(history) :]


@pytest.fixture(scope="module")
def filtering_run(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filter")
    pq.write_table(pa.Table.from_pylist(rows[0] + rows[1]), folder / "events.parquet")
    rates = [{"currency": "JPY", "day": START + timedelta(days=day), "rate": 0.3 + day / 99} for day in range(160)]
    rates.append({"currency": "EUR", "day": None, "rate": 1.0})
    pq.write_table(pa.Table.from_pylist(rates), folder / "rates.parquet")
    data = {"path": "events.parquet", "id": "id", "entity": "card", "time": "time", "label": "fraud"}
    data |= {"amount": "amount", "quantity": "units", "exchange_rate": "rate", "label_delay": "3d"}
    data |= {"where": {"status": {"not": ["failed", 0]}, "deleted": False}, "on_repeated_ids": "latest"}
    data["joins"] = [{"path": "rates.parquet", "key": "currency", "valid_from": "day"}]
    targets = {"spend": {"aggregate": "sum", "column": "amount", "horizon": "7d"}}
    return trained(Home(folder / "home"), parse_config(SMALL | {"data": data, "targets": targets}, folder=folder))


@pytest.fixture(scope="module")
def filtering_model(filtering_run, tmp_path_factory):
    return shipping(filtering_run, "fused", tmp_path_factory.mktemp("filter") / "model")


def changed(run, *overrides):
    return parse_config(run.config.model_dump(mode="json"), overrides)


def test_the_server_filters_and_multiplies_as_the_batch_does(filtering_model, rows, tmp_path):
    history, live = rows
    model = txnflow.load_model(filtering_model)
    batch = model.score(live, history=history)
    expected = dict(zip(batch["id"].to_pylist(), batch["score"].to_pylist(), strict=True))
    assert list(expected) == [event["id"] for event in live if event["id"] % 7 not in (1, 4, 6) and event["id"] % 11]

    with txnflow.Scorer(filtering_model, history=history, state=tmp_path / "state") as scorer:
        answers = scorer.score(live[:100])["scores"]
    with txnflow.Scorer(filtering_model, state=tmp_path / "state") as scorer:
        answers += [scorer.score([event])["scores"][0] for event in live[100:120]]
        answers += scorer.score(live[120:])["scores"]
        at = LIVE + timedelta(days=10)
        spend = scorer.target("spend", ["card1"], at=at)["scores"][0]["score"]
    assert [answer["filtered"] for answer in answers] == [event["id"] not in expected for event in live]
    assert [answer["score"] for answer in answers] == pytest.approx([expected.get(row["id"]) for row in live], abs=1e-5)
    spends = model.score(history + live, target="spend", at=at, entities=[{"card": "card1"}])
    assert spend == pytest.approx(spends["score"][0].as_py(), rel=1e-4)


def test_a_row_that_marks_a_deletion_removes_its_event_from_the_history(filtering_model, rows):
    history, live = rows
    model = txnflow.load_model(filtering_model)
    gone = [event | {"deleted": True} for event in history[-30::2]]
    rest = [event for event in history if event["id"] not in {row["id"] for row in gone}]
    assert model.score(live + gone, history=history) == model.score(live, history=rest)
    assert model.score(live, history=history) != model.score(live, history=rest)


def test_an_event_without_a_rate_is_refused_by_its_place_in_the_request(filtering_model, rows, tmp_path):
    history, live = rows
    event = live[0] | {"status": "paid", "deleted": False, "card": "card1", "amount": 5.0, "currency": "CHF"}
    with (
        txnflow.Scorer(filtering_model, history=history, state=tmp_path / "state") as scorer,
        pytest.raises(DataError, match=r"events\[1\] has no exchange rate"),
    ):
        scorer.score([event | {"id": -1, "deleted": True}, event])


def test_a_state_that_was_kept_with_another_filter_is_refused(filtering_model, state):
    with pytest.raises(ConfigError, match=r"another data\.where"):
        txnflow.Scorer(filtering_model, state=state)


def test_monitor_and_mlflow_filter_and_multiply_as_the_batch_does(filtering_run, filtering_model, rows, tmp_path):
    import mlflow.pyfunc

    history, live = rows
    batch = txnflow.load_model(filtering_model).score(live, history=history)
    events = pa.Table.from_pylist([*history, live[0] | {"units": 99}, *live])
    save_pyfunc(filtering_model, tmp_path / "mlflow")
    predicted = mlflow.pyfunc.load_model(tmp_path / "mlflow").predict(events.to_pandas(), {"since": LIVE.isoformat()})
    assert predicted["score"].tolist() == pytest.approx(batch["score"].to_pylist())

    pq.write_table(events, tmp_path / "events.parquet")
    request = ScoreRequest(Files(str(tmp_path / "events.parquet")), since=LIVE.isoformat())
    report = monitor(filtering_run.home, str(filtering_model), request, tmp_path / "page.html")
    assert report.total.events == len(batch)


def test_a_champion_is_scored_with_its_own_filter_and_factors(filtering_run):
    champion = StoredModel(filtering_run.folder / "model")
    config = changed(filtering_run, "data.quantity=null", "data.where.deleted=[true, false]", "pretrain.steps=0")
    challenger = trained(filtering_run.home, config)
    reporter = LiveReporter(None, None)
    own_scores = pq.read_table(filtering_run.folder / "predictions.parquet")["score"].to_pylist()
    scores = compare(challenger, None, champion, reporter)[1].scores
    assert sorted(scores) == pytest.approx(sorted(own_scores), abs=1e-5)
    assert "defined differently" in compare(challenger, "spend", champion, reporter)[0].reason


def test_a_backbone_is_not_pinned_under_other_factors(filtering_run, filtering_model):
    config = changed(filtering_run, f"pretrain.from={filtering_model}", "data.quantity=null")
    with pytest.raises(
        MismatchError, match=r"is \['rate'\] here, but the backbone was pretrained on \['units', 'rate'"
    ):
        run_here(filtering_run.home, config, "prepare")
