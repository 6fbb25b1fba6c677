"""Frozen embeddings under one LightGBM: txnflow's, and those of pytorch-lifestream's CoLES if it is installed.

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

import txnflow
from txnflow.config import Config
from txnflow.evaluation.gbdt import BoostedTrees, TreeFitter, WeightedSample
from txnflow.evaluation.search import search_tree_shapes
from txnflow.features.cutoffs import TARGET_SPEC, Cutoffs, TargetSpec
from txnflow.features.periods import Periods
from txnflow.features.prepared import PERIODS_FILE, Sequences, WithheldEvents
from txnflow.features.windows import first_row_from
from txnflow.prediction.task import PredictionTask
from txnflow.store.home import Home
from txnflow.training.engine.inference import embed_rows
from txnflow.training.model.loading import load_network
from txnflow.training.model.spec import NetworkSpec

Embed = Callable[[Sequences, Cutoffs], np.ndarray]
# From the library's own demos.
ENTITIES, SLICES, SHORTEST, LONGEST, WIDTH = 64, 5, 25, 200, 256


def ours(pretrained: Path) -> Embed:
    """What `txnflow embed --at` gives."""
    network = load_network(pretrained)

    def embed(sequences: Sequences, cutoffs: Cutoffs) -> np.ndarray:
        rows, place = np.unique((cutoffs.end - 1).clip(0), return_inverse=True)
        return embed_rows(network, sequences, rows)[place]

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
    module, optimizer = CoLESModule(encoder), torch.optim.Adam(encoder.parameters(), 1e-3)

    def padded(sequences: Sequences, first: np.ndarray, end: np.ndarray) -> PaddedBatch:
        lengths = (end - first).clip(1)
        rows = np.minimum(first[:, None] + np.arange(lengths.max()), (first + lengths - 1)[:, None])
        tokens, values = torch.from_numpy(sequences.tokens[rows]).long(), torch.from_numpy(sequences.values[rows])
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
    usable, rng, started = np.flatnonzero(end - first > 1), np.random.default_rng(seed), time.monotonic()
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
        first, found = np.maximum(cutoffs.first, cutoffs.end - LONGEST), np.zeros((len(cutoffs.end), WIDTH), "f4")
        order = np.argsort(cutoffs.end - first)
        for some in np.array_split(order, len(order) // 256 + 1):
            found[some] = encoder.eval()(padded(sequences, first[some], cutoffs.end[some])).numpy()
        return found

    return embed


def judge(config: Config, labelled: Path, embed: Embed, part: str) -> float | None:
    question, cutoffs = TargetSpec.read(labelled / TARGET_SPEC), Cutoffs.open(labelled)
    vectors = np.where((cutoffs.end > cutoffs.first)[:, None], embed(Sequences.open(labelled), cutoffs), np.nan)
    output = PredictionTask.of_target(question).output

    def sample(period: str) -> WeightedSample:
        chosen = cutoffs.of_part(period)
        chosen = chosen[~np.isnan(cutoffs.label[chosen])]
        return WeightedSample(vectors[chosen], cutoffs.label[chosen], np.ones(len(chosen)))

    trees = config.evaluate.gbdt.max_trees
    fitter = TreeFitter(
        sample("train"), sample("validation"), trees, config.seed, objective=output.lightgbm_parameters()
    )
    model = BoostedTrees(search_tree_shapes(fitter).text)
    measured = sample(part)
    return output.figures(measured.label, output.link(model.logits(measured.features)))[output.metric]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+", help="with targets")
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
        for name in config.targets:
            labelled, part = folders[f"label.{name}"], "test" if arguments.test else "validation"
            found = (f"{who} {judge(config, labelled, embed, part):.4f}" for who, embed in contenders.items())
            print(f"{config.name} {name} ({TargetSpec.read(labelled / TARGET_SPEC).metric}):", *found, flush=True)


if __name__ == "__main__":
    main()
