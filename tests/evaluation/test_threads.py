import json
import os
import subprocess
import sys

import pytest

# The libraries load as what they are; only txnflow is told of another platform.
SCRIPT = """
import ctypes, json, sys
import lightgbm, torch
import txnflow
from txnflow.training.engine.devices import setup_torch
from txnflow.inference import api

sys.platform, folder, data = sys.argv[1:]
model = txnflow.load_model(folder, overrides=["runtime.threads=2"])
model.embed(data)
found = {"scoring": torch.get_num_threads()}
setup_torch(model.config.runtime)
lightgbm.basic._LIB.LGBM_GetMaxThreads(ctypes.byref(cap := ctypes.c_int()))
print(json.dumps(found | {"evaluate": torch.get_num_threads(), "lightgbm": cap.value}))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "threads", "cap"), [("darwin", 1, 1), ("linux", 2, -1)])
def test_only_on_macos_torch_and_lightgbm_keep_to_one_thread(finished_run, platform, threads, cap):
    arguments = [platform, finished_run.folder / "model", finished_run.config.data.path]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"scoring": threads, "evaluate": threads, "lightgbm": cap}
