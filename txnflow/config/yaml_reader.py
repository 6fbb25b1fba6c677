"""YAML as plain data, within limits that no real config reaches."""

import re
from typing import Any

import yaml

from txnflow.errors import ConfigError, shortened
from txnflow.text import encoding_of

MOST_BYTES = 1_000_000
MOST_VALUES = 20_000
MOST_LEVELS = 20
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


class _TooLarge(Exception):
    pass


def _check_limits(levels: int, values: int, characters: int = 0) -> None:
    if levels > MOST_LEVELS:
        raise _TooLarge(f"is nested deeper than the limit of {MOST_LEVELS} levels")
    if values > MOST_VALUES:
        raise _TooLarge(f"has more than the limit of {MOST_VALUES:,} values")
    if characters > MOST_BYTES:
        raise _TooLarge(f"is longer than the limit of {MOST_BYTES:,} characters")


class _TextLoader(yaml.SafeLoader):
    """The setting, not YAML 1.1, decides whether `yes`, `010` or `1e-3` is a word or a number."""

    _levels = _values = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._levels += 1
        self._values += 1
        _check_limits(self._levels, self._values)
        node = super().compose_node(parent, index)
        self._levels -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases multiply, and may hold themselves, so the document is measured again as they spell it out."""
        pending = [(node, 1)]
        values = 0
        characters = 0
        while pending:
            inner, level = pending.pop()
            values += 1
            if isinstance(inner, yaml.ScalarNode):
                characters += len(inner.value)
                if re.search("[\0\ud800-\udfff]", inner.value):
                    raise yaml.MarkedYAMLError(problem="an escape gives no character", problem_mark=inner.start_mark)
            elif isinstance(inner, yaml.SequenceNode):
                pending += [(item, level + 1) for item in inner.value]
            else:
                pending += [(item, level + 1) for pair in inner.value for item in pair]
            _check_limits(level, values, characters)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):  # PyYAML trusts a tag
            problem = f"the value is no !!{node.tag.rpartition(':')[2]}, and settings need no tags"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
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
    if len(text) > MOST_BYTES:
        raise ConfigError(
            f"{origin} is larger than a config's limit of {MOST_BYTES:,} bytes. "
            "If it is a table, write a config for it: txnflow init DATA"
        )
    try:
        return yaml.load(text.decode(encoding_of(text)) if isinstance(text, bytes) else text, _TextLoader)
    except _TooLarge as limit:
        raise ConfigError(
            f"{origin} {limit}, counting each alias (*name) as what it stands for. Write the settings out plainly."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(
            f"{origin}{line}: {shortened(error.problem)}. Fix the YAML: set each key once, indent with spaces, "
            "and quote a value that holds any of % : # [ ] { } * ?"
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise ConfigError(f"{origin} is not a YAML config. To write one for a table: txnflow init DATA") from None
