"""The script that MLflow stores with a model. Old copies of it keep running, so it uses only the public API."""

from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

import txnflow


class FraudModel(PythonModel):
    def load_context(self, context: Any) -> None:
        self.model = txnflow.load_model(context.artifacts["model"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Score the events from `params["since"]` on. The earlier ones are their history."""
        labels, listing = None, self.model.config.data.label_file
        if listing and listing.known_at in model_input:
            frauds = model_input[model_input[listing.known_at].notna()]
            labels = {listing.id: frauds[self.model.config.data.id], listing.known_at: frauds[listing.known_at]}
        since = (params or {}).get("since") or None
        return self.model.score(model_input, labels=labels, since=since).to_pandas()


set_model(FraudModel())
