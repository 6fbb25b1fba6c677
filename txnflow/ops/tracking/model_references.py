"""Resolving MODEL (a folder, a RUN or NAME@ALIAS), and moving aliases. MLflow is imported only for an alias."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from txnflow.config.addresses import is_address, resolve
from txnflow.config.root import TrackingConfig
from txnflow.errors import ConfigError
from txnflow.features.cutoffs import TARGET_SPEC
from txnflow.inference.bundle.model import BACKBONE
from txnflow.inference.bundle.model_info import MODEL_INFO
from txnflow.ops.tracking.client import has_mlflow, home_uri, mlflow_folder, tracking_uri
from txnflow.ops.tracking.registry import CHAMPION, Registry, Version, check_alias, tracking_of
from txnflow.store.graph import MODEL
from txnflow.store.home import Home, local_copy_of_folder
from txnflow.store.manifest import MANIFEST, read_manifest
from txnflow.store.runs import Run

Reference = str | os.PathLike[str]


def locate_model(home: Home, reference: Reference, tracking: TrackingConfig | None = None) -> Path:
    """The folder is not yet checked against its manifest."""
    return locate_version(home, reference, tracking)[0]


def locate_version(home: Home, reference: Reference, tracking: TrackingConfig | None = None) -> tuple[Path, str]:
    """The folder, and a name that always means this model: NAME@v3, the id of its run, or else its key."""
    if run := find_run(home, reference):
        return model_of_run(run), run.id
    path = local_copy_of_folder(reference) if _in_a_bucket(reference) else _path(reference)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a long name)
        # The others are an evaluate stage's folder, and a model as MLflow stores it.
        for folder in (path, path / MODEL, path / "artifacts" / MODEL):
            has_candidates = (folder / "arms.json").exists() and not (folder / TARGET_SPEC).exists()
            if (folder / MODEL_INFO).exists() or has_candidates:
                return folder, read_manifest(folder).key if (folder / MANIFEST).exists() else ""
        raise ConfigError(f"{path} is not a model: it has no {MODEL_INFO}. A run keeps its model in <run_dir>/{MODEL}.")
    if name_and_alias := split_alias(reference):
        name, alias = name_and_alias
        registry = Registry(home, tracking or tracking_of(home, name), name, create=False)
        version = registry.resolve(alias)
        return registry.fetch(version), str(version)
    raise ConfigError(
        f'There is no model "{reference}": it is neither a folder nor a run in {home}.'
        f"{Run.suggestion(home, str(reference))} Give a RUN (txnflow status lists them), a model's folder, "
        "or NAME@ALIAS."
    )


def locate_backbone(home: Home, reference: Reference, tracking: TrackingConfig | None = None) -> Path:
    """For `pretrain.from`: a folder with a pretraining stage's files and manifest."""
    run = find_run(home, reference)
    if run and not run.has_model():
        stage = run.outputs().get("pretrain")
        if stage and run.home.storage.exists(stage / MANIFEST):
            run.home.storage.fetch_sealed(stage)
            return stage
    path = local_copy_of_folder(reference) if _in_a_bucket(reference) and not run else _path(reference)
    if os.path.isfile(path / MANIFEST) and read_manifest(path).stage == "pretrain":  # noqa: PTH113
        return path
    try:
        backbone = locate_model(home, reference, tracking) / BACKBONE
    except ConfigError as error:
        raise ConfigError(f"pretrain.from: {error}") from None
    if not backbone.exists():
        raise ConfigError(
            f"pretrain.from: {reference} has no pretrained backbone, as it was trained with pretrain.steps: 0. "
            "Pin a model that was pretrained."
        )
    return backbone


def find_run(home: Home, reference: Reference) -> Run | None:
    """The run that an id, or the path or address of its folder, names."""
    if _in_a_bucket(reference):
        places = [Home.around(resolve(reference))]
    else:
        folder = _path(reference)
        places = [(Home(folder.parent.parent), folder)]
        if re.fullmatch(r"[\w-]{1,100}/?", os.fspath(reference)):
            places.append((home, home.runs / reference))
    runs = (Run(its_home, folder.name) for its_home, folder in places if folder.parent == its_home.runs)
    return next(filter(Run.exists, runs), None)


