"""Record what a release stores and answers. Run it with that release installed and `tests` on PYTHONPATH:

    python -m released.record project FORMAT FOLDER     # project.tar.xz, recorded.json and fields.txt
    python -m released.record outputs FORMAT            # outputs.json
    python -m released.record commands FORMAT           # adds exit codes and JSON keys to recorded.json

FORMAT is a folder such as `tests/released/format-2`. The project is built in FOLDER, which must not exist and is
deleted afterwards. Its path stays in the stored configs, so choose a neutral one.

Format 1 is older than reasons, `features` and `monitor`, so its `outputs.json` is from the release of format 2.
"""

import json
import re
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

from released import project
from released.surface import (
    command_output,
    model_output,
    outcome_of,
    public_interface,
    run_command,
    server_output,
    stored_predictions,
)
from support.released import Released

SINCE = "--since 2025-04-20"
FRAUD_OUTPUTS = [
    f"score payments.csv --model cards@champion {SINCE} -o out.parquet",
    f"score payments.csv --model cards@v1 {SINCE} --reasons 3 -o out.parquet",
    f"score payments.csv --model cards@v2 {SINCE} --top 10 --reasons 3 --columns merchant -o out.parquet",
    f"score payments.csv --model cards@v1 {SINCE} --alerts --by-entity --set evaluate.threshold=0.05 -o out.parquet",
    f"score payments.csv --model listed@latest --labels frauds.csv {SINCE} --reasons 2 -o out.parquet",
    "embed payments.csv --model cards@champion --since 2025-04-27 -o out.parquet",
    "embed payments.csv --model listed@latest --since 2025-04-27 -o out.parquet",
    f"embed payments.csv --model {{unlabelled}} --per entity {SINCE} -o out.parquet",
    "monitor payments.csv --model cards@v1 --since 2025-03-25 --as-of 2025-05-01 -o out.html",
    "monitor cents.csv --model cards@v1 --since 2025-03-25 --as-of 2025-05-01 -o out.html",
    "models",
]
TARGET_OUTPUTS = [
    "score payments.csv --model cards@champion --target churn --reasons 2 -o out.parquet",
    "score payments.csv --model shop@latest --target spend --at 2025-04-20 --reasons 2 -o out.parquet",
    "score payments.csv --model shop@latest --target default --entities applications.csv --reasons 2 -o out.parquet",
    "score payments.csv --model shop@latest --target segment --reasons 1 -o out.parquet",
    "score payments.csv --model cards@v1 --target churn --top 10 -o out.parquet",
    "embed payments.csv --model shop@latest --at 2025-01-10 -o out.parquet",
]
SERVER_OUTPUTS = ["log --model cards@champion -o out.parquet"]
# These run in order on one copy of the project. Those that need Prefect or a process of their own are listed apart.
COMMANDS = [
    "init payments.csv -o drafted.yaml",
    "check cards.yaml",
    "check shop.yaml",
    "status",
    "status {champion}",
    "status {targets}",
    "status {stopped}",
    "status {study}",
    "inspect {champion}",
    "promote {champion}",
    "promote cards --rollback",
    "promote {unlabelled} --alias backbone",
    "stage prepare cards.yaml",
    "stage label cards.yaml --target churn",
    "clean --keep 0",
    "rnu",
    "check cards.yaml --set sead=1",
    "check cards.yaml --set data.path=absent.csv",
    "check bare.yaml",
    "check bare.yaml --set data.path=dates.csv",
    "check bare.yaml --set data.path=numbers.csv --set data.amount=amount",
    "score payments.csv --model shop@latest --target absent -o out.parquet",
    "score payments.csv --model {unlabelled} -o out.parquet",
    "stage prepare cards.yaml --set pretrain.from={champion} --set model.width=16",
    "inspect damaged",
    "inspect newer",
    "run cards.yaml --home cards.yaml/home",
]
LONG_COMMANDS = [
    "run cards.yaml --until prepare",
    "resume",
    "run shop.yaml",
    "retrain cards.yaml --set promotion.margin=0.1",
    "study cards.yaml",
    "compare cards.yaml --steps 2 -a seed=0 -b seed=1",
    "run bare.yaml",
    "run cards.yaml --set finetune.lr=1e30 --set finetune.clip_norm=null",
]
SERVERS = ["ui --no-browser", "schedule cards.yaml --cron '0 2 1 1 *'", "serve --model cards@champion --port 0"]


