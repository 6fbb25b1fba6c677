"""Labels that only free text tells, from training to every way of scoring."""

import numpy as np
import pandas as pd
import pytest

import txnflow
from support.commands import ask
from support.models import shipping, trained
from support.shop import SEGMENT, shop_config, shop_tables
from support.stages import run_here
from txnflow.errors import MismatchError
from txnflow.features.prepared import Sequences
from txnflow.inference.bundle.model import StoredModel
from txnflow.ops.comparison import compare
from txnflow.store.home import Home
from txnflow.store.job import ProgressReporter
from txnflow.training.engine.inference import embed_rows
from txnflow.training.model.loading import load_network

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
DATA = {
    "path": "sales.parquet",
    "id": "sale",
    "entity": "customer",
    "time": "time",
    "amount": "amount",
    "text": ["memo", "title"],
    "counterparties": ["title"],
    "label": "fraud",
    "joins": [{"path": "products.csv", "key": "product"}],
}
TITLES = [f"{thing} no. {number}" for thing in ("Frying pan", "電動ドリル", "Плюшевый мишка") for number in range(3)]


def text_tables():
    """No two memos are equal, and one word in them tells most frauds. A side table has the products' titles."""
    tables = shop_tables()
    sales = tables["sales.parquet"]
    rng = np.random.default_rng(0)
    is_risky = rng.random(len(sales)) < 0.06
    purposes = np.where(is_risky, "GiftCard", rng.choice(["rent", "groceries", "礼物", "fuel"], len(sales)))
    memos = [f"Payment {rng.integers(10**9)} {purpose} thanks" for purpose in purposes]
    sales["memo"] = np.where(rng.random(len(sales)) < 0.02, None, memos)
    sales["fraud"] = (is_risky & (rng.random(len(sales)) < 0.85)).astype(int)
    tables["products.csv"]["title"] = TITLES
    return tables


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    config = shop_config(folder, tables=text_tables(), data=DATA, targets={"segment": SEGMENT})
    return trained(Home(folder / "home"), config)


@pytest.fixture(scope="module")
def history_and_live():
    sales = text_tables()["sales.parquet"]
    return sales[:-150], sales[-150:].drop(columns="fraud")


def test_fraud_and_a_target_are_learnt_from_text_in_the_table_and_in_a_join(run):
    tested = pd.read_parquet(run.folder / "predictions.parquet")
    assert tested.nlargest(tested["label"].sum(), "score_gbdt")["label"].mean() > 0.7
    tested = pd.read_parquet(run.folder / "targets" / "segment" / "predictions.parquet")
    classes = np.array(["cook", "maker", "parent"])
    assert (classes[np.stack(tested["score"]).argmax(axis=1)] == tested["label"]).mean() > 0.75
    assert "Free text: memo, title" in (run.folder / "model" / "card.md").read_text()


def test_the_server_gives_the_batchs_scores_and_reasons_that_quote_the_text(run, history_and_live, tmp_path):
    history, live = history_and_live
    model = shipping(run, "fused", tmp_path / "model")
    batch = txnflow.load_model(model).score(live, history=history, reasons=1).to_pandas()
    events = live.assign(time=live["time"].astype(str)).astype(object).where(live.notna(), None).to_dict("records")
    customers = ["c001", "c002"]
    with txnflow.Scorer(model, history=history, state=tmp_path / "state") as scorer:
        served = [answer for some in (events[:1], events[1:]) for answer in scorer.score(some, reasons=1)["scores"]]
        segments = scorer.target("segment", customers)["scores"]
    np.testing.assert_allclose([answer["score"] for answer in served], batch["score"], atol=1e-5)
    alerts = np.flatnonzero(batch["alert"])
    assert len(alerts)
    for row in alerts:
        assert batch["reasons"][row][0]["text"].startswith(f'memo is "{events[row]["memo"]}"')
        assert served[row]["reasons"][0]["text"] == batch["reasons"][row][0]["text"]
    sales = pd.concat(history_and_live)
    expected = txnflow.load_model(model).score(sales, target="segment", entities={"customer": customers})
    np.testing.assert_allclose([answer["score"] for answer in segments], expected["score"].to_pylist(), atol=1e-5)


