"""The order of stages as Prefect flows, and the server that they report to."""

from txnflow.telemetry import turn_off_telemetry

turn_off_telemetry()  # Prefect reports its own import, and each flow that is defined
