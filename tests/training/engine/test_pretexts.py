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


def test_the_future_is_the_coming_events_of_training_and_no_later_ones(pretrained, tmp_path):
    table, inputs = pretrained
    objective = PretrainingObjective(
        Job("pretrain", small_config(table, "pretrain.objectives=future"), inputs, tmp_path)
    )
    sequences, periods = Sequences.open(inputs["prepare"]), Periods.read(inputs["prepare"] / "periods.json")
    rows, span = objective.sampler.rows(0, 30), (periods.validation_start - periods.start) // 4
    arrays = objective.arrays(rows)
    volumes, known = (arrays[f"future_{name}"][..., 2].ravel() for name in ("volumes", "known"))
    assert 0 < known.mean() < 1
    for row, volume, is_known in zip(rows[:, 3::4].ravel(), volumes, known, strict=True):
        ahead = sequences.time[sequences.entity == sequences.entity[row]] - sequences.time[row]
        assert is_known == (sequences.time[row] + span < periods.validation_start)
        assert not is_known or volume + 1 == pytest.approx(np.log1p(((ahead > 0) & (ahead <= span)).sum()), abs=1e-6)
