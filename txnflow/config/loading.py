"""Reading a config file with its overrides, and saying what is wrong with one."""

import copy
import glob
import os
import typing
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from txnflow.config.added_fields import with_added_fields
from txnflow.config.addresses import is_address, is_query, local_path, resolve
from txnflow.config.retired import migrated, outdated_stages, refusals
from txnflow.config.root import Config
from txnflow.config.stages import SIZES, FinetuneConfig, ModelConfig
from txnflow.config.targets import Target
from txnflow.config.values import WRITTEN_BY_USER, Section
from txnflow.errors import ConfigError, shortened

_MOST_PROBLEMS = 10
_WITH_PATHS = ("data", "data.label_file", "data.joins.*", "targets.*.labels")


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Read a YAML config and apply `KEY=VALUE` overrides. The paths in the result are absolute."""
    path = local_path(path, "The config")
    return parse_config(_read(path), overrides, folder=path.absolute().parent, origin=str(path))


def load_stored_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """The config.yaml of a run or a study."""
    return parse_stored_config(_read(path), overrides, folder=path.absolute().parent, origin=str(path))


def parse_stored_config(settings: Any, overrides: Sequence[str], *, folder: Path | None = None, origin: str) -> Config:
    """Settings that txnflow wrote. One that was added since keeps the old behaviour, and a retired one is dropped."""
    return _parse(migrated(with_added_fields(Config, settings)), overrides, folder, origin, context=None)


def outdated_stages_of(path: Path) -> dict[str, str]:
    """The stages that a stored config asks for in a way that is gone, each with a warning for resuming it."""
    return outdated_stages(_read(path))


def _read(path: Path) -> Any:
    from txnflow.config.yaml_reader import MOST_BYTES, read_yaml

    try:
        with path.open("rb") as file:
            return read_yaml(file.read(MOST_BYTES + 1), str(path))
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {path}: {error.strerror}. Check the path, or write one: txnflow init DATA"
        ) from None


def parse_config(
    settings: Any, overrides: Sequence[str] = (), *, folder: Path | None = None, origin: str = "config"
) -> Config:
    """Check a mapping of settings, whose relative paths start at `folder` (by default the current one)."""
    return _parse(settings, overrides, folder, origin, WRITTEN_BY_USER)


def _parse(settings: Any, overrides: Sequence[str], folder: Path | None, origin: str, context: str | None) -> Config:
    if not isinstance(settings, dict):
        raise ConfigError(f"{origin} is not a mapping of settings. To write one for a table: txnflow init DATA")
    settings = copy.deepcopy(settings)
    _anchor_paths(settings, folder or Path.cwd())
    for override in sorted(overrides, key=lambda override: not override.startswith("model.size=")):
        _apply(settings, override)
    _anchor_paths(settings, Path.cwd())
    if problems := refusals(settings):
        raise ConfigError("\n".join(f"{origin}: {problem}" for problem in problems))
    try:
        return Config.model_validate(settings, context=context)
    except ValidationError as error:
        problems = _explain(error)
        if len(problems) > _MOST_PROBLEMS:
            problems[_MOST_PROBLEMS:] = [f"and {len(problems) - _MOST_PROBLEMS:,} more."]
        raise ConfigError("\n".join(f"{origin}: {problem}" for problem in problems)) from None


def dump_config(config: Config) -> str:
    """YAML with every default filled in, which loads back to the same config."""
    import yaml  # only when it is needed, since a bare GPU node may not have it

    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def subsection(section: type[Section], key: str) -> type[Section] | None:
    """The section that a key holds, alone or in a list or mapping; or None for a plain setting."""
    if key not in section.model_fields:
        return None
    annotation = section.model_fields[key].annotation
    kinds = (annotation, *typing.get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def is_collection(section: type[Section], key: str) -> bool:
    """Whether a position or a name comes between the key and its section's settings."""
    return bool(subsection(section, key)) and typing.get_origin(section.model_fields[key].annotation) in (list, dict)


