"""YAML read as text. The setting, not YAML 1.1, decides whether `yes`, `010` or `1e-3` is a word or a number."""

from typing import Any

import yaml

from txnflow.training.errors import ConfigError
from txnflow.training.text import encoding_of

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


class _TextLoader(yaml.SafeLoader):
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
