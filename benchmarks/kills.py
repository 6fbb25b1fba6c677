"""A campaign of SIGKILLs: every run must end with the weights and predictions of an undisturbed one.

Kills fall at random moments once a stage's process is at work, or during a save, and hit the stage's child or
the whole command. A stage that has been killed `--per-stage` times may finish. The runs use dropout, Muon, fp16
with overflows, and both plateau actions.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from simulated import simulated_config

from txnflow.config import load_config
from txnflow.flows.connection import EmbeddedServer
from txnflow.pipeline.runner import run_stages
from txnflow.store.home import Home
from txnflow.store.job import read_live_status
from txnflow.store.progress import Progress
from txnflow.store.runs import Run

SETTINGS = [
    "model={width: 16, blocks: [conv, attention], heads: 2, kv_heads: 1, mlp_width: 32, window: 16}",
    "pretrain={steps: 600, batch_size: 8, dropout: 0.1, optimizer: muon, eval_every: 50, eval_batches: 2}",
    "pretrain.plateau={action: grow_batch, patience: 5, min_delta: 100}",
    "finetune={steps: 600, batch_size: 1, precision: fp16, lr: 0.03, eval_every: 50, dropout: 0.1}",
    "finetune.plateau={action: reduce_lr, patience: 3, max_actions: 9}",
    "runtime={threads: 1, checkpoint_every: 7, retries: 1000}",
]
COMPARED = {"pretrain": "model.safetensors", "finetune": "model.safetensors", "evaluate": "predictions.parquet"}
LONGEST_WAIT = {"ingest": 0.4, "prepare": 0.6, "pretrain": 0.3, "finetune": 0.3, "evaluate": 2.0, "report": 2.0}
WHOLE_COMMAND_SHARE, DURING_SAVE_SHARE = 0.25, 0.4


def results(run: Run) -> dict[str, bytes]:
    return {stage: Path(str(run.stage_folder(stage)), name).read_bytes() for stage, name in COMPARED.items()}


def stage_at_work(run: Run, since: float) -> tuple[str, Path] | None:
    for stage, record in run.record().stages.items():
        if record.status == "running" and record.key:
            folder = run.home.stage_folder(stage, record.key)
            live = read_live_status(folder)
            if live and live.written > since and (live.doing == "training" or stage not in ("pretrain", "finetune")):
                return stage, folder
    return None


def torment(run: Run, chance: random.Random, allowance: Counter[str], kills: Counter[str]) -> None:
    def start() -> psutil.Popen:
        command = [sys.executable, "-m", "txnflow", "resume", run.id, "--home", str(run.home.path)]
        return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    command, since = start(), time.time()
    while command.poll() is None:
        time.sleep(0.02)
        stage, folder = stage_at_work(run, since) or ("", Path())
        if allowance[stage] <= 0:
            continue
        family = command.children(recursive=True)
        time.sleep(chance.uniform(0, LONGEST_WAIT[stage]))
        writing = folder / "checkpoints" / ".writing"
        if stage in ("pretrain", "finetune") and chance.random() < DURING_SAVE_SHARE:
            deadline = time.monotonic() + 2
            while not writing.exists() and time.monotonic() < deadline:
                time.sleep(0.0005)
        whole = chance.random() < WHOLE_COMMAND_SHARE
        with suppress(psutil.NoSuchProcess, ValueError):  # the stage may have just ended
            [child] = [process for process in family if "txnflow.pipeline.child" in process.cmdline()]
            for process in [child, command] if whole else [child]:
                process.kill()
            time.sleep(0.05)
            allowance[stage] -= 1
            kills.update(
                ["in all", stage, "whole command" if whole else "child"] + ["during a save"] * writing.exists()
            )
            if whole:
                command.wait()
                command = start()
        since = time.time()
    if command.returncode:
        sys.exit(f"A run failed: {run.record().error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--per-stage", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, kills, runs, different = random.Random(arguments.seed), Counter[str](), 0, []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = load_config(simulated_config(folder, 10_000), SETTINGS)
        calm = Run.create(Home(folder / "calm"), config)
        run_stages(calm)
        pretrain, finetune = (
            Progress.read(Path(str(calm.stage_folder(s)), "progress.json")) for s in list(COMPARED)[:2]
        )
        exercised = {
            "batch increases": len(pretrain.batch_increases),
            "rate cuts": len(finetune.rate_cuts),
            "fp16 overflows": finetune.loss_scale.overflows,
        }
        if not all(exercised.values()):
            sys.exit(f"The settings no longer exercise everything: {exercised}")
        server = EmbeddedServer(calm.home)  # one for all the runs, which spares a start after each kill
        with server.using() as url:
            server.wait_until_ready(url)
            os.environ |= {"PREFECT_API_URL": f"{url}/api", "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
            while (left := arguments.kills - kills["in all"]) > 0:
                runs += 1
                run = Run.create(Home(folder / f"home-{runs}"), config)
                torment(
                    run, chance, Counter(dict.fromkeys(LONGEST_WAIT, min(arguments.per_stage, -(-left // 5)))), kills
                )
                different += [
                    f"run {runs}: {stage}" for stage in COMPARED if results(run)[stage] != results(calm)[stage]
                ]
    print(json.dumps({"kills": kills, "runs": runs, "in each run": exercised, "different": different}, indent=2))
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
