"""Reading a config file with its overrides, and saying what is wrong with one."""

import copy
import difflib
import glob
import os
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from txnflow.training.config.added import completed
from txnflow.training.config.root import Config
from txnflow.training.config.stages import SIZES, ModelConfig
from txnflow.training.config.values import Section
from txnflow.training.errors import ConfigError
from txnflow.training.text import encoding_of

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Read a YAML config and apply `KEY=VALUE` overrides. The paths in the result are absolute."""
    path = Path(path)
    return parse_config(_read(path), overrides, folder=path.absolute().parent, origin=str(path))


def load_stored_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """A config that txnflow wrote. A setting that was added since keeps the old behaviour, whatever its default."""
    return parse_config(completed(Config, _read(path)), overrides, folder=path.absolute().parent, origin=str(path))


def _read(path: Path) -> Any:
    try:
        return read_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {path}: {error.strerror}. Check the path, or write one: txnflow init DATA"
        ) from None


def parse_config(
    settings: Any, overrides: Sequence[str] = (), *, folder: Path | None = None, origin: str = "config"
) -> Config:
    """Check a mapping of settings, whose relative paths start at `folder` (by default the current one)."""
    if not isinstance(settings, dict):
        raise ConfigError(f"{origin} is not a mapping of settings. To write one for a table: txnflow init DATA")
    settings = copy.deepcopy(settings)
    _anchor_paths(settings, folder or Path.cwd())
    for override in sorted(overrides, key=lambda override: not override.startswith("model.size=")):
        _apply(settings, override)
    _anchor_paths(settings, Path.cwd())
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise ConfigError("\n".join(f"{origin}: {problem}" for problem in _explain(error))) from None


def dump_config(config: Config) -> str:
    """YAML with every default filled in, which loads back to the same config."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def subsection(section: type[Section], key: str) -> type[Section] | None:
    """The section that a key holds, or None for a plain setting."""
    if key not in section.model_fields:
        return None
    annotation = section.model_fields[key].annotation
    kinds = (annotation, *typing.get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    data, pretrain = settings.get("data"), settings.get("pretrain")
    for holder in (data, data.get("label_file") if isinstance(data, dict) else None):
        if isinstance(holder, dict) and isinstance(holder.get("path"), str | Path) and holder["path"]:
            path = Path(holder["path"]).expanduser()
            # In a glob, brackets in the name of the config's own folder must not act as a pattern.
            is_glob = glob.has_magic(str(path)) and not (folder / path).exists()
            holder["path"] = os.path.normpath(Path(glob.escape(str(folder)) if is_glob else folder) / path)
    if isinstance(pretrain, dict) and isinstance(pretrain.get("from"), str):
        model = folder / Path(pretrain["from"]).expanduser()
        if pretrain["from"] and model.is_dir():
            pretrain["from"] = os.path.normpath(model)


def _apply(settings: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts):
        raise ConfigError(f"--set {override}: write KEY=VALUE, such as --set finetune.lr=0.001")
    text = text.strip()
    # Only these start YAML syntax here, so that `%d/%m/%Y`, `*.csv` and `a: b` need no second quotes.
    is_yaml = text[:1] in ("[", "{", '"', "'", "") or text in ("null", "~")
    _merge(settings, Config, parts, read_yaml(text, f"--set {override}") if is_yaml else text)


def _merge(settings: dict[str, Any], section: type[Section] | None, parts: list[str], value: Any) -> None:
    key, *rest = parts
    if value is not None and section:
        for pair in section.rivals:
            if key in pair:
                settings.pop(pair[1 - pair.index(key)], None)
    if section is ModelConfig and key == "size":  # else the dimensions in a filled-in config would win
        for dimension in SIZES["tiny"]:
            settings.pop(dimension, None)
    if not rest:
        settings[key] = value
        return
    if not isinstance(settings.get(key), dict):
        settings[key] = {}
    _merge(settings[key], subsection(section, key) if section else None, rest, value)


def _known_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + (field.alias or name)
        if inner := subsection(section, name):
            yield from _known_keys(inner, f"{prefix}{name}.")


def _nearest(key: str, known: list[str]) -> str:
    def likeness(candidate: str) -> float:
        leaves = key.rpartition(".")[2], candidate.rpartition(".")[2]
        same_section = key.rpartition(".")[0] == candidate.rpartition(".")[0]
        return difflib.SequenceMatcher(None, *leaves).ratio() + 0.25 * same_section

    return max(known, key=likeness)


def _explain(error: ValidationError) -> list[str]:
    known = list(_known_keys(Config))
    problems: dict[str, str] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        if problem["type"] == "extra_forbidden":
            key = ".".join(parts)
            problems[key] = f"{key} is not a setting. Did you mean {_nearest(key, known)}?"
            continue
        while parts and ".".join(parts) not in known:  # list positions and the branches of a union
            parts.pop()
        key, reason = ".".join(parts), problem["msg"].removeprefix("Value error, ")
        reason = reason.replace("Input should", "it should")
        if problem["type"] == "missing" and parts[-1] == problem["loc"][-1]:
            problems[key] = f"{key} is required. Add it, or write a config for your table: txnflow init DATA"
        elif problem["type"] == "model_type":
            problems[key] = f"{key} is a group of settings, not a value. Write it as {{key: value}}."
        elif isinstance(problem["input"], dict):
            problems[key] = f"{key or 'settings'}: {reason}."
        elif key in problems:
            problems[key] = f"{problems[key][:-1]}, or {reason.removeprefix('it should ')}."
        else:
            shown = "empty" if problem["input"] is None else f'"{problem["input"]}"'
            problems[key] = f"{key} is {shown}: {reason}."
    return list(problems.values())


class _TextLoader(yaml.SafeLoader):
    """The setting, not YAML 1.1, decides whether `yes`, `010` or `1e-3` is a word or a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in (_NULL, _MERGE)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_yaml(text: str | bytes, origin: str) -> Any:
    """Mappings, lists, None and strings. Bytes may be UTF-8, UTF-16 or Windows-1252."""
    try:
        return yaml.load(text.decode(encoding_of(text)) if isinstance(text, bytes) else text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(
            f"{origin}{line}: {error.problem}. Fix the YAML: set each key once, indent with spaces, "
            "and quote a value that holds any of % : # [ ] { } * ?"
        ) from None
    except (yaml.YAMLError, UnicodeError):
        raise ConfigError(f"{origin} is not a YAML config. To write one for a table: txnflow init DATA") from None
