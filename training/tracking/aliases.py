"""Moving an alias by hand."""

from dataclasses import dataclass

from txnflow.training.errors import ConfigError
from txnflow.training.store.home import Home
from txnflow.training.store.manifest import read_manifest
from txnflow.training.tracking.locating import find_run, locate_model, split_alias
from txnflow.training.tracking.registry import CHAMPION, Registry, Version, check_alias, tracking_of


@dataclass(frozen=True)
class Move:
    alias: str
    version: Version
    previous: Version | None


def set_alias(home: Home, model: str, alias: str | None, name: str | None) -> Move:
    """The model is registered first if it is not yet."""
    check_alias(alias := CHAMPION if alias is None else alias)
    folder = locate_model(home, model)  # so that an alias never names files that are gone
    if alias == CHAMPION and "arms.json" not in read_manifest(folder).files:
        raise ConfigError(
            f"{model} has only a backbone, which cannot score, so it cannot be the champion. "
            "To pin it with pretrain.from, give it another alias: --alias backbone"
        )
    if run := find_run(home, model):
        registry, run_id = Registry(home, run.config.tracking, name or run.config.name), run.id
    elif name := name or (split_alias(model) or [None])[0]:
        registry, run_id = Registry(home, tracking_of(home, name), name), None
    else:
        raise ConfigError(f"{model} is a folder, which does not say under which name it goes. Add --name NAME.")
    version = registry.register(folder, run_id)
    return Move(alias, version, registry.move(alias, version))


def roll_back(home: Home, target: str, alias: str | None) -> Move:
    """`target` is NAME or NAME@ALIAS."""
    name, named = (target, alias) if alias else split_alias(target) or (target, CHAMPION)
    registry = Registry(home, tracking_of(home, name), name, create=False)
    return Move(named, *registry.roll_back(named))
