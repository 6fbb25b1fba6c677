"""Choosing a target's network on validation: a linear probe, the ensemble head, or a head on a tuned backbone.

The probe is fitted to the same frozen states as the head, and the two are averaged unless one is better alone. Tuning
the backbone is tried only if the head alone is clearly best, which shows that the labels support more than a linear
model.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from txnflow.store.progress import Progress
from txnflow.training.engine.checkpoints import snapshot
from txnflow.training.engine.devices import World
from txnflow.training.engine.objective import Objective, refit_settings
from txnflow.training.engine.optimizers import matching
from txnflow.training.objectives.probe import Probe, ProbeFitter
from txnflow.training.objectives.target import TargetObjective

TrainFurther = Callable[[str, Objective], Progress]
"""It runs the loop once more under a name, and leaves the best weights of that run in the objective's network."""

_PROBE_SAMPLE_SIZE = 50_000
_PROBE_OUTPUTS = 5_000_000
_PROBE_SHARES = {"probe and head": 0.5, "probe": 1.0, "head": 0.0}
_LATER_LR_SHARE = 0.3
_CLEAR_GAIN = 0.005
"""As a share of the loss."""
_TUNING_STEPS = 300
_TUNING_VALIDATIONS = 6
_TUNING_PATIENCE = 2


@dataclass(frozen=True)
class _Candidate:
    backbone: str
    """`frozen` or `tuned`."""
    losses: dict[str, float]
    """On validation, for each of `_PROBE_SHARES`."""
    probe: Probe
    weights: dict[str, Tensor]

    @property
    def name(self) -> str:
        return min(self.losses, key=self.losses.__getitem__)

    @property
    def loss(self) -> float:
        return self.losses[self.name]

    @property
    def favours_the_head(self) -> bool:
        return self.losses["head"] < (1 - _CLEAR_GAIN) * min(self.losses["probe"], self.losses["probe and head"])


