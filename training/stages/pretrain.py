"""Pretrain: teach the backbone to predict each entity's next event. It reads no labels."""

from txnflow.training.features.periods import Periods
from txnflow.training.features.prepared import PERIODS_FILE, TOKENIZER, Sequences
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.model.networks import NextEventModel
from txnflow.training.model.spec import NetworkSpec
from txnflow.training.objectives.next_event import NextEventObjective
from txnflow.training.stages.fitting import fit, seed_weights
from txnflow.training.store.job import Job, Outcome


def run(job: Job) -> Outcome:
    config, prepared = job.config, job.inputs["prepare"]
    tokenizer, periods = Tokenizer.read(prepared / TOKENIZER), Periods.read(prepared / PERIODS_FILE)
    spec = NetworkSpec(
        task="next_event",
        model=config.model,
        field_sizes=[field.size for field in tokenizer.fields],
        numbers=len(tokenizer.numbers),
        seen_until=periods.validation_end,
        max_classes=config.pretrain.max_classes,
    )
    seed_weights(job)
    network = NextEventModel(spec)
    objective = NextEventObjective(network, config.pretrain, Sequences.open(prepared), periods, tokenizer, config.seed)
    return fit(job, objective, tokenizer)
