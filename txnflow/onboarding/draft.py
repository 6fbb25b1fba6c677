"""The config that `init` proposes: its settings, the reasons for them, and its text."""

import textwrap
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import yaml

from txnflow.config.data import DataConfig
from txnflow.data.headers import quoted

if TYPE_CHECKING:
    from txnflow.onboarding.sample import ColumnProfile

KEY_ROLES = ("id", "entity", "time", "amount", "label", "updated_at")
FIELD_ROLES = ("numeric", "categorical", "text", "counterparties")
_COMMENT_COLUMN = 36
_COMMENTS = {
    "path": "relative to this file",
    "id": "unique per event",
    "entity": "whose history an event belongs to; never an input",
    "amount": "a numeric field, which also weighs the money caught",
    "counterparties": "get features from their recent events and known frauds",
    "label": "empty means unknown",
    "label_delay": "how long until a label can be trusted",
}


@dataclass
class Draft:
    name: str
    data: dict[str, Any] = field(default_factory=dict)
    split: dict[str, Any] = field(default_factory=dict)
    targets: dict[str, dict[str, Any]] = field(default_factory=dict)
    fixed_keys: frozenset[str] = frozenset()
    """The settings of `data` that the user has fixed."""
    guesses: dict[str, str] = field(default_factory=dict)
    """What the user should check about each setting that the table cannot confirm."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Columns that reach no model, and why."""
    split_notes: list[str] = field(default_factory=list)
    target_notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def propose(self, key: str, value: Any, guess: str | None = None) -> None:
        """Set a setting of `data`, unless the user has. `guess` says why it is uncertain."""
        if key not in self.data and value not in (None, []):
            self.data[key] = value
            if guess:
                self.mark_guess(key, guess)

    def choose(self, key: str, candidates: list["ColumnProfile"], guess: str | None = None) -> None:
        """Propose the first of the columns. If there are others, that is a guess which names them."""
        if candidates and key not in self.data:
            self.propose(key, candidates[0].name, guess)
            if others := ", ".join(quoted(column.name) for column in candidates[1:4]):
                self.mark_guess(key, f"{others} could be the {key} too")

    def assign(self, key: str, name: str) -> None:
        """Give a role to a column that was taken for a field, or was left out."""
        self.propose(key, name)
        self.drop_field(name, "")
        self.left_out.pop(name, None)

    def drop_field(self, name: str, reason: str) -> None:
        for role in set(FIELD_ROLES) - self.fixed_keys:
            self.propose(role, [field for field in self.data.pop(role, []) if field != name])
        if name not in self.columns():
            self.left_out[name] = reason

    def mark_guess(self, key: str, reason: str) -> None:
        if key in self.data and key not in self.fixed_keys:
            self.guesses[key] = f"{self.guesses[key]}; {reason}" if key in self.guesses else reason

    def columns(self, *keys: str) -> list[str]:
        """The columns that these settings name, or by default all that have a role."""
        settings = (self.data.get(key) or [] for key in keys or (*KEY_ROLES, *FIELD_ROLES))
        return [name for names in settings for name in ([names] if isinstance(names, str) else names)]

    def unassigned(self, profiles: dict[str, "ColumnProfile"]) -> list["ColumnProfile"]:
        """The columns that have no role yet, and are not left out."""
        assigned = {*self.columns(), *self.left_out}
        return [column for name, column in profiles.items() if name not in assigned]

    def ordered(self) -> dict[str, Any]:
        return {key: self.data[key] for key in sorted(self.data, key=[*DataConfig.model_fields].index)}

    def text(self) -> str:
        lines = ["# Written by `txnflow init`. Look over the lines marked GUESS, then run `txnflow check` on it."]
        lines += [f"name: {inline_yaml(self.name)}", "", "data:"]
        for key, value in self.ordered().items():
            comment = f"GUESS: {self.guesses[key]}" if key in self.guesses else _COMMENTS.get(key)
            setting = f"  {key}: {inline_yaml(value)}"
            if comment and (len(comment) + max(len(setting), _COMMENT_COLUMN) > 105 or not comment.isprintable()):
                lines += [*_comment(comment, "  "), setting]
            else:
                lines.append(f"{setting:{_COMMENT_COLUMN - 2}}  # {comment}" if comment else setting)
        if self.left_out:
            lines += ["", "# Left out. Only the columns named above reach a model."]
            lines += [f"#   {quoted(name)}: {reason}" for name, reason in self.left_out.items()]
        if self.targets or self.target_notes:
            lines += ["", *(line for note in self.target_notes for line in _comment(note))]
        if self.targets:
            lines += [*_comment(f"GUESS: {self.guesses['targets']}"), "targets:"]
            lines += [f"  {name}: {inline_yaml(target)}" for name, target in self.targets.items()]
        lines += ["", *(line for note in self.split_notes for line in _comment(note))]
        if self.split:
            lines += ["split:", *(f"  {key}: {inline_yaml(value)}" for key, value in self.split.items())]
        lines += ["", "model:", f"{'  size: tiny':{_COMMENT_COLUMN}}# or small or base, which need a GPU"]
        return "\n".join(lines) + "\n"


def inline_yaml(value: Any) -> str:
    """YAML on one line. Text is quoted unless every YAML reader would take it for the same text."""
    options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True, "width": 2**31}
    text = yaml.safe_dump([value], **options).strip()
    # Only double quotes keep a line break on the line.
    return (text if text.isprintable() else yaml.safe_dump([value], default_style='"', **options).strip())[1:-1]


def _comment(text: str, indent: str = "") -> list[str]:
    text = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(text, 108, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
