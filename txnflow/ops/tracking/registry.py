"""Models in MLflow's registry: packaging, versions, aliases, and the way back."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from pydantic import BaseModel

from txnflow.config import Config
from txnflow.config.root import TrackingConfig
from txnflow.errors import ConfigError, DamagedError, TransientError, TxnflowError, did_you_mean
from txnflow.inference.bundle.model_info import MODEL_INFO, ModelInfo
from txnflow.masking import without_secrets
from txnflow.ops.tracking import client
from txnflow.ops.tracking.packaging import save_pyfunc
from txnflow.ops.tracking.run_summary import run_metrics
from txnflow.ops.tracking.sinks import IDENTITY_TAG
from txnflow.store.files import replacing_folder
from txnflow.store.graph import MODEL
from txnflow.store.home import Home
from txnflow.store.manifest import verify
from txnflow.store.runs import Run

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion

CHAMPION = "champion"
_TAG = "txnflow."
_EARLIER_HOLDERS = 100


class Version(BaseModel):
    name: str
    number: int
    run: str | None
    """None for a model that was registered from a folder."""
    key: str
    checksum: str
    """Of the model's manifest, and so of all its files."""
    prepare_key: str
    sources: dict[str, list[str]]
    """The SHA-256 of the files that it was trained on; empty if they are too many for a tag."""
    mlflow_run: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@v{self.number}"


def register_model(run: Run) -> Version:
    """Register a run's model under the config's name. A model that is already there keeps its version."""
    return Registry(run.home, run.config.tracking, run.config.name).register(run.folder / MODEL, run.id)


def champion_of(home: Home, config: Config) -> Version | None:
    return Registry(home, config.tracking, config.name).holder(CHAMPION)


def tracking_of(home: Home, name: str) -> TrackingConfig | None:
    """For commands without a config: the MLflow of the newest run of that name, unless the environment names one."""
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        for run in reversed(Run.all(home)):
            with suppress(TxnflowError):
                if _allowed(run.record().name) == _allowed(name):
                    return run.config.tracking
    return None


def check_alias(alias: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,200}", alias) or re.fullmatch(r"(?i)latest|v\d+", alias):
        raise ConfigError(
            f'"{alias}" cannot be an alias. Use letters, digits, - and _; latest and v1, v2... name versions.'
        )


