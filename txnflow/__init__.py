"""Models of fraud, churn and spend from a table of transactions.

The public names are listed in docs/reference/python-api.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = [
    "Config",
    "Model",
    "Scorer",
    "ScoringWarning",
    "TrainedRun",
    "TxnflowError",
    "__version__",
    "load_config",
    "load_model",
    "train",
]

if TYPE_CHECKING:
    from txnflow.config import Config, load_config
    from txnflow.errors import TxnflowError
    from txnflow.flows.notebook import TrainedRun, train
    from txnflow.inference.api import Model, ScoringWarning, load_model
    from txnflow.inference.server.api import Scorer

# Every command and every worker imports this package, so a name's module loads only when it is asked for.
_MODULES = {
    **dict.fromkeys(["Config", "load_config"], "txnflow.config"),
    **dict.fromkeys(["Model", "ScoringWarning", "load_model"], "txnflow.inference.api"),
    **dict.fromkeys(["TrainedRun", "train"], "txnflow.flows.notebook"),
    "Scorer": "txnflow.inference.server.api",
    "TxnflowError": "txnflow.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'txnflow' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