def _settings_under(section: type[Section], key: str) -> type[Section] | None:
    """As `subsection`, but also for a target's `finetune`, which holds only the settings that were given."""
    return FinetuneConfig if (section, key) == (Target, "finetune") else subsection(section, key)


def _values_at(settings: Any, pattern: list[str], key: str = "") -> Iterator[tuple[str, Any]]:
    """The values at a path in which `*` is any name or position, with their keys."""
    if not pattern:
        yield key[1:], settings
    elif isinstance(settings, dict | list):
        for name, value in settings.items() if isinstance(settings, dict) else enumerate(settings):
            if pattern[0] in ("*", name):
                yield from _values_at(value, pattern[1:], f"{key}.{name}")


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    for key, section in chain.from_iterable(_values_at(settings, pattern.split(".")) for pattern in _WITH_PATHS):
        sql = section.get("sql") if isinstance(section, dict) else None
        if isinstance(sql, dict) and isinstance(sql.get("uri"), str):
            if not is_query(f"{sql['uri']}#"):
                raise ConfigError(
                    f'{key}.sql.uri "{shortened(sql["uri"])}" is no URI. Write one like postgresql://reader@db/cards.'
                )
            sql["uri"] = _anchored(f"{key}.sql.uri", f"{sql['uri']}#", folder)[:-1]
        if isinstance(section, dict) and isinstance(section.get("path"), str | Path) and section["path"]:
            section["path"] = _anchored(f"{key}.path", section["path"], folder)
    pretrain = settings.get("pretrain")
    if isinstance(pretrain, dict) and isinstance(pretrain.get("from"), str) and not is_address(pretrain["from"]):
        model = folder / local_path(pretrain["from"].removeprefix("models:/"), "pretrain.from")
        if pretrain["from"] and os.path.isdir(model):  # noqa: PTH112 (may not raise)
            pretrain["from"] = os.path.normpath(model)


def _anchored(key: str, given: str | Path, folder: Path) -> str:
    """Where a table is, whatever the current folder. A password is refused here, before a run could store it."""
    path = resolve(given, key, queries=True)
    if not is_address(path):
        # In a glob, brackets in the name of the config's own folder must not act as a pattern.
        is_glob = glob.has_magic(path) and not os.path.exists(folder / path)  # noqa: PTH110 (may not raise)
        return os.path.normpath(Path(glob.escape(str(folder)) if is_glob else folder) / path)
    file, mark, query = path.removeprefix("sqlite:///").partition("#")
    if not path.startswith("sqlite:///") or file.startswith("$"):
        return path
    return f"sqlite:///{os.path.normpath(folder / local_path(file, key))}{mark}{query}"


def _apply(settings: dict[str, Any], override: str) -> None:
    from txnflow.config.yaml_reader import MOST_LEVELS, read_yaml

    key, equals, text = override.partition("=")
    parts = key.strip().split(".")
    origin = f"--set {shortened(override)}"
    if not equals or not all(parts):
        raise ConfigError(f"{origin}: write KEY=VALUE, such as --set finetune.lr=0.001")
    if len(parts) > MOST_LEVELS:
        raise ConfigError(f"{origin} is nested deeper than the limit of {MOST_LEVELS} levels. Name a setting.")
    text = text.strip()
    # Only these start YAML syntax here, so that `%d/%m/%Y`, `*.csv` and `a: b` need no second quotes.
    is_yaml = text[:1] in ("[", "{", '"', "'", "") or text in ("null", "~")
    _merge(settings, Config, parts, read_yaml(text, origin) if is_yaml else text)


