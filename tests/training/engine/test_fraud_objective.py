import torch

from support.tables import small_config
from txnflow.features.periods import Periods
from txnflow.features.prepared import PERIODS_FILE, Examples
from txnflow.store.job import Job, ProgressReporter
from txnflow.training.objectives.fraud import FraudObjective


def test_batches_come_from_the_given_periods_and_the_head_from_training_alone(pretrained, tmp_path):
    table, inputs = pretrained
    job = Job("finetune", small_config(table), inputs, tmp_path, reporter=ProgressReporter())
    split = Periods.read(inputs["prepare"] / PERIODS_FILE)
    time = Examples.open(inputs["prepare"]).time
    usual = FraudObjective(job)
    refit = FraudObjective(job, ("train", "validation"))

    def latest_drawn(objective):
        return time[objective.sampler.rows(0, objective.sampler.windows_per_epoch)].max()

    assert latest_drawn(usual) < split.validation_start <= latest_drawn(refit) < split.validation_end
    assert len(refit.sampler.frauds) > len(usual.sampler.frauds)
    torch.testing.assert_close(refit.network.state_dict(), usual.network.state_dict(), rtol=0, atol=0)