def test_text_unlike_trainings_is_reported(run, history_and_live):
    history, live = history_and_live
    with pytest.warns(txnflow.ScoringWarning, match='The keyword of "memo" has a rare or new value'):
        txnflow.load_model(run.folder).score(live.assign(memo="[redacted]"), history=history)


def test_later_texts_do_not_change_what_is_fitted(run, tmp_path):
    tables = text_tables()
    sales = tables["sales.parquet"]
    sales.loc[sales["time"] >= "2024-03-25", "memo"] = "quite another wording"
    tables["sales.parquet"] = sales[::-1]
    stages = run_here(Home(tmp_path / "home"), shop_config(tmp_path, tables=tables, data=DATA, targets={}), "prepare")
    fitted = (stages["prepare"].path / "tokenizer.json").read_bytes()
    assert fitted == (run.folder / "model" / "tokenizer.json").read_bytes()


def test_a_pinned_backbone_needs_its_text_columns(run, tmp_path):
    pinned = f"pretrain.from={run.folder / 'model'}"
    config = shop_config(tmp_path, pinned, tables=text_tables(), data=DATA | {"text": ["memo"]}, targets={})
    with pytest.raises(MismatchError, match=r"data\.text is \['memo'\] here"):
        run_here(Home(tmp_path / "home"), config, "prepare")


@pytest.mark.slow
@pytest.mark.parametrize("position", ["event", "visit"])
def test_every_pretraining_objective_trains_the_ngrams_that_occur_and_no_others(position, tmp_path):
    settings = [f"model.position={position}", "pretrain.objectives=[next_event,future,past,masked,contrastive]"]
    tables = []
    for steps in (1, 4):
        overrides = [*settings, f"pretrain.steps={steps}", "pretrain.weight_decay=0"]
        config = shop_config(tmp_path, *overrides, tables=text_tables(), data=DATA, targets={})
        stages = run_here(Home(tmp_path / "home"), config, "pretrain")
        network = load_network(stages["pretrain"].path)
        tables.append(network.embedding.ngrams.table.detach().numpy())
    sequences = Sequences.open(stages["prepare"].path)
    counts = np.bincount(sequences.ngrams.ravel(), minlength=len(tables[0]))
    has_moved = np.abs(tables[0] - tables[1]).max(axis=1) > 1e-6
    assert has_moved[1:][counts[1:] > 500].all()
    assert not has_moved[counts == 0].any()
    assert np.isfinite(embed_rows(network, sequences, np.arange(50))).all()


@pytest.mark.slow
def test_monitor_finds_a_text_that_has_changed(run, tmp_path, capfd):
    def findings(sales):
        sales.to_parquet(tmp_path / "sales.parquet")
        arguments = ["--model", run.folder, "--since", "2024-04-22", "--as-of", sales["time"].max().isoformat()]
        return ask(capfd, "monitor", tmp_path / "sales.parquet", *arguments, "-o", tmp_path / "page.html")[1][
            "findings"
        ]

    sales = text_tables()["sales.parquet"]
    assert not [finding for finding in findings(sales) if "memo" in finding]
    redacted = sales.assign(memo=sales["memo"].mask(sales["time"] >= "2024-04-22", "<b>redacted"))
    assert [finding for finding in findings(redacted) if "memo" in finding]
    assert "<b>redacted" not in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_a_champion_reads_its_texts_although_the_challenger_has_none(run, tmp_path):
    config = shop_config(tmp_path, tables=text_tables(), data=DATA | {"text": []}, targets={})
    challenger = trained(Home(tmp_path / "home"), config)
    champion = StoredModel(run.folder / "model")
    comparison, _ = compare(challenger, None, champion, ProgressReporter())
    assert comparison.standing == "worse"
    assert comparison.champion > 0.6
