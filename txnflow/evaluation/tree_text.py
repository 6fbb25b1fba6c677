"""LightGBM's text format, in which trees are stored."""

import re
from collections.abc import Sequence

import lightgbm as lgb


def identifiers(names: Sequence[str]) -> list[str]:
    """LightGBM takes no spaces or punctuation, and no name twice."""
    plain = [re.sub(r"\W+", "_", name).strip("_") or "_" for name in names]
    return [f"{name}__{place}" if plain.count(name) > 1 else name for place, name in enumerate(plain)]


def as_text(booster: lgb.Booster, trees: int | None = None) -> str:
    """The same whatever the number of threads that fitted them."""
    return re.sub(r"\[num_threads: -?\d+\]", "[num_threads: 0]", booster.model_to_string(trees))


def averaged(texts: Sequence[str]) -> str:
    """One model with the trees of all, each with its values divided by the number of models."""
    if len(texts) == 1:
        return texts[0]

    def divided(line: re.Match[str]) -> str:
        return line[1] + " ".join(repr(float(value) / len(texts)) for value in line[2].split())

    sections = [re.split(r"^(?:Tree=\d+|end of trees)\n", text, flags=re.MULTILINE) for text in texts]
    header, *_, footer = sections[0]
    trees = [tree for parts in sections for tree in parts[1:-1]]
    body = "".join(f"Tree={number}\n{tree}" for number, tree in enumerate(trees))
    body = re.sub(r"^(leaf_value=|internal_value=)(.*)$", divided, body, flags=re.MULTILINE)
    header = re.sub(r"tree_sizes=.*\n", "", header)
    # LightGBM writes it out again with the trees' sizes and the features' importances.
    return as_text(lgb.Booster(model_str=f"{header}{body}end of trees\n{footer}"))
