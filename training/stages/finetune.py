"""Finetune: put a new fraud head on the pretrained backbone, and train both on the labels."""

from txnflow.training.features.periods import Periods
from txnflow.training.features.prepared import PERIODS_FILE, TOKENIZER, Labels, Sequences
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.model.networks import FraudModel
from txnflow.training.model.spec import NetworkSpec, fingerprints
from txnflow.training.model.stored import load_backbone
from txnflow.training.objectives.fraud import FraudObjective
from txnflow.training.stages.fitting import fit, seed_weights
from txnflow.training.store.job import Job, Outcome


def run(job: Job) -> Outcome:
    config, prepared = job.config, job.inputs["prepare"]
    tokenizer, periods = Tokenizer.read(prepared / TOKENIZER), Periods.read(prepared / PERIODS_FILE)
    sequences, labels = Sequences.open(prepared), Labels.open(prepared)
    spec = NetworkSpec(
        task="fraud",
        model=config.model,
        field_sizes=[field.size for field in tokenizer.fields],
        numbers=len(tokenizer.numbers),
        seen_until=periods.validation_end,
        context=labels.context.shape[1],
        head_width=config.finetune.head_width,
    )
    seed_weights(job)
    network = FraudModel(spec)
    if "pretrain" in job.inputs:
        load_backbone(network, job.inputs["pretrain"], fingerprints(config.model, tokenizer))
    return fit(job, FraudObjective(network, config.finetune, sequences, labels, periods, config.seed), tokenizer)
