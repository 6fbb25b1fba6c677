from txnflow.training.evaluation.bootstrap import estimate

__all__ = ["estimate"]
