"""Fraud's arms and a target's, as functions of a table of features, and the words for their reasons."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import log_softmax

from txnflow.training.bundle.computing import device_of
from txnflow.training.bundle.folder import StoredModel
from txnflow.training.bundle.targets import StoredTarget
from txnflow.training.config import Config
from txnflow.training.evaluation.events import read_rows
from txnflow.training.evaluation.gbdt import gbdt_features
from txnflow.training.features.context import HABIT_EVENTS, HABITS
from txnflow.training.features.cutoffs import Cutoffs
from txnflow.training.features.meanings import PREVIOUS, column_names, meaning, plainly, sentence
from txnflow.training.features.prepared import Examples, Sequences
from txnflow.training.scoring.reasons import Explaining
from txnflow.training.scoring.running import Results


def feature_table(model: StoredModel, results: Results) -> pa.Table:
    rows, table = results.rows(), results.reader("id").read_all().select(["id"])
    features, folder = model.meanings.features, results.folder
    values = (
        gbdt_features(Sequences.open(folder), Examples.open(folder), rows)
        if len(rows)
        else np.zeros((0, len(features)))
    )
    for each, column in zip(features, values.T, strict=True):
        field = pa.field(each.name, pa.float32(), metadata={"meaning": each.meaning})
        table = table.append_column(field, pa.array(column, pa.float32(), from_pandas=True))
    return table


def explain_rows(model: StoredModel, config: Config, folder: Path, rows: np.ndarray) -> Explaining:
    """`folder` has the encoded events, and `rows` are sorted."""
    as_read = read_rows(folder, rows, config.data.field_columns).to_pydict()
    return explain_events(model, config, Sequences.open(folder), Examples.open(folder), rows, as_read)


def explain_events(
    model: StoredModel,
    config: Config,
    sequences: Sequences,
    examples: Examples,
    chosen: np.ndarray,
    as_read: Mapping[str, list[Any]],
) -> Explaining:
    """`as_read` has the chosen examples' columns, by alias."""
    rows, tokenizer = examples.rows(chosen), model.tokenizer
    table, typical = gbdt_features(sequences, examples, chosen), model.meanings.typical
    blend, entity = model.arms.choices.blends[model.arms.shipped], " and ".join(config.data.entity)
    names, fields, numbers = column_names(tokenizer, model.card.context), len(tokenizer.fields), len(tokenizer.numbers)
    if "finetuned" in blend.weights:
        from txnflow.training.engine.inference import embed_rows, head_logits

        def as_events(features: np.ndarray) -> dict[str, np.ndarray]:
            values = np.nan_to_num(features[:, :numbers])
            bins = [
                np.where(
                    np.isnan(features[:, at]),
                    0,
                    field.tokens(field.unscaled(values[:, at])),
                )
                for at, field in enumerate(tokenizer.numbers)
            ]
            tokens = np.column_stack([*bins, np.nan_to_num(features[:, numbers:fields])]).astype(np.int32)
            return {"tokens": tokens, "values": values, "context": features[:, 2 * fields : len(names)]}

        device, plain = device_of(config.runtime), as_events(typical[None])
        plain["tokens"][:, numbers - 1] = plain["values"][:, numbers - 1] = 0  # the first of its entity, with no gap
        lone = Sequences(np.zeros(1, np.int32), np.zeros(1, np.int64), plain["tokens"], plain["values"])
        table = np.column_stack([table, embed_rows(model.network, sequences, rows, device)])
        typical = np.append(typical, embed_rows(model.network, lone, np.zeros(1, np.int64), device))

    def output(features: np.ndarray, _: np.ndarray) -> np.ndarray:
        logits = {}
        if "gbdt" in blend.weights:
            logits["gbdt"] = model.arms.gbdt.logits(features[:, : len(names)], config.runtime.threads)
        if "finetuned" in blend.weights:
            logits["finetuned"] = head_logits(model.network, features[:, len(names) :], as_events(features))
        return blend.total(logits)

    columns = {column.name: column.alias for column in reversed(config.data.columns)}
    meanings = [meaning(n, tokenizer, entity) for n in names]
    place = {name: at for at, name in reversed(list(enumerate(names)))}

    def of_a_column(example: int, name: str) -> str:
        value, field = as_read[columns[name]][example] if name in columns else None, place.get(name, fields)
        habit, kind = name, tokenizer.fields[field].kind if field < fields else ""
        if kind == "gap":
            return _since(np.expm1(4 * (float(table[example, field]) + 2)), entity)
        if kind in ("hour", "weekday"):
            value = tokenizer.fields[field].describe(int(table[example, field]))
            habit = "time of day" if kind == "hour" else name
        said = f"{name} is {'missing' if value is None else f'{value:,.15g}' if isinstance(value, float) else value}"
        share = (
            table[example, at] if (at := place.get(f"{HABITS}{habit} in the last {HABIT_EVENTS} events")) else np.nan
        )
        if kind == "number":
            return f"{said}, above {share:.0%} of this {entity}'s recent events" if share >= 0.75 else said
        return f"{said}, like {share:.0%} of this {entity}'s recent events" if share <= 0.25 else said

    def say(example: int, group: str, telling: list[int]) -> str:
        if group == PREVIOUS:
            return f"this event after this {entity}'s recent ones"
        if group in columns or place.get(group, fields) < fields:
            return of_a_column(example, group)
        whose, row = group.rpartition(": ")[0], table[example]
        if any(
            np.isnan(row[at])
            for name, at in place.items()
            if name.startswith(f"{whose}: ") and name.endswith(" per event")
        ):
            telling = [at for at in telling if np.nan_to_num(row[at])]  # a busy group's detail is blank
        # A count of frauds is the plainest thing to say, and a value plainer than a lack.
        telling.sort(key=lambda at: (np.isnan(row[at]), not ("known frauds in" in names[at] and row[at] > 0)))
        if not telling:
            return f"{group.rpartition(': ')[2]} of this {entity if whose == 'entity' else whose}"
        return sentence(meanings[telling[0]], row[telling[0]], typical[telling[0]], tokenizer.amount_unit or 1, {})

    return Explaining(output, table, typical, meanings, say)