def _merge(settings: dict[str, Any], section: type[Section] | None, parts: list[str], value: Any) -> None:
    key, *rest = parts
    if value is not None and section:
        for pair in section.alternatives:
            if key in pair:
                settings.pop(pair[1 - pair.index(key)], None)
    if section is ModelConfig and key == "size":  # else the dimensions in a filled-in config would win
        for dimension in SIZES["tiny"]:
            settings.pop(dimension, None)
    if not rest:
        settings[key] = value
        return
    inner = _settings_under(section, key) if section else None
    items = settings.get(key)
    if inner and isinstance(items, list) and rest[1:]:
        if rest[0] not in map(str, range(len(items))):
            raise ConfigError(f"--set: there is no {key}.{shortened(rest[0])}. They count from 0.")
        if isinstance(items[int(rest[0])], dict):
            _merge(items[int(rest[0])], inner, rest[1:], value)
        return
    if not isinstance(settings.get(key), dict):
        settings[key] = {}
    if not (section and is_collection(section, key)):
        _merge(settings[key], inner, rest, value)
    elif rest[1:] and isinstance(settings[key].get(rest[0]), dict):
        _merge(settings[key][rest[0]], inner, rest[1:], value)
    else:
        _merge(settings[key], None, rest, value)


def _known_keys(section: type[Section], place: list[str], prefix: str = "") -> Iterator[str]:
    """Among joins and targets, only those of the one that `place` lies in."""
    for name, field in section.model_fields.items():
        yield prefix + (field.alias or name)
        inner = _settings_under(section, name)
        below = place[1:] if place[:1] == [name] else []
        if inner and not is_collection(section, name):
            yield from _known_keys(inner, below, f"{prefix}{name}.")
        elif inner and below:
            yield f"{prefix}{name}.{below[0]}"
            yield from _known_keys(inner, below[1:], f"{prefix}{name}.{below[0]}.")


def _suggestion(key: str, known: list[str]) -> str:
    """A setting that is spelt nearly so, or so in another section. The key's own section goes first."""
    section, _, name = key.rpartition(".")

    def similarity(candidate: str) -> tuple[bool, float, float]:
        its_section, _, its_name = candidate.rpartition(".")
        ratio = SequenceMatcher(None, name.lower(), its_name).ratio()
        if its_section == section:
            return ratio >= 0.7 or (len(name) > 3 and its_name.startswith(name)), ratio + 0.1, 1
        return ratio >= 0.85, ratio, SequenceMatcher(None, section, its_section).ratio()

    nearest = key if key in known else max(known, key=similarity)  # a dotted key is known, but YAML nests
    if nearest == key:
        return f" In a file, nest it: {key.replace('.', ': {')}: ...{'}' * key.count('.')}"
    return f" Did you mean {nearest}?" if similarity(nearest)[0] else " docs/config.md lists them."


def _explain(error: ValidationError) -> list[str]:
    problems: dict[str, str] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        known = list(_known_keys(Config, parts))
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            key = shortened(".".join(parts))
            problems[key] = (
                f"{key} is not a setting.{_suggestion(key, known) if len(problems) < _MOST_PROBLEMS else ''}"
            )
            continue
        while parts and ".".join(parts) not in known:  # list positions and the branches of a union
            parts.pop()
        key = ".".join(parts)
        reason = shortened(problem["msg"].removeprefix("Value error, "), 400).replace("Input should", "it should")
        if problem["type"] == "missing" and parts[-1] == problem["loc"][-1]:
            cure = ", or write a config for your table: txnflow init DATA" if len(parts) <= 2 else "."
            problems[key] = f"{key} is required. Add it{cure}"
        elif problem["type"] == "model_type":
            problems[key] = f"{key} is a group of settings, not a value. Write it as {{key: value}}."
        elif isinstance(problem["input"], dict) or problem["type"] == "too_long":
            problems[key] = f"{key or 'settings'}: {reason}."
        elif key in problems:
            if (other := reason.removeprefix("it should ")) not in problems[key]:
                problems[key] = f"{problems[key][:-1]}, or {other}."
        else:
            shown = "empty" if problem["input"] is None else f'"{shortened(problem["input"])}"'
            problems[key] = f"{key} is {shown}: {reason}."
    return list(problems.values())
