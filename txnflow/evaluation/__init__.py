"""Baselines, model selection, test metrics and the report."""
