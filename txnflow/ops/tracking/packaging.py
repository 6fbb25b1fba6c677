"""A model's folder as an MLflow model, which runs where txnflow is not installed."""

import re
import tempfile
import warnings
import zipfile
from importlib.metadata import requires, version
from importlib.resources import files
from pathlib import Path

from txnflow.inference.bundle.model import StoredModel
from txnflow.prediction.anchors import CutoffInputs
from txnflow.store.graph import MODEL

_NOT_FOR_SCORING = {"prefect", "rich", "tensorboard", "typer"}
_SUBPACKAGES = ("config", "data", "evaluation", "features", "inference", "ops", "prediction", "store", "training")
_PACKAGES_THAT_SCORE = ("txnflow", *(f"txnflow.{name}" for name in _SUBPACKAGES))


def requirements() -> list[str]:
    """The libraries that score, as installed. No index has a local version such as 2.13.0+cpu."""
    needed = (line for line in requires("txnflow") or [] if "extra ==" not in line)
    names = {re.split(r"[^\w.-]", line)[0] for line in needed} - _NOT_FOR_SCORING | {"pandas"}
    return [f"{name}=={version(name).partition('+')[0]}" for name in sorted(names)]


def save_pyfunc(folder: Path, target: Path) -> None:
    """This is a model from code: MLflow stores a script, the folder and txnflow's source, and no pickle."""
    import mlflow.pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

    model = StoredModel(folder)
    # Any type, since MLflow would refuse an id as a number or an amount as "$5", both of which txnflow reads.
    inputs = [ColSpec(AnyType(), name, required=is_required) for name, is_required in _input_columns(model).items()]
    outputs = [ColSpec("long" if model.info.integer_ids else "string", "id"), ColSpec("double", "score")]
    first_task = next(iter(model.tasks.values()), None)
    if first_task and first_task.anchor is CutoffInputs:
        outputs = [ColSpec("string", "entity"), ColSpec(AnyType(), "score")]
    elif first_task and first_task.output.classes:
        outputs[1:] = [ColSpec("string", "prediction"), ColSpec("double", "probability")]
    parameter_names = ["since", "target", "at"] if model.targets else ["since"]
    parameters = [ParamSpec(name, "string", "") for name in parameter_names]
    parameters.append(ParamSpec("force", "boolean", False))
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as scratch:
        # An example would put real transactions into the registry.
        warnings.filterwarnings("ignore", ".*input example", UserWarning)
        mlflow.pyfunc.save_model(
            str(target),
            python_model=str(Path(__file__).with_name("mlflow_model.py")),
            artifacts={MODEL: folder.absolute().as_uri(), "source": _zip_source(Path(scratch)).as_uri()},
            signature=ModelSignature(Schema([*inputs]), Schema([*outputs]), ParamSchema(parameters)),
            pip_requirements=requirements(),
        )


def _input_columns(model: StoredModel) -> dict[str, bool]:
    """Whether each column is required. MLflow drops a column that is not listed."""
    data = model.info.config().data
    identifying = [data.id, *data.entity, *data.time, *data.where]
    fields = [column.name for column in data.source_columns]
    join_keys = [name for join in data.joins for name in join.key]
    targets = [task.spec.target for task in model.targets.values()]
    aggregated = [name for target in targets for name in (target.column, *target.where, target.event_label)]
    label = data.label_file.known_at if data.label_file else data.label
    # With side tables, any field may come from one of them.
    required = identifying if data.joins else [*identifying, *fields]
    return {
        name: name in required
        for name in [*identifying, *join_keys, *aggregated, *fields, label, data.updated_at]
        if name
    }


def _zip_source(folder: Path) -> Path:
    """MLflow's `code_paths` is not used, since it takes a request for each file and hides an installed txnflow."""
    path = folder / "txnflow.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for package in _PACKAGES_THAT_SCORE:
            root = Path(str(files(package)))
            for file in sorted(root.glob("*.py" if package == "txnflow" else "**/*.py")):
                archive.write(file, Path(*package.split("."), file.relative_to(root)))
    return path
