"""Adding a feature harms no model that a release stored."""

import pytest

from released.comparison import assert_unchanged, recorded_cases, recorded_outputs
from released.surface import command_output
from support.later_features import change_features, with_a_new_one

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
FRAUD_AND_A_TARGET = (
    "score payments.csv --model cards@v1 --since 2025-04-20 --reasons 3",
    "score payments.csv --model shop@latest --target default",
)


@pytest.mark.parametrize(("format_folder", "line"), recorded_cases("commands", FRAUD_AND_A_TARGET))
def test_a_stored_model_scores_as_it_did_when_each_anchor_has_a_new_feature(project, format_folder, line, monkeypatch):
    change_features(monkeypatch, with_a_new_one)
    assert_unchanged(command_output(project, line), recorded_outputs(format_folder)["commands"][line])
