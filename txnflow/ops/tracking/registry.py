"""Models in MLflow's registry: versions, aliases and rollback."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel

from txnflow.config.root import TrackingConfig
from txnflow.errors import ConfigError, DamagedError, TransientError, TxnflowError, did_you_mean
from txnflow.inference.bundle.model_info import MODEL_INFO, ModelInfo
from txnflow.masking import without_secrets
from txnflow.ops.tracking import client
from txnflow.ops.tracking.client import MAX_VALUE_LENGTH
from txnflow.ops.tracking.model_tests import TaskTest, task_tests
from txnflow.ops.tracking.packaging import save_pyfunc
from txnflow.ops.tracking.redaction import upload
from txnflow.ops.tracking.run_summary import run_metrics
from txnflow.store import cache
from txnflow.store.files import replacing_folder
from txnflow.store.graph import MODEL
from txnflow.store.home import Home
from txnflow.store.manifest import verify
from txnflow.store.runs import Run

CHAMPION = "champion"
_TAG = "txnflow."
_MAX_ROLLBACKS = 100


class Version(BaseModel):
    name: str
    number: int
    run: str | None
    """None for a model that was registered from a folder."""
    key: str
    checksum: str
    """The checksum of the model's manifest, and so of all its files."""
    prepare_key: str
    sources: dict[str, list[str]]
    """The SHA-256 of the files that it was trained on; empty if they are too many for a tag."""
    mlflow_run: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@v{self.number}"


