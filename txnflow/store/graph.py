"""The stages as data, and the graph that a config makes of them. Nothing here imports a stage's code."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from txnflow.config import Config
from txnflow.config.added_fields import stable_dump
from txnflow.config.root import STAGES
from txnflow.config.targets import target_columns
from txnflow.config.values import format_duration
from txnflow.errors import ConfigError

MODEL, PREDICTIONS, METRICS, REPORT = "model", "predictions.parquet", "metrics.json", "report.html"
TARGETS = "targets"
"""The folder, in a run and in a model, with a folder for each target."""
INGEST = "ingest"
BASELINE = "baseline"
SELECT = "select"
"""The stage that takes the place of evaluate in a search's trial."""
PINNED = "pinned"
"""The subfolder of the prepare stage that holds its copy of a pinned backbone."""
CHECKPOINTS = "checkpoints"
DUMP = "dump"
"""The subfolder of a training stage that holds its state when it diverged."""
TASK_OUTPUTS = ".partitions"
"""The subfolder of an unfinished stage that holds what its tasks have done so far."""
_UNHASHED_SECTIONS = {"name", "runtime", "tracking", "promotion", "study", "tune"}
_EVERY_FILE = ("",)
_UNLABELLED_FILES = ("tokenizer.json", "periods.json", "sequences.arrow", "pinned/", "withheld.json")
_LABELLED_FILES = (*_UNLABELLED_FILES, "labels.arrow", "segments.json", "context/")
# This leaves out usual.json, which affects no score and which a folder of the same key may lack.
_PREPARED_FILES = (
    *_LABELLED_FILES,
    "events.parquet",
    "events/",
    "summary.json",
    "bad_rows.csv",
    "attributes.json",
    "context.json",
    "joins/",
)
_FILES_FOR_TREES = (
    *(prefix for prefix in _LABELLED_FILES if prefix != "pinned/"),
    "summary.json",
    "attributes.json",
    "context.json",
)
_FILES_FOR_TARGETS = ("tokenizer.json", "periods.json", "attributes.json", "withheld.json")
_INGESTED_FILES = ("events.json", "early_tests.json")
_VIEW_FILES = ("views/{node}/view.json",)
_SHARDS_AND_VIEW = ("shards/", "views/{node}/")
_TRAINED_FILES = ("model.safetensors", "refit.safetensors", "network.json", "tokenizer.json", "summary.json")
SettingsSelector = Callable[[Config, str | None], dict[str, Any]]


@dataclass(frozen=True)
class Stage:
    name: str
    version: int
    """Raise it when the same settings and inputs give another result. Ingest's and prepare's empty the task caches."""
    description: str
    run: str
    """`module:function`, from a Job to an Outcome. Only the process that runs the stage imports it."""
    settings: SettingsSelector
    """Returns the part of the config that its key hashes, given the node's target."""
    reads: dict[str, tuple[str, ...]]
    """For each input, the prefixes of the files that its key hashes. `{node}` stands for the node's name."""
    opens: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For an input, the prefixes of the tables and weights that it opens, where those are not the ones in `reads`."""
    trains: bool = False
    """Whether it keeps checkpoints, and may have several workers."""
    cites_parents: bool = True
    """Whether its output names its inputs' keys, so that its own key must hash them too."""

    @property
    def module(self) -> str:
        return self.run.partition(":")[0]


@dataclass(frozen=True)
class Node:
    """A stage in one config's graph. Its name is that of its task, its record in a run and its part of the store."""

    name: str
    stage: Stage
    after: dict[str, str]
    """For each input that it has, the node that makes it."""
    skipped: str | None
    """Why this config does not need it."""
    publishes: str | None = None
    """The file that appears in the run's folder once this node is done."""

    @property
    def target(self) -> str | None:
        return target_of(self.name)

    def hashed_files(self, role: str) -> tuple[str, ...]:
        """The prefixes of the files of an input that the node's key hashes."""
        return tuple(prefix.format(node=self.name) for prefix in self.stage.reads[role.partition(".")[0]])

    def opened_files(self, role: str) -> tuple[str, ...]:
        """The prefixes of the tables and weights of an input that a worker must have. It gets all other files too."""
        prefixes = self.stage.opens.get(role.partition(".")[0])
        return self.hashed_files(role) if prefixes is None else tuple(name.format(node=self.name) for name in prefixes)


