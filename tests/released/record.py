"""Record what a release stores and prints: `python record.py FOLDER OUTPUT`, with that release installed.

FOLDER must not exist. Its path stays in the stored configs, so choose a neutral one. OUTPUT gets the folder, less
Prefect's own database, as `project.tar.xz`, and what the release said as `recorded.json`.
"""

import inspect
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

CONFIG = """\
name: cards
data:
  path: payments.csv
  id: transaction_id
  entity: customer
  time: time
  amount: amount
  categorical: [category, channel, country]
  counterparties: [merchant]
  label: is_fraud
split: {validation: 20d, test: 20d}
model: {width: 8, blocks: [conv, attention], heads: 2, kv_heads: 1, mlp_width: 16, window: 16}
pretrain: {steps: 20, batch_size: 8, eval_every: 10, dropout: 0.1}
finetune: {steps: 20, batch_size: 8, eval_every: 10, head_width: 8}
evaluate: {resamples: 20, gbdt: {max_trees: 20}}
promotion: {enabled: true}
study: {seeds: 1, label_shares: [1], controls: []}
runtime: {device: cpu, threads: 1, checkpoint_every: 20, keep_checkpoints: 2}
"""
BROKEN = {
    "twice.csv": "transaction_id,customer,time\n1,a,2025-01-13\n1,b,2025-01-14\n",
    "dates.csv": "transaction_id,customer,time\n1,a,03/04/2025\n",
    "numbers.csv": 'transaction_id,customer,time,amount\n1,a,2025-01-13,"1,234"\n',
    "bare.yaml": "data: {path: twice.csv, id: transaction_id, entity: customer, time: time}\n",
    "damaged/manifest.json": "{",
    "newer/manifest.json": '{"format": 1000}',
}
RUNS = {
    "champion": "retrain cards.yaml",
    "pinned": "run cards.yaml --set pretrain.from=cards@champion --set finetune.lr=0.02",
    "label_file": "run cards.yaml --set data.label_file={path:\\ frauds.csv,id:\\ transaction_id} "
    "--set split.label_share=0.9 --set pretrain.steps=0 --set name=listed",
    "unlabelled": "run cards.yaml --set data.label=null --set name=backbone",
    "study": "study cards.yaml",
}
STOPPED = "run cards.yaml --set finetune.steps=150 --set finetune.eval_every=50 --set name=long"
# These run on a copy of the project. Those that need Prefect or a process of their own are listed apart.
COMMANDS = [
    "init payments.csv -o drafted.yaml",
    "check cards.yaml",
    "status",
    "status {champion}",
    "status {stopped}",
    "status {study}",
    "inspect {champion}",
    "score payments.csv --model cards@champion --since 2025-04-20 -o scores.csv",
    "embed payments.csv --model {unlabelled} --per entity -o vectors.parquet",
    "promote {pinned}",
    "promote cards --rollback",
    "stage prepare cards.yaml",
    "clean --keep 0",
    "rnu",
    "check cards.yaml --set sead=1",
    "check cards.yaml --set data.path=absent.csv",
    "check bare.yaml",
    "check bare.yaml --set data.path=dates.csv",
    "check bare.yaml --set data.path=numbers.csv --set data.amount=amount",
    "stage prepare cards.yaml --set pretrain.from={champion} --set model.width=16",
    "inspect damaged",
    "inspect newer",
    "run cards.yaml --home cards.yaml/home",
]
LONG_COMMANDS = [
    "run cards.yaml --until prepare",
    "resume",
    "retrain cards.yaml --set promotion.margin=0.1",
    "study cards.yaml",
    "compare cards.yaml --steps 2 -a seed=0 -b seed=1",
    "run bare.yaml",
    "run cards.yaml --set finetune.lr=1e30 --set finetune.clip_norm=null",
]
SERVERS = ["ui --no-browser", "schedule cards.yaml --cron '0 2 1 1 *'"]


def shape(value, path=""):
    """Every key of a JSON value, with the type of what it holds."""
    if isinstance(value, dict):
        return {found for key, inner in value.items() for found in shape(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {f"{path}: list"} | {found for inner in value for found in shape(inner, f"{path}[]")}
    return {f"{path}: {type(value).__name__}"}


def said(code, answer):
    return {"exit_code": code, "kind": answer.get("error", {}).get("kind"), "keys": sorted(shape(answer))}


def interface():
    """The options of each command, and the parameters of the public functions and flows."""
    import typer

    import txnflow
    from txnflow.cli.main import app
    from txnflow.flows import retraining, scoring, study, training

    functions = [txnflow.load_model, txnflow.load_config, txnflow.Model.score, txnflow.Model.embed]
    functions += [flow.fn for flow in (training.train, retraining.retrain, scoring.score, study.study)]
    found = {f"txnflow.{name}" for name in txnflow.__all__}
    for function in functions:
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            where = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {place}"
            found.add(f"{function.__qualname__}({parameter.replace(annotation=parameter.empty)}){where}")
    for name, command in typer.main.get_command(app).commands.items():
        found |= {f"{name} {word}" for option in command.params for word in (*option.opts, *option.secondary_opts)}
    return sorted(found)


def start(line):
    return subprocess.Popen([sys.executable, "-m", "txnflow", *shlex.split(line), "--json"], stdout=subprocess.PIPE)


def ask(line):
    process = start(line)
    answer = json.load(process.stdout)
    return process.wait(), answer


def ask_server(line):
    process = start(line)
    answer = json.loads(b"".join(iter(process.stdout.readline, b"}\n")) + b"}")
    process.terminate()
    process.wait()
    return 0, answer


def stop_in_finetuning(line):
    checkpoints = ".txnflow/store/finetune/*/checkpoints/step-*"
    before, process = len(list(Path().glob(checkpoints))), start(line)
    while len(list(Path().glob(checkpoints))) == before:
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    answer = json.load(process.stdout)
    assert answer["stages"]["finetune"]["status"] == "stopped", answer
    return answer


def record(folder, output):
    import pyarrow.parquet as pq

    from txnflow.training.onboarding.simulator import simulate

    folder.mkdir()
    os.chdir(folder)
    simulate(Path("payments.csv"), 1000, customers=25, label_file=Path("frauds.csv"))
    for name, text in (BROKEN | {"cards.yaml": CONFIG}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    runs = {name: ask(line)[1]["run"] for name, line in RUNS.items()}
    stopped = stop_in_finetuning(STOPPED)
    runs["stopped"] = stopped["run"]

    def anonymous(member):
        is_prefects = member.name.startswith("./.txnflow/prefect")
        return None if is_prefects else member.replace(uname="", gname="", deep=False)

    shutil.rmtree(".txnflow/flow-runs")
    with tarfile.open(output / "project.tar.xz", "w:xz") as archive:
        archive.add(".", filter=anonymous)

    recorded = {"folder": str(folder), "runs": runs, "interface": interface()}
    for group, lines, how in (
        ("commands", COMMANDS, ask),
        ("long", LONG_COMMANDS, ask),
        ("servers", SERVERS, ask_server),
    ):
        recorded[group] = {line.format(**runs): said(*how(line.format(**runs))) for line in lines}
    resumed = ask(f"resume {runs['stopped']}")[1]
    recorded["resumed"] = pq.read_table(Path(resumed["run_dir"], "predictions.parquet")).to_pydict()
    (output / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    record(*(Path(argument).absolute() for argument in sys.argv[1:]))
