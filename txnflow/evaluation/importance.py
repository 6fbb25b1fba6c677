"""Which inputs a model on events depends on: permutation importance, and single fields that leak the label.

Permutation importance is the average precision that the model loses when one input is replaced by other events'. It is
measured on a small excerpt of validation that is rich in frauds, since each input costs a scoring pass.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from txnflow.config.root import RuntimeConfig
from txnflow.evaluation.candidates import CandidateModels
from txnflow.evaluation.results import LEAKAGE, PermutationImportance
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.spec import FeatureSpec, Tier
from txnflow.features.tokenizer import Tokenizer
from txnflow.prediction.anchors import EventInputs
from txnflow.prediction.calibration import Blend, probability
from txnflow.prediction.outputs import Binary
from txnflow.store.executors import Executor

if TYPE_CHECKING:
    from txnflow.training.model.networks import Network

_EVENT_BUDGET = 600_000
"""Events that the network may read, over all the passes."""
_MOST_ENTITIES = 400
_FEWEST_ENTITIES = 20
_ROWS_PER_ENTITY = 16
_ENOUGH_TO_SUSPECT = 10
_LEAKING_PRECISION = 0.9
"""A field is suspected if it alone closes this share of the distance from chance to a perfect average precision."""


def _average_precision(label: np.ndarray, score: np.ndarray) -> float:
    return Binary("average_precision").figures(label, score)["average_precision"] or 0.0


def leaking_fields(
    tokenizer: Tokenizer, inputs: EventInputs, train: np.ndarray, validation: np.ndarray
) -> Iterator[str]:
    """A warning for each field whose fraud rate by token, taken from training, all but gives validation's labels."""
    train_label = inputs.examples.target[train]
    label = inputs.examples.target[validation]
    if label.sum() < _ENOUGH_TO_SUSPECT:
        return
    for column, field in enumerate(tokenizer.fields):
        tokens = inputs.sequences.tokens[train, column]
        frauds = np.bincount(tokens, train_label, field.size)
        fraud_rate = (frauds + train_label.mean()) / (np.bincount(tokens, minlength=field.size) + 1)
        precision = _average_precision(label, fraud_rate[inputs.sequences.tokens[validation, column]])
        # Where most events are fraud, any guess has a high average precision.
        if precision - label.mean() < _LEAKING_PRECISION * (1 - label.mean()):
            continue
        finding = f'"{field.name}" alone has an average precision of {precision:.3f} on validation'
        if column == 0 and tokenizer.amount_unit is not None:  # an amount is known when its event happens
            yield f"The amount {finding}, so a rule on it may do as well as a model. Check that it is set at the event."
        else:
            yield f"{LEAKAGE} the field {finding}. If it is filled in after the event, leave it out."


@dataclass(frozen=True)
class SelectedModel:
    """The selected candidate, as the tasks that permute its inputs run it. Each reads all examples of `inputs`."""

    network: "Network"
    models: CandidateModels
    runtime: RuntimeConfig

    @property
    def blend(self) -> Blend:
        return self.models.choices.blends[self.models.shipped]

    def states(self, inputs: EventInputs) -> np.ndarray | None:
        from txnflow.training.engine.devices import scoring_device
        from txnflow.training.engine.inference import head_states

        if "finetuned" not in self.blend.weights:
            return None
        rows = inputs.examples.rows(np.arange(len(inputs.examples.time)))
        return head_states(self.network, inputs.sequences, rows, scoring_device(self.runtime))

    def average_precision(self, inputs: EventInputs, states: np.ndarray | None = None) -> float:
        from txnflow.training.engine.devices import set_threads
        from txnflow.training.engine.inference import event_inputs, head_logits

        numbers = np.arange(len(inputs.examples.time))
        raw = {}
        if "gbdt" in self.blend.weights:
            raw["gbdt"] = self.models.gbdt.logits(inputs.features(numbers), self.runtime.threads)
        if (states := self.states(inputs) if states is None else states) is not None:
            set_threads(self.runtime.threads)
            raw["finetuned"] = head_logits(
                self.network, states, event_inputs(inputs.sequences, inputs.examples, numbers)
            )
        return _average_precision(inputs.examples.target, probability(self.blend.total(raw)))