def node_name(stage: str, target: str | None) -> str:
    return f"{stage}.{target}" if target else stage


def target_of(name: str) -> str | None:
    """`churn` for the node `finetune.churn`, and None for a node that is fraud's or is shared."""
    return name.partition(".")[2] or None


def _settings_except(*sections: str, join_paths: bool = False, deciding: bool = False) -> SettingsSelector:
    """A stage lists what it ignores, so that a new section is in every key until someone says otherwise.

    A key includes only the node's own target. Files count by their contents, but a model stores its side tables' paths.
    The alert policy, the incumbent and the slices count only with `deciding`.
    """

    def settings(config: Config, target: str | None) -> dict[str, Any]:
        config = config.for_task(target)
        targets = {target: config.targets[target]} if target else {}
        evaluate = config.evaluate
        if not deciding:
            targets = {name: settings.before_deciding() for name, settings in targets.items()}
            evaluate = evaluate.before_deciding()
        dump = stable_dump(config.model_copy(update={"targets": targets, "evaluate": evaluate}))
        del dump["data"]["path"], dump["model"]["size"]
        files = [dump["data"]["label_file"], *(dump[TARGETS][name]["labels"] for name in targets)]
        if not join_paths:
            files += dump["data"].get("joins", [])
        for file in filter(None, files):
            del file["path"]
        ignored = _UNHASHED_SECTIONS | set(sections)
        if dump["pretrain"].pop("from"):
            # Nothing is pretrained, and prepare checks the backbone against the model's settings.
            ignored = ignored - {"model"} | {"pretrain"}
        return {name: value for name, value in dump.items() if name not in ignored}

    return settings


def _preparation_settings(config: Config, target: str | None) -> dict[str, Any]:
    unused = ["seed"] if config.split.label_share == 1 else []
    settings = _settings_except("model", "pretrain", "finetune", "evaluate", *unused)(config, target)
    if delay := config.target_delay_in_split:
        settings["split"]["target_delay"] = format_duration(delay)
    return settings


def _baseline_settings(config: Config, _: str | None) -> dict[str, Any]:
    """A target's own settings count through the files of its label stage."""
    settings = _settings_except("split", "pretrain", "finetune")(config, None)
    del settings["model"]  # here, since a pinned backbone would bring it back
    return settings | {"evaluate": settings["evaluate"]["gbdt"]}


def _ingest_settings(config: Config, _: str | None) -> dict[str, Any]:
    """The settings of `data`, and the further columns and label files of each label and decide node."""
    settings = {"data": _settings_except()(config, None)["data"]}
    del settings["data"]["as_of"]
    for name, target in config.targets.items():
        of_labels = None if target.aggregate else _settings_except()(config, name)[TARGETS][name]
        settings[node_name("label", name)] = [target_columns(name, target), of_labels]
        if target.has_own_test_cutoffs:
            settings["test_start"] = stable_dump(config.split)["test_start"]
    for task in config.tasks:
        if any(config.columns_to_decide(task)):
            settings[node_name("decide", task)] = config.columns_to_decide(task)
    return settings


