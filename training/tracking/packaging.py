"""A model's folder as an MLflow pyfunc model."""

import warnings
from pathlib import Path

from txnflow import __version__
from txnflow.training.bundle.card import CARD, ModelCard
from txnflow.training.store.graph import MODEL


def save_pyfunc(folder: Path, target: Path) -> None:
    """As a model from code: MLflow stores a script and the folder, and no pickle."""
    import mlflow.pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, ParamSchema, ParamSpec, Schema

    card = ModelCard.read(folder / CARD)
    data = card.config().data
    names = [data.id, *data.entity, *data.time, *data.numbers, *data.categorical, *data.counterparties]
    required = dict.fromkeys(filter(None, names), True)
    label = data.label_file.known_at if data.label_file else data.label
    # Any type, since MLflow would refuse an id as a number or an amount as "$5", both of which txnflow reads.
    optional = {label: label in required} if label else {}
    inputs = [ColSpec(AnyType(), name, required=needed) for name, needed in (required | optional).items()]
    outputs = [ColSpec("long" if card.integer_ids else "string", "id"), ColSpec("double", "score")]
    with warnings.catch_warnings():
        # An example would put real transactions into the registry.
        warnings.filterwarnings("ignore", ".*input example", UserWarning)
        mlflow.pyfunc.save_model(
            str(target),
            python_model=str(Path(__file__).with_name("mlflow_model.py")),
            artifacts={MODEL: folder.absolute().as_uri()},
            signature=ModelSignature(
                Schema([*inputs]), Schema([*outputs]), ParamSchema([ParamSpec("since", "string", "")])
            ),
            pip_requirements=[f"txnflow=={__version__}"],  # inferring them would load the model in a new process
        )
