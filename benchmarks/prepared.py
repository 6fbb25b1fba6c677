"""Prepared events made with numpy alone, in the shapes that the simulated table has, and training on them."""

from pathlib import Path
from typing import Any

import numpy as np

from txnflow.config import Config
from txnflow.config.targets import Target
from txnflow.features.aggregate_plan import AGGREGATE_PLAN, AggregatePlan
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.column_files import create_columns
from txnflow.features.cutoff_aggregates import CutoffFeaturePlan
from txnflow.features.cutoffs import CUTOFFS, TARGET_SPEC, TargetSpec
from txnflow.features.feature_groups import feature_groups, feature_names
from txnflow.features.periods import DAY, SECOND, Periods
from txnflow.features.prepared import LABELS, PERIODS_FILE, SEQUENCES, SUMMARY, TOKENIZER, PreparedSummary
from txnflow.features.tokenizer import CategoryField, NumberField, Tokenizer
from txnflow.store.job import Job, ProgressReporter
from txnflow.training.engine.devices import World, setup_torch
from txnflow.training.engine.stepper import Stepper
from txnflow.training.objectives.fraud import FraudObjective
from txnflow.training.objectives.pretraining import PretrainingObjective
from txnflow.training.objectives.target import TargetObjective

CATEGORIES = {"category": 10, "channel": 3, "country": 8}
MANY_MERCHANTS = 20_000
"""With so many, the default objectives include `next_items`, and a GPU's embedding is not dense."""
DATA = {
    "path": "payments.parquet",
    "entity": "customer",
    "time": "time",
    "label": "is_fraud",
    "amount": "amount",
    "counterparties": ["merchant"],
}
OBJECTIVES = {"pretraining": PretrainingObjective, "fraud": FraudObjective, "target": TargetObjective}
STAGES = {"pretraining": "pretrain", "fraud": "finetune", "target": "finetune.spend"}


def write_prepared(folder: Path, events: int, entities: int, merchants: int = 1_000) -> Path:
    """Each entity has a typical amount and typical categories, so there is something to learn."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    activity = rng.lognormal(0, 0.6, entities)
    entity = np.sort(rng.choice(entities, events, p=activity / activity.sum()))
    entity = np.unique(entity, return_inverse=True)[1].astype(np.int32)
    time = rng.integers(0, 112 * DAY, events)
    time = time[np.lexsort((time, entity))]
    amounts = np.exp(rng.normal(3, 0.7, entities)[entity] + rng.normal(0, 0.5, events))
    gaps = np.where(np.diff(entity, prepend=-1) == 0, np.diff(time, prepend=0) / SECOND, np.nan)

    edges = np.quantile(amounts, np.linspace(0, 1, 38)[1:-1]).tolist()
    amount = NumberField(name="amount", edges=edges, centre=20, spread=20)
    sizes = CATEGORIES | {"merchant": merchants}
    categories = [
        CategoryField(name=name, values=list(map(str, range(size))), buckets=64) for name, size in sizes.items()
    ]
    tokenizer = Tokenizer.of([amount], categories, amount_unit=20)
    tokenizer.write(folder / TOKENIZER)
    days = {"start": 0, "validation_start": 74, "validation_end": 90, "test_start": 97, "test_end": 112}
    Periods(**{name: day * DAY for name, day in days.items()}).write(folder / PERIODS_FILE)

    def category_tokens(count: int) -> np.ndarray:
        return 1 + (rng.zipf(1.3, entities)[entity] + rng.geometric(0.5, events)) % count

    tokens = [amount.tokens(amounts), tokenizer.gap.tokens(gaps), *map(category_tokens, sizes.values())]
    tokens = np.stack([*tokens, *(field.tokens(time) for field in tokenizer.calendar)], axis=1).astype(np.int32)
    values = np.stack([amount.values(amounts), tokenizer.gap.values(gaps)], axis=1).astype(np.float32)
    _write(folder / SEQUENCES, entity=entity, time=time, tokens=tokens, values=values)
    plan = AggregatePlan(began=0, filled=37 * DAY, busy=10)
    plan.write(folder / AGGREGATE_PLAN)
    names = feature_names(feature_groups(Config.model_validate({"data": DATA}), tokenizer, None, plan))
    counts = {"rows": events, "skipped": 0, "entities": entities, "as_of": 112 * DAY}
    PreparedSummary(**counts, integer_ids=True, periods={}, context=names, sources={}).write(folder / SUMMARY)
    features = rng.standard_normal((events, len(names)), np.float32)
    label = (features[:, 0] + values[:, 0] + rng.normal(0, 0.5, events) > 3.5).astype(np.int8)
    hashes = entity.astype(np.uint32)
    _write(folder / LABELS, label=label, target=label, reported=time, entity_hash=hashes, context=features)

    entity_ids = np.arange(entity[-1] + 1, dtype=np.int32)
    first = np.searchsorted(entity, entity_ids)
    end = np.searchsorted(entity, entity_ids, side="right")
    spend = np.add.reduceat(amounts, first)
    examples = {
        "time": time[end - 1] + 1,
        "first": first,
        "end": end,
        "entity": entity_ids,
        "entity_hash": hashes[first],
    }
    examples |= {
        "part": (entity_ids % 3).astype(np.int8),
        "label": spend,
        "context": features[first],
    }
    _write(folder / CUTOFFS, **examples)
    TargetSpec(
        name="spend",
        target=Target.model_validate({"aggregate": "sum", "column": "amount", "horizon": "28d"}),
        kind="regression",
        classes=None,
        metric="mae",
        plan=CutoffFeaturePlan(reach=112 * DAY),
        columns=AttributeEncoder(),
        context=names,
        **{"counts": {}, "quiet": 0, "test_start": 0, "formats": {}, "file_formats": {}, "file": [], "warnings": []},
    ).write(folder / TARGET_SPEC)
    return folder


def _write(path: Path, **arrays: np.ndarray) -> None:
    layout = {name: np.dtype((array.dtype, array.shape[1:])) for name, array in arrays.items()}
    rows = len(next(iter(arrays.values())))
    for name, column in create_columns(path, rows, layout).items():
        column[:] = arrays[name]


def new_stepper(
    objective: str,
    prepared: Path,
    output: Path,
    model: dict[str, Any],
    training: dict[str, Any],
    runtime: dict[str, Any],
    reporter: ProgressReporter,
    backbone: Path | None = None,
) -> Stepper:
    section = STAGES[objective].partition(".")[0]
    config = Config.model_validate(
        {"name": "benchmark", "data": DATA, "model": model, section: training, "runtime": runtime}
    )
    output.mkdir(parents=True, exist_ok=True)
    inputs = {"prepare": prepared, "label": prepared} | ({"pretrain": backbone} if backbone else {})
    job = Job(STAGES[objective], config, inputs, output, reporter=reporter)
    return Stepper(job, OBJECTIVES[objective](job), setup_torch(config.runtime), World.current())
