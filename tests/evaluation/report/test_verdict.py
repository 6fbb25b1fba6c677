"""What a report says first agrees with its figures."""

import pytest

from support.results import constructed
from txnflow.config.targets import Target
from txnflow.evaluation.report.task import TaskReport, describe_task
from txnflow.evaluation.report.verdict import answers, run_verdict, selection, verdict
from txnflow.evaluation.report.wording import comparison
from txnflow.evaluation.results import LEAKAGE, Estimate, Totals


def fraud(metric="average_precision", **changes):
    figures = {"finetuned": 0.6, "gbdt": 0.6, "fused": 0.6, "raw": 0.5}
    return TaskReport(None, constructed(metric, on_events=True, **figures | changes))


def target(name="churn", metric="roc_auc", **changes):
    figures = {"finetuned": 0.7, "gbdt": 0.7, "fused": 0.7, "recency": 0.6, "constant": 0.5}
    return TaskReport(name, constructed(metric, **figures | changes))


@pytest.mark.parametrize(
    ("task", "usable", "headline"),
    [
        (fraud(), "Yes", "The fraud model beats guessing: average precision 0.600 against 0.100."),
        (fraud("roc_auc"), "Yes", "beats guessing: ROC AUC 0.600 against 0.500."),
        (fraud("log_loss"), "No", "is worse than guessing: log loss 0.600 against 0.325."),
        (fraud(fused=0.105), "No proven benefit", "is not measurably better than guessing"),
        (fraud(incumbent=0.4), "Yes", "beats the incumbent: average precision 0.600 against 0.400."),
        (fraud(incumbent=0.595), "No proven benefit", "is not measurably better than the incumbent"),
        (fraud(incumbent=0.8), "No", "is worse than the incumbent"),
        (fraud(positives=12), "With caution", "beats guessing, but the test period has only 12 frauds."),
        (fraud(width=None), "Not yet", "There are too few frauds to say how good the fraud model is."),
        (fraud(positives=0, finetuned=None, gbdt=None, fused=None, raw=None), "Not yet", "could not be measured."),
        (target(), "Yes", "The churn model beats a simple rule: ROC AUC 0.700 against 0.600."),
        (target(recency=0.695), "No proven benefit", "is not measurably better than a simple rule"),
        (target(positives=990), "With caution", "has only 10 negatives."),
        (target(incumbent=0.9), "No", "is worse than the incumbent"),
        (target("spend", "mae"), "No", "is worse than a simple rule: mean absolute error 0.700 against 0.500."),
        (target("spend", "mae", fused=0.3, positives=1), "Yes", "mean absolute error 0.300 against 0.500."),
    ],
)
def test_headline_says_how_good_the_model_is_and_whether_it_can_be_used(task, usable, headline):
    assert headline in verdict(task).headline
    assert "LightGBM" not in verdict(task).headline
    assert (answers(task)[0].question, answers(task)[0].short) == ("Can I use it?", usable)
    assert (verdict(task).tone == "better") == (usable == "Yes")


def test_figure_comes_with_its_interval_beside_the_rule_and_the_incumbent():
    reasons = verdict(target(incumbent=0.65)).reasons
    assert "ROC AUC is 0.700 (95% interval 0.690 to 0.710)" in reasons
    assert "since the last event gets 0.600 and the incumbent gets 0.650" in reasons


def test_an_incumbent_without_probabilities_is_compared_in_another_metric():
    task = target(metric="log_loss", fused=0.3, incumbent=0.0)
    task.metrics.test["incumbent"] = {"log_loss": None, "roc_auc": 0.9}
    task.metrics.test["fused"]["roc_auc"] = 0.8
    task.metrics.test["constant"]["roc_auc"] = 0.5
    task.metrics.differences["fused"]["incumbent"]["roc_auc"] = Estimate(value=-0.1, low=-0.15, high=-0.05)
    assert verdict(task).headline == "The churn model is worse than the incumbent: ROC AUC 0.800 against 0.900."
    assert "incumbent" not in verdict(task).reasons


def test_any_control_that_is_measurably_better_makes_the_headline():
    task = target(recency=0.72, frequency=0.73)
    task.metrics.differences["fused"]["frequency"]["roc_auc"] = Estimate(value=-0.03, low=-0.08, high=0.02)
    assert verdict(task).headline == "The churn model is worse than a simple rule: ROC AUC 0.700 against 0.720."


def test_a_lead_that_may_come_from_the_rules_is_not_credited_to_the_network():
    task = target(fused=0.75)
    task.metrics.shares = {"finetuned": 0.3, "gbdt": 0.3, "recency": 0.4}
    assert answers(task)[-1].short == "Cannot tell"


@pytest.mark.parametrize("metric", ["mae", "tweedie_deviance"])
def test_predicted_and_actual_totals_are_compared_and_a_median_is_explained(metric):
    task = target("spend", metric)
    task.metrics.totals = dict.fromkeys(("validation", "test"), Totals(actual=304, predicted={"fused": 83}))
    card = answers(task)[1]
    assert card.short == "27% of the actual total"
    assert ("medians" in card.text) == (metric == "mae")


