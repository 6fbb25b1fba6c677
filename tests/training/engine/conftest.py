import itertools

import pytest

from support.stages import run_here
from support.tables import small_config
from support.training import train


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory, shared_home):
    """The small table's folder, and its prepare and pretrain stages."""
    folder = tmp_path_factory.mktemp("pretrained")
    results = run_here(shared_home, small_config(folder), until="pretrain")
    return folder, {stage: result.path for stage, result in results.items()}


@pytest.fixture(params=["pretrain", "finetune"])
def stage(request):
    return request.param


@pytest.fixture
def fit(stage, pretrained, tmp_path):
    """Trains the stage. `lr=1` sets that stage's rate; a key with its section is taken as it is."""
    table, inputs = pretrained
    numbers = itertools.count()

    def fit(*settings, folder=None, reporter=None):
        full = [text if text.startswith(("runtime.", "model.", "seed")) else f"{stage}.{text}" for text in settings]
        one_run_of_adamw = [f"{stage}.optimizer=adamw", "finetune.refit=false"]
        config = small_config(table, f"{stage}.steps=6", f"{stage}.eval_batches=2", *one_run_of_adamw, *full)
        return train(stage, config, inputs, tmp_path / str(folder or next(numbers)), reporter)

    return fit


@pytest.fixture
def after_each_forward():
    """Registers a hook on every module of every network, to watch or to spoil what they compute."""
    from torch.nn.modules.module import register_module_forward_hook

    handles = []
    yield lambda hook: handles.append(register_module_forward_hook(hook))
    for handle in handles:
        handle.remove()
