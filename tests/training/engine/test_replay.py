"""A replayed forward pass gives what an ordinary one does."""

from functools import partial

import numpy as np
import pytest
import torch

from txnflow.config.stages import Architecture
from txnflow.features.periods import DAY
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.short_list import ShortList
from txnflow.training.engine.inference import score_examples
from txnflow.training.engine.replay import Replay
from txnflow.training.engine.single_events import SingleEventNetwork
from txnflow.training.model.loading import HEADS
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


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(np.sort(x.numpy())),
        lambda x: torch.from_numpy(np.sort(x)),
        lambda x: x[x > 0],
    ],
)
def test_a_pass_that_its_inputs_would_change_is_refused(function):
    with pytest.raises(NotImplementedError, match="cannot be replayed"):
        Replay(lambda batch: function(batch["x"]), {"x": np.ones(2)})


def test_a_replay_uses_one_thread_and_leaves_the_callers_number(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    arrays = {"x": np.random.default_rng(0).normal(size=(1, 100_003)).astype(np.float32)}
    replay = Replay(lambda batch: batch["x"].sum(1), arrays)
    sums = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        sums.append(replay(arrays))
        assert torch.get_num_threads() == threads
    assert sums[0] == sums[1]


def new_spec(blocks="cac", window=7, **settings):
    kinds = ["conv" if kind == "c" else "attention" for kind in blocks]
    model = Architecture(width=8, blocks=kinds, heads=2, kv_heads=1, mlp_width=8, window=window, lookback="10d")
    sizes = {"field_sizes": [5, 5], "numbers": 1, "max_classes": 4, "context": 2, "head_width": 4, "ngram_buckets": 9}
    return NetworkSpec(model=model, seen_until=0, **sizes | settings)


def assert_each_event_alone_gets_the_batchs_output(spec, callers_mode=torch.enable_grad):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    entity = np.repeat([0, 1, 2], [1, 19, 130])
    time = np.concatenate([np.sort(random.integers(40, size=count)) * DAY for count in np.bincount(entity)])
    values = random.normal(size=(150, 1)).astype(np.float32)
    context = random.choice(np.array([0, 1, 2, 3, np.nan], np.float32), (150, spec.context))
    sequences = Sequences(
        entity, time, random.integers(5, size=(150, 2)), values, ngrams=random.integers(9, size=(150, 4))
    )
    examples = Examples(time, *[np.zeros(0)] * 4, context)
    with callers_mode():
        network = HEADS[spec.task](spec).eval()
        for weights in network.state_dict().values():  # some start at 0, and would hide their inputs
            weights += 0.2 * torch.rand_like(weights)
        if spec.task == "event_target":
            network.level.copy_(torch.tensor([1, 2, 500]))
        single = SingleEventNetwork(network)
        alone = np.concatenate([single.output(sequences, examples, example) for example in np.arange(150)[:, None]])
    together = score_examples(network, sequences, examples, np.arange(150))
    assert len(np.unique(together)) > 100
    np.testing.assert_allclose(alone, together, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("blocks", "window", "members", "surprise", "callers_mode"),
    [
        ("cac", 40, 2, True, torch.inference_mode),
        ("cac", 40, 0, False, torch.enable_grad),
        ("c", 2, 2, True, torch.enable_grad),
        ("acacc", 7, 2, True, partial(torch.autocast, "cpu")),
        ("a", 33, 2, False, torch.enable_grad),
    ],
)
def test_a_fraud_network_is_replayed(blocks, window, members, surprise, callers_mode):
    spec = new_spec(blocks, window, task="fraud", members=members, surprise=surprise)
    assert_each_event_alone_gets_the_batchs_output(spec, callers_mode)


@pytest.mark.parametrize(
    "settings",
    [
        {"link": "exp"},
        {"link": "sinh"},
        {"outputs": 3},
        {"outputs": 3, "context": 8, "short_list": ShortList(prior=[0.5, 0.3, 0.2], candidates=2, statistics=1)},
    ],
)
def test_an_event_targets_network_is_replayed(settings):
    assert_each_event_alone_gets_the_batchs_output(new_spec(task="event_target", members=2, **settings))