def tracking_of(home: Home, name: str) -> TrackingConfig | None:
    """For commands without a config: the MLflow of the newest run of that name, unless the environment names one."""
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        for run in reversed(Run.all(home)):
            with suppress(TxnflowError):
                if _valid_name(run.record().name) == _valid_name(name):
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
        self.home = home
        self.name = _valid_name(name)
        self._experiment = tracking.experiment if tracking and tracking.experiment else name
        self._uri = client.tracking_uri(home, tracking)
        self._location = f"MLflow at {without_secrets(self._uri)}"
        client.require_mlflow(home, tracking)
        if not create and self._uri == client.home_uri(home) and not client.mlflow_folder(home).exists():
            raise ConfigError(
                f'No model "{name}" is registered in {home.path}. Give the home with --home, set '
                "MLFLOW_TRACKING_URI, or register a model: txnflow promote RUN"
            )
        with self._mlflow_errors():
            self.client = client.open_client(home, tracking)

    def register(self, folder: Path, run_id: str | None) -> Version:
        """A model that is already registered keeps its version."""
        manifest = verify(folder)
        info = ModelInfo.read(folder / MODEL_INFO)
        sources = json.dumps(info.sources)
        tags = {"run": run_id, "key": manifest.key, "checksum": manifest.checksum, "prepare_key": info.prepare_key}
        tags["sources"] = sources if len(sources) <= MAX_VALUE_LENGTH else None
        tags |= {f"test.{number:02}": test.model_dump_json() for number, test in enumerate(task_tests(folder))}
        with self._mlflow_errors(), self._lock(), tempfile.TemporaryDirectory() as scratch:
            # The search is by the tag alone, since MLflow's filters cannot quote every name.
            for match in self.client.search_model_versions(f"tags.`{_TAG}checksum` = '{manifest.checksum}'"):
                if match.name == self.name:
                    return self._version(int(match.version))
            mlflow_run = self.mlflow_run(run_id or f"model-{manifest.key}")
            save_pyfunc(folder, Path(scratch, MODEL))
            with client.upload_timeout():
                self.client.log_artifacts(mlflow_run, str(Path(scratch, MODEL)), MODEL)
            with _suppress_mlflow_error("RESOURCE_ALREADY_EXISTS"):
                self.client.create_registered_model(self.name, description="A model trained by txnflow.")
            source = f"{self.client.get_run(mlflow_run).info.artifact_uri}/{MODEL}"
            mlflow_tags = {_TAG + name: value for name, value in tags.items() if value}
            created = self.client.create_model_version(self.name, source, mlflow_run, mlflow_tags)
            return self._version(int(created.version))

    def mlflow_run(self, identity: str) -> str:
        """The id of the MLflow run that mirrors a run. If there is none, one is created, which the tracker adopts."""
        experiment = client.experiment_id(self.client, self.home, self._experiment)
        if run := client.search_run(self.client, experiment, identity):
            return run.info.run_id
        run_id = self.client.create_run(experiment, tags={client.IDENTITY_TAG: identity}, run_name=identity).info.run_id
        self.client.set_terminated(run_id)
        return run_id

    def resolve(self, alias: str) -> Version:
        """An alias, `v3` for version 3, or `latest`."""
        with self._mlflow_errors():
            aliases = self._aliases()
            if aliases is None:
                names = sorted(model.name for model in self.client.search_registered_models(max_results=1000))
                hint = did_you_mean(self.name, names) or (f" It has {', '.join(names[:20])}." if names else "")
                raise ConfigError(
                    f'{self._location} has no model "{self.name}".{hint} Check the name and MLFLOW_TRACKING_URI, '
                    "or register a model: txnflow promote RUN"
                )
            number = aliases.get(alias)
            if alias == "latest":
                number = self._latest_number()
            elif re.fullmatch(r"v[1-9][0-9]{0,8}", alias):
                number = int(alias[1:])
            if version := self._find_version(number):
                return version
        hint = f" Its aliases are {', '.join(sorted(aliases))}." if aliases else ""
        raise ConfigError(
            f'"{self.name}" has no "{alias}" in {self._location}.{hint} Use {self.name}@latest, or give a model '
            "an alias: txnflow promote MODEL"
        )

    def holder(self, alias: str) -> Version | None:
        with self._mlflow_errors():
            return self._find_version((self._aliases() or {}).get(alias))

    def aliased_versions(self) -> list[Version]:
        with self._mlflow_errors():
            return list(filter(None, map(self._find_version, (self._aliases() or {}).values())))

    def versions(self) -> list[dict[str, Any]]:
        """The newest first, each with its aliases and the test metrics and test periods of the selected models."""
        with self._mlflow_errors():
            aliases = self._aliases()
            if aliases is None:
                return []
            versions = map(self._find_version, range(self._latest_number(), 0, -1))
            return [self._describe(version, aliases) for version in versions if version]

    def _describe(self, version: Version, aliases: dict[str, int]) -> dict[str, Any]:
        """The metrics are those of the run if this home has it, and otherwise those that were logged to MLflow."""
        stored = self.client.get_model_version(self.name, str(version.number))
        run = Run(self.home, version.run or "-")
        by_task = run_metrics(run)
        tests = _stored_tests(stored.tags, run)
        figures = {test.target: test.figure for test in tests}
        figures |= {target: {metrics.metric: metrics.selected_figure.value} for target, metrics in by_task.items()}
        periods = {test.target: test.period.model_dump() if test.period else None for test in tests}
        fraud: dict[str, Any] = dict.fromkeys(("shipped", "metric", "test"))
        if figure := figures.get(None):
            fraud |= {"metric": next(iter(figure)), "test": figure}
        if metrics := by_task.get(None):
            fraud = {"shipped": metrics.shipped, "metric": metrics.metric, "test": metrics.test[metrics.shipped]}
        elif not by_task and version.mlflow_run:
            logged = self.client.get_run(version.mlflow_run).data
            if selected := logged.tags.get(f"{_TAG}shipped"):
                prefix = f"test/{selected}/"
                names = [name for name in logged.metrics if name.startswith(prefix)]
                test = {name.removeprefix(prefix): logged.metrics[name] for name in names}
                metric = logged.tags.get(f"{_TAG}metric", "average_precision")
                fraud = {"shipped": selected, "metric": metric, "test": test}
        return {
            "name": self.name,
            "version": version.number,
            "aliases": sorted(alias for alias, number in aliases.items() if number == version.number),
            "created": datetime.fromtimestamp(stored.creation_timestamp // 1000, UTC).isoformat(),
            "run": version.run,
            "key": version.key,
            **fraud,
            "test_period": periods.get(None),
            "targets": {target: figure for target, figure in figures.items() if target},
            "target_test_periods": {target: period for target, period in periods.items() if target},
        }

    def fetch(self, version: Version) -> Path:
        """The version's folder: the run's own copy if this home has it, and otherwise a cached download."""
        cached = self.home.path / "models" / version.checksum[:20]
        cache.use(cached)
        in_run = Run(self.home, version.run or "-").folder / MODEL
        with suppress(DamagedError):
            self.home.storage.fetch_sealed(in_run)
        for folder in (in_run, cached):
            if _is_intact(folder, version):
                return folder
        from mlflow.artifacts import download_artifacts

        self.home.create()
        cached.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(cached.with_name(f".{cached.name}.lock")):
            if _is_intact(cached, version):  # Another command was faster.
                return cached
            with self._mlflow_errors(), replacing_folder(cached) as draft:
                source = self.client.get_model_version_download_uri(self.name, str(version.number))
                download = download_artifacts(
                    f"{source}/artifacts/{MODEL}", dst_path=str(draft.parent / "download"), tracking_uri=self._uri
                )
                shutil.copytree(download, draft, dirs_exist_ok=True)
                if verify(draft).checksum != version.checksum:
                    raise DamagedError(
                        f"The files of {version} in {self._location} are not those that were registered."
                    )
        return cached

    def move(self, alias: str, version: Version, only_from: list[int | None] | None = None) -> Version | None:
        """Give a version the alias, and return the one that had it. `only_from` guards against a concurrent move."""
        check_alias(alias)
        with self._mlflow_errors(), self._lock():
            previous = self.holder(alias)
            previous_number = previous.number if previous else None
            if previous_number == version.number:
                return previous
            if only_from is not None and previous_number not in only_from:
                raise TransientError(f"{self.name}@{alias} was moved during the comparison. Compare again.")
            history = self._alias_history(alias)
            if previous and history[-1:] != [previous.number]:
                history.append(previous.number)
                self._write_alias_history(alias, history)
            self.client.set_registered_model_alias(self.name, alias, str(version.number))
            self._write_alias_history(alias, [*history, version.number])
        return previous

    def roll_back(self, alias: str) -> tuple[Version, Version]:
        """Move the alias back to the version that had it before. Return that one, and the one that loses it."""
        check_alias(alias)
        with self._mlflow_errors(), self._lock():
            current = self.resolve(alias)
            history = self._alias_history(alias)
            while history:
                version = self._find_version(history.pop())
                if version and version.number != current.number:
                    self.client.set_registered_model_alias(self.name, alias, str(version.number))
                    self._write_alias_history(alias, [*history, version.number])
                    return version, current
        raise ConfigError(
            f"No earlier version has been {self.name}@{alias}, so there is nothing to roll back to. "
            f"Name a model instead: txnflow promote {self.name}@v1"
        )

    def annotate(
        self, version: Version | None, run: Run, tags: Mapping[str, str], metrics: Mapping[str, float], file: Path
    ) -> None:
        """Record a promotion decision on the version and on the MLflow run of `run`."""
        with self._mlflow_errors():
            mlflow_run = self.mlflow_run(run.id)
            for name, value in tags.items():
                value = value[:MAX_VALUE_LENGTH]
                if version:
                    self.client.set_model_version_tag(self.name, str(version.number), _TAG + name, value)
                self.client.set_tag(mlflow_run, _TAG + name, value)
            logged = self.client.get_run(mlflow_run).data.metrics
            for name, number in metrics.items():
                if name not in logged:
                    self.client.log_metric(mlflow_run, name, number)
            upload(self.client, mlflow_run, file, run.config.tracking.send_events)

    def _aliases(self) -> dict[str, int] | None:
        with _suppress_mlflow_error("RESOURCE_DOES_NOT_EXIST"):
            aliases = self.client.get_registered_model(self.name).aliases
            return {alias: int(number) for alias, number in aliases.items()}
        return None

    def _latest_number(self) -> int:
        latest = self.client.get_registered_model(self.name).latest_versions or []
        return max((int(version.version) for version in latest), default=0)

    def _find_version(self, number: int | None) -> Version | None:
        with _suppress_mlflow_error("RESOURCE_DOES_NOT_EXIST"):
            return self._version(number) if number else None
        return None

    def _version(self, number: int) -> Version:
        stored = self.client.get_model_version(self.name, str(number))
        tags = {name.removeprefix(_TAG): value for name, value in stored.tags.items()}
        if not re.fullmatch("[0-9a-f]{64}", tags.get("checksum", "")):
            raise ConfigError(
                f'Version {number} of "{self.name}" in {self._location} was not registered by txnflow. '
                "Give your model another name."
            )
        return Version(
            name=self.name,
            number=number,
            run=tags.get("run"),
            key=tags.get("key", ""),
            checksum=tags["checksum"],
            prepare_key=tags.get("prepare_key", ""),
            sources=json.loads(tags.get("sources", "{}")),
            mlflow_run=stored.run_id,
        )

    def _alias_history(self, alias: str) -> list[int]:
        """The versions that had the alias, oldest first. The list is in MLflow, so any machine can roll back.

        It ends with the last one that txnflow chose, so that a move made in MLflow's UI can be undone too.
        """
        tags = self.client.get_registered_model(self.name).tags
        return [int(number) for number in re.findall("[0-9]+", tags.get(f"{_TAG}earlier.{alias}", ""))]

    def _write_alias_history(self, alias: str, numbers: list[int]) -> None:
        value = json.dumps(numbers[-_MAX_ROLLBACKS:])
        self.client.set_registered_model_tag(self.name, f"{_TAG}earlier.{alias}", value)

    def _lock(self) -> AbstractContextManager[object]:
        """MLflow has no transactions, so the commands of one home take turns."""
        return self.home.storage.lock(client.mlflow_folder(self.home) / ".registry.lock").waiting()

    @contextmanager
    def _mlflow_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error).__module__.partition(".")[0] not in ("mlflow", "sqlalchemy", "requests"):
                raise
            reason = without_secrets(str(error).partition("\n")[0])[:300].rstrip(".")
            raise TransientError(
                f"Cannot use the models in {self._location}: {reason}. Check that it is up and whole, then try again."
            ) from error


@contextmanager
def _suppress_mlflow_error(code: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code != code:
            raise


def _stored_tests(tags: Mapping[str, str], run: Run) -> list[TaskTest]:
    """From a version's tags or, for one that was registered without them, from its run's model."""
    names = sorted(name for name in tags if name.startswith(f"{_TAG}test."))
    if names:
        return [TaskTest.model_validate_json(tags[name]) for name in names]
    with suppress(TxnflowError):
        return task_tests(run.folder / MODEL)
    return []


def _is_intact(folder: Path, version: Version) -> bool:
    with suppress(DamagedError):
        return verify(folder).checksum == version.checksum
    return False


def _valid_name(name: str) -> str:
    """The nearest name that MLflow accepts."""
    name = re.sub("[/:]", "-", name.strip())
    return f"_{name}" if name.startswith("..") or name in ("", ".") else name
