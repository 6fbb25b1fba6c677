"""The short lists of a target on entities that has too many classes for LightGBM to give each its own trees.

A linear model of an example's features and of the categories in its history proposes the candidates.
"""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array, hstack

from txnflow.features.column_files import create_columns, open_columns
from txnflow.features.cutoffs import Cutoffs, TargetSpec
from txnflow.features.linear_model import LinearModel, SparseInputs, cross_fit
from txnflow.features.prepared import Sequences
from txnflow.features.short_list import CLASS, ShortList, Statistic, log_probability
from txnflow.features.spec import FeatureSpec
from txnflow.features.token_bags import token_bags
from txnflow.features.tokenizer import Tokenizer
from txnflow.features.windows import concatenated_ranges

CANDIDATES = "candidates.arrow"
MOST_CLASSES_WITH_OWN_TREES = 100
LINEAR_MODEL_GROUP = "linear model"
_STATISTICS = [FeatureSpec("linear model", LINEAR_MODEL_GROUP, f"how likely a linear model finds {CLASS}")]
_LATEST_EVENTS = 64
_EXAMPLES_AT_ONCE = 1 << 10


def candidate_features(spec: TargetSpec) -> list[FeatureSpec]:
    return spec.short_list.features(_STATISTICS) if spec.short_list else []


def open_candidates(folder: Path) -> np.ndarray | None:
    return open_columns(folder / CANDIDATES)["candidates"] if (folder / CANDIDATES).exists() else None


def fit_candidates(folder: Path, tokenizer: Tokenizer, prior: np.ndarray) -> ShortList:
    """Write the short lists of a label stage's examples, and the model that makes those of later ones."""
    short_list = ShortList.of(prior, len(_STATISTICS))
    cutoffs = Cutoffs.open(folder)
    blocks = cross_fit(_inputs_of(folder, tokenizer), cutoffs.label, prior, cutoffs.entity_hash, cutoffs.part)
    _write(folder, tokenizer, short_list, blocks).write(folder)
    return short_list


def write_candidates(folder: Path, tokenizer: Tokenizer, short_list: ShortList, model: LinearModel) -> None:
    """For examples that are being scored."""
    _write(folder, tokenizer, short_list, [(np.arange(len(Cutoffs.open(folder).time)), model)])


def _write(
    folder: Path, tokenizer: Tokenizer, short_list: ShortList, blocks: Iterable[tuple[np.ndarray, LinearModel]]
) -> LinearModel:
    """Returns the last block's model."""
    inputs = _inputs_of(folder, tokenizer)
    layout = {"candidates": ("f4", (short_list.width,))}
    candidates = create_columns(folder / CANDIDATES, len(Cutoffs.open(folder).time), layout)["candidates"]
    for block, model in blocks:
        for start in range(0, len(block), _EXAMPLES_AT_ONCE):
            chosen = block[start : start + _EXAMPLES_AT_ONCE]
            statistic = Statistic(_STATISTICS[0], model.predict(inputs(chosen)), log_probability)
            candidates[chosen] = short_list.encode([statistic])
    return model


def _inputs_of(folder: Path, tokenizer: Tokenizer) -> SparseInputs:
    return partial(_inputs, tokenizer, Sequences.open(folder), Cutoffs.open(folder))


def _inputs(tokenizer: Tokenizer, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray) -> csr_array:
    """The features, and the roots of the categories' and n-grams' shares in the latest events."""
    end = cutoffs.end[chosen]
    first = np.maximum(cutoffs.first[chosen], end - _LATEST_EVENTS)
    rows = concatenated_ranges(first, end)
    counts = end - first
    owners = np.arange(len(chosen)).repeat(counts)
    means = csr_array((1 / counts[owners], (owners, np.arange(len(rows)))), (len(chosen), len(rows)))
    tokens = (means @ token_bags(tokenizer, sequences, rows, ordered=False).power(2)).sqrt()
    features = np.nan_to_num(cutoffs.context[chosen]).clip(-10, 10) / cutoffs.context.shape[1]
    inputs = hstack([csr_array(features), tokens], format="csr", dtype=np.float32)
    inputs.sort_indices()  # so that an example's sums do not depend on the others
    return inputs
