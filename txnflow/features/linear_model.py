"""A linear model of sparse inputs, such as the n-grams of a text. Its predictions are features of the other models.

It is how LightGBM reads thousands of tokens, and how a class gets on a short list before it has been seen with this
entity or counterparty. An example's feature never comes from weights that have learnt its own label.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save
from scipy.sparse import csr_array
from scipy.special import softmax

LINEAR_MODEL = "linear.safetensors"
_MAX_WEIGHTS = 1 << 23
"""Inputs share weights if they would need more."""
_BATCH = 256
_RATE = 0.5
_CROSS_FIT_RATE = 1.5
"""Entities are far fewer than events, so each must teach more."""
_INITIAL_SQUARES = 0.01
_MIN_STEPS = 8
"""For each call of `learn`. Few examples are passed over several times."""
_BLOCKS = 64
_REPEAT_DISCOUNT = 0.7
_FOLDS = 4
_PASSES = 6

SparseInputs = Callable[[np.ndarray], csr_array]
"""From the numbers of some examples to their rows."""


@dataclass(frozen=True)
class LinearModel:
    """Softmax regression, or least squares if it has one output."""

    weight: np.ndarray
    """[inputs, outputs] float32."""
    bias: np.ndarray

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(**load_file(folder / LINEAR_MODEL))

    def write(self, folder: Path) -> None:
        (folder / LINEAR_MODEL).write_bytes(save(vars(self)))

    def predict(self, inputs: csr_array) -> np.ndarray:
        """[examples, outputs]: the probabilities of the classes, or the number."""
        outputs = (self.folded(inputs) @ self.weight + self.bias).astype(np.float64)
        return outputs if len(self.bias) == 1 else softmax(outputs, axis=1)

    def folded(self, inputs: csr_array) -> csr_array:
        """The inputs with a column for each row of `weight`."""
        shape = inputs.shape[0], len(self.weight)
        return csr_array((inputs.data, inputs.indices % len(self.weight), inputs.indptr), shape)


class _Learner:
    """AdaGrad, which takes large steps for rare inputs and small ones for common ones."""

    def __init__(
        self, inputs: SparseInputs, label: np.ndarray, typical: np.ndarray, weights: np.ndarray, rate: float
    ) -> None:
        """`typical` has the classes' priors, or the mean of the numbers."""
        self._inputs = inputs
        self._label = label
        self._rate = rate
        self._weights = weights.astype(np.float32)
        self._random = np.random.default_rng(0)
        shape = min(inputs(np.zeros(0, np.int64)).shape[1], _MAX_WEIGHTS // len(typical)), len(typical)
        bias = typical if len(typical) == 1 else np.log(typical)
        self.model = LinearModel(np.zeros(shape, np.float32), bias.astype(np.float32))
        self._squares = np.full(shape, _INITIAL_SQUARES, np.float32)

    def learn(self, examples: np.ndarray) -> None:
        if len(examples):
            batches = np.array_split(self._random.permutation(examples), -(-len(examples) // _BATCH))
            for step in range(max(len(batches), _MIN_STEPS)):
                self._step(np.sort(batches[step % len(batches)]))

    def _step(self, examples: np.ndarray) -> None:
        inputs = self.model.folded(self._inputs(examples))
        errors = self.model.predict(inputs).astype(np.float32)
        if errors.shape[1] == 1:
            errors[:, 0] -= self._label[examples]
        else:
            errors[np.arange(len(examples)), self._label[examples].astype(np.int64)] -= 1
        errors *= self._weights[examples, None]
        used, columns = np.unique(inputs.indices, return_inverse=True)
        gradient = csr_array((inputs.data, columns, inputs.indptr), (len(examples), len(used))).T @ errors
        squares = self._squares[used] + gradient**2
        self._squares[used] = squares
        self.model.weight[used] -= self._rate * gradient / np.sqrt(squares)


def fit_over_time(
    inputs: SparseInputs,
    label: np.ndarray,
    typical: np.ndarray,
    time: np.ndarray,
    part: np.ndarray,
    delay: int,
    texts: np.ndarray,
) -> Iterator[tuple[np.ndarray, LinearModel]]:
    """Blocks of examples from the earliest on, each with the model of the labels that were known when it began.

    Validation is one block and the test another, because a stored model does not go on learning either. The model
    changes in place, and ends as that of all but the test's labels.

    `texts` numbers each example's text. One that repeats counts less each time, because the model is needed most for
    new texts, which are more like the rare ones.
    """
    by_text = np.lexsort((time, texts))
    repeats = np.empty(len(texts))
    repeats[by_text] = np.arange(len(texts)) - texts[by_text].searchsorted(texts[by_text])
    learner = _Learner(inputs, label, typical, (1 + repeats) ** -_REPEAT_DISCOUNT, _RATE)
    by_time = np.argsort(time, kind="stable")
    train, validation, test = (by_time[part[by_time] == number] for number in range(3))
    fitted = np.concatenate([train, validation])
    known_at = time[fitted] + delay
    learnt = 0
    for block in filter(len, [*np.array_split(train, min(_BLOCKS, 1 + len(train) // _BATCH)), validation]):
        known = int(known_at.searchsorted(time[block[0]]))
        learner.learn(fitted[learnt:known])
        learnt = known
        yield np.sort(block), learner.model
    learner.learn(fitted[learnt:])
    yield np.sort(test), learner.model


def cross_fit(
    inputs: SparseInputs, label: np.ndarray, typical: np.ndarray, entity_hash: np.ndarray, part: np.ndarray
) -> Iterator[tuple[np.ndarray, LinearModel]]:
    """Blocks of examples, each with a model of other labels. The last is the test, with that of all the rest.

    The training examples come in folds of whole entities.
    """
    fold = np.where(part == 0, entity_hash % _FOLDS, _FOLDS - 1 + part)
    for number in range(_FOLDS + 2):
        learner = _Learner(inputs, label, typical, np.ones(len(label)), _CROSS_FIT_RATE)
        for _ in range(_PASSES):
            learner.learn(np.flatnonzero((fold != number) & (fold < max(number, _FOLDS))))
        yield np.flatnonzero(fold == number), learner.model