def permutation_importance(
    model: SelectedModel,
    inputs: EventInputs,
    validation: np.ndarray,
    tokenizer: Tokenizer,
    context: list[FeatureSpec],
    history: int,
    seed: int,
    pool: Executor,
) -> PermutationImportance:
    random = np.random.default_rng(seed)
    groups = _context_groups(context)
    # A text's factors are replaced along with it.
    of_fields = {field.name: groups.pop(field.name, []) for field in tokenizer.fields}
    affordable = _EVENT_BUDGET // (len(tokenizer.fields) + len(groups) + 1) // (history + _ROWS_PER_ENTITY)
    entities = int(np.clip(affordable, _FEWEST_ENTITIES, _MOST_ENTITIES))
    sequences, examples = _excerpt(random, inputs.sequences, inputs.examples, validation, entities, history)
    donors = random.choice(validation, len(sequences))
    numbers = np.arange(len(examples.time))
    donated_features = inputs.examples.context[donors[examples.rows(numbers)]]

    def without_field(column: int) -> EventInputs:
        tokens = sequences.tokens.copy()
        values = sequences.values.copy()
        tokens[:, column] = inputs.sequences.tokens[donors, column]
        if tokenizer.fields[column].has_value:
            values[:, column] = inputs.sequences.values[donors, column]
        ngrams = sequences.ngrams
        if ngrams is not None and inputs.sequences.ngrams is not None:
            ngrams = np.where(tokenizer.ngram_fields == column, inputs.sequences.ngrams[donors], ngrams)
        permuted = replace(sequences, tokens=tokens, values=values, ngrams=ngrams)
        return without_features(of_fields[tokenizer.fields[column].name], permuted)

    def without_features(columns: list[int], sequences: Sequences = sequences) -> EventInputs:
        features = examples.context[numbers]
        features[:, columns] = donated_features[:, columns]
        return EventInputs(sequences, replace(examples, context=features))

    # The backbone reads only the fields, so its states stay as they are when features are replaced.
    with_intact_states = partial(model.average_precision, states=model.states(EventInputs(sequences, examples)))
    intact, *without_groups = pool.map(with_intact_states, map(without_features, [[], *groups.values()]))
    without_fields = pool.map(model.average_precision, map(without_field, range(len(tokenizer.fields))))
    return PermutationImportance(
        events=len(numbers),
        frauds=int(examples.target.sum()),
        average_precision=intact,
        fields={name: intact - precision for name, precision in zip(of_fields, without_fields, strict=True)},
        context={name: intact - precision for name, precision in zip(groups, without_groups, strict=True)},
    )


def _context_groups(context: list[FeatureSpec]) -> dict[str, list[int]]:
    """Features that say much the same are replaced together, or each would hide behind the others."""
    groups = defaultdict(list)
    for column, feature in enumerate(context):
        groups["entity: recent behaviour" if feature.tier == Tier.RECENT else feature.group].append(column)
    return groups


def _excerpt(
    random: np.random.Generator,
    sequences: Sequences,
    examples: Examples,
    chosen: np.ndarray,
    entities: int,
    history: int,
) -> tuple[Sequences, Examples]:
    """Short stretches of validation, half of them around a fraud, each with the events that lead up to it."""
    validation = examples.rows(chosen)
    frauds = validation[examples.target[chosen] == 1]
    centres = np.concatenate(
        [random.choice(rows, min(len(rows), entities // 2), replace=False) for rows in (frauds, validation)]
    )
    # Each stretch counts as an entity of its own, so one huge entity can give many of them.
    stretches = []
    is_example = []
    last_taken = -1
    for centre in np.unique(centres):
        if centre <= last_taken:
            continue
        near = np.arange(max(centre - _ROWS_PER_ENTITY // 2 - history, 0), centre + _ROWS_PER_ENTITY // 2)
        near = near[near < len(sequences)]
        near = near[sequences.entity[near] == sequences.entity[centre]]
        in_validation = validation[np.searchsorted(validation, near).clip(max=len(validation) - 1)] == near
        wanted = in_validation & (near > last_taken) & (near >= centre - _ROWS_PER_ENTITY // 2)
        last_taken = near[wanted][-1]
        stretches.append(near[near <= last_taken])
        is_example.append(wanted[near <= last_taken])
    source = np.concatenate(stretches)
    rows = np.flatnonzero(np.concatenate(is_example))
    entity = np.repeat(np.arange(len(stretches), dtype=np.int32), [len(stretch) for stretch in stretches])
    events = sequences.take(source, entity)
    return events, examples.take(chosen[np.searchsorted(validation, source[rows])], rows)
