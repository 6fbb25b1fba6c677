"""Frozen embeddings under a linear probe and LightGBM: txnflow's, and CoLES if pytorch-lifestream is installed.

CoLES gets the same fields, the same events and the seconds that txnflow's pretraining took.
"""

import argparse
import csv
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from quality import run
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import txnflow
from txnflow.config import Config
from txnflow.evaluation.boosting import TreeFitter, TreeSettings
from txnflow.evaluation.gbdt import BoostedTrees, WeightedSample
from txnflow.evaluation.search import search_tree_shapes
from txnflow.features.cutoffs import Cutoffs
from txnflow.features.periods import Periods
from txnflow.features.prepared import PERIODS_FILE, Sequences, WithheldEvents
from txnflow.features.windows import first_row_from
from txnflow.prediction.task import PredictionTask
from txnflow.store.home import Home
from txnflow.training.engine.devices import set_threads
from txnflow.training.engine.inference import pooled_histories
from txnflow.training.model.loading import load_network
from txnflow.training.model.spec import NetworkSpec

Embed = Callable[[Sequences, Cutoffs], np.ndarray]
# From the library's own demos.
ENTITIES = 64
SLICES = 5
SHORTEST = 25
LONGEST = 200
WIDTH = 256


def ours(pretrained: Path) -> Embed:
    """What `txnflow embed --at` gives."""
    network = load_network(pretrained)

    def embed(sequences: Sequences, cutoffs: Cutoffs) -> np.ndarray:
        return pooled_histories(network, sequences, cutoffs.first, cutoffs.end, cutoffs.time)

    return embed


def coles(prepared: Path, spec: NetworkSpec, seconds: float, seed: int) -> Embed:
    from ptls.data_load.padded_batch import PaddedBatch
    from ptls.frames.coles import CoLESModule
    from ptls.frames.coles.split_strategy import SampleSlices
    from ptls.nn import RnnSeqEncoder, TrxEncoder

    torch.manual_seed(seed)
    np.random.seed(seed)
    fields = {f"field{index}": {"in": size, "out": 16} for index, size in enumerate(spec.field_sizes)}
    numbers = {f"number{index}": "identity" for index in range(spec.numbers)}
    encoder = RnnSeqEncoder(TrxEncoder(fields, numbers, embeddings_noise=0.003), hidden_size=WIDTH, type="gru")
    module = CoLESModule(encoder)
    optimizer = torch.optim.Adam(encoder.parameters(), 1e-3)

    def padded(sequences: Sequences, first: np.ndarray, end: np.ndarray) -> PaddedBatch:
        lengths = (end - first).clip(1)
        rows = np.minimum(first[:, None] + np.arange(lengths.max()), (first + lengths - 1)[:, None])
        tokens = torch.from_numpy(sequences.tokens[rows]).long()
        values = torch.from_numpy(sequences.values[rows])
        columns = dict(zip([*fields, *numbers], [*tokens.unbind(-1), *values.unbind(-1)], strict=True))
        return PaddedBatch(columns, torch.from_numpy(lengths))

    sequences = Sequences.open(prepared)
    entities = np.arange(sequences.entity[-1] + 1)
    limits = (
        WithheldEvents.of(prepared)
        .limits(len(entities))
        .clip(max=Periods.read(prepared / PERIODS_FILE).validation_start)
    )
    first, end = (first_row_from(sequences, entities, time) for time in (np.iinfo(np.int64).min, limits))
    usable = np.flatnonzero(end - first > 1)
    rng = np.random.default_rng(seed)
    started = time.monotonic()
    typical = int(np.median((end - first)[usable]))
    splitter = SampleSlices(SLICES, min(SHORTEST, max(typical // 4, 1)), LONGEST)
    while time.monotonic() - started < seconds:
        chosen = rng.choice(usable, min(ENTITIES, len(usable)), replace=False)
        slices = np.array([first[e] + s[[0, -1]] for e in chosen for s in splitter.split(np.arange(end[e] - first[e]))])
        batch = padded(sequences, slices[:, 0], slices[:, 1] + 1), torch.arange(len(chosen)).repeat_interleave(SLICES)
        optimizer.zero_grad()
        module._loss(*module.shared_step(*batch)).backward()
        optimizer.step()

    @torch.no_grad()
    def embed(sequences: Sequences, cutoffs: Cutoffs) -> np.ndarray:
        first = np.maximum(cutoffs.first, cutoffs.end - LONGEST)
        vectors = np.zeros((len(cutoffs.end), WIDTH), "f4")
        order = np.argsort(cutoffs.end - first)
        for some in np.array_split(order, len(order) // 256 + 1):
            vectors[some] = encoder.eval()(padded(sequences, first[some], cutoffs.end[some])).numpy()
        return vectors

    return embed


def judge(config: Config, labelled: Path, embed: Embed, part: str) -> str:
    """ROC AUC on one part. Each model is fitted on training alone, and validation sets its regularisation."""
    cutoffs = Cutoffs.open(labelled)
    vectors = embed(Sequences.open(labelled), cutoffs)
    vectors = StandardScaler().fit(vectors[cutoffs.of_part("train")]).transform(vectors).clip(-4, 4)

    def sample(period: str) -> WeightedSample:
        chosen = cutoffs.of_part(period)
        return WeightedSample(vectors[chosen], cutoffs.label[chosen], np.ones(len(chosen)))

    train, validation, measured = map(sample, ("train", "validation", part))
    penalties = 10.0 ** np.arange(0.5, -2.6, -0.5)
    probes = [
        LogisticRegression(C=1 / (penalty * len(train.label)), max_iter=300).fit(train.features, train.label)
        for penalty in penalties
    ]
    probe = max(probes, key=lambda model: roc_auc_score(validation.label, model.decision_function(validation.features)))
    settings = TreeSettings(
        config.evaluate.gbdt.max_trees,
        config.seed,
        config.runtime.threads,
        objective=PredictionTask.of(labelled).output.lightgbm_parameters(),
    )
    trees = BoostedTrees(search_tree_shapes(TreeFitter(train, validation, settings)).text)
    scores = {"linear": probe.decision_function(measured.features), "LightGBM": trees.logits(measured.features)}
    return ", ".join(f"{name} {roc_auc_score(measured.label, score):.4f}" for name, score in scores.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", help="with binary targets")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--home")
    parser.add_argument("--test", action="store_true", help="never to choose by")
    arguments = parser.parse_args()
    for path in arguments.configs:
        config = txnflow.load_config(path, arguments.set)
        folders = run(Home.find(arguments.home), config, ["ingest", "prepare", "label", "pretrain"])
        contenders = {"txnflow": ours(folders["pretrain"])}
        if importlib.util.find_spec("ptls"):
            with (folders["pretrain"] / "steps.csv").open() as file:
                seconds = sum(float(row["step_time_ms"]) for row in csv.DictReader(file)) / 1000
            spec = NetworkSpec.read(folders["pretrain"] / "network.json")
            contenders["CoLES"] = coles(folders["prepare"], spec, seconds, config.seed)
        set_threads(config.runtime.threads)
        part = "test" if arguments.test else "validation"
        for name in config.targets:
            labelled = folders[f"label.{name}"]
            if PredictionTask.of(labelled).output.has_alerts:
                for contender, embed in contenders.items():
                    print(f"{config.name} {name}, {contender}: {judge(config, labelled, embed, part)}", flush=True)


if __name__ == "__main__":
    main()
