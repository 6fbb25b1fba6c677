"""Which of a home's runs made a model that holds an alias."""

from txnflow.training.store.home import Home
from txnflow.training.store.runs import Run
from txnflow.training.tracking.location import home_uri, mlflow_folder, tracking_uri
from txnflow.training.tracking.registry import Registry


def runs_with_aliases(home: Home) -> set[str]:
    """Asks every registry that a run with a model has used. One that does not answer raises."""
    registries = {}
    for run in Run.all(home):
        if (run.folder / "model").exists():
            registries[tracking_uri(home, run.config.tracking), run.config.name] = run.config.tracking
    return {
        version.run
        for (uri, name), tracking in registries.items()
        if uri != home_uri(home) or mlflow_folder(home).exists()
        for version in Registry(home, tracking, name).holders()
        if version.run
    }
