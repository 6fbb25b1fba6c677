"""A label that only rare products tell, from training to every way of scoring."""

import numpy as np
import pandas as pd
import pytest

import txnflow
from support.models import trained
from support.shop import SEGMENT, shop_config, shop_tables
from txnflow.store.home import Home

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")


def test_lightgbm_learns_from_rare_items_and_scores_alike_everywhere(tmp_path):
    tables = shop_tables()
    sales = tables["sales.parquet"]
    taste = sales["customer"].str[1:].astype(int) % 2
    rng = np.random.default_rng(0)
    is_common = rng.random(len(sales)) < 0.5
    sales["product"] = np.where(
        is_common, rng.integers(24, size=len(sales)), 24 + 2 * rng.integers(50, size=len(sales)) + taste
    )
    tables["people.csv"]["segment"] = np.resize(["no", "yes"], len(tables["people.csv"]))
    data = {"path": "sales.parquet", "id": "sale", "entity": "customer", "time": "time", "categorical": "product"}
    config = shop_config(
        tmp_path, "pretrain.steps=0", "features.min_count=2", tables=tables, data=data, targets={"taste": SEGMENT}
    )
    run = trained(Home(tmp_path / "home"), config)
    tested = pd.read_parquet(run.folder / "targets" / "taste" / "predictions.parquet")
    assert ((tested["score_gbdt"] > 0.5) == tested["label"]).mean() > 0.85

    customers = tested["entity"].tolist()
    batch = txnflow.load_model(run.folder).score(sales, entities={"customer": customers}, reasons=1).to_pandas()
    np.testing.assert_allclose(batch["score"], tested["score"], atol=1e-5)
    assert batch["reasons"][batch["alert"]].map(lambda reasons: "product" in reasons[0]["text"]).mean() > 0.5
    with txnflow.Scorer(run.folder, history=sales, state=tmp_path / "state") as scorer:
        served = [answer["score"] for answer in scorer.target("taste", customers)["scores"]]
    np.testing.assert_allclose(served, tested["score"], atol=1e-5)