class TargetSelection:
    """Make it once the loop has left its best weights in the objective's network."""

    _best: _Candidate

    def __init__(self, objective: TargetObjective, progress: Progress, train_further: TrainFurther) -> None:
        self._objective = objective
        self._network = objective.network
        self._config = objective.config
        self._progress = progress
        self._train_further = train_further
        self._train = objective.cutoffs.of_part("train")
        self._probe_sample_size = min(_PROBE_SAMPLE_SIZE, _PROBE_OUTPUTS // objective.output.width)
        self.losses: dict[str, float] = {}
        """The validation loss of each network that was tried."""

    def select(self) -> str:
        """Leave the best network's weights and states in place, and return its name in `losses`."""
        is_frozen = self._objective.frozen_states is not None
        best = self._candidate("frozen" if is_frozen else "tuned")
        # Where the backbone took most of each step's time, the head of a large table has not seen enough examples.
        head_needs_more = not is_frozen
        tuning_may_help = is_frozen and best.favours_the_head and self._backbone_may_train()
        if self._progress.step and (head_needs_more or tuning_may_help):
            best = min(best, self._continue(freeze_backbone=head_needs_more), key=lambda candidate: candidate.loss)
        self._network.load_state_dict(best.weights)
        self._objective.plan(self._config, self._train, freeze_backbone=True)
        self._best = best
        return f"{best.backbone} {best.name}"

    def refit(self) -> None:
        """Fit the chosen probe again, and train the head further, on training and validation together."""
        objective = self._objective
        assert self._progress.best
        examples = np.union1d(self._train, objective.cutoffs.of_part("validation"))
        objective.plan(
            refit_settings(self._config, self._progress.best.step, _LATER_LR_SHARE), examples, freeze_backbone=True
        )
        if self._best.name != "probe":
            self._train_further("refit", objective)
        if self._best.name != "head":
            sample = self._probe_sample(examples)
            refitted = self._probe_fitter(sample, self._probe_inputs(sample)).fit(self._best.probe.recipes)
            self._use_probe(refitted, _PROBE_SHARES[self._best.name])

    def _backbone_may_train(self) -> bool:
        names = [name for name, _ in self._network.named_parameters()]
        frozen = matching(names, self._config.freeze, "finetune.freeze")
        return any(name not in frozen and not name.startswith(self._network.head_prefix) for name in names)

    def _continue(self, freeze_backbone: bool) -> _Candidate:
        """A second, short run of the loop, which stops as soon as it does not help."""
        config = self._config
        steps = min(self._progress.step, _TUNING_STEPS)
        changes = {
            "steps": steps,
            "epochs": None,
            "lr": config.lr * _LATER_LR_SHARE,
            "muon_lr": config.muon_lr * _LATER_LR_SHARE,
            "eval_every": max(steps // _TUNING_VALIDATIONS, 10),
            "plateau": config.plateau.model_copy(update={"action": "stop", "patience": _TUNING_PATIENCE}),
        }
        self._network.probe_share.zero_()
        self._objective.plan(config.model_copy(update=changes), self._train, freeze_backbone)
        self._train_further("head" if freeze_backbone else "backbone", self._objective)
        return self._candidate("tuned")

    def _candidate(self, backbone: str) -> _Candidate:
        """Fit a probe to the present backbone's states, and measure it alone and with the present head."""
        objective = self._objective
        objective.plan(self._config, self._train, freeze_backbone=True)
        objective.job.reporter.progress(self._progress.step, self._progress.step, "fitting the probe")
        validation = objective.evaluation_sets["validation"].rows
        sample = self._probe_sample(self._train)
        inputs = self._probe_inputs(sample)
        self._network.probe.standardizer.fit(inputs)
        validation_inputs = self._standardized(self._probe_inputs(validation))

        def probe_loss(fit: Probe) -> float:
            outputs = self._link(validation_inputs @ fit.weight + fit.bias).double().numpy()
            return self._validation_loss(outputs if outputs.shape[1] > 1 else outputs[:, 0])

        states = inputs.shape[1] - self._network.spec.context
        probe = self._probe_fitter(sample, inputs).select(states, probe_loss)
        losses = {}
        for name, share in _PROBE_SHARES.items():
            self._use_probe(probe, share)
            losses[name] = self._validation_loss(objective.raw_outputs(validation, World()))
            key = f"{backbone} {name}"
            self.losses[key] = min(losses[name], self.losses.get(key, np.inf))
        self._use_probe(probe, _PROBE_SHARES[min(losses, key=losses.__getitem__)])
        return _Candidate(backbone, losses, probe, snapshot(self._network.state_dict()))

    def _probe_sample(self, examples: np.ndarray) -> np.ndarray:
        return examples[:: 1 + len(examples) // self._probe_sample_size]

    def _probe_inputs(self, examples: np.ndarray) -> Tensor:
        objective = self._objective
        assert objective.frozen_states
        features = torch.from_numpy(objective.cutoffs.context[examples])
        return torch.cat([objective.frozen_states.standardized(examples), features], dim=-1)

    def _standardized(self, inputs: Tensor) -> Tensor:
        return self._network.probe.standardizer(inputs.to(self._network.device)).cpu()

    def _link(self, outputs: Tensor) -> Tensor:
        return self._network.link(outputs.to(self._network.device)).cpu()

    def _probe_fitter(self, sample: np.ndarray, inputs: Tensor) -> ProbeFitter:
        objective = self._objective
        output = objective.output
        label = objective.cutoffs.label[sample]
        targets = torch.from_numpy(output.training_targets(label).astype(np.float32))

        def loss(outputs: Tensor) -> Tensor:
            return output.training_losses(self._link(outputs), targets, objective.label_scale).sum(-1).mean()

        bias = torch.from_numpy(output.initial_state(label)[0]).float()
        return ProbeFitter(self._standardized(inputs), output.correlates(label), loss, bias)

    def _use_probe(self, fit: Probe, share: float) -> None:
        self._network.probe.weight.copy_(fit.weight)
        self._network.probe.bias.copy_(fit.bias)
        self._network.probe_share.fill_(share)

    def _validation_loss(self, raw: np.ndarray) -> float:
        """It is taken after calibration, as in evaluation, so that a shift of the base rate does not count."""
        objective = self._objective
        label = objective.cutoffs.label[objective.evaluation_sets["validation"].rows]
        slope, intercept = objective.output.calibration(raw, label)
        loss = objective.output.losses(slope * raw + intercept, label).mean()
        return World.current().broadcast(float(np.nan_to_num(loss, nan=np.inf)))  # so that all ranks choose alike