def training_run(home: Home, reference: Reference) -> Run | None:
    """The run that made a model. It is not known for a folder that was copied, or if the run is in another home."""
    if name_and_alias := alias_in(home, reference):
        name, alias = name_and_alias
        run_id = Registry(home, tracking_of(home, name), name, create=False).resolve(alias).run
        return find_run(home, run_id) if run_id else None
    return find_run(home, reference) or find_run(home, str(reference).rstrip("/").removesuffix(f"/{MODEL}"))


def split_alias(reference: Reference) -> tuple[str, str] | None:
    name, _, alias = str(reference).removeprefix("models:/").rpartition("@")
    return (name, alias) if name and alias and "/" not in alias else None


def alias_in(home: Home, reference: Reference) -> tuple[str, str] | None:
    """The name and the alias, unless a run or a folder has that name."""
    return None if find_run(home, reference) or os.path.isdir(_path(reference)) else split_alias(reference)  # noqa: PTH112


def model_of_run(run: Run) -> Path:
    record = run.record()
    is_changed_after_evaluation = run.config.targets or run.config.evaluate.left_to_decide
    stage_folders = [] if is_changed_after_evaluation else run.outputs().values()
    for folder in (run.folder, *stage_folders):
        if run.home.storage.exists(folder / MODEL / MANIFEST):
            run.home.storage.fetch_sealed(folder / MODEL)
            return folder / MODEL
    cures = {"running": "Wait for it to finish.", "completed": f"Run its other stages: txnflow resume {run.id}"}
    cure = cures.get(record.state, f"Finish it with: txnflow resume {run.id}")
    raise ConfigError(f"Run {run.id} ({record.state}) has no model yet. {cure}")


def _in_a_bucket(reference: Reference) -> bool:
    return not str(reference).startswith("models:/") and is_address(resolve(reference, "MODEL"))


def _path(reference: Reference) -> Path:
    return Path(os.path.abspath(os.path.expanduser(reference)))  # noqa: PTH100, PTH111 (neither may raise)


@dataclass(frozen=True)
class AliasMove:
    alias: str
    version: Version
    previous: Version | None


def set_alias(home: Home, model: str, alias: str | None, name: str | None) -> AliasMove:
    """The model is registered first if necessary."""
    alias = CHAMPION if alias is None else alias
    check_alias(alias)
    folder = locate_model(home, model)  # An alias must never name files that are gone.
    if alias == CHAMPION and not any(name.endswith("arms.json") for name in read_manifest(folder).files):
        raise ConfigError(
            f"{model} has only a backbone, which cannot score, so it cannot be the champion. "
            "To pin it with pretrain.from, give it another alias: --alias backbone"
        )
    run = find_run(home, model)
    name_and_alias = split_alias(model)
    if run:
        name = name or run.config.name
    elif name_and_alias:
        name = name or name_and_alias[0]
    if not name:
        raise ConfigError(f"{model} is a folder, which does not say under which name it goes. Add --name NAME.")
    registry = Registry(home, run.config.tracking if run else tracking_of(home, name), name)
    version = registry.register(folder, run.id if run else None)
    return AliasMove(alias, version, registry.move(alias, version))


def roll_back(home: Home, target: str, alias: str | None) -> AliasMove:
    """`target` is NAME or NAME@ALIAS."""
    name, alias = (target, alias) if alias else split_alias(target) or (target, CHAMPION)
    registry = Registry(home, tracking_of(home, name), name, create=False)
    return AliasMove(alias, *registry.roll_back(alias))


def runs_with_aliases(home: Home) -> set[str]:
    """Query every registry that a run with a model has used, and raise if one does not answer."""
    registries = {}
    for run in Run.all(home):
        was_tracked = (run.folder / "tracking" / "mlflow.json").exists()
        if run.has_model() and (was_tracked or has_mlflow(home, run.config.tracking)):
            registries[tracking_uri(home, run.config.tracking), run.config.name] = run.config.tracking
    return {
        version.run
        for (uri, name), tracking in registries.items()
        if home.uri or uri != home_uri(home) or mlflow_folder(home).exists()
        for version in Registry(home, tracking, name).aliased_versions()
        if version.run
    }


def list_models(home: Home, name: str | None) -> list[dict[str, Any]]:
    """The versions of one name, or of all names of the home's runs, newest first."""
    names = [name] if name else sorted({run.record().name for run in Run.all(home) if run.has_model()})
    versions = []
    for model_name in names:
        versions += Registry(home, tracking_of(home, model_name), model_name, create=not name).versions()
    if name and not versions:
        raise ConfigError(f'No model "{name}" is registered. List those of the home with: txnflow models')
    return versions
