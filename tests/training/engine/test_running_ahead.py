"""What lets a GPU run ahead of the host changes no result, which a CPU can show."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from support.training import Onlooker
from txnflow.training.engine import batches, forward, loop, stepper
from txnflow.training.engine.devices import device_name, is_out_of_memory
from txnflow.training.model.kernels import history_blocks
from txnflow.training.model.networks import EventEmbedding


def test_batches_built_ahead_and_losses_read_late_give_the_same_bits_through_overflows(fit, monkeypatch):
    monkeypatch.setattr(forward, "FIRST_SCALE", 2.0**22)
    monkeypatch.setattr(forward, "GROWTH_INTERVAL", 2)
    settings = ("steps=14", "precision=fp16", "dropout=0.1", "eval_every=6", "runtime.micro_batch=3")
    settings += ("plateau.action=grow_batch", "plateau.patience=1", "plateau.min_delta=100")
    in_step = fit(*settings)
    monkeypatch.setitem(batches._THREADS, "cpu", 2)
    monkeypatch.setitem(loop._IN_FLIGHT, "cpu", 3)
    ahead = fit(*settings)
    assert ahead.progress.loss_scale.overflows > 3
    assert (ahead.result(), ahead.progress.windows) == (in_step.result(), in_step.progress.windows)


@pytest.mark.parametrize("stage", ["pretrain"])
def test_a_capture_that_fails_leaves_training_as_it_was(fit, monkeypatch):
    class Failing:
        """As far as the update, which must move nothing."""

        def __init__(self, work, device, example):
            work(example)
            if "schedule" in example:
                raise RuntimeError("operation not permitted when stream is capturing")

    def with_graphs(self):
        self.graphed = True
        self._build_forward_backward()

    plain, onlooker = fit("weight_averaging=0.5", "optimizer=muon"), Onlooker()
    monkeypatch.setattr(stepper, "Graph", Failing)
    monkeypatch.setattr(stepper.Stepper, "warm_up", with_graphs)
    fallen = fit("weight_averaging=0.5", "optimizer=muon", reporter=onlooker)
    assert onlooker.warnings[0].startswith("Training without CUDA graphs")
    assert (fallen.result(), fallen.progress.environment["mode"]) == (plain.result(), "eager")


def test_a_validation_that_runs_out_of_memory_takes_smaller_passes(fit, after_each_forward):
    def crowd(module, inputs, output):
        if isinstance(module, EventEmbedding) and not module.training and output[..., 0].numel() > 40:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    roomy = fit().metric("validation/loss")
    after_each_forward(crowd)
    assert fit().metric("validation/loss") == pytest.approx(roomy, rel=1e-5)


def test_running_out_of_memory_is_known_in_each_of_its_forms():
    wrapped = RuntimeError("The compiler failed.")
    wrapped.__context__ = torch.OutOfMemoryError()
    said = ["CUDA error: out of memory", "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"]
    assert all(map(is_out_of_memory, [wrapped, MemoryError(), *map(RuntimeError, said)]))
    assert not is_out_of_memory(RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED"))


def test_attentions_blocks_are_those_in_which_an_event_sees_another():
    histories = ([384], [5, 250, 129], [128, 128, 128], [300, 84])
    positions = torch.stack([torch.cat([torch.arange(length) for length in own]) for own in histories])
    ours = history_blocks(positions)
    theirs = create_block_mask(lambda b, h, q, k: (k <= q) & (q - k <= positions[b, q]), 4, None, 384, 384, "cpu")
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.q_num_blocks, theirs.q_num_blocks + theirs.full_q_num_blocks)
    window, query, key = torch.meshgrid(*map(torch.arange, (4, 384, 384)), indexing="ij")
    assert torch.equal(ours.mask_mod(window, 0, query, key), theirs.mask_mod(window, 0, query, key))


def test_auto_takes_bf16_on_a_cpu_that_has_it_unless_the_stage_began_in_fp32(monkeypatch):
    cpu = torch.device("cpu")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    began = {"device": device_name(cpu)}
    cases = [(64, {}), (64, began | {"precision": "bfloat16"}), (64, began), (16, {})]
    assert [forward.compute_type("auto", cpu, *case) for case in cases] == [torch.bfloat16] * 2 + [torch.float32] * 2
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert forward.compute_type("auto", cpu, 64, {}) == torch.float32
