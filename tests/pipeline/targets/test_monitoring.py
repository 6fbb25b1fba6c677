"""Monitoring targets of each output type. Fraud's tests are with those of its decisions."""

import shutil

import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error

import txnflow
from support.commands import ask, read
from txnflow.store.manifest import files_under, read_manifest, seal

SINCE = "2024-04-15"
HORIZON = pd.Timedelta(days=14)


@pytest.fixture(scope="module")
def sales(run, folder):
    return pd.read_parquet(folder / "sales.parquet")


@pytest.fixture
def monitor(run, sales, tmp_path, capfd):
    def monitor(target, *options, events=sales, labels=None, model=run.folder):
        events.to_parquet(tmp_path / "events.parquet")
        options = ["--model", model, "--target", target, "--since", SINCE, "-o", tmp_path / "page.html", *options]
        if labels is not None:
            labels.to_csv(tmp_path / "labels.csv", index=False)
            options += ["--labels", tmp_path / "labels.csv"]
        code, report = ask(capfd, "monitor", tmp_path / "events.parquet", *options)
        assert code == (0 if report["healthy"] else 3)
        assert ("Nothing looks wrong" in (tmp_path / "page.html").read_text()) == report["healthy"]
        return report

    return monitor


def test_a_regression_target_is_measured_at_the_cutoffs_whose_horizon_is_over(monitor, run, sales):
    report = monitor("spend")
    assert report["findings"] == []
    end = sales["time"].max() + pd.Timedelta(microseconds=1)
    cutoffs = {day: figures for day, figures in report["days"].items() if figures["examples"]}
    assert list(cutoffs) == [str((end - steps * HORIZON).date()) for steps in (3, 2, 1, 0)]
    assert [figures["ripe"] == figures["examples"] for figures in cutoffs.values()] == [True, True, True, False]

    scores = txnflow.load_model(run.folder).score(sales, target="spend", at=end - HORIZON).to_pandas()
    spent = sales[sales["time"] >= end - HORIZON].groupby("customer")["amount"].sum()
    expected = mean_absolute_error(spent.reindex(scores["entity"], fill_value=0), scores["score"])
    assert list(cutoffs.values())[2]["figure"] == pytest.approx(expected)
    assert (report["policy"], report["total"]["alerts"]) == (None, None)


def test_a_regression_target_is_unhealthy_when_its_error_grows(monitor, sales):
    is_late = sales["time"] > sales["time"].max() - HORIZON
    report = monitor("spend", events=sales.assign(amount=sales["amount"].mask(is_late, 8 * sales["amount"])))
    assert "Mean absolute error has worsened" in " ".join(report["findings"])


def test_a_binary_target_is_healthy_until_other_customers_come(monitor, sales):
    report = monitor("churn")
    assert report["findings"] == []
    assert 0 < report["total"]["caught"] < report["total"]["positives"] < report["total"]["ripe"]

    # The busiest and the quietest customers trade places.
    by_pace = sales["customer"].value_counts().index
    swapped = sales["customer"].map(dict(zip(by_pace, by_pace[::-1], strict=True)))
    is_late = sales["time"] > sales["time"].max() - HORIZON
    events = sales.assign(customer=sales["customer"].mask(is_late, swapped))
    report = monitor("churn", "--since", "2024-05-10", events=events)
    assert "ROC AUC has worsened" in " ".join(report["findings"])


def test_a_flood_of_events_is_found_before_any_label_is_mature(monitor, sales):
    flood = sales.head(500).assign(time=pd.Timestamp("2024-05-01"), sale=lambda flood: flood["sale"] + len(sales))
    report = monitor("churn", "--as-of", "2024-04-25", events=pd.concat([sales, flood]))
    assert "too many events on 2024-05-01" in " ".join(report["findings"])
    assert (report["total"]["ripe"], report["total"]["figure"]) == (0, None)
    assert "No label of the period is mature" in report["notes"][-1]


