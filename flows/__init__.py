"""The order of stages, as Prefect flows."""
