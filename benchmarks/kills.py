"""Send runs SIGKILL at random: each must end with the weights and predictions of an undisturbed one.

Kills fall at random moments once a stage's process is working, or during a save, and hit the stage's child or
the whole command. A stage that has been killed `--per-stage` times may finish. The runs use dropout, Muon, fp16
with overflows, and both plateau actions.

With `--deployed`, whole workers of a deployed run are destroyed instead. That needs SeaweedFS's `weed` on the PATH.
"""

import argparse
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from deployed_kills import run_campaign
from simulated import simulated_config

from txnflow.config import load_config
from txnflow.flows.connection import EmbeddedServer
from txnflow.pipeline.child import PROCESS_NAME
from txnflow.pipeline.runner import run_stages
from txnflow.store.checkpoints import checkpoints_in
from txnflow.store.home import Home
from txnflow.store.job import read_live_status
from txnflow.store.progress import Progress
from txnflow.store.runs import Run

# No validation gains as much as `min_delta`, so the plateau actions happen however a CPU rounds.
SETTINGS = [
    "model={width: 16, blocks: [conv, attention], heads: 2, kv_heads: 1, mlp_width: 32, window: 16}",
    "pretrain={steps: 600, batch_size: 8, dropout: 0.1, optimizer: muon, eval_every: 50, eval_batches: 2}",
    "pretrain.plateau={action: grow_batch, patience: 5, min_delta: 100}",
    "finetune={steps: 600, batch_size: 1, precision: fp16, lr: 0.1, clip_norm: null, eval_every: 50, dropout: 0.1}",
    "finetune.plateau={action: reduce_lr, patience: 3, min_delta: 100, max_actions: 9}",
    "runtime={threads: 1, checkpoint_every: 7, retries: 1000}",
]
LONGEST_WAIT = {
    "ingest": 0.4,
    "prepare": 0.6,
    "pretrain": 0.3,
    "finetune": 0.3,
    "baseline": 1.0,
    "evaluate": 2.0,
    "report": 2.0,
}
WHOLE_COMMAND_SHARE = 0.25
DURING_SAVE_SHARE = 0.4


def stage_file(run: Run, stage: str, name: str) -> Path:
    return Path(str(run.stage_folder(stage)), name)


def compared_files(run: Run) -> list[Path]:
    """Relative to the home. A stage's output has its best step's weights, so only its last checkpoint covers all."""
    files = [stage_file(run, "evaluate", "predictions.parquet")]
    for stage in ("pretrain", "finetune"):
        weights = stage_file(run, stage, "model.safetensors")
        last_checkpoint = checkpoints_in(weights.parent)[-1]
        files += [weights, last_checkpoint / "model.safetensors", last_checkpoint / "optimizers.safetensors"]
    return [file.relative_to(run.home.path) for file in files]


def running_stage(run: Run, since: float) -> tuple[str, Path] | None:
    for stage, record in run.record().stages.items():
        if record.status == "running" and record.key:
            folder = run.home.stage_folder(stage, record.key)
            live = read_live_status(folder)
            if live and live.written > since and (live.doing == "training" or stage not in ("pretrain", "finetune")):
                return stage, folder
    return None


