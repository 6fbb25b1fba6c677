from html import escape
from html.parser import HTMLParser

import pandas as pd
import pytest

from support.stages import STAGES, run_here
from support.tables import small_config
from txnflow.evaluation.report.wording import add_section, count, metric_title, moment, number, percent, signed, stamp
from txnflow.evaluation.results import Metrics
from txnflow.onboarding.simulator import simulate
from txnflow.pipeline.stages import report
from txnflow.store.files import checksum
from txnflow.store.home import Home
from txnflow.store.job import Job

AWKWARD = "<marquee>{{7*7}} $x^$ <!--sections--> 商店"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def html(finished_run):
    return (finished_run.folder / "report.html").read_text()


def test_report_shows_the_runs_figures_and_lineage(finished_run, html):
    text, metrics = Page(html).text, Metrics.read(finished_run.folder / "metrics.json")
    for model in metrics.test:
        estimate = metrics.estimate(model, "average_precision")
        assert number(estimate.value) in text
        assert f"{number(estimate.low)} to {number(estimate.high)}" in text
    for warning in metrics.warnings:
        assert warning in text
    for stage in STAGES[1:-1]:
        assert finished_run.record().stages[stage].key in text
    assert finished_run.id in text
    assert checksum(finished_run.home.path.parent / "payments.parquet") in text
    assert text.index("Can I use it?") < text.index("add to LightGBM?") < text.index("Candidate models and baselines")
    assert "same as last time" in text


def test_report_needs_nothing_outside_itself(html):
    page = Page(html)
    assert page.tags.count("svg") == 8
    assert "script" not in page.tags
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    ids = {value for name, value in page.attributes if name == "id"}
    assert all(link == "data:," or link.removeprefix("#") in ids for link in links)


def test_report_has_the_same_bytes_when_it_is_made_again(finished_run, tmp_path):
    inputs = {stage: finished_run.stage_folder(stage) for stage in STAGES[1:-1]}
    report.run(Job("report", finished_run.config, inputs, tmp_path))
    assert checksum(tmp_path / "report.html") == checksum(finished_run.stage_folder("report") / "report.html")


def test_users_text_stays_text(tmp_path):
    simulate(tmp_path / "payments.parquet", 3000)
    table = pd.read_parquet(tmp_path / "payments.parquet")
    for column in "transaction_id", "customer", "merchant":
        table[column] = AWKWARD + table[column].astype(str)
    table.rename(columns={"merchant": AWKWARD}).to_parquet(tmp_path / "payments.parquet")
    columns = [f'data.{role}=["{AWKWARD}"]' for role in ("categorical", "counterparties")]
    config = small_config(tmp_path, *columns, "evaluate.gbdt.max_trees=5", "evaluate.resamples=20")
    html = (run_here(Home(tmp_path / "home"), config)["report"].path / "report.html").read_text()
    page = Page(add_section(stamp(html, AWKWARD + r"\1", "run"), "<aside></aside>"))
    assert "marquee" not in page.tags
    assert page.tags.count("aside") == 1
    assert page.text.count(AWKWARD) > 30


def test_stamping_again_replaces_the_name_and_sections_follow_the_verdict_in_order(html):
    stamped = stamp(stamp(html, "first name", "1"), "R&D", "2")
    assert "first name" not in stamped
    assert stamped.count(escape("R&D")) == 2
    added = add_section(add_section(stamped, "<section>one</section>"), "<section>two</section>")
    places = [added.index(part) for part in ("<h1>", ">one<", ">two<", "Candidate models and baselines")]
    assert places == sorted(places)


def test_numbers_and_times_read_well():
    assert [percent(share) for share in (None, 0, 0.006, 0.00004, 0.5)] == ["–", "0.0%", "0.60%", "0.0040%", "50.0%"]
    assert [signed(value) for value in (-0.0001, -0.25, 0, 1234.56)] == ["−0.00010", "−0.250", "+0.000", "+1,234.6"]
    assert signed(-1e-9) == "−0.00000"
    assert [count(1, "entity", "entities"), count(20_000_000, "event"), count(7.0)] == [
        "1 entity",
        "20,000,000 events",
        "7",
    ]
    assert [moment(86_400 * 10**6, unit) for unit in (None, 3_600 * 10**6)] == ["1970-01-02", "24"]
    assert metric_title("money_at_fpr_0.0005") == "Money caught at 0.05% false positives"
