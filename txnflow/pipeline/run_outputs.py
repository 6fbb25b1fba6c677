"""What a run copies from the store into its own folder, for people and programs to read."""

import json
import shutil
from pathlib import Path

from txnflow.evaluation.report.wording import stamp
from txnflow.features.prepared import JOINS, SEQUENCES
from txnflow.inference.bundle.writing import assemble_model, complete_model, copy_model
from txnflow.pipeline.plan import fetch_stage
from txnflow.store.files import replacing, replacing_folder, write_text
from txnflow.store.graph import METRICS, MODEL, REPORT, TARGETS, Node, final_result_folders
from txnflow.store.runs import Run
from txnflow.training.model.spec import WEIGHTS


def publish_result(run: Run, node: Node, folder: Path) -> None:
    """Copy a finished stage's predictions or report."""
    if not node.publishes:
        return
    destination = run.folder / node.publishes
    fetch_stage(run.home, folder, [destination.name])
    source = folder / destination.name
    if node.publishes == REPORT:
        write_text(destination, stamp(source.read_text("utf-8"), run.config.name, run.id))
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with replacing(destination) as temporary:
            shutil.copyfile(source, temporary)
    run.publish(node.publishes)


def publish_model(run: Run) -> None:
    """Once the stages before the report are done. A run that ends before it has a model gets its backbone instead."""
    outputs = run.outputs()
    shared: dict[str, Path] = {name: outputs[name] for name in ("prepare", "pretrain") if name in outputs}
    results = final_result_folders(outputs)
    if not results and "pretrain" not in shared:
        return
    for folder in results.values():
        fetch_stage(run.home, folder)
    if None in results and not run.config.targets:
        copy_model(results[None] / MODEL, run.folder / MODEL)
        write_text(run.folder / METRICS, (results[None] / METRICS).read_text("utf-8"))
    else:
        for folder in shared.values():
            fetch_stage(run.home, folder, [SEQUENCES, f"{JOINS}/", WEIGHTS])
        if results:
            assemble_model(run.folder / MODEL, run.config, shared, results)
            _merge_metrics(run.folder / METRICS, results)
        else:
            with replacing_folder(run.folder / MODEL) as draft:
                complete_model(draft, run.config, shared, shared["pretrain"].name)
    run.home.storage.publish_sealed(run.folder / MODEL, run.lock)
    run.publish(METRICS)


def _merge_metrics(path: Path, folders: dict[str | None, Path]) -> None:
    """Write fraud's metrics, if there are any, with each target's under `targets`."""
    by_task = {name: json.loads((folder / METRICS).read_bytes()) for name, folder in folders.items()}
    fraud = by_task.pop(None, None) or {"format": 1}
    write_text(path, json.dumps(fraud | {TARGETS: by_task}, indent=2, ensure_ascii=False) + "\n")
