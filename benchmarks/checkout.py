"""Importing this makes the checkout importable as `txnflow`, on a machine where nothing may be installed."""

import sys
from pathlib import Path

ROOT = str(Path(__file__).absolute().parent.parent)
sys.path.insert(1, ROOT)

import txnflow  # noqa: E402

txnflow.__path__.append(ROOT)
