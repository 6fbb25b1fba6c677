"""A task's LightGBM baseline: fitting it on a dataset's examples, and the files in which its stage hands it on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.evaluation.boosting import FittedTrees, Recipe, TreeFitter, TreeSettings, refit
from txnflow.evaluation.dataset import Dataset
from txnflow.evaluation.gbdt import BoostedTrees, WeightedSample, candidate_sample, concatenated, sample_rows
from txnflow.prediction.anchors import Inputs
from txnflow.prediction.outputs import Binary, score_array, score_column
from txnflow.store.executors import Executor
from txnflow.store.files import Document, write_text

_SUMMARY = "baseline.json"
_OUTPUTS = "outputs.parquet"
_ROWS_OF_A_SHORT_LIST = 2
"""An example with a short list counts as so many of `evaluate.gbdt.max_rows`."""


@dataclass(frozen=True)
class BaselineFitter:
    dataset: Dataset
    pool: Executor
    on_tree: Callable[[], None] = lambda: None

    def search(self) -> dict[str, FittedTrees]:
        """`gbdt` and any boosted baseline, fitted on the training examples and judged on validation."""
        dataset = self.dataset
        train = self._sample(dataset.examples("train"), dataset.fit_label)
        validation = self._sample(dataset.examples("validation"), dataset.fit_label)
        return dataset.fit_lightgbm(TreeFitter(train, validation, self._settings))

    def refit(self, recipes: dict[str, Recipe], chosen: np.ndarray, label: np.ndarray) -> dict[str, str]:
        """Each model's trees, fitted again on the chosen examples. `label` has those of all examples."""
        return refit(recipes, self._sample(chosen, label), self._settings)

    @property
    def _settings(self) -> TreeSettings:
        dataset = self.dataset
        config = dataset.config
        return TreeSettings(
            max_trees=config.evaluate.gbdt.max_trees,
            seed=config.seed,
            threads=config.runtime.threads,
            on_tree=self.on_tree,
            names=lightgbm_names(dataset),
            objective=(Binary("log_loss") if dataset.short_list else dataset.task.output).lightgbm_parameters(),
            thins_negatives=dataset.task.target is None,
        )

    def _sample(self, chosen: np.ndarray, label: np.ndarray) -> WeightedSample:
        anchor = self.dataset.task.anchor
        output = self.dataset.task.output
        short_list = self.dataset.short_list
        seed = self.dataset.config.seed
        max_rows = self.dataset.config.evaluate.gbdt.max_rows
        limit = max_rows // _ROWS_OF_A_SHORT_LIST if short_list else max_rows
        chosen, weight = sample_rows(chosen, output.informative(label[chosen]), limit, seed)
        chunks = np.array_split(np.arange(len(chosen)), 1 + len(chosen) // anchor.chunk_size)
        features = self.pool.map(partial(_features, anchor, self.dataset.folder), [chosen[chunk] for chunk in chunks])
        label = output.lightgbm_labels(label[chosen])
        if not short_list:
            return WeightedSample(np.concatenate(list(features)), label, weight)
        return concatenated(
            candidate_sample(short_list, WeightedSample(table, label[chunk], weight[chunk]), [seed, chunk[0]])
            for table, chunk in zip(features, chunks, strict=True)
        )


def _features(anchor: type[Inputs], folder: Path, chosen: np.ndarray) -> np.ndarray:
    return anchor.open(folder).features(chosen)


def lightgbm_names(dataset: Dataset) -> list[str]:
    """Those of the columns that the trees split on."""
    return dataset.short_list.row_names(dataset.feature_names) if dataset.short_list else dataset.feature_names


def boosted_trees(dataset: Dataset, text: str) -> BoostedTrees:
    return BoostedTrees(text, dataset.config.runtime.threads, dataset.short_list)


class _Summary(Document):
    recipes: dict[str, Recipe]


@dataclass(frozen=True)
class StoredBaseline:
    """The baseline stage's folder. Everything is by model: `gbdt`, and for fraud also `raw`."""

    folder: Path

    def write(
        self, fitted: dict[str, FittedTrees], validation_outputs: dict[str, np.ndarray], refitted: dict[str, str]
    ) -> None:
        _Summary(recipes={name: model.recipe for name, model in fitted.items()}).write(self.folder / _SUMMARY)
        for name, model in fitted.items():
            write_text(self.folder / f"{name}.txt", model.text)
        columns = {name: score_column(outputs) for name, outputs in validation_outputs.items()}
        pq.write_table(pa.table(columns), self.folder / _OUTPUTS)
        for name, text in refitted.items():
            write_text(self.folder / f"{name}.refit.txt", text)

    def recipes(self) -> dict[str, Recipe]:
        return _Summary.read(self.folder / _SUMMARY).recipes

    def validation_outputs(self) -> dict[str, np.ndarray]:
        """The raw outputs of the trees before the refit, on every validation example."""
        table = pq.read_table(self.folder / _OUTPUTS)
        return {name: score_array(table[name]) for name in table.column_names}

    def trees(self, dataset: Dataset, final: bool) -> dict[str, BoostedTrees]:
        """Those that validation judges, or the `final` ones, which are tested and stored in the model."""
        suffix = "refit.txt" if final and dataset.config.evaluate.gbdt.refit else "txt"
        return {
            name: boosted_trees(dataset, (self.folder / f"{name}.{suffix}").read_text("utf-8"))
            for name in self.recipes()
        }
