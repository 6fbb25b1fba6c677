"""What txnflow answers through its public surface, as JSON values. The recorder and the tests both ask in this way."""

import inspect
import json
import os
import shlex
import signal
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import typer

import txnflow
from released.project import LIVE_EVENTS, SERVED_MODEL, live_events
from txnflow.cli.main import app, execute

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_command(line):
    """The exit code and the JSON of a command line, run in this process."""
    with ExitStack() as stack:
        for number in STOP_SIGNALS:  # a training stage takes them over
            stack.callback(signal.signal, number, signal.getsignal(number))
        captured = stack.enter_context(tempfile.TemporaryFile("w+"))
        sys.stdout.flush()
        real_stdout = os.dup(1)
        stack.callback(os.close, real_stdout)
        stack.callback(os.dup2, real_stdout, 1)
        os.dup2(captured.fileno(), 1)
        with redirect_stdout(captured):
            exit_code = execute([*shlex.split(line), "--json"])
        captured.seek(0)
        return exit_code, json.load(captured)


def as_json(value):
    """With times as text, and floats cut to the eight digits that matter."""
    return json.loads(json.dumps(value, default=str), parse_float=lambda text: float(f"{float(text):.8g}"))


def write_payments_in_cents():
    """A broken export, for `monitor` to find."""
    payments = pd.read_csv("payments.csv")
    payments.loc[payments["time"] >= "2025-03-25", "amount"] *= 100
    payments.to_csv("cents.csv", index=False)


def command_output(copy, line):
    """A command's JSON, and the table that it wrote."""
    Path("out.parquet").unlink(missing_ok=True)
    if "cents.csv" in line:
        write_payments_in_cents()
    exit_code, answer = run_command(line)
    assert exit_code == 0 or answer.get("healthy") is False, answer  # an unhealthy `monitor` exits with 3
    answer = json.loads(json.dumps(answer).replace(str(copy.folder), copy.recorded["folder"]))
    table = pq.read_table("out.parquet").to_pydict() if line.endswith("out.parquet") else None
    return as_json({"json": answer, "table": table})


def model_output(name):
    model = txnflow.load_model(name)
    targets = {
        target_name: {"kind": target.kind, "classes": target.classes, "shipped": target.shipped}
        for target_name, target in model.targets.items()
    }
    output = {"key": model.key, "shipped": model.shipped, "threshold": model.threshold, "targets": targets}
    output["categorical"] = model.config.data.categorical
    if model.shipped:
        labels = "frauds.csv" if model.config.data.label_file else None
        output["features"] = model.features("payments.csv", labels=labels, since="2025-04-29").to_pydict()
    return as_json(output)


def server_output():
    """What a server answers when it starts from the stored state, with no history."""
    events = live_events()
    with txnflow.Scorer(SERVED_MODEL) as scorer:
        output = {
            "repeated": scorer.score(events[: LIVE_EVENTS // 2], reasons=2),
            "new": scorer.score(events[LIVE_EVENTS // 2 :], reasons=2),
            "labels": scorer.label([{"id": events[6]["transaction_id"], "label": 1}, {"id": 10**9, "label": 1}]),
            "target": scorer.target("churn", sorted({event["customer"] for event in events})),
        }
    return as_json(output)


def stored_predictions(run_folder):
    """The test predictions of fraud and of each target, by their path in the run's folder."""
    files = sorted(run_folder.rglob("predictions.parquet"))
    return as_json({str(file.relative_to(run_folder)): pq.read_table(file).to_pydict() for file in files})


def typed_keys(value, path=""):
    """Every key of a JSON value, with the type of what it holds."""
    if isinstance(value, dict):
        return {typed for key, inner in value.items() for typed in typed_keys(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {f"{path}: list"} | {typed for inner in value for typed in typed_keys(inner, f"{path}[]")}
    return {f"{path}: {type(value).__name__}"}


def outcome_of(exit_code, answer):
    return {"exit_code": exit_code, "kind": answer.get("error", {}).get("kind"), "keys": sorted(typed_keys(answer))}


def public_interface():
    """The public names, the options of each command, and the parameters of the public functions and flows."""
    from txnflow.flows import retraining, scoring, study, training

    functions = {
        "load_model": txnflow.load_model,
        "load_config": txnflow.load_config,
        "txnflow.train": txnflow.train,
        "train": training.train.fn,
        "retrain": retraining.retrain.fn,
        "score": scoring.score.fn,
        "monitor": scoring.monitor.fn,
        "study": study.study.fn,
    }
    for method in ("score", "embed", "features"):
        functions[f"Model.{method}"] = getattr(txnflow.Model, method)
    for method in ("__init__", "score", "label", "target", "close"):
        functions[f"Scorer.{method}"] = getattr(txnflow.Scorer, method)

    entries = {f"txnflow.{name}" for name in txnflow.__all__ if hasattr(txnflow, name)}
    for name, function in functions.items():
        for index, parameter in enumerate(inspect.signature(function).parameters.values()):
            position = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {index}"
            entries.add(f"{name}({parameter.replace(annotation=parameter.empty)}){position}")
    for name, command in typer.main.get_command(app).commands.items():
        entries |= {f"{name} {word}" for option in command.params for word in (*option.opts, *option.secondary_opts)}
    return sorted(entries)