def test_suspected_leakage_outweighs_a_good_figure():
    task = fraud(fused=0.999)
    task.metrics.warnings.append(f"{LEAKAGE} the field alone tells.")
    assert "leakage" in verdict(task).headline
    assert answers(task)[0].short == "Check first"


def test_a_binary_target_says_what_it_catches():
    task = target()
    task.metrics.test["fused"] |= {"precision": 0.35, "recall": 0.7, "alert_rate": 0.2}
    catch = answers(task)[1]
    assert catch.short == "70 of 100 positives"
    assert catch.text == "At its threshold of 0.5 it raises 200 alerts, and 35.0% of them are right."


@pytest.mark.parametrize(
    ("value", "low", "high", "words"),
    [
        (0.02, 0.01, 0.05, "measurably ahead by 0.020 (95% interval 0.010 to 0.050)"),
        (-0.022, -0.05, -0.0001, "measurably behind by 0.022 (95% interval 0.00010 to 0.050)"),
        (-0.02, -0.05, 0.01, "behind by 0.020, which is within the noise (95% interval: 0.050 behind to 0.010 ahead)"),
        (-0.022, None, None, "behind by 0.022, with too little data for an interval"),
        (0, 0, 0, "level"),
        (None, None, None, "not measured"),
    ],
)
def test_a_loss_is_called_a_loss_and_only_an_interval_around_zero_is_noise(value, low, high, words):
    assert comparison(Estimate(value=value, low=low, high=high)) == words


@pytest.mark.parametrize(
    ("changes", "short"),
    [
        ({"fused": 0.75}, "Yes"),
        ({"finetuned": 0.6}, "Not measurably"),
        ({"fused": 0.65, "finetuned": 0.6}, "No"),
        ({"finetuned": 0.75}, "Mixed"),
        ({"selected": "gbdt", "fused": 0.65, "finetuned": 0.6}, "No"),
        ({"selected": "gbdt", "fused": 0.75}, "Yes"),
        ({"width": None}, "Cannot tell"),
        ({"metric": "mae", "fused": 0.65}, "Yes"),
    ],
)
def test_comparison_with_lightgbm_comes_last_and_follows_the_paired_interval(changes, short):
    assert answers(target(**changes))[-1].short == short


def test_a_network_that_is_measurably_worse_is_not_hidden_behind_a_level_blend():
    blend, network = answers(target(fused=0.701, finetuned=0.6))[-1].text.split(" The network alone ")
    assert "within the noise" in blend
    assert network.startswith("is measurably behind by 0.100") and "noise" not in network


@pytest.mark.parametrize(
    ("selected", "rule", "reason"),
    [
        ("fused", "default", "The blend was selected by default"),
        ("finetuned", "weight", "The network was selected because on validation it had nearly all of the blend's"),
        ("gbdt", "significance", "LightGBM was selected because on validation it beat the blend beyond the 95%"),
        ("gbdt", "best", "LightGBM was selected because it had the best figure on validation"),
        ("fused", None, "The blend was selected on the validation period."),
    ],
)
def test_selection_names_the_rule_that_applied_and_says_when_lightgbm_was_ahead(selected, rule, reason):
    task = target(selected=selected, gbdt=0.705)
    task.metrics.selected_by = rule
    assert selection(task).startswith(reason)
    assert ("LightGBM was ahead of it on validation, with 0.705 against 0.700" in selection(task)) == (
        selected != "gbdt"
    )
    assert "The test favours" not in selection(task)


def test_selection_admits_that_the_test_disagrees():
    assert "The test favours LightGBM, but" in selection(target(gbdt=0.8))
    assert "The test favours the blend, but" in selection(target(metric="mae", selected="gbdt", fused=0.6))


@pytest.mark.parametrize(
    ("rules", "headline"),
    [
        ((0.6, 0.6), "Both models beat their simple baselines."),
        ((0.6, 0.7), "The b model needs a closer look before you use it."),
        ((0.7, 0.7), "Both models need a closer look before you use them."),
        ((0.7, 0.8), "The b model is worse than a simple rule."),
        ((0.6, 0.7, 0.7), "2 of the 3 models need a closer look before you use them."),
    ],
)
def test_several_tasks_get_a_headline_about_their_use(rules, headline):
    opening, cards = run_verdict([target(name, recency=rule) for name, rule in zip("abc", rules, strict=False)])
    assert opening.headline == headline
    assert [card.short == "Yes" for card in cards] == [rule == 0.6 for rule in rules]


def test_several_tasks_are_each_compared_with_lightgbm_by_their_own_interval():
    tasks = [target("a"), target("b", gbdt=0.8), target("c", selected="gbdt"), target("d")]
    assert run_verdict(tasks)[0].reasons == (
        "For a and d, the selected model is the blend, which does not differ measurably from LightGBM. "
        "For b, the selected model is the blend, which is measurably worse than LightGBM. "
        "For c, the selected model is LightGBM."
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"aggregate": "count", "at_most": 0}, "whether an entity has no event in the next 28 days."),
        ({"aggregate": "count", "at_least": 3}, "number of events in the next 28 days is at least 3."),
        ({"aggregate": "sum", "column": "x", "where": {"aisle": "toys"}}, 'total "x" with "aisle" toys in the next'),
    ],
)
def test_a_target_is_described_in_plain_words(settings, words):
    assert words in describe_task(Target(horizon="28d", **settings))
