"""What a release stored must open whole in every later one. Add a folder for a new format; never edit an old one."""

import json

import pytest
from safetensors.torch import load_file

import txnflow
from txnflow.training.model.networks import load_network, load_weights
from txnflow.training.store.home import Home
from txnflow.training.store.manifest import verify
from txnflow.training.store.progress import Progress
from txnflow.training.store.runs import Run
from txnflow.training.tracking.outline import outline


def test_a_run_opens(released):
    [run] = Run.all(Home(released))
    assert (run.config.name, outline(run)["state"]) == ("small", "completed")


@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_a_model_scores_and_embeds_the_same(released):
    [run], expected = Run.all(Home(released)), json.loads((released / "expected.json").read_text())
    model = txnflow.load_model(run.id, home=released)
    scores = model.score(released / "events.csv")["score"].to_pylist()
    assert scores[-len(expected["scores"]) :] == pytest.approx(expected["scores"], abs=1e-5)
    vectors = model.embed(released / "events.csv")["embedding"].to_pylist()
    assert vectors[-1] == pytest.approx(expected["embedding"], abs=1e-4)


def test_a_checkpoint_loads(released):
    [run], checkpoint = Run.all(Home(released)), released / "checkpoint"
    assert verify(checkpoint).step == Progress.read(checkpoint / "progress.json").step == 60
    network = load_network(run.folder / "model")
    load_weights(network, checkpoint / "model.safetensors")
    optimized = {name.split("/")[1] for name in load_file(checkpoint / "optimizers.safetensors")}
    assert optimized == set(dict(network.named_parameters()))