class Registry:
    """The versions of one name."""

    def __init__(self, home: Home, tracking: TrackingConfig | None, name: str, create: bool = True) -> None:
        self.home, self.name = home, _allowed(name)
        self._experiment = (tracking and tracking.experiment) or name
        self._uri = client.tracking_uri(home, tracking)
        self.place = f"MLflow at {without_secrets(self._uri)}"
        if not create and self._uri == client.home_uri(home) and not client.mlflow_folder(home).exists():
            raise ConfigError(
                f'No model "{name}" is registered in {home.path}. Give the home with --home, set '
                "MLFLOW_TRACKING_URI, or register a model: txnflow promote RUN"
            )
        with self._talking():
            self.client = client.open_client(home, tracking)

    def register(self, folder: Path, run_id: str | None) -> Version:
        manifest, card = verify(folder), ModelInfo.read(folder / MODEL_INFO)
        sources = json.dumps(card.sources)
        tags = {"run": run_id, "key": manifest.key, "checksum": manifest.checksum, "prepare_key": card.prepare_key}
        tags["sources"] = sources if len(sources) <= 5000 else None
        with self._talking(), self._alone(), tempfile.TemporaryDirectory() as scratch:
            # By the tag alone, since MLflow's filters have no way to quote any name.
            for found in self.client.search_model_versions(f"tags.`{_TAG}checksum` = '{manifest.checksum}'"):
                if found.name == self.name:
                    return self._version(self.client.get_model_version(self.name, found.version))
            mlflow_run = self.mlflow_run(run_id or f"model-{manifest.key}")
            save_pyfunc(folder, Path(scratch, MODEL))
            with client.patient_uploads():
                self.client.log_artifacts(mlflow_run, str(Path(scratch, MODEL)), MODEL)
            with _unless("RESOURCE_ALREADY_EXISTS"):
                self.client.create_registered_model(self.name, description="A model trained by txnflow.")
            source = f"{self.client.get_run(mlflow_run).info.artifact_uri}/{MODEL}"
            return self._version(
                self.client.create_model_version(
                    self.name, source, mlflow_run, {_TAG + tag: value for tag, value in tags.items() if value}
                )
            )

    def mlflow_run(self, identity: str) -> str:
        """The MLflow run that mirrors a run of ours. One is made if there is none, and the tracker adopts it."""
        experiment = client.experiment_id(self.client, self.home, self._experiment)
        if found := self.client.search_runs([experiment], f"tags.`{IDENTITY_TAG}` = '{identity}'", max_results=1):
            return found[0].info.run_id
        made = self.client.create_run(experiment, tags={IDENTITY_TAG: identity}, run_name=identity).info.run_id
        self.client.set_terminated(made)
        return made

    def resolve(self, alias: str) -> Version:
        """An alias, `v3` for version 3, or `latest`."""
        with self._talking():
            aliases, found = self._aliases(), None
            if aliases is None:
                names = sorted(model.name for model in self.client.search_registered_models(max_results=1000))
                there = did_you_mean(self.name, names) or (f" It has {', '.join(names[:20])}." if names else "")
                raise ConfigError(
                    f'{self.place} has no model "{self.name}".{there} Check the name and MLFLOW_TRACKING_URI, '
                    "or register a model: txnflow promote RUN"
                )
            if alias == "latest":
                newest = self.client.get_registered_model(self.name).latest_versions or []
                found = self._numbered(max((int(version.version) for version in newest), default=1))
            elif re.fullmatch(r"v[1-9][0-9]{0,8}", alias):
                found = self._numbered(int(alias[1:]))
            elif alias in aliases:
                found = self._numbered(aliases[alias])
        if found is None:
            there = f" Its aliases are {', '.join(sorted(aliases))}." if aliases else ""
            raise ConfigError(
                f'"{self.name}" has no "{alias}" in {self.place}.{there} Use {self.name}@latest, or give a model '
                "an alias: txnflow promote MODEL"
            )
        return found

    def holder(self, alias: str) -> Version | None:
        with self._talking():
            number = (self._aliases() or {}).get(alias)
            return None if number is None else self._numbered(number)

    def holders(self) -> list[Version]:
        with self._talking():
            return [found for number in (self._aliases() or {}).values() if (found := self._numbered(number))]

    def versions(self) -> list[dict[str, Any]]:
        """The newest first, each with its aliases and the test figures of the selected models."""
        with self._talking():
            if (aliases := self._aliases()) is None:
                return []
            newest = self.client.get_registered_model(self.name).latest_versions or []
            numbers = range(max((int(version.version) for version in newest), default=0), 0, -1)
            return [self._described(found, aliases) for number in numbers if (found := self._numbered(number))]

    def _described(self, version: Version, aliases: dict[str, int]) -> dict[str, Any]:
        """The figures are the run's if this home has it, else those that MLflow was sent."""
        created = self.client.get_model_version(self.name, str(version.number)).creation_timestamp
        run = Run(self.home, version.run or "-")
        by_task = run_metrics(run)
        fraud: dict[str, Any] = dict.fromkeys(("shipped", "metric", "test"))
        if metrics := by_task.get(None):
            fraud = {"shipped": metrics.shipped, "metric": metrics.metric, "test": metrics.test[metrics.shipped]}
        elif not by_task and version.mlflow_run:
            sent = self.client.get_run(version.mlflow_run).data
            if selected := sent.tags.get(f"{_TAG}shipped"):
                prefix = f"test/{selected}/"
                names = [name for name in sent.metrics if name.startswith(prefix)]
                test = {name.removeprefix(prefix): sent.metrics[name] for name in names}
                metric = sent.tags.get(f"{_TAG}metric", "average_precision")
                fraud = {"shipped": selected, "metric": metric, "test": test}
        return {
            "name": self.name,
            "version": version.number,
            "aliases": sorted(alias for alias, number in aliases.items() if number == version.number),
            "created": datetime.fromtimestamp(created // 1000, UTC).isoformat(),
            "run": version.run,
            "key": version.key,
            **fraud,
            "targets": {
                target: {metrics.metric: metrics.selected_figure.value} for target, metrics in by_task.items() if target
            },
        }

    def fetch(self, version: Version) -> Path:
        """The version's folder: the run's own copy if this home has it, else a download that is kept."""
        kept = self.home.path / "models" / version.checksum[:20]
        for folder in (*([Run(self.home, version.run).folder / MODEL] if version.run else []), kept):
            with suppress(DamagedError):
                if verify(folder).checksum == version.checksum:
                    return folder
        from mlflow.artifacts import download_artifacts

        kept.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(kept.with_name(f".{kept.name}.lock")):
            with suppress(DamagedError):  # another command was faster
                if verify(kept).checksum == version.checksum:
                    return kept
            with self._talking(), replacing_folder(kept) as draft:
                source = self.client.get_model_version_download_uri(self.name, str(version.number))
                found = download_artifacts(
                    f"{source}/artifacts/{MODEL}", dst_path=str(draft.parent / "download"), tracking_uri=self._uri
                )
                shutil.copytree(found, draft, dirs_exist_ok=True)
                if verify(draft).checksum != version.checksum:
                    raise DamagedError(f"The files of {version} in {self.place} are not those that were registered.")
        return kept

    def move(self, alias: str, version: Version, only_from: list[int | None] | None = None) -> Version | None:
        """Give a version the alias, and return the one that had it. `only_from` guards against another's move."""
        check_alias(alias)
        with self._talking(), self._alone():
            before = self.holder(alias)
            if before and before.number == version.number:
                return before
            if only_from is not None and (before and before.number) not in only_from:
                raise TransientError(f"{self.name}@{alias} was moved during the comparison. Compare again.")
            if before:
                self._remember(alias, [*self._earlier(alias), before.number])
            self.client.set_registered_model_alias(self.name, alias, str(version.number))
        return before

    def roll_back(self, alias: str) -> tuple[Version, Version]:
        """Return the alias to the version that had it before. Gives that one, and the one that loses it."""
        check_alias(alias)
        with self._talking(), self._alone():
            before, earlier = self.resolve(alias), self._earlier(alias)
            while earlier:
                version = self._numbered(earlier.pop())
                if version and version.number != before.number:
                    self.client.set_registered_model_alias(self.name, alias, str(version.number))
                    self._remember(alias, earlier)
                    return version, before
        raise ConfigError(
            f"No earlier version has been {self.name}@{alias}, so there is nothing to roll back to. "
            f"Name a model instead: txnflow promote {self.name}@v1"
        )

    def annotate(
        self, version: Version | None, run: Run, tags: Mapping[str, str], metrics: Mapping[str, float], file: Path
    ) -> None:
        """Put a decision on the version and on the MLflow run of `run`."""
        with self._talking():
            mlflow_run = self.mlflow_run(run.id)
            for name, value in tags.items():
                if version:
                    self.client.set_model_version_tag(self.name, str(version.number), _TAG + name, value[:5000])
                self.client.set_tag(mlflow_run, _TAG + name, value[:5000])
            logged = self.client.get_run(mlflow_run).data.metrics
            for name, number in metrics.items():
                if name not in logged:
                    self.client.log_metric(mlflow_run, name, number)
            self.client.log_artifact(mlflow_run, str(file))

    def _aliases(self) -> dict[str, int] | None:
        with _unless("RESOURCE_DOES_NOT_EXIST"):
            aliases = self.client.get_registered_model(self.name).aliases
            return {alias: int(number) for alias, number in aliases.items()}
        return None

    def _numbered(self, number: int) -> Version | None:
        with _unless("RESOURCE_DOES_NOT_EXIST"):
            return self._version(self.client.get_model_version(self.name, str(number)))
        return None

    def _version(self, found: "ModelVersion") -> Version:
        tags = {name.removeprefix(_TAG): value for name, value in found.tags.items()}
        if not re.fullmatch("[0-9a-f]{64}", tags.get("checksum", "")):
            raise ConfigError(
                f'Version {found.version} of "{self.name}" in {self.place} was not registered by txnflow. '
                "Give your model another name."
            )
        return Version(
            name=self.name,
            number=int(found.version),
            run=tags.get("run"),
            key=tags.get("key", ""),
            checksum=tags["checksum"],
            prepare_key=tags.get("prepare_key", ""),
            sources=json.loads(tags.get("sources", "{}")),
            mlflow_run=found.run_id,
        )

    def _earlier(self, alias: str) -> list[int]:
        """The versions that had the alias, oldest first. The list is in MLflow, so any machine can roll back."""
        tags = self.client.get_registered_model(self.name).tags
        return [int(number) for number in re.findall("[0-9]+", tags.get(f"{_TAG}earlier.{alias}", ""))]

    def _remember(self, alias: str, numbers: list[int]) -> None:
        value = json.dumps(numbers[-_EARLIER_HOLDERS:])
        self.client.set_registered_model_tag(self.name, f"{_TAG}earlier.{alias}", value)

    def _alone(self) -> FileLock:
        """MLflow has no transactions, so the commands of one home take turns."""
        return FileLock(client.mlflow_folder(self.home) / ".registry.lock")

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error).__module__.partition(".")[0] not in ("mlflow", "sqlalchemy", "requests"):
                raise
            reason = without_secrets(str(error).partition("\n")[0])[:300].rstrip(".")
            raise TransientError(
                f"Cannot use the models in {self.place}: {reason}. Check that it is up and whole, then try again."
            ) from error


@contextmanager
def _unless(code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


def _allowed(name: str) -> str:
    """The nearest name that MLflow accepts."""
    name = re.sub("[/:]", "-", name.strip())
    return f"_{name}" if name.startswith("..") or name in ("", ".") else name
