"""The script that MLflow stores with a model. Old copies of it keep running, so it uses only the public API."""

import sys
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel
from mlflow.types.schema import AnyType, Schema


def read_csv_requests_as_text() -> None:
    """On CSV, MLflow's `serve` fails if a column takes any type, and its `predict` reads the id 0742 as 742."""
    server = sys.modules.get("mlflow.pyfunc.scoring_server")
    if server is None:
        return
    theirs = server.parse_csv_input

    def parse_csv_input(csv_input: Any, schema: Schema | None = None) -> pd.DataFrame:
        if schema and not all(isinstance(kind, AnyType) for kind in schema.input_types()):
            return theirs(csv_input, schema)
        return pd.read_csv(csv_input, dtype=object, keep_default_na=False, na_values=[""])

    vars(server)["parse_csv_input"] = parse_csv_input


class FraudModel(PythonModel):
    def load_context(self, context: Any) -> None:
        sys.path.append(context.artifacts["source"])  # last, so that an installed txnflow is preferred
        import txnflow

        read_csv_requests_as_text()
        self.model = txnflow.load_model(context.artifacts["model"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Score the events from `params["since"]` on. The earlier ones are their history.

        With `params["target"]`, score the entities as they are at `params["at"]` instead.
        """
        target, at = ((params or {}).get(name) or None for name in ("target", "at"))
        if target or at or (self.model.shipped is None and self.model.targets):
            return self.model.score(model_input, target=target, at=at).to_pandas()
        labels, listing = None, self.model.config.data.label_file
        if listing and listing.known_at in model_input:
            frauds = model_input[model_input[listing.known_at].notna()]
            labels = {listing.id: frauds[self.model.config.data.id], listing.known_at: frauds[listing.known_at]}
        since = (params or {}).get("since") or None
        return self.model.score(model_input, labels=labels, since=since).to_pandas()


set_model(FraudModel())
