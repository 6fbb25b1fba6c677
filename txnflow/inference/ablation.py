"""Why a score is high, by ablation of groups of features. It works alike for the network and for LightGBM.

Features that say much the same form a group. Its contribution is the mean of two changes in the model's output: from
giving the group its typical values, and from giving a typical example this group's values. The first alone would miss a
cause that is redundant with another. The backbone's state is one more group, the entity's recent events.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from txnflow.features.feature_groups import PREVIOUS
from txnflow.features.spec import FeatureSpec

REASONS = pa.list_(pa.struct({"text": pa.string(), "contribution": pa.float64()}))
_BATCH_ROWS = 1 << 13
_MIN_CONTRIBUTION = 1e-6
Reasons = list[dict[str, str | float]]


@dataclass(frozen=True)
class Ablation:
    output: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """From rows like those of `table`, and the example that each stands for, to the number that is explained."""
    table: np.ndarray
    """[examples, columns]: the features, then any state."""
    typical: np.ndarray
    features: list[FeatureSpec]
    describe: Callable[[int, str, list[int]], str]
    """From an example, a group, and its columns with the most influential first, to words."""

    def reasons(self, count: int) -> list[Reasons]:
        """For each example, up to `count` groups that raised its output, the largest first."""
        state_width = len(self.typical) - len(self.features)
        group_of_column = [feature.group for feature in self.features] + [PREVIOUS] * state_width
        names = list(dict.fromkeys(group_of_column))
        groups = np.array(group_of_column) == np.array(names)[:, None]
        contributions = self._contributions(groups)
        largest = np.argsort(-contributions, axis=1, kind="stable")[:, :count]
        top_groups = [
            (example, group)
            for example, ranking in enumerate(largest.tolist())
            for group in ranking
            if contributions[example, group] > _MIN_CONTRIBUTION
        ]

        # Within a group, the feature to quote is the one whose value alone has the largest effect.
        readable = np.array([feature.unit is not None for feature in self.features])
        quotable = [np.flatnonzero(group[: len(readable)] & readable) for group in groups]
        pairs = [(example, column) for example, group in top_groups for column in quotable[group]]
        examples, columns = np.array(pairs, np.int64).reshape(-1, 2).T
        effects = self._masked_outputs(examples, np.eye(len(self.typical), dtype=bool), columns)
        reasons: list[Reasons] = [[] for _ in self.table]
        start = 0
        for example, group in top_groups:
            end = start + len(quotable[group])
            influential = quotable[group][np.argsort(-effects[start:end], kind="stable")]
            text = self.describe(example, names[group], influential.tolist())
            reasons[example].append({"text": text, "contribution": float(contributions[example, group])})
            start = end
        return reasons

    def _contributions(self, groups: np.ndarray) -> np.ndarray:
        """[examples, groups], from a mask over the columns for each group."""
        every_column = np.ones((1, len(self.typical)), bool)
        full = self._masked_outputs(np.arange(len(self.table)), every_column, 0)
        baseline = self._masked_outputs(np.arange(len(self.table)), ~every_column, 0)
        examples, group_numbers = np.divmod(np.arange(len(self.table) * len(groups)), len(groups))
        without = self._masked_outputs(examples, ~groups, group_numbers).reshape(-1, len(groups))
        alone = self._masked_outputs(examples, groups, group_numbers).reshape(-1, len(groups))
        return (full[:, None] - without + alone - baseline[:, None]) / 2

    def _masked_outputs(self, examples: np.ndarray, masks: np.ndarray, mask_index: np.ndarray | int) -> np.ndarray:
        """Each example's output with its values in the columns of `masks[mask_index]`, and typical ones elsewhere."""
        mask_index = np.broadcast_to(mask_index, examples.shape)
        outputs = np.zeros(len(examples))
        for start in range(0, len(examples), _BATCH_ROWS):
            part = slice(start, start + _BATCH_ROWS)
            rows = np.where(masks[mask_index[part]], self.table[examples[part]], self.typical)
            outputs[part] = self.output(rows, examples[part])
        return outputs
