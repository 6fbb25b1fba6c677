"""What a run copies from the store into its own folder, for people and programs to read."""

import json
import shutil
from pathlib import Path

from txnflow.evaluation.report.wording import stamp
from txnflow.inference.bundle.writing import assemble_model, complete_model, copy_model
from txnflow.store.files import replacing, replacing_folder, write_text
from txnflow.store.graph import METRICS, MODEL, REPORT, TARGETS, Node, final_result_folders
from txnflow.store.runs import Run


def publish(run: Run, node: Node, folder: Path, nodes_to_run: list[Node]) -> None:
    """Copy a finished stage's results. A run that ends before it has a model gets its backbone instead."""
    outputs = run.outputs() | {node.name: folder}
    shared: dict[str, Path] = {name: outputs[name] for name in ("prepare", "pretrain") if name in outputs}
    for name in node.publishes:
        source = folder / Path(name).name
        destination = run.folder / name
        if name == METRICS and run.config.targets:
            _merge_metrics(destination, final_result_folders(outputs))
        elif name == MODEL and run.config.targets:
            assemble_model(destination, run.config, shared, final_result_folders(outputs))
        elif name == MODEL:
            copy_model(source, destination)
        elif name == REPORT:
            write_text(destination, stamp(source.read_text("utf-8"), run.config.name, run.id))
        else:
            destination.parent.mkdir(parents=True, exist_ok=True)
            with replacing(destination) as temporary:
                shutil.copyfile(source, temporary)
    if node.name == "pretrain" and not any(MODEL in other.publishes for other in nodes_to_run):
        with replacing_folder(run.folder / MODEL) as draft:
            complete_model(draft, run.config, shared, folder.name)


def _merge_metrics(path: Path, folders: dict[str | None, Path]) -> None:
    """Write fraud's metrics, if there are any, with each target's under `targets`."""
    by_task = {name: json.loads((folder / METRICS).read_bytes()) for name, folder in folders.items()}
    fraud = by_task.pop(None, None) or {"format": 1}
    write_text(path, json.dumps(fraud | {TARGETS: by_task}, indent=2, ensure_ascii=False) + "\n")
