"""The script that MLflow stores with a model. Old copies of it keep running, so it uses only the public API."""

import sys
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel
from mlflow.types.schema import AnyType, Schema

HOW_TO_SEND_HISTORY = (
    "An MLflow model takes the history in the same table as the events to score, and `since` and `force` as params. "
    "To send only new events, use txnflow serve."
)


def read_csv_requests_as_text() -> None:
    """On CSV, MLflow's `serve` fails if a column takes any type, and its `predict` reads the id 0742 as 742."""
    server = sys.modules.get("mlflow.pyfunc.scoring_server")
    if server is None:
        return
    mlflow_parser = server.parse_csv_input

    def parse_csv_input(csv_input: Any, schema: Schema | None = None) -> pd.DataFrame:
        if schema and not all(isinstance(kind, AnyType) for kind in schema.input_types()):
            return mlflow_parser(csv_input, schema)
        return pd.read_csv(csv_input, dtype=object, keep_default_na=False, na_values=[""])

    vars(server)["parse_csv_input"] = parse_csv_input


class TxnflowModel(PythonModel):
    def load_context(self, context: Any) -> None:
        sys.path.append(context.artifacts["source"])  # It goes last, so that an installed txnflow is preferred.
        import txnflow

        read_csv_requests_as_text()
        self.model = txnflow.load_model(context.artifacts["model"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Score the events from `params["since"]` on. The earlier ones are their history.

        With `params["target"]`, score that target instead: for those events, or for the entities at `params["at"]`,
        whatever `since` says.
        Input that would give wrong results, such as an event without its history, fails unless `params["force"]`.
        """
        import txnflow

        try:
            return self._score(model_input, params or {}).to_pandas()
        except txnflow.TxnflowError as error:
            if "`history=`" not in str(error):
                raise
            raise type(error)(f"{error}\n{HOW_TO_SEND_HISTORY}") from None

    def _score(self, events: pd.DataFrame, params: dict[str, Any]) -> Any:
        target = params.get("target") or None
        at = params.get("at") or None
        since = params.get("since") or None
        force = bool(params.get("force"))
        if target or at or (self.model.shipped is None and self.model.targets):
            labels_events = (target or next(iter(self.model.targets), None)) in self.model.event_targets
            return self.model.score(events, target=target, at=at, since=since if labels_events else None, force=force)
        labels = None
        label_file = self.model.config.data.label_file
        if label_file and label_file.known_at in events:
            frauds = events[events[label_file.known_at].notna()]
            ids = frauds[self.model.config.data.id]
            labels = {label_file.id: ids, label_file.known_at: frauds[label_file.known_at]}
        return self.model.score(events, labels=labels, since=since, force=force)


set_model(TxnflowModel())
