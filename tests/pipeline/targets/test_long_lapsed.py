"""A cohort that ages: in the test, many customers have been away for longer than any had in training."""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from support.shop import START, shop_config
from support.stages import run_here
from txnflow.evaluation.boosting import TreeFitter, TreeSettings
from txnflow.evaluation.gbdt import BoostedTrees, WeightedSample
from txnflow.evaluation.search import search_tree_shapes
from txnflow.features.cutoff_aggregates import RECENCY
from txnflow.features.cutoffs import TARGET_SPEC, Cutoffs, TargetSpec


def cohort(customers=1200):
    """Everyone joins in the first month, buys at a rate of their own, and leaves for good."""
    rng = np.random.default_rng(0)
    rows = []
    for customer in range(customers):
        joined = rng.uniform(0, 30)
        stays = rng.exponential(rng.choice([25, 600]))
        later = rng.uniform(0, stays, rng.poisson(rng.gamma(0.6, 0.06) * stays))
        rows += [(customer, day) for day in [joined, *(joined + later)] if day < 301]
    sales = pd.DataFrame(rows, columns=["customer", "day"])
    return sales.assign(time=START + pd.to_timedelta((sales["day"] * 86400).round(), "s"))


def test_lightgbm_ranks_long_lapsed_customers_at_least_as_well_as_recency(tmp_path, shared_home):
    config = shop_config(
        tmp_path,
        tables={"sales.parquet": cohort()},
        data={"path": "sales.parquet", "entity": "customer", "time": "time"},
        split={"validation_start": "2024-06-29", "test_start": "2024-08-28", "test_end": "2024-08-29"},
        targets={"churn": {"aggregate": "count", "horizon": "60d", "at_most": 0, "active_within": "300d"}},
    )
    folder = run_here(shared_home, config, "label")["label.churn"].path
    cutoffs = Cutoffs.open(folder)
    train, validation, test = (
        WeightedSample(cutoffs.context[chosen], cutoffs.label[chosen], np.ones(len(chosen)))
        for chosen in map(cutoffs.of_part, ("train", "validation", "test"))
    )
    fitted = search_tree_shapes(
        TreeFitter(train, validation, TreeSettings(150, seed=0, threads=1, objective={"objective": "binary"}))
    )
    scores = BoostedTrees(fitted.text, 1).logits(test.features)
    recency = test.features[:, TargetSpec.read(folder / TARGET_SPEC).context.index(RECENCY.name)]
    assert (np.expm1(recency) > 180).mean() > 0.3
    assert roc_auc_score(test.label, scores) >= roc_auc_score(test.label, recency)
