import numpy as np
import pytest
import torch

from txnflow.config.stages import Architecture
from txnflow.training.model.heads import new_head
from txnflow.training.model.spec import NetworkSpec

NAN = np.nan


def adapted(features, members, answers=None):
    spec = NetworkSpec(
        task="fraud",
        model=Architecture(window=64),
        field_sizes=[2],
        numbers=1,
        seen_until=0,
        head_width=8,
        members=members,
    )
    torch.manual_seed(0)
    head, features = new_head(spec, 4, 3), np.array(features, np.float32)
    head.pieces.fit(features, (features[:, 0] if answers is None else answers)[:, None], len(features))
    return head, lambda *row: head(torch.zeros(4), torch.tensor(row)).mean().item()


def test_a_head_ignores_a_features_unit_and_tells_missing_from_average():
    _, logit = adapted([[1, 0, NAN], [5, 0, NAN]] * 9, 4)
    _, in_other_units = adapted([[110, 0, NAN], [150, 0, NAN]] * 9, 4)
    assert logit(4.0, 0, 0) == pytest.approx(in_other_units(140.0, 0, 0))
    assert abs(logit(NAN, 0, 0) - logit(3.0, 0, 0)) > 1e-4


def test_the_ensemble_is_flat_beyond_what_training_saw_and_favours_the_feature_that_tells():
    features = np.random.default_rng(0).normal(size=(2000, 3))
    head, logit = adapted(features, 4, np.abs(features[:, 1]) > 1)
    assert logit(0.0, 9, 0) == logit(0.0, 900, 0) != logit(0.0, 0, 0)
    idle, telling, also_idle = head.pieces.gains.tolist()
    assert telling > 3 * max(idle, also_idle)
