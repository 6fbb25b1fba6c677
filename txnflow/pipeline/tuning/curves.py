"""How a trial's network does on validation while it is being fine-tuned, wherever that runs."""

from itertools import accumulate
from pathlib import Path

from txnflow.config.targets import direction
from txnflow.store.checkpoints import is_checkpoint, step_of
from txnflow.store.graph import CHECKPOINTS
from txnflow.store.home import Home
from txnflow.store.progress import JOURNAL, read_journal

_FRAUD_LOSS = "validation/calibrated_loss"


def validation_curve(home: Home, finetune: Path, target: str | None, metric: str) -> list[float]:
    """The best so far, at each validation, of the figure by which fine-tuning picks its step. Higher is better."""
    name, sign = (f"validation/{metric}", direction(metric)) if target else (_FRAUD_LOSS, -1)
    figures = (entry["metrics"].get(name) for entry in read_journal(_journal_folder(home, finetune)))
    return list(accumulate((sign * figure for figure in figures if figure is not None), max))


def _journal_folder(home: Home, finetune: Path) -> Path:
    """Until a stage on another machine ends, a bucket has its journal only in its checkpoints."""
    if not home.uri or (finetune / JOURNAL).exists():
        return finetune
    folders = {file.parent for file in home.storage.files(finetune / CHECKPOINTS) if file.name == JOURNAL}
    checkpoints = [folder for folder in folders if is_checkpoint(folder) and folder.parent == finetune / CHECKPOINTS]
    newest = max(checkpoints, key=step_of, default=finetune)
    home.storage.fetch_file(newest / JOURNAL)
    return newest
