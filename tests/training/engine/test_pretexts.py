"""The pretraining objectives beside the next event."""

import numpy as np
import pytest

from support.cases import slow_after
from support.stages import run_here
from support.tables import small_config
from support.training import Onlooker, largest_difference
from txnflow.errors import Stopped
from txnflow.features.periods import Periods
from txnflow.features.prepared import Sequences
from txnflow.store.home import Home
from txnflow.store.job import Job
from txnflow.training.objectives.pretraining import PretrainingObjective

ALL = "objectives=[next_event,future,past,contrastive,masked]"


@pytest.fixture
def stage():
    return "pretrain"


@pytest.mark.parametrize("name", slow_after(2, ["future", "past", "contrastive", "masked"]))
def test_each_is_learnt_alone(fit, name):
    losses = fit(f"objectives={name}", "steps=60", "eval_every=3", "lr=0.01", "plateau.action=none")
    first, *_, last = losses.metric(f"train_eval/objective/{name}").values()
    assert last < 0.97 * first


@pytest.mark.slow
def test_together_they_resume_to_the_same_bits_and_do_not_depend_on_the_micro_batch(fit):
    whole = fit(ALL, "batch_size=64")
    with pytest.raises(Stopped):
        fit(ALL, "batch_size=64", folder="stopped", reporter=Onlooker(stop_after=2))
    assert fit(ALL, "batch_size=64", folder="stopped").result() == whole.result()
    assert largest_difference(fit(ALL, "batch_size=64", "runtime.micro_batch=5").weights(), whole.weights()) < 1e-3


@pytest.mark.slow
def test_a_backbone_without_the_next_event_is_fine_tuned_and_reported(pretrained, tmp_path):
    config = small_config(pretrained[0], "pretrain.objectives=contrastive", "evaluate.gbdt.max_trees=3")
    report = run_here(Home(tmp_path), config)["report"].path / "report.html"
    assert "Did pretraining help?" in report.read_text()


@pytest.mark.parametrize("name", ["future", "past"])
def test_a_summary_is_of_the_spans_events_in_training_and_of_no_later_ones(pretrained, tmp_path, name):
    table, inputs = pretrained
    objective = PretrainingObjective(
        Job("pretrain", small_config(table, f"pretrain.objectives={name}"), inputs, tmp_path)
    )
    sequences, periods = Sequences.open(inputs["prepare"]), Periods.read(inputs["prepare"] / "periods.json")
    rows, span = objective.sampler.rows(0, 30), (periods.validation_start - periods.start) // 4
    arrays = objective.arrays(rows)
    counts, known = (arrays[f"{name}_{key}"][2].ravel() for key in ("counts", "known"))
    drawn = arrays[f"{name}_drawn"].reshape(len(counts), 4, -1)
    shown = arrays["positions"][:, 3::4].ravel()
    assert 0 < known.mean() < 1 or name == "past"
    for index, row in enumerate(rows[:, 3::4].ravel()):
        own = np.flatnonzero((sequences.entity == sequences.entity[row]) & (sequences.time < periods.validation_start))
        ahead = sequences.time[own] - sequences.time[row]
        if name == "future":
            assert known[index] == (sequences.time[row] + span < periods.validation_start)
            in_span = own[(ahead > 0) & (ahead <= span)]
        else:
            in_span = own[(ahead >= -span) & (own <= row) & (own >= row - shown[index])]
        assert counts[index] == len(in_span)
        assert not len(in_span) or {*map(tuple, drawn[index])} <= {*map(tuple, sequences.tokens[in_span])}
