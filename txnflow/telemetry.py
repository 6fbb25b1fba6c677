"""txnflow sends no telemetry, and turns off that of its dependencies unless the user has chosen."""

import os

TELEMETRY_OFF = {
    "DO_NOT_TRACK": "true",  # MLflow does not understand "1"
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
}


def turn_off_telemetry() -> None:
    """Call it before importing Prefect or MLflow, which read these once. Child processes inherit them."""
    for name, value in TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)
