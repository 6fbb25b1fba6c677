"""The config: pydantic models over YAML."""

from txnflow.training.config.loading import dump_config, load_config, parse_config
from txnflow.training.config.root import Config

__all__ = ["Config", "dump_config", "load_config", "parse_config"]
