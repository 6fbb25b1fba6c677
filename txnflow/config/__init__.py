"""The config: pydantic models over YAML."""

from txnflow.config.loading import dump_config, load_config, parse_config
from txnflow.config.root import Config

__all__ = ["Config", "dump_config", "load_config", "parse_config"]
