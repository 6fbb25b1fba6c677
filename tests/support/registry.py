"""The registry that a run's model belongs in."""

from txnflow.ops.tracking.registry import CHAMPION, Registry


def registry_of(run):
    return Registry(run.home, run.config.tracking, run.config.name)


def register_model(run):
    return registry_of(run).register(run.folder / "model", run.id)


def champion_of(run):
    return registry_of(run).holder(CHAMPION)
