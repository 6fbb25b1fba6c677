"""The settings that a search varies: the default space, checking a user's, and applying a trial's values."""

from collections.abc import Iterator
from functools import reduce
from itertools import islice, product
from operator import getitem
from typing import Any

from pydantic import BaseModel

from txnflow.config import Config
from txnflow.config.stages import TrainingConfig
from txnflow.config.tuning import MAY_VARY, Range, Space
from txnflow.errors import ConfigError, argument, did_you_mean, shortened
from txnflow.pipeline.study.trials import as_overrides, with_overrides

Settings = dict[str, Any]
"""Values by their keys in the space."""
_ORIGIN = "tune.space"
_MAX_COMBINATIONS_CHECKED = 30
_AFTER_VALIDATION = ("finetune.refit", "evaluate.gbdt.refit")


class Dimension(BaseModel):
    """One setting's values, in the types that the config has them in: a list, or else a range."""

    choices: list[Any] = []
    range: Range | None = None
    is_whole: bool = False
    is_costly: bool = False
    """Whether the first trials leave it as it is, so that they stay cheap."""


def task_to_tune(config: Config, target: str | None) -> str | None:
    """By default fraud, or else the only target."""
    if not config.tasks:
        raise ConfigError("Tuning compares models, which need labels. Set data.label, data.label_file or targets.")
    if target in config.tasks:
        return target
    if target is None and len(config.targets) == 1:
        return config.tasks[0]
    problem = "This config has several targets."
    if target is not None:
        problem = f'There is no target "{shortened(target)}".{did_you_mean(target, config.targets)}'
    cures = [f"Name one: {argument('target', '|'.join(config.targets))}."] if config.targets else []
    cures += [f"For fraud, leave {argument('target')} out."] if config.data.labelled else []
    raise ConfigError(" ".join([problem, *cures]))


def _finetune_of(task: str | None) -> str:
    return f"targets.{task}.finetune." if task else "finetune."


def _shared_key(key: str, task: str | None) -> str:
    """`finetune.lr` for `targets.churn.finetune.lr`, if the task is churn."""
    own = _finetune_of(task)
    return f"finetune.{key.removeprefix(own)}" if key.startswith(own) else key


def is_fine_tuning(key: str, task: str | None) -> bool:
    return _shared_key(key, task).startswith("finetune.")


def configured(config: Config, task: str | None, settings: Settings) -> Config:
    """The config with these settings. Those of fine-tuning apply to this task alone."""
    placed = {}
    for key, value in settings.items():
        own_key = _finetune_of(task) + _shared_key(key, task).removeprefix("finetune.")
        placed[own_key if is_fine_tuning(key, task) else key] = value
    if placed.get("model.size") == config.model.size:  # setting it again would reset the dimensions that the user set
        del placed["model.size"]
    changed = with_overrides(config, as_overrides(placed), _ORIGIN)
    # Fraud's settings are the top-level ones, so a target that inherited them is given the values that it had.
    kept: Settings = {}
    for name in config.targets.keys() - {task}:
        before, after = (each.for_task(name).finetune.model_dump(mode="json") for each in (config, changed))
        kept |= {_finetune_of(name) + key: value for key, value in before.items() if value != after[key]}
    return with_overrides(changed, as_overrides(kept), _ORIGIN) if kept else changed


def value_in(config: Config, task: str | None, key: str) -> Any:
    return reduce(getitem, _shared_key(key, task).split("."), config.for_task(task).model_dump(mode="json"))


def space_of(config: Config, task: str | None) -> dict[str, Dimension]:
    """The config's space, or the default one. It refuses one that would fail on the way or compare unlike things."""
    space = config.tune.space
    if space is None:
        cheap, costly = _default_space(config, task)
        dimensions = {key: _typed(config, task, key, cheap) for key in cheap}
        return dimensions | {key: Dimension(choices=choices, is_costly=True) for key, choices in costly.items()}
    for key in space:
        if problem := _problem_with(config, task, key):
            raise ConfigError(f"{_ORIGIN}: {shortened(key)} {problem}")
    dimensions = {key: _typed(config, task, key, space) for key in space}
    if all(dimension.choices == [value_in(config, task, key)] for key, dimension in dimensions.items()):
        raise ConfigError(f"{_ORIGIN} holds only the values that the config has already. Add others to try.")
    return dimensions


