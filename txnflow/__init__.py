"""Fraud models from a table of transactions. The public names are listed in docs/python-api.md."""

__version__ = "0.1.0"
