"""Prefect tasks: one for each stage, and those that score, monitor and promote a model."""