_STAGES = (
    Stage(
        name=INGEST,
        version=3,
        description="Read the table, its side tables and the label files into typed shards.",
        run="txnflow.pipeline.stages.ingest:run",
        settings=_ingest_settings,
        reads={},
    ),
    Stage(
        name="prepare",
        version=3,
        description="Split the events by time, encode them, and compute their features.",
        run="txnflow.pipeline.stages.prepare:run",
        settings=_preparation_settings,
        reads={INGEST: _INGESTED_FILES, PINNED: _TRAINED_FILES},
        opens={INGEST: ("shards/", "frauds.parquet", "joins/")},
    ),
    Stage(
        name="label",
        version=4,
        description="Build a target's examples, with their labels and features.",
        run="txnflow.pipeline.stages.label:run",
        settings=_preparation_settings,
        reads={INGEST: _VIEW_FILES, "prepare": _FILES_FOR_TARGETS},
        opens={INGEST: _SHARDS_AND_VIEW},
        cites_parents=False,
    ),
    Stage(
        name="pretrain",
        version=3,
        description="Train the backbone on the events themselves, with no labels.",
        run="txnflow.training.stages:pretrain",
        settings=_settings_except("data", "split", "features", "finetune", "evaluate"),
        reads={"prepare": _UNLABELLED_FILES},
        trains=True,
        cites_parents=False,
    ),
    Stage(
        name="finetune",
        version=7,
        description="Train the fraud head and the backbone on the labels.",
        run="txnflow.training.stages:finetune",
        settings=_settings_except("data", "split", "features", "pretrain", "evaluate"),
        reads={"prepare": _LABELLED_FILES, "pretrain": ("model.safetensors",)},
        trains=True,
        cites_parents=False,
    ),
    Stage(
        name=BASELINE,
        version=4,
        description="Fit LightGBM: search on validation, and refit with validation's labels.",
        run="txnflow.pipeline.stages.baseline:run",
        settings=_baseline_settings,
        reads={"prepare": _FILES_FOR_TREES},
        cites_parents=False,
    ),
    Stage(
        name="evaluate",
        version=10,
        description="Select a model on validation, and score the test period.",
        run="txnflow.pipeline.stages.evaluate:run",
        settings=_settings_except(join_paths=True),
        reads={
            "prepare": _PREPARED_FILES,
            "pretrain": _TRAINED_FILES,
            "finetune": _TRAINED_FILES,
            BASELINE: _EVERY_FILE,
        },
    ),
    Stage(
        name="decide",
        version=4,
        description="Apply the alert policy, and measure the incumbent and the slices.",
        run="txnflow.pipeline.stages.decide:run",
        settings=_settings_except(join_paths=True, deciding=True),
        reads={"prepare": _PREPARED_FILES, "evaluate": _EVERY_FILE},
        opens={INGEST: _SHARDS_AND_VIEW},
    ),
    Stage(
        name="report",
        version=5,
        description="Write the HTML report.",
        run="txnflow.pipeline.stages.report:run",
        settings=_settings_except(deciding=True),
        reads={
            "prepare": _PREPARED_FILES,
            "label": ("question.json",),
            "pretrain": _TRAINED_FILES,
            "finetune": _TRAINED_FILES,
            BASELINE: (),
            "evaluate": _EVERY_FILE,
            "decide": _EVERY_FILE,
        },
        opens=dict.fromkeys(STAGES, ()),
    ),
)
STAGE_DEFINITIONS = {stage.name: stage for stage in _STAGES}


_TARGET_STAGES = {
    "label": STAGE_DEFINITIONS["label"],
    "finetune": replace(
        STAGE_DEFINITIONS["finetune"],
        version=4,
        description="Fit a target's probe and head on its examples, and tune the backbone if that helps.",
        reads={
            "prepare": (*_FILES_FOR_TARGETS, "sequences.arrow"),  # without pretraining, it settles the architecture
            "label": ("sequences.arrow", "cutoffs.arrow"),
            "pretrain": ("model.safetensors",),
        },
    ),
    BASELINE: replace(STAGE_DEFINITIONS[BASELINE], reads={"label": _EVERY_FILE}),
    "evaluate": replace(
        STAGE_DEFINITIONS["evaluate"],
        reads={
            "prepare": _FILES_FOR_TARGETS,
            "label": _EVERY_FILE,
            "finetune": (*_TRAINED_FILES, "validation.npy"),
            BASELINE: _EVERY_FILE,
        },
    ),
    "decide": replace(STAGE_DEFINITIONS["decide"], reads={"label": _EVERY_FILE, "evaluate": _EVERY_FILE}),
}
"""A target's examples come from its label stage, where fraud's come from prepare."""
_EVENT_TARGET_STAGES = _TARGET_STAGES | {
    "label": replace(
        STAGE_DEFINITIONS["label"],
        version=1,
        run="txnflow.pipeline.stages.label_events:run",
        reads={INGEST: _VIEW_FILES, "prepare": _PREPARED_FILES},
    ),
    "finetune": replace(
        _TARGET_STAGES["finetune"],
        version=3,
        description="Train a target's head on its labelled events.",
        reads=_TARGET_STAGES["finetune"].reads | {"label": ("sequences.arrow", "event_examples.arrow")},
    ),
}


def _stages_of(config: Config, target: str | None) -> dict[str, Stage]:
    if target is None:
        return STAGE_DEFINITIONS
    return _EVENT_TARGET_STAGES if config.targets[target].event_label else _TARGET_STAGES


