"""Quicker imports, for txnflow's own processes. A program that uses the Python API is left as it is."""

import gc
import sys


def speed_up_imports() -> None:
    # Imports make millions of objects that stay, and by default they are searched for cycles again and again.
    gc.set_threshold(100_000)
    # If it can, LightGBM spends most of a second importing scikit-learn, for classes that txnflow does not use.
    sys.modules.setdefault("sklearn", None)  # type: ignore[arg-type]