def write_json(path, sections):
    """One line for each entry of a section, which keeps the file small and still searchable."""
    texts = []
    for name, section in sections.items():
        if isinstance(section, dict):
            entries = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
            texts.append(f' "{name}": {{\n{entries}\n }}')
        else:
            texts.append(f' "{name}": {json.dumps(section)}')
    path.write_text("{\n" + ",\n".join(texts) + "\n}\n")


@contextmanager
def working_copy(format_folder):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield Released.unpack(format_folder, Path(folder))


def anonymous(member):
    is_prefects = member.name.startswith(("./.txnflow/prefect", "./.txnflow/flow-runs"))
    return None if is_prefects else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def pack(format_folder):
    """Archives the working folder."""
    # Checkpoints are most of its size, so of the finished stages only the first run's keep theirs.
    first_run = min(Path(".txnflow/runs").glob("*/run.json"))
    kept_keys = {stage["key"] for stage in json.loads(first_run.read_text())["stages"].values()}
    for checkpoints in list(Path(".txnflow/store").glob("*/*/checkpoints")):
        if (checkpoints.parent / "manifest.json").exists() and checkpoints.parent.name not in kept_keys:
            shutil.rmtree(checkpoints)
    # MLflow notes where on this machine it found the release's code.
    for description in Path().glob(".txnflow/mlflow/artifacts/*/artifacts/model/MLmodel"):
        text = re.sub(r"/[^\s:/]\S*/(txnflow\.zip|mlflow_model\.py)", r"/srv/txnflow/\1", description.read_text())
        description.write_text(text)
    with tarfile.open(format_folder / "project.tar.xz", "w:xz", preset=9) as archive:
        archive.add(".", filter=anonymous)


def record_project(format_folder, folder):
    from support.fields import stored_fields

    format_folder.mkdir(exist_ok=True)
    folder.mkdir()
    with chdir(folder):
        answers, served = project.build()
        pack(format_folder)
    shutil.rmtree(folder)
    recorded = {
        "folder": str(folder),
        "runs": {name: answer["run"] for name, answer in answers.items()},
        "served": served,
    }
    write_json(format_folder / "recorded.json", recorded)
    (format_folder / "fields.txt").write_text("\n".join(sorted(stored_fields())) + "\n")


def record_outputs(format_folder):
    with working_copy(format_folder) as copy:
        runs = copy.recorded["runs"]
        lines = FRAUD_OUTPUTS + [f"status {run}" for run in runs.values()]
        lines += TARGET_OUTPUTS if "targets" in runs else []
        lines += SERVER_OUTPUTS if "served" in copy.recorded else []
        models = ["cards@v1", "listed@latest", *(["shop@latest"] if "targets" in runs else [])]
        outputs = {
            "commands": {line.format(**runs): command_output(copy, line.format(**runs)) for line in lines},
            "models": {model: model_output(model) for model in models},
        }
        if "served" in copy.recorded:
            outputs["server"] = server_output()
    write_json(format_folder / "outputs.json", outputs)


def ask_server(line):
    process = project.start(line)
    answer = json.loads(b"".join(iter(process.stdout.readline, b"}\n")) + b"}")
    process.terminate()
    process.wait()
    return 0, answer


def record_commands(format_folder):
    groups = [
        ("commands", COMMANDS, run_command),
        ("long", LONG_COMMANDS, run_command),
        ("servers", SERVERS, ask_server),
    ]
    recorded = json.loads((format_folder / "recorded.json").read_text())
    recorded["interface"] = public_interface()
    for group, templates, ask in groups:
        lines = [template.format(**recorded["runs"]) for template in templates]
        with working_copy(format_folder):
            recorded[group] = {line: outcome_of(*ask(line)) for line in lines}
    with working_copy(format_folder) as copy:
        copy.point_configs_here()
        recorded["resumed_runs"] = {}
        for name in project.STOPPED_RUNS:
            project.finish(f"resume {recorded['runs'][name]}")
            recorded["resumed_runs"][name] = stored_predictions(copy.run_folder(name))
    write_json(format_folder / "recorded.json", recorded)


if __name__ == "__main__":
    steps = {"project": record_project, "outputs": record_outputs, "commands": record_commands}
    steps[sys.argv[1]](*(Path(argument).absolute() for argument in sys.argv[2:]))