def graph(config: Config) -> list[Node]:
    """Each node comes after those that it reads. A target's are named like `finetune.churn`."""
    nodes = whole_graph(config)
    if config.tune.trial is None:
        return nodes
    target = config.tune.trial.target
    evaluate = next(node for node in nodes if node.name == node_name("evaluate", target))
    stage = replace(
        evaluate.stage,
        name=SELECT,
        description="Select a model, and measure it on validation.",
        run="txnflow.pipeline.stages.select:run",
    )
    return [*_needed_by(evaluate, nodes), Node(node_name(SELECT, target), stage, evaluate.after, None)]


def whole_graph(config: Config) -> list[Node]:
    """That of an ordinary run, even if the config is a trial's."""
    nodes: list[Node] = []

    def add(name: str, target: str | None = None, skipped: str | None = None, **changes: Any) -> None:
        stage = replace(_stages_of(config, target)[name], **changes)
        earlier = [node for node in nodes if node.stage.name in stage.reads and not node.skipped]
        if name == "report":
            after = {node.name: node.name for node in earlier}
        else:
            shared = (INGEST, "prepare", "pretrain")
            after = {node.stage.name: node.name for node in earlier if node.target == target or node.name in shared}
        nodes.append(Node(node_name(name, target), stage, after, skipped))

    def publish(file: str) -> None:
        nodes[-1] = replace(nodes[-1], publishes=file)

    add(INGEST)
    add("prepare")
    for target in config.targets:  # before pretraining, so that a fault in one is found early
        add("label", target)
    if config.pretrain.pinned:
        add("pretrain", run="txnflow.pipeline.stages.pinned_backbone:run", trains=False, opens={"prepare": (PINNED,)})
    else:
        from_scratch = "pretrain.steps is 0, so fine-tuning starts from scratch"
        add("pretrain", skipped=from_scratch if config.pretrain.steps == 0 else None)
    skipped = None if config.tasks else "there are no labels"
    for task in config.tasks or [None]:
        add("finetune", task, skipped)
    for task in config.tasks or [None]:  # stages start in this order, so these take the slots that training leaves free
        add(BASELINE, task, skipped)
    for task in config.tasks or [None]:
        add("evaluate", task, skipped)
        if config.tasks and config.needs_deciding(task):
            reads = _stages_of(config, task)["decide"].reads
            add("decide", task, reads={INGEST: _VIEW_FILES, **reads} if any(config.columns_to_decide(task)) else reads)
        publish(predictions_file(task))
    add("report", skipped=skipped)
    publish(REPORT)
    return nodes


def predictions_file(task: str | None) -> str:
    """The path within a run's folder."""
    return f"{TARGETS}/{task}/{PREDICTIONS}" if task else PREDICTIONS


def stages_up_to(until: str | None) -> list[str]:
    """The stages of a run that ends after `until`. Evaluate is not complete without decide."""
    names = list(STAGES)
    last = "decide" if until == "evaluate" else until
    return names[: names.index(last) + 1] if last else names


def final_result_folders(folders: Mapping[str, Path]) -> dict[str | None, Path]:
    """By task, the node folder that holds its final metrics, predictions and model."""
    return {
        target_of(name): folder
        for stage in ("evaluate", "decide")
        for name, folder in folders.items()
        if name.partition(".")[0] == stage
    }


def node_of(config: Config, name: str) -> Node:
    nodes = {node.name: node for node in graph(config)}
    if name in nodes:
        return nodes[name]
    stage, _, target = name.partition(".")
    if stage == "decide" and (target or None) in config.tasks:
        raise ConfigError("There is a decide stage only with an alert policy, an incumbent or slices.")
    if stage not in _TARGET_STAGES:
        raise ConfigError(f"All targets share the {stage} stage. Leave out --target.")
    problem = f'There is no target "{target}".' if target else f"This config has {stage} stages only for targets."
    cure = f"Name one: --target {'|'.join(config.targets)}" if config.targets else "Add one under targets."
    raise ConfigError(f"{problem} {cure}")


def ancestors(config: Config, name: str, given: Collection[str] = ()) -> list[str]:
    """The nodes that a node depends on, however indirectly, in the graph's order. `given` nodes need no inputs."""
    return [node.name for node in _needed_by(node_of(config, name), graph(config), given)]


def _needed_by(last: Node, nodes: list[Node], given: Collection[str] = ()) -> list[Node]:
    needed = set(last.after.values())
    for node in reversed(nodes):
        if node.name in needed and node.name not in given:
            needed |= set(node.after.values())
    return [node for node in nodes if node.name in needed]
