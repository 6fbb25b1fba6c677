"""What MLflow gets of a file. Others may read it there, so single events are left out unless the user asks for them.

A warning about the data counts as such, since it may quote a row: 'Skipped 3 rows. The first: ...'.
"""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from txnflow.evaluation.report.wording import without_events
from txnflow.masking import without_secrets
from txnflow.store.graph import METRICS

if TYPE_CHECKING:
    from mlflow import MlflowClient


def upload(client: "MlflowClient", mlflow_run: str, path: Path, send_events: bool) -> None:
    text = path.read_text(encoding="utf-8", errors="replace")
    if path.stem == "config":
        text = without_secrets(text)
    elif not send_events:
        text = _without_events(path, text)
    if text:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, path.name)
            copy.write_text(text, encoding="utf-8")
            client.log_artifact(mlflow_run, str(copy))


def _without_events(path: Path, text: str) -> str:
    if path.name == "samples.csv":
        return ""
    if path.suffix == ".html":
        return without_events(text)
    if path.suffix == ".json" and path.name != METRICS:  # Its warnings are about the model.
        return json.dumps({key: value for key, value in json.loads(text).items() if key != "warnings"}, indent=2)
    return text