def _problem_with(config: Config, task: str | None, key: str) -> str | None:
    space = config.tune.space or {}
    shared = _shared_key(key, task)
    if shared in ("seed", "finetune.seed"):
        return "would choose a lucky seed, which is no better on new data. Remove it."
    if not shared.startswith(MAY_VARY):
        may_vary = [prefix.rstrip(".") for prefix in MAY_VARY] + ([_finetune_of(task).rstrip(".")] if task else [])
        section = key.partition(".")[0]
        suggestion = "" if section in Config.model_fields else did_you_mean(section, Config.model_fields)
        return (
            f"cannot be tuned for {task or 'fraud'}.{suggestion} Trials are compared on the same examples, split and "
            f"metric, so a space may vary only {', '.join(may_vary)}."
        )
    if shared != key and shared in space:
        return f"and {shared} are the same setting here. Keep one of them."
    section, _, name = shared.rpartition(".")
    varied = {_shared_key(other, task) for other in space}
    for first, second in TrainingConfig.alternatives:
        if name == first and f"{section}.{second}" in varied:
            return f"and {section}.{second} replace each other. Keep one of them."
    is_muon_rate = shared in ("pretrain.muon_lr", "finetune.muon_lr")
    optimizer = f"{section}.optimizer"
    if is_muon_rate and optimizer not in varied and value_in(config, task, optimizer) != "muon":
        return f"does nothing while {optimizer} is not muon. Vary {section}.lr."
    if shared in _AFTER_VALIDATION:
        return "applies only after validation, which therefore cannot judge it. Remove it."
    if task and shared in ("finetune.fraud_share", "evaluate.gbdt.search"):
        return f"is for fraud, and does nothing for {task}. Remove it."
    if config.pretrain.pinned and key.startswith(("pretrain.", "model.")) and "pretrain.from" not in space:
        return "is settled by the backbone that pretrain.from pins. Remove one of the two."
    needs_pretraining = key.startswith("pretrain.") or shared == "finetune.backbone_lr_ratio"
    may_start_pretraining = space.keys() & {"pretrain.steps", "pretrain.epochs", "pretrain.from"}
    if needs_pretraining and not _has_backbone(config) and not may_start_pretraining:
        return "does nothing while pretrain.steps is 0. Remove one of the two."
    return None


def _has_backbone(config: Config) -> bool:
    return bool(config.pretrain.pinned) or config.pretrain.steps != 0


def _extremes(values: Range | list[Any]) -> list[Any]:
    if isinstance(values, list):
        return values
    return [int(end) if end.is_integer() else end for end in (values.low, values.high)]


def _typed(config: Config, task: str | None, key: str, space: Space) -> Dimension:
    given = space[key]
    values = [_typed_value(config, task, key, value, space) for value in _extremes(given)]
    if isinstance(given, list):
        return Dimension(choices=[value for index, value in enumerate(values) if value not in values[:index]])
    if {type(value) for value in values} not in ({int}, {float}):
        raise ConfigError(f"{_ORIGIN}: {key} is not a number, so it has no range. List its values.")
    is_whole = isinstance(values[0], int)
    if is_whole and given.step and not given.step.is_integer():
        raise ConfigError(f"{_ORIGIN}: {key} is a whole number. Give it a whole step.")
    return Dimension(range=given, is_whole=is_whole)


def _typed_value(config: Config, task: str | None, key: str, value: Any, space: Space) -> Any:
    """A value may need others of the space, as a number of heads needs a width that it divides."""
    errors = []
    for others in _combinations({other: values for other, values in space.items() if other != key}):
        try:
            return value_in(configured(config, task, others | {key: value}), task, key)
        except ConfigError as error:
            errors.append(error)
        except (KeyError, TypeError):  # it names a place inside a list or a plain value
            raise ConfigError(f"{_ORIGIN}: {shortened(key)} is not a setting. docs/config.md lists them.") from None
    raise errors[0]


def _combinations(space: Space) -> Iterator[Settings]:
    yield {}
    for values in islice(product(*map(_extremes, space.values())), _MAX_COMBINATIONS_CHECKED):
        yield dict(zip(space, values, strict=True))


def _default_space(config: Config, task: str | None) -> tuple[Space, dict[str, list[Any]]]:
    """The cheap settings and the costly ones. Each includes the config's own value."""
    now = config.for_task(task).finetune
    cheap: Space = {
        "lr": Range(low=_rounded(now.lr / 10), high=_rounded(now.lr * 3), log=True),
        "weight_decay": _with(now.weight_decay, [0.01, 0.1, 1.0]),
        "head_dropout": Range(low=0, high=max(0.5, now.head_dropout)),
        "head_width": _with(now.head_width, [16, 64, 128]),
    }
    if now.steps == "auto":
        cheap["steps"] = ["auto", 300, 1500]
    elif now.steps:
        cheap["steps"] = _with(now.steps, [max(1, now.steps // 2), 2 * now.steps])
    elif now.epochs:
        cheap["epochs"] = [now.epochs, now.epochs / 2, 2 * now.epochs]
    if task is None:
        cheap["fraud_share"] = Range(low=min(0.05, now.fraud_share), high=max(0.5, now.fraud_share))

    costly: dict[str, list[Any]] = {}
    if _has_backbone(config) and not now.freeze:
        # With `auto`, a target trains on stored states. With a ratio, each of its steps runs the backbone.
        is_cheap = task is None or now.backbone_lr_ratio != "auto"
        ratios = _with(now.backbone_lr_ratio, ["auto", 0.03, 0.3])
        if is_cheap:
            cheap["backbone_lr_ratio"] = ratios
        else:
            costly[_finetune_of(task) + "backbone_lr_ratio"] = ratios
    elif not now.freeze:
        cheap["dropout"] = Range(low=0, high=max(0.3, now.dropout))
    # Each value is one more backbone, which would also replace that of any other task.
    if _has_backbone(config) and not config.pretrain.pinned and len(config.tasks) == 1:
        name = "muon_lr" if config.pretrain.optimizer == "muon" else "lr"
        rate = getattr(config.pretrain, name)
        costly[f"pretrain.{name}"] = [rate, _rounded(rate / 2.5), _rounded(rate * 2.5)]
    return {_finetune_of(task) + name: values for name, values in cheap.items()}, costly


def _with(value: Any, others: list[Any]) -> list[Any]:
    return list(dict.fromkeys([value, *others]))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
