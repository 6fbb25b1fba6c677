import numpy as np

from txnflow.features.spec import FeatureSpec
from txnflow.inference.ablation import Ablation

TEXTS = {
    "amount": "amount is 940",
    "at a shop": "3 known frauds at this shop in 7 days (usually 0)",
    "at a till": "3 known frauds at this shop_till in 7 days (usually 0)",
    "total": "total (EUR) is 940",
    "fee": "fee is 94",
}


def test_a_fact_that_two_columns_share_is_one_reason_and_leaves_room_for_the_next():
    ablation = Ablation(
        output=lambda rows, _: rows.sum(axis=1),
        table=np.array([[5.0, 4, 3.5, 2, 1]] * 3),
        typical=np.zeros(5),
        features=[FeatureSpec(group, group, group) for group in TEXTS],
        describe=lambda _, group, __: TEXTS[group],
        column_names=["amount", "total (EUR)", "fee", "shop", "shop_till"],
    )
    three, one, more_than_there_are = ablation.reasons([3, 1, 9])
    assert three == more_than_there_are
    assert [tuple(reason.values()) for reason in three] == [
        ("3 known frauds at this shop/shop_till in 7 days (usually 0)", 7.5),
        ("amount/total (EUR) is 940", 7),
        ("fee is 94", 1),
    ]
    assert one == [{"text": "amount is 940", "contribution": 5}]
