"""The CPU time that one thread takes to build a batch at the shape of configs/gpu.yaml: 128 windows of 128 events.

With --against, an earlier commit builds batches from the same tables, in turns with this checkout. Each has its
own default settings, unless the case names the objectives.
"""

import argparse
import json
import pkgutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import checkout  # noqa: F401
import numpy as np
import torch
from prepared import DATA, MANY_MERCHANTS, write_prepared
from releases import add_against_option, versions

from txnflow.config.root import RuntimeConfig
from txnflow.training.engine.devices import setup_torch

BATCH_SIZE = 128
BATCHES_PER_TURN = 10
OBJECTIVES = {"pretrain": "pretraining:PretrainingObjective", "finetune": "fraud:FraudObjective"}
Draw = Callable[[int], object]
"""Builds the batch of a step."""


class Case(NamedTuple):
    stage: str
    merchants: int
    settings: dict[str, Any]


CASES = {
    "pretraining": Case("pretrain", 1_000, {}),
    "pretraining with a large category": Case("pretrain", MANY_MERCHANTS, {}),
    "next_event, future and past": Case("pretrain", 1_000, {"objectives": ["next_event", "future", "past"]}),
    "fraud": Case("finetune", 1_000, {}),
}


def new_draw(case: Case, prepared: Path) -> Draw:
    """It uses whichever txnflow can be imported now, through the names that all releases have."""
    engine = pkgutil.resolve_name("txnflow.training.engine.stepper")
    settings = {
        "data": DATA,
        "model": {"size": "small"},
        case.stage: {"batch_size": BATCH_SIZE, **case.settings},
        "runtime": {"micro_batch": BATCH_SIZE},
    }
    config = get_type_hints(engine.Job)["config"].model_validate(settings)
    job = engine.Job(case.stage, config, {"prepare": prepared}, prepared)
    objective = pkgutil.resolve_name(f"txnflow.training.objectives.{OBJECTIVES[case.stage]}")(job)
    batches = engine.Stepper(job, objective, torch.device("cpu"), engine.World()).batches
    return lambda step: batches.draw(step * BATCH_SIZE, BATCH_SIZE, BATCH_SIZE)


def import_txnflow_from(folder: Path) -> None:
    """Objects of the checkout's modules go on working."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "txnflow"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))


def milliseconds(draws: list[Draw], turns: int) -> list[float]:
    """For each, the median over the turns of a batch's CPU time."""
    seconds = np.zeros((len(draws), turns))
    for turn in range(turns):
        for index, draw in enumerate(draws):
            started = time.thread_time()
            for step in range(turn * BATCHES_PER_TURN, (turn + 1) * BATCHES_PER_TURN):
                draw(step)
            seconds[index, turn] = time.thread_time() - started
    return (np.median(seconds, axis=1) * 1_000 / BATCHES_PER_TURN).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_against_option(parser)
    parser.add_argument("--turns", type=int, default=9)
    arguments = parser.parse_args()
    setup_torch(RuntimeConfig(device="cpu", threads=1))
    with tempfile.TemporaryDirectory() as folder, versions(arguments.against) as environments:
        sizes = {case.merchants for case in CASES.values()}
        tables = {size: write_prepared(Path(folder, str(size)), 300_000, 3_000, size) for size in sizes}
        draws = {name: [new_draw(case, tables[case.merchants])] for name, case in CASES.items()}
        if arguments.against:
            import_txnflow_from(Path(environments[arguments.against]["PYTHONPATH"]))
            for name, case in CASES.items():
                draws[name].append(new_draw(case, tables[case.merchants]))
        for name in CASES:
            own, *earlier = milliseconds(draws[name], arguments.turns)
            figures = {"ms": round(own, 2)}
            if earlier:
                figures |= {"earlier_ms": round(earlier[0], 2), "times_as_fast": round(earlier[0] / own, 1)}
            print(f"{name}: {json.dumps(figures)}")


if __name__ == "__main__":
    main()
