import numpy as np

from txnflow.training.features.cutoffs import Question
from txnflow.training.prediction.calibration import Blend
from txnflow.training.prediction.task import PredictionTask


def combine(question: Question, blend: Blend, outputs: dict[str, np.ndarray]) -> np.ndarray:
    return PredictionTask.of_target(question).output.link(blend.total(outputs))
