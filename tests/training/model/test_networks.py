import numpy as np
import pytest
import torch

from txnflow.training.config.stages import ModelConfig
from txnflow.training.model.networks import ContextHead
from txnflow.training.model.spec import NetworkSpec

NAN = np.nan


def head_standardised_on(context):
    spec = NetworkSpec(
        task="fraud", model=ModelConfig(), field_sizes=[2], numbers=1, seen_until=0, context=3, head_width=8
    )
    torch.manual_seed(0)
    head = ContextHead(spec, spec.model.width)
    head.standardise(np.array(context, np.float32))
    return head, lambda *row: head(torch.zeros(spec.model.width), torch.zeros(1), torch.tensor(row)).item()


def test_the_head_standardises_by_the_values_that_are_there():
    head, _ = head_standardised_on([[1, 7, NAN], [5, 7, NAN], [NAN, 7, NAN]])
    assert head.state_dict()["centre"].tolist() == [3, 7, 0]
    assert head.state_dict()["spread"].tolist() == [2, 0.25, 1]


def test_the_head_ignores_a_features_unit_and_tells_missing_from_average():
    _, logit = head_standardised_on([[1, 0, 0], [5, 0, 0]])
    _, in_other_units = head_standardised_on([[110, 0, 0], [150, 0, 0]])
    assert logit(4.0, 0, 0) == pytest.approx(in_other_units(140.0, 0, 0))
    assert abs(logit(NAN, 0, 0) - logit(3.0, 0, 0)) > 1e-3
