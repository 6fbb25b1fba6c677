"""Why a score is high, for whichever arm ships.

Features that say much the same form a group. Its contribution is the mean of two changes in the model's output: from
giving the group its typical values, and from giving a typical example this group's values. The first alone would miss a
cause that another backs up. The backbone's state is one more group, the entity's recent events.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from txnflow.training.features.meanings import PREVIOUS, Meaning

REASONS = pa.list_(pa.struct({"text": pa.string(), "contribution": pa.float64()}))
MOST_REASONS = 20
_ROWS_AT_ONCE = 1 << 13
Reasons = list[dict[str, str | float]]


@dataclass(frozen=True)
class Explaining:
    output: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """From rows of `table`, and the example that each stands for, to a logit or a number."""
    table: np.ndarray
    """[examples, columns]: the features, then any state."""
    typical: np.ndarray
    meanings: list[Meaning]
    """One for each feature."""
    say: Callable[[int, str, list[int]], str]
    """From an example, a group, and its columns with the most telling first, to words."""

    def reasons(self, count: int) -> list[Reasons]:
        """For each example, up to `count` groups that raised its output, the largest first."""
        own = np.array([each.group for each in self.meanings] + [PREVIOUS] * (len(self.typical) - len(self.meanings)))
        names = list(dict.fromkeys(own.tolist()))
        groups, everything = own == np.array(names)[:, None], np.ones((1, len(own)), bool)
        examples, numbers = np.divmod(np.arange(len(self.table) * len(names)), len(names))
        whole, nothing = (self._keeping(np.arange(len(self.table)), mask, 0) for mask in (everything, ~everything))
        without, alone = (
            self._keeping(examples, masks, numbers).reshape(-1, len(names)) for masks in (~groups, groups)
        )
        contributions = (whole[:, None] - without + alone - nothing[:, None]) / 2
        order = np.argsort(-contributions, axis=1, kind="stable")[:, :count]
        chosen = [(e, g) for e, best in enumerate(order.tolist()) for g in best if contributions[e, g] > 1e-6]

        # Within a group, the feature to quote is the one whose own value does most.
        readable = np.array([each.read is not None for each in self.meanings])
        quotable = [np.flatnonzero(group[: len(readable)] & readable) for group in groups]
        pairs = np.array([(e, column) for e, g in chosen for column in quotable[g]], np.int64).reshape(-1, 2)
        effects = self._keeping(pairs[:, 0], np.eye(len(own), dtype=bool), pairs[:, 1])
        found: list[Reasons] = [[] for _ in self.table]
        start = 0
        for example, group in chosen:
            columns = quotable[group][
                np.argsort(-effects[start : (start := start + len(quotable[group]))], kind="stable")
            ]
            text = self.say(example, names[group], columns.tolist())
            found[example].append({"text": text, "contribution": float(contributions[example, group])})
        return found

    def _keeping(self, examples: np.ndarray, masks: np.ndarray, which: np.ndarray | int) -> np.ndarray:
        """The output for each example with only the columns of `masks[which]` as its own."""
        which, found = np.broadcast_to(which, examples.shape), np.zeros(len(examples))
        for part in (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(examples), _ROWS_AT_ONCE)):
            found[part] = self.output(
                np.where(masks[which[part]], self.table[examples[part]], self.typical), examples[part]
            )
        return found
