"""The pooled states of a target's examples under a frozen backbone, computed once for all targets that share them."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from txnflow.errors import Stopped
from txnflow.features.column_files import create_columns, open_columns
from txnflow.features.cutoffs import Cutoffs
from txnflow.features.history_windows import pooled_width
from txnflow.features.prepared import SEQUENCES, Sequences
from txnflow.store.files import checksum
from txnflow.store.graph import node_of
from txnflow.store.job import Job
from txnflow.store.task_cache import TaskCache
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import pooled_histories
from txnflow.training.model.targets import HistoryModel

_STATES = "states.arrow"
_EXAMPLES_AT_ONCE = 1 << 11


def backbone_digest(network: HistoryModel) -> str:
    digest = hashlib.sha256()
    for weight in (*network.embedding.parameters(), *network.backbone.parameters()):
        digest.update(weight.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


class FrozenStates:
    """Those of the training and validation examples under the network's present backbone. Every rank must make it.

    They lie in the stage's task cache, in half precision, where a later attempt and the other targets find them.
    """

    def __init__(self, job: Job, network: HistoryModel, cutoffs: Cutoffs) -> None:
        self._job = job
        self._network = network
        self._examples = examples = np.union1d(cutoffs.of_part("train"), cutoffs.of_part("validation"))
        self._bounds = np.stack([cutoffs.first[examples], cutoffs.end[examples], cutoffs.time[examples]])
        world = World.current()
        entry = None
        if world.is_leader:
            cache = TaskCache.within(job.output, job.output.parents[1], f"{job.section}.*/*")
            entry = cache.entry(self._key(), self._compute)
        self._states = open_columns(world.broadcast(entry) / _STATES)["states"]  # type: ignore[operator]

    def raw(self, examples: np.ndarray) -> Tensor:
        return torch.from_numpy(self._states[self._examples.searchsorted(examples)]).float()

    def standardized(self, examples: np.ndarray) -> Tensor:
        """As the head and the probe read them."""
        return self._network.standardizer(self.raw(examples).to(self._network.device)).cpu()

    def _key(self) -> str:
        job = self._job
        network = self._network
        version = node_of(job.config, job.stage).stage.version
        key = hashlib.sha256(f"{version} {checksum(job.inputs['label'] / SEQUENCES)}".encode())
        key.update(network.spec.model_dump_json(include={"model", "visits"}).encode())
        key.update(self._bounds.tobytes())
        key.update(backbone_digest(network).encode())
        return key.hexdigest()[:20]

    def _compute(self, folder: Path) -> None:
        reporter = self._job.reporter
        count = len(self._examples)
        layout = {"states": ("f2", (pooled_width(self._network.spec.model.width),))}
        states = create_columns(folder / _STATES, count, layout)["states"]
        sequences = Sequences.open(self._job.inputs["label"])
        for start in range(0, count, _EXAMPLES_AT_ONCE):
            reporter.progress(start, count, "reading histories")
            if reporter.stop_signal:
                raise Stopped(reporter.stop_signal)
            part = slice(start, start + _EXAMPLES_AT_ONCE)
            first, end, cutoff = self._bounds[:, part]
            states[part] = pooled_histories(self._network, sequences, first, end, cutoff, share_windows=True)
