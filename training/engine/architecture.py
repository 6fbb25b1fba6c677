"""Settling `model.position` and `model.window` where they are `auto`, and building a job's network."""

import math
from typing import Any, TypeVar

import numpy as np
import torch

from txnflow.config.stages import Architecture, ModelConfig
from txnflow.features import prepared
from txnflow.features.periods import Periods, microseconds
from txnflow.features.prepared import Sequences, WithheldEvents
from txnflow.features.tokenizer import Tokenizer
from txnflow.features.visits import VisitEncoder, visit_starts
from txnflow.features.windows import RandomStream, first_row_from, generator
from txnflow.store.job import Job
from txnflow.training.model.loading import HEADS, load_backbone
from txnflow.training.model.networks import Network
from txnflow.training.model.spec import NETWORK, NetworkSpec, fingerprints

_MIN_AUTO_WINDOW = 64
_COVERED_SHARE = 0.95
_EVENTS_PER_VISIT = 2
"""With fewer on average, visits would save little and lose the order of their events."""
N = TypeVar("N", bound=Network)


def new_network(job: Job, network_class: type[N], **head: Any) -> N:
    """A network for the job's data, with any pretrained backbone. Other weights are drawn from the seed.

    `head` is the rest of its spec.
    """
    folder = job.inputs["prepare"]
    tokenizer = Tokenizer.read(folder / prepared.TOKENIZER)
    periods = Periods.read(folder / prepared.PERIODS_FILE)
    withheld = WithheldEvents.of(folder)
    pretrained = job.inputs.get("pretrain")
    if pretrained:
        parent = NetworkSpec.read(pretrained / NETWORK)
        architecture = _settled(job.config.model, parent.model.position, parent.model.window)
        visits = parent.visits
    else:
        architecture = fit_architecture(job.config.model, Sequences.open(folder), periods, withheld)
        visits = VisitEncoder.of(tokenizer) if architecture.position == "visit" else None
    spec = NetworkSpec(
        task=next(task for task in HEADS if HEADS[task] is network_class),
        model=architecture,
        field_sizes=[field.size for field in tokenizer.fields],
        numbers=len(tokenizer.numbers),
        ngram_buckets=tokenizer.ngram_buckets,
        seen_until=periods.validation_end,
        withheld=withheld.digest,
        visits=visits,
        **head,
    )
    torch.default_generator.manual_seed(int(generator(job.config.seed, RandomStream.WEIGHTS).integers(2**62)))
    network = network_class(spec)
    if pretrained:
        load_backbone(network, pretrained, fingerprints(job.config.model, tokenizer))
    return network


def fit_architecture(model: ModelConfig, events: Sequences, periods: Periods, withheld: WithheldEvents) -> Architecture:
    """What is `auto` follows from the histories of the training period, if pretraining can be validated with it."""
    if model.position != "auto" and model.window != "auto":
        return _settled(model, model.position, model.window)
    entities = np.arange(events.entity[-1] + 1)
    withheld_from = withheld.limits(len(entities))
    first = first_row_from(events, entities, periods.start)
    end = first_row_from(events, entities, withheld_from.clip(max=periods.validation_start))
    starts = visit_starts(events)
    event_counts = (end - first)[end > first]
    visit_counts = (starts.searchsorted(end) - starts.searchsorted(first))[end > first]
    has_baskets = event_counts.sum() >= _EVENTS_PER_VISIT * visit_counts.sum()
    has_repeat_visits = visit_counts.sum() >= 1.2 * len(visit_counts)
    suits_visits = has_baskets and has_repeat_visits
    position = "visit" if suits_visits and _has_close_visits(model, events, starts, periods, withheld_from) else "event"
    lengths = visit_counts if (position if model.position == "auto" else model.position) == "visit" else event_counts
    covered = np.quantile(lengths, _COVERED_SHARE) if len(lengths) else 1
    window = 2 ** math.ceil(math.log2(covered))
    return _settled(model, position, min(max(window, _MIN_AUTO_WINDOW), model.max_window))


def _has_close_visits(
    model: ModelConfig, events: Sequences, starts: np.ndarray, periods: Periods, withheld_from: np.ndarray
) -> bool:
    """Whether training and validation each have a visit within the lookback of another, as pretraining needs."""
    last_rows = starts[1:] - 1
    entity = events.entity[last_rows]
    time = events.time[last_rows]
    is_close = (np.diff(entity) == 0) & (np.diff(time) <= microseconds(model.lookback))
    times = time[1:][is_close & (time < withheld_from[entity])[1:]]
    return all(((times >= start) & (times < end)).any() for start, end in map(periods.bounds, ("train", "validation")))


def _settled(model: ModelConfig, position: str, window: int) -> Architecture:
    settings = dict(model)
    for name, value in (("position", position), ("window", window)):
        if settings[name] == "auto":
            settings[name] = value
    return Architecture(**settings)