def _since(seconds: float, entity: str) -> str:
    if np.isnan(seconds):
        return f"this {entity} has had no event for 30 days or more"
    size, unit = next(
        (each for each in ((86400, "days"), (3600, "hours"), (60, "minutes")) if seconds >= 2 * each[0]), (1, "seconds")
    )
    return f"{plainly(round(seconds / size))} {unit} since this {entity}'s last event"


def explain_cutoffs(
    model: StoredModel, target: StoredTarget, config: Config, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray
) -> Explaining:
    """Of several classes, the likeliest is explained."""
    question, blend = target.question, target.arms.choices.blends[target.arms.shipped]
    table, typical, width = cutoffs.context[chosen], target.meanings.typical, len(question.context)
    if "finetuned" in blend.weights:
        from txnflow.training.engine.inference import head_answers, pooled_states

        states = pooled_states(target.network.to(device_of(config.runtime)), sequences, cutoffs, chosen)
        table, typical = np.column_stack([table, states]), np.append(typical, np.zeros_like(states[0]))

    def total(features: np.ndarray) -> np.ndarray:
        outputs = {}
        if "gbdt" in blend.weights:
            outputs["gbdt"] = target.arms.gbdt.logits(features[:, :width], config.runtime.threads)
        if "finetuned" in blend.weights:
            outputs["finetuned"] = head_answers(target.network, features[:, width:], features[:, :width])
        return blend.total(outputs)

    likeliest = total(table).argmax(axis=1) if question.classes else None

    def output(features: np.ndarray, examples: np.ndarray) -> np.ndarray:
        found = total(features)
        return found if likeliest is None else log_softmax(found, axis=1)[np.arange(len(found)), likeliest[examples]]

    meanings = [meaning(name, None) for name in question.context]
    fields = {
        field.name: field for field in (*model.tokenizer.numbers, *model.attributes.numbers, *question.columns.numbers)
    }

    def say(example: int, group: str, telling: list[int]) -> str:
        if group == PREVIOUS:
            return "the latest events, in their order"
        if not telling:  # a category of an attribute, or of the label file
            flags = (name for name, value in zip(question.context, table[example], strict=False) if value == 1)
            return next(
                (n.replace(": is ", " is ", 1) for n in flags if n.startswith(f"{group}: is ")),
                f"{group} is rare or missing",
            )
        at = telling[0]
        return sentence(meanings[at], table[example, at], typical[at], model.tokenizer.amount_unit or 1, fields)

    return Explaining(output, table, typical, meanings, say)