def run_with_kills(run: Run, rng: random.Random, kills_allowed: Counter[str], kills: Counter[str]) -> None:
    def start() -> psutil.Popen:
        command = [sys.executable, "-m", "txnflow", "resume", run.id, "--home", str(run.home.path)]
        return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    command = start()
    since = time.time()
    while command.poll() is None:
        time.sleep(0.02)
        stage, folder = running_stage(run, since) or ("", Path())
        if kills_allowed[stage] <= 0:
            continue
        descendants = command.children(recursive=True)
        time.sleep(rng.uniform(0, LONGEST_WAIT[stage]))
        writing = folder / "checkpoints" / ".writing"
        if stage in ("pretrain", "finetune") and rng.random() < DURING_SAVE_SHARE:
            deadline = time.monotonic() + 2
            while not writing.exists() and time.monotonic() < deadline:
                time.sleep(0.0005)
        kills_command = rng.random() < WHOLE_COMMAND_SHARE
        with suppress(psutil.NoSuchProcess, ValueError):  # the stage may have just ended
            [child] = [process for process in descendants if process.name() == PROCESS_NAME]
            for process in [child, command] if kills_command else [child]:
                process.kill()
            time.sleep(0.05)
            kills_allowed[stage] -= 1
            kills.update(["in all", stage, "whole command" if kills_command else "child"])
            if writing.exists():
                kills["during a save"] += 1
            if kills_command:
                command.wait()
                command = start()
        since = time.time()
    if command.returncode:
        sys.exit(f"A run failed: {run.record().error}")


def run_deployed(is_short: bool, seed: int) -> None:
    """Training goes on while a worker is away, so it needs more steps to last through all the disturbances."""
    settings = [*SETTINGS, "runtime.retries=2", "runtime.checkpoint_every=20"]
    if is_short:
        settings += ["pretrain.steps=200", "finetune.steps=20", "evaluate={gbdt: {max_trees: 20}, resamples: 20}"]
    else:
        settings += ["pretrain.steps=1500", "finetune.steps=1500"]
    folder = Path(tempfile.mkdtemp(prefix="txnflow-kills-"))
    print(f"The workers' logs are in {folder}, which is kept if anything goes wrong.", file=sys.stderr)
    config = simulated_config(folder, 10_000)
    undisturbed = Run.create(Home(folder / "undisturbed"), load_config(config, settings))
    run_stages(undisturbed)
    result = run_campaign(folder, config, settings, undisturbed, compared_files(undisturbed), is_short, seed)
    print(json.dumps(result, indent=2))
    if not result["faults"]:
        shutil.rmtree(folder)
    sys.exit(bool(result["faults"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--per-stage", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--deployed", nargs="?", const="full", choices=["full", "short"])
    arguments = parser.parse_args()
    if arguments.deployed:
        run_deployed(arguments.deployed == "short", arguments.seed)
    rng = random.Random(arguments.seed)
    kills = Counter[str]()
    runs = 0
    different = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = load_config(simulated_config(folder, 10_000), [*SETTINGS, "runtime.parallel=1"])  # one child to kill
        undisturbed = Run.create(Home(folder / "undisturbed"), config)
        run_stages(undisturbed)
        pretrain = Progress.read(stage_file(undisturbed, "pretrain", "progress.json"))
        finetune = Progress.read(stage_file(undisturbed, "finetune", "progress.json"))
        exercised = {
            "batch increases": len(pretrain.batch_increases),
            "rate cuts": len(finetune.rate_cuts),
            "fp16 overflows": finetune.loss_scale.overflows,
        }
        if not all(exercised.values()):
            sys.exit(f"The settings no longer exercise everything: {exercised}")
        server = EmbeddedServer(undisturbed.home)  # one for all the runs, which spares a start after each kill
        with server.using() as url:
            server.wait_until_ready(url)
            os.environ |= {"PREFECT_API_URL": f"{url}/api", "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
            os.environ["PREFECT_API_AUTH_STRING"] = server.secret
            while kills["in all"] < arguments.kills:
                runs += 1
                run = Run.create(Home(folder / f"home-{runs}"), config)
                kills_left = arguments.kills - kills["in all"]
                per_stage = min(arguments.per_stage, math.ceil(kills_left / len(LONGEST_WAIT)))
                run_with_kills(run, rng, Counter(dict.fromkeys(LONGEST_WAIT, per_stage)), kills)
                for file in compared_files(undisturbed):
                    if (run.home.path / file).read_bytes() != (undisturbed.home.path / file).read_bytes():
                        different.append(f"run {runs}: {file}")
    print(json.dumps({"kills": kills, "runs": runs, "in each run": exercised, "different": different}, indent=2))
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
