"""The stages as data, and the graph that a config makes of them. Nothing here imports a stage's code."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from txnflow.training.config import Config
from txnflow.training.config.added import stable_dump

MODEL, PREDICTIONS, METRICS, REPORT = "model", "predictions.parquet", "metrics.json", "report.html"
_OUTSIDE_EVERY_KEY = {"name", "runtime", "tracking", "promotion", "study"}
_EVERY_FILE = ("",)
_LABEL_FREE = ("tokenizer.json", "periods.json", "sequences.arrow", "pinned/")
# Not usual.json, which shapes no score and which a folder of the same key may lack.
_PREPARED = (*_LABEL_FREE, "labels.arrow", "events.parquet", "summary.json", "bad_rows.csv")
_TRAINED = ("model.safetensors", "network.json", "tokenizer.json", "summary.json")


@dataclass(frozen=True)
class Stage:
    name: str
    version: int
    """Raise it when the same settings and inputs give another result."""
    description: str
    run: str
    """`module:function`, from a Job to an Outcome. Only the process that runs the stage imports it."""
    settings: Callable[[Config], dict[str, Any]]
    """What its key hashes of the config."""
    reads: dict[str, tuple[str, ...]]
    """For each input, the prefixes of the files that its key hashes."""
    reads_source: bool = False
    """Whether it reads the user's table, and any pinned backbone. A run keeps what such a stage made."""
    trains: bool = False
    """Whether it keeps checkpoints, and may have several workers."""
    cites_parents: bool = True
    """Whether what it makes names its inputs' keys, so that its own key must hash them too."""
    publishes: tuple[str, ...] = ()
    """What a run copies from it into its own folder."""


@dataclass(frozen=True)
class Node:
    """A stage in one config's graph. Its name is that of its task, its record in a run and its part of the store."""

    name: str
    stage: Stage
    after: dict[str, str]
    """For each input that it has, the node that makes it."""
    skipped: str | None
    """Why this config does not need it."""


def _all_but(*sections: str) -> Callable[[Config], dict[str, Any]]:
    """A stage lists what it ignores, so that a new section is in every key until someone says otherwise."""

    def settings(config: Config) -> dict[str, Any]:
        found, ignored = stable_dump(config), _OUTSIDE_EVERY_KEY | set(sections)
        del found["data"]["path"], found["model"]["size"]
        if found["data"]["label_file"]:
            del found["data"]["label_file"]["path"]
        if found["pretrain"].pop("from"):
            # Nothing is pretrained, and prepare checks the backbone against the model's settings.
            ignored = ignored - {"model"} | {"pretrain"}
        return {name: value for name, value in found.items() if name not in ignored}

    return settings


def _prepare_settings(config: Config) -> dict[str, Any]:
    unused = ["seed"] if config.split.label_share == 1 else []
    return _all_but("model", "pretrain", "finetune", "evaluate", *unused)(config)


_DEFINITIONS = (
    Stage(
        name="prepare",
        version=3,
        description="Read the table, split it by time, and encode events and their context.",
        run="txnflow.training.stages.prepare:run",
        settings=_prepare_settings,
        reads={"pinned": _TRAINED},
        reads_source=True,
    ),
    Stage(
        name="pretrain",
        version=3,
        description="Train the backbone to predict each entity's next event, with no labels.",
        run="txnflow.training.stages.training:pretrain",
        settings=_all_but("data", "split", "features", "finetune", "evaluate"),
        reads={"prepare": _LABEL_FREE},
        trains=True,
        cites_parents=False,
    ),
    Stage(
        name="finetune",
        version=5,
        description="Train the fraud head and the backbone on the labels.",
        run="txnflow.training.stages.training:finetune",
        settings=_all_but("data", "split", "features", "pretrain", "evaluate"),
        reads={"prepare": (*_LABEL_FREE, "labels.arrow"), "pretrain": ("model.safetensors",)},
        trains=True,
        cites_parents=False,
    ),
    Stage(
        name="evaluate",
        version=4,
        description="Fit LightGBM, choose an arm on validation, and score the test period.",
        run="txnflow.training.stages.evaluate:run",
        settings=_all_but(),
        reads={"prepare": _PREPARED, "pretrain": _TRAINED, "finetune": _TRAINED},
        publishes=(MODEL, PREDICTIONS, METRICS),
    ),
    Stage(
        name="report",
        version=1,
        description="Write the HTML report.",
        run="txnflow.training.stages.report:run",
        settings=_all_but(),
        reads={"prepare": _PREPARED, "pretrain": _TRAINED, "finetune": _TRAINED, "evaluate": _EVERY_FILE},
        publishes=(REPORT,),
    ),
)
DEFINED = {stage.name: stage for stage in _DEFINITIONS}


def graph(config: Config) -> list[Node]:
    """Each node comes after those that it reads."""
    nodes: list[Node] = []

    def add(stage: Stage, skipped: str | None = None) -> None:
        after = {node.name: node.name for node in nodes if node.name in stage.reads and not node.skipped}
        nodes.append(Node(stage.name, stage, after, skipped))

    add(DEFINED["prepare"])
    if config.pretrain.pinned:
        add(replace(DEFINED["pretrain"], run="txnflow.training.stages.pinning:run", trains=False))
    else:
        from_scratch = "pretrain.steps is 0, so fine-tuning starts from scratch"
        add(DEFINED["pretrain"], from_scratch if config.pretrain.steps == 0 else None)
    for name in ("finetune", "evaluate", "report"):
        add(DEFINED[name], None if config.data.labelled else "there are no labels")
    return nodes


def node_of(config: Config, name: str) -> Node:
    return next(node for node in graph(config) if node.name == name)
