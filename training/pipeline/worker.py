"""The entry point of a stage's child process, and of each worker that torchrun starts for it.

Its argument is a folder that holds the plan, and takes the result or the failure.
"""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from txnflow.training.errors import TxnflowError
from txnflow.training.pipeline.execution import execute
from txnflow.training.pipeline.failures import DISK_FULL, Failure, explain
from txnflow.training.pipeline.plan import Plan
from txnflow.training.store.files import Lock

PLAN = "plan.json"
RESULT = "result.json"
PARENT_LOCK = "parent.lock"


def main(attempt: Path) -> int:
    # Until a stage asks to save first, a signal ends it at once: nothing that it has half written counts.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=(Lock(attempt / PARENT_LOCK), os.getppid()), daemon=True).start()
    # Importing torch makes a million objects that stay, and by default they are searched for cycles again and again.
    gc.set_threshold(100_000)
    plan = Plan.model_validate_json((attempt / PLAN).read_bytes())
    try:
        if result := execute(plan):
            result.write(attempt / RESULT, durable=False)
        return 0
    except Exception as error:
        explained = explain(error, plan.stage, plan.folder)
        failure = explained or TxnflowError(f"{plan.stage} failed with {type(error).__name__}: {error}")
        try:
            Failure.of(failure).write(attempt / f"failure-{os.environ.get('RANK', '0')}.json", durable=False)
            if explained is not error:
                traceback.print_exc()
        except OSError:
            return DISK_FULL
        return failure.exit_code


def _end_with_parent(lock: Lock, parent: int) -> None:
    """Under torchrun the parent is torchrun, and the lock tells of the process that started that."""
    while lock.is_held() and os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    code = main(Path(sys.argv[1]))
    # Everything is on disk, and tearing torch down takes most of a second.
    os._exit(code)
