"""Why a score is high, by ablation of groups of features. It works alike for the network and for LightGBM.

Features that say much the same form a group. Its contribution is the mean of two changes in the model's output: from
giving the group its typical values, and from giving a typical example this group's values. The first alone would miss a
cause that is redundant with another. The backbone's state is one more group, the entity's recent events.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa

from txnflow.features.spec import FeatureSpec

REASONS = pa.list_(pa.struct({"text": pa.string(), "contribution": pa.float64()}))
_BATCH_ROWS = 1 << 13
_MIN_CONTRIBUTION = 1e-6
Reasons = list[dict[str, str | float]]


class Facts:
    """One example's reasons. Two that differ only in a column's name become one: "city/billing_city is Paris"."""

    def __init__(self, column_names: list[str]) -> None:
        longest_first = sorted(column_names, key=len, reverse=True)
        self._column_name = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, longest_first)) or '(?!)'})(?=s?(?!\w))")
        self._parts: list[list[str]] = []
        """Of each reason: words, a column's name, words, and so on."""
        self._contributions: list[float] = []

    def __len__(self) -> int:
        return len(self._parts)

    def add(self, text: str, contribution: float) -> None:
        parts = self._column_name.split(text)
        for number, earlier in enumerate(self._parts):
            if earlier[::2] != parts[::2]:
                continue
            differing = [place for place in range(1, len(parts), 2) if earlier[place] != parts[place]]
            if len(differing) <= 1:
                for place in differing:
                    earlier[place] += f"/{parts[place]}"
                self._contributions[number] += contribution
                return
        self._parts.append(parts)
        self._contributions.append(contribution)

    def reasons(self) -> Reasons:
        ranked = sorted(zip(self._parts, self._contributions, strict=True), key=lambda reason: -reason[1])
        return [{"text": "".join(parts), "contribution": contribution} for parts, contribution in ranked]


@dataclass(frozen=True)
class Ablation:
    output: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """From rows like those of `table`, and the example that each stands for, to the number that is explained."""
    table: np.ndarray
    """[examples, columns]: the features, then any state."""
    typical: np.ndarray
    features: list[FeatureSpec]
    """One for each column of `table`."""
    describe: Callable[[int, str, list[int]], str]
    """From an example, a group, and its columns with the most influential first, to words."""
    column_names: list[str]
    """The user's columns, which the words may name."""

    def reasons(self, count: int | list[int]) -> list[Reasons]:
        """For each example, up to `count` facts that raised its output, the largest first.

        `count` may be a list, with a number for each example.
        """
        counts = np.broadcast_to(count, len(self.table)).tolist()
        group_of_column = [feature.group for feature in self.features]
        names = list(dict.fromkeys(group_of_column))
        groups = np.array(group_of_column) == np.array(names)[:, None]
        contributions = self._contributions(groups)
        rankings = [
            iter([group for group in np.argsort(-row, kind="stable").tolist() if row[group] > _MIN_CONTRIBUTION])
            for row in contributions
        ]
        facts = [Facts(self.column_names) for _ in self.table]
        # Groups that state the same fact make one reason, which leaves room for the next group.
        while chosen := [
            (example, group)
            for example, ranking in enumerate(rankings)
            for group in islice(ranking, counts[example] - len(facts[example]))
        ]:
            for (example, group), columns in zip(chosen, self._influential_columns(chosen, groups), strict=True):
                text = self.describe(example, names[group], columns)
                facts[example].add(text, float(contributions[example, group]))
        return [of_example.reasons() for of_example in facts]

    def _influential_columns(self, chosen: list[tuple[int, int]], groups: np.ndarray) -> Iterator[list[int]]:
        """For each example and group, the features that can be quoted, by the effect of each one's value alone."""
        readable = np.array([feature.unit is not None for feature in self.features])
        quotable = [np.flatnonzero(group & readable) for group in groups]
        pairs = [(example, column) for example, group in chosen for column in quotable[group]]
        examples, columns = np.array(pairs, np.int64).reshape(-1, 2).T
        effects = self._masked_outputs(examples, np.eye(len(self.typical), dtype=bool), columns)
        start = 0
        for _, group in chosen:
            end = start + len(quotable[group])
            yield quotable[group][np.argsort(-effects[start:end], kind="stable")].tolist()
            start = end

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
