"""A target on entities with more classes than LightGBM could give their own trees."""

import numpy as np
import pandas as pd
import pytest

import txnflow
from support.models import trained
from support.shop import SEGMENT, START, shop_config
from txnflow.store.home import Home

DATA = {"path": "sales.parquet", "entity": "customer", "time": "time", "amount": "amount", "categorical": ["shop"]}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_lightgbm_finds_the_class_on_a_short_list_in_training_and_in_scoring(tmp_path):
    rng = np.random.default_rng(0)
    towns = rng.integers(110, size=1500)
    customer = np.arange(len(towns)).repeat(5)
    shop = np.where(rng.random(len(customer)) < 0.7, towns[customer], rng.integers(110, size=len(customer)))
    time = START + pd.to_timedelta(rng.integers(140, size=len(customer)), "D")
    sales = pd.DataFrame({"customer": customer, "time": time, "amount": rng.integers(1, 99, len(shop)), "shop": shop})
    people = pd.DataFrame({"customer": range(len(towns)), "segment": [f"town {town}" for town in towns]})
    tables = {"sales.parquet": sales, "people.csv": people}
    run = trained(
        Home(tmp_path / "home"),
        shop_config(
            tmp_path,
            "finetune.backbone_lr_ratio=auto",
            "finetune.refit=false",
            tables=tables,
            data=DATA,
            targets={"town": SEGMENT},
        ),
    )

    model = txnflow.load_model(run.folder)
    tested = pd.read_parquet(run.folder / "targets" / "town" / "predictions.parquet")
    classes = np.array(model.targets["town"].classes)
    assert len(classes) == 110
    assert (classes[np.stack(tested["score_gbdt"]).argmax(axis=1)] == tested["label"]).mean() > 0.8
    assert (run.folder / "model/targets/town/gbdt.txt").read_text().count("\nTree=") <= 40
    scored = model.score(sales, entities={"customer": tested["entity"][:20]}, reasons=1).to_pandas()
    np.testing.assert_allclose(np.stack(scored["score"]), np.stack(tested["score"][:20]), rtol=1e-3, atol=1e-6)
    assert scored["reasons"].map(len).all()
