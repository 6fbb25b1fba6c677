"""A replayed forward pass gives what an ordinary one does."""

import numpy as np
import pytest
import torch

from txnflow.config.stages import Architecture
from txnflow.features.periods import DAY
from txnflow.features.prepared import Examples, Sequences
from txnflow.training.engine.inference import score_examples
from txnflow.training.engine.replay import Replay
from txnflow.training.engine.single_events import SingleEventNetwork
from txnflow.training.model.networks import FraudModel
from txnflow.training.model.spec import NetworkSpec


def test_a_replay_follows_its_inputs_through_views_writes_in_place_and_uncommon_operations():
    def function(batch):
        total = torch.ones(2, 3)
        total[1].add_(batch["x"][0].cumsum(0))
        largest, place = (total * batch["x"]).transpose_(0, 1).max(0)
        return largest.tanh_() + place

    inputs = [{"x": x} for x in np.random.default_rng(0).normal(size=(4, 2, 3)).astype(np.float32)]
    replay = Replay(function, inputs[0])
    outputs = [replay(arrays) for arrays in inputs]
    np.testing.assert_array_equal(outputs, [function({"x": torch.from_numpy(arrays["x"])}) for arrays in inputs])


def test_a_pass_that_branches_on_its_inputs_is_refused():
    with pytest.raises(NotImplementedError, match="cannot be replayed"):
        Replay(lambda batch: batch["x"] + 1 if batch["x"].sum() > 0 else batch["x"], {"x": np.ones(2)})


@pytest.mark.parametrize(
    ("blocks", "window", "members", "surprise"),
    [("cac", 40, 2, True), ("cac", 40, 0, False), ("c", 2, 2, True), ("acacc", 7, 2, True), ("a", 33, 2, False)],
)
@pytest.mark.parametrize("callers_mode", [torch.enable_grad, torch.inference_mode])
def test_each_event_alone_gets_the_batchs_output(blocks, window, members, surprise, callers_mode):
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    kinds = ["conv" if kind == "c" else "attention" for kind in blocks]
    model = Architecture(width=8, blocks=kinds, heads=2, kv_heads=1, mlp_width=8, window=window, lookback="10d")
    sizes = {"field_sizes": [5, 5], "numbers": 1, "max_classes": 4, "context": 2, "head_width": 4, "ngram_buckets": 9}
    spec = NetworkSpec(task="fraud", model=model, seen_until=0, members=members, surprise=surprise, **sizes)
    entity = np.repeat([0, 1, 2], [1, 19, 130])
    time = np.concatenate([np.sort(random.integers(40, size=count)) * DAY for count in np.bincount(entity)])
    values, context = np.split(random.normal(size=(150, 3)).astype(np.float32), [1], axis=1)
    sequences = Sequences(
        entity, time, random.integers(5, size=(150, 2)), values, ngrams=random.integers(9, size=(150, 4))
    )
    examples = Examples(time, *[np.zeros(0)] * 4, context)
    with callers_mode():
        network = FraudModel(spec).eval()
        single = SingleEventNetwork(network)
        alone = np.concatenate([single.output(sequences, examples, example) for example in np.arange(150)[:, None]])
    np.testing.assert_allclose(alone, score_examples(network, sequences, examples, np.arange(150)), atol=1e-5)
