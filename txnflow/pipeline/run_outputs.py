"""What a run copies from the store into its own folder, for people and programs to read."""

import json
import shutil
from pathlib import Path

from txnflow.inference.bundle.writing import assemble_model, complete_model, copy_model
from txnflow.store.files import replacing, replacing_folder, write_text
from txnflow.store.graph import METRICS, MODEL, REPORT, TARGETS, Node, final_result_folders
from txnflow.store.runs import Run


def publish(run: Run, node: Node, folder: Path, nodes_to_run: list[Node]) -> None:
    """A run that ends before it has a model gets its backbone."""
    outputs = run.outputs() | {node.name: folder}
    shared: dict[str, Path] = {name: outputs[name] for name in ("prepare", "pretrain") if name in outputs}
    for name in node.publishes:
        source, target = folder / Path(name).name, run.folder / name
        if name in (MODEL, METRICS) and run.config.targets:
            evaluated = final_result_folders(outputs)
            if name == MODEL:
                assemble_model(target, run.config, shared, evaluated)
            else:
                _merge_metrics(target, evaluated)
        elif name == MODEL:
            copy_model(source, target)
        elif name == REPORT:
            from txnflow.evaluation.report.wording import stamp

            write_text(target, stamp(source.read_text("utf-8"), run.config.name, run.id))
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as temporary:
                shutil.copyfile(source, temporary)
    if node.name == "pretrain" and not any(MODEL in other.publishes for other in nodes_to_run):
        with replacing_folder(run.folder / MODEL) as draft:
            complete_model(draft, run.config, shared, folder.name)


def _merge_metrics(path: Path, evaluated: dict[str | None, Path]) -> None:
    """Fraud's figures, if there are any, with each target's under `targets`."""
    found = {name: json.loads((folder / METRICS).read_bytes()) for name, folder in evaluated.items()}
    whole = found.pop(None, None) or {"format": 1}
    write_text(path, json.dumps(whole | {TARGETS: found}, indent=2, ensure_ascii=False) + "\n")