def test_a_multiclass_target_is_measured_on_its_label_file(monitor, folder):
    people = pd.read_csv(folder / "people.csv")
    people.loc[:2, "segment"] = ["sailor", "sailor", None]
    report = monitor("segment", labels=people)
    assert report["findings"] == []
    assert (report["total"]["examples"], report["total"]["ripe"]) == (200, 197)
    assert '"sailor"' in " ".join(report["notes"])
    mistaken = people.replace({"segment": {"cook": "maker", "maker": "parent", "parent": "cook"}})
    assert "Log loss has worsened" in " ".join(monitor("segment", labels=mistaken)["findings"])


def test_a_label_files_rows_count_once_the_label_delay_has_passed(monitor, folder):
    loans = pd.read_csv(folder / "loans.csv")
    total = monitor("loan", "--as-of", "2024-05-01", labels=loans)["total"]
    mature = loans[loans["granted"].between(SINCE, "2024-04-24")]
    assert total["examples"] == (loans["granted"] >= SINCE).sum()
    assert (total["ripe"], total["positives"]) == (len(mature), (mature["bad"] == "yes").sum())


def test_a_target_is_unhealthy_when_its_events_have_stopped(monitor):
    [finding] = monitor("churn", "--as-of", "2024-06-20")["findings"]
    assert finding.startswith("The events have stopped: the last is of 2024-05-29")


STOPPED_LABELS = {
    "their last cutoff is on 2024-04-23": lambda loans, is_late: loans[~is_late],
    "has one, although they are due": lambda loans, is_late: loans.assign(bad=loans["bad"].mask(is_late)),
    "is positive, where the model expects": lambda loans, is_late: loans.assign(bad=loans["bad"].mask(is_late, "no")),
}


@pytest.mark.slow
@pytest.mark.parametrize("finding", STOPPED_LABELS)
def test_a_target_is_unhealthy_when_its_label_file_has_stopped(monitor, folder, finding):
    loans = pd.read_csv(folder / "loans.csv")
    stopped = STOPPED_LABELS[finding](loans, loans["granted"] > "2024-04-24")
    findings = " ".join(monitor("loan", "--as-of", "2024-05-30", labels=stopped)["findings"])
    assert finding in findings and "drifted" not in findings
    assert monitor("loan", "--as-of", "2024-05-30", labels=loans)["findings"] == []


def test_a_target_without_its_test_figures_is_checked_as_far_as_it_can_be(monitor, run, sales, tmp_path):
    model = shutil.copytree(run.folder / "model", tmp_path / "model")
    (model / "targets" / "spend" / "tested.json").unlink()
    seal(model, read_manifest(model), files_under(model))
    report = monitor("spend", model=model)
    assert report["healthy"] and report["total"]["figure"] and report["test"] == {}
    assert "does not know its test's figures" in report["notes"][0]
    in_cents = sales.assign(amount=sales["amount"].mask(sales["time"] >= SINCE, 100 * sales["amount"]))
    assert "such as cents" in " ".join(monitor("spend", model=model, events=in_cents)["findings"])


def test_a_period_without_events_is_unhealthy(monitor):
    assert monitor("churn", "--since", "2030-01-01")["findings"][0] == "The period has no events."


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ([], "--target churn|"),
        (["--target", "loan"], "--labels FILE"),
        (["--target", "churn", "--labels", "loans.csv"], "Leave out --labels"),
    ],
)
def test_monitor_says_what_is_wrong(run, folder, tmp_path, capfd, options, cure):
    arguments = [folder / "sales.parquet", "--model", run.folder, "-o", tmp_path / "page.html", *options]
    code, message = read(capfd, "monitor", *arguments)
    assert code == 2 and cure in message


def test_the_card_gives_each_targets_selected_model_and_test_figure(run):
    card = (run.folder / "model" / "card.md").read_text()
    assert card.count("The selected model is") == card.count("Its test ") == 4
    assert "Its test mae is" in card
