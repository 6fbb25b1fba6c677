"""What a launcher such as torchrun or Slurm tells a process through its environment."""

import os

RENDEZVOUS = "TXNFLOW_RENDEZVOUS"
"""Names a file through which workers on one machine find each other, so that no port is opened to the network."""
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_FROM_SLURM = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS"}


def adopt_slurm_ranks() -> None:
    """Under plain `srun`, give Slurm's numbering the names that torchrun uses."""
    if "WORLD_SIZE" not in os.environ and all(name in os.environ for name in _FROM_SLURM.values()):
        os.environ.update({ours: os.environ[theirs] for ours, theirs in _FROM_SLURM.items()})


def launched_workers() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1)


def leads() -> bool:
    return launched_workers() == 1 or int(os.environ["RANK"]) == 0
