"""What a network is trained to do. A new objective is a file here, an entry below, and its network in `HEADS`."""

from collections.abc import Callable

from txnflow.store.job import Job
from txnflow.training.engine.objective import Objective
from txnflow.training.objectives.fraud import FraudObjective
from txnflow.training.objectives.pretraining import PretrainingObjective
from txnflow.training.objectives.target import TargetObjective

OBJECTIVES: dict[str, Callable[[Job], Objective]] = {
    "pretraining": PretrainingObjective,
    "fraud": FraudObjective,
    "target": TargetObjective,
}
