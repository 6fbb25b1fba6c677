"""The same pretraining step as people write it with `transformers`' LFM2, on batches that are already on the device.

plain: eager fp32, on a GPU with TF32, deterministic, the loss read at every step.
tuned: compiled, with fused AdamW, not deterministic; on a GPU bf16, with the whole step in a CUDA graph, and on a CPU
the faster of bf16 and fp32.

Neither has a mask, so attention takes its fastest kernel, and sees across the histories in a window.
"""

import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Lfm2Config, Lfm2Model

from txnflow.training.engine.cuda_graphs import Graph
from txnflow.training.model.spec import NetworkSpec

StepAndPath = tuple[Callable[[], object], str]
"""A step, and the path that it takes."""


class Baseline(nn.Module):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        model = spec.model
        self.embeddings = nn.ModuleList(nn.Embedding(size, model.width) for size in spec.field_sizes)
        self.numbers = nn.Linear(spec.numbers, model.width, bias=False)
        config = Lfm2Config(
            vocab_size=4,
            hidden_size=model.width,
            intermediate_size=model.mlp_width,
            block_auto_adjust_ff_dim=False,
            num_hidden_layers=len(model.blocks),
            num_attention_heads=model.heads,
            num_key_value_heads=model.kv_heads,
            layer_types=["conv" if kind == "conv" else "full_attention" for kind in model.blocks],
        )
        self.backbone = Lfm2Model(config)
        self.heads = nn.ModuleList(nn.Linear(model.width, classes) for classes in spec.classes)

    def forward(self, tokens: Tensor, values: Tensor, targets: Tensor) -> Tensor:
        x = self.numbers(values)
        for field, embedding in enumerate(self.embeddings):
            x = x + embedding(tokens[..., field])
        no_masks = {"full_attention": None, "conv": None}  # else one is made whenever it is compiled or captured
        output = self.backbone(inputs_embeds=x, attention_mask=no_masks, use_cache=False)
        states = output.last_hidden_state.flatten(0, 1)
        losses = [F.cross_entropy(head(states), targets[..., field].flatten()) for field, head in enumerate(self.heads)]
        return torch.stack(losses).mean()


def _next_classes(spec: NetworkSpec, batch: dict[str, Tensor]) -> Tensor:
    tokens = batch["tokens"]
    return torch.minimum(tokens.roll(-1, dims=1), torch.tensor(spec.classes, device=tokens.device) - 1)


def _step(spec: NetworkSpec, batch: dict[str, Tensor], is_tuned: bool, bf16: bool) -> Callable[[], Tensor]:
    device = batch["tokens"].device
    torch.use_deterministic_algorithms(not is_tuned)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    network = Baseline(spec).to(device)
    graphed = is_tuned and device.type == "cuda"
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, fused=is_tuned or None, capturable=graphed)
    forward = torch.compile(network, fullgraph=True) if is_tuned else network
    targets = _next_classes(spec, batch)

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            loss = forward(batch["tokens"], batch["values"], targets)
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        return loss

    return step


def plain(spec: NetworkSpec, batch: dict[str, Tensor]) -> StepAndPath:
    step = _step(spec, batch, is_tuned=False, bf16=False)
    return lambda: step().item(), "eager, TF32" if batch["tokens"].is_cuda else "eager, float32"


def tuned(spec: NetworkSpec, batch: dict[str, Tensor]) -> StepAndPath:
    if batch["tokens"].is_cuda:
        step = _step(spec, batch, is_tuned=True, bf16=True)
        graph = Graph(lambda _: step(), batch["tokens"].device, {})
        return lambda: graph({}), "compiled and graphed, bfloat16"
    steps = {"compiled, float32": _step(spec, batch, is_tuned=True, bf16=False)}
    if torch.cpu._is_avx512_bf16_supported():
        steps["compiled, bfloat16"] = _step(spec, batch, is_tuned=True, bf16=True)
    path = min(steps, key=lambda path: min(timeit.repeat(steps[path], number=5, repeat=5)))
    return steps[path], path


def lifestream(spec: NetworkSpec, batch: dict[str, Tensor]) -> StepAndPath:
    """pytorch-lifestream's next-event pretraining: GPT-2 of the same width, depth, MLP size and targets.

    Lightning's loop and data loader are left out, in its favour.
    """
    from ptls.data_load.padded_batch import PaddedBatch
    from ptls.frames.gpt import GptPretrainModule
    from ptls.nn import GptEncoder, TrxEncoder

    model = spec.model
    tokens = _next_classes(spec, batch)
    torch.use_deterministic_algorithms(False)
    fields = {f"field{index}": {"in": classes, "out": 16} for index, classes in enumerate(spec.classes)}
    events = TrxEncoder(embeddings=fields, linear_projection_size=model.width, use_batch_norm=False)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    # SwiGLU has three matrices where GPT-2's MLP has two.
    backbone = GptEncoder(model.width, len(model.blocks), model.heads, model.mlp_width * 3 // 2, **no_dropout)
    module = GptPretrainModule(events, backbone, seed_seq_len=0).to(tokens.device)
    [optimizer], _ = module.configure_optimizers()
    lengths = torch.full((len(tokens),), tokens.shape[1], device=tokens.device)
    padded = PaddedBatch({name: tokens[..., index] for index, name in enumerate(fields)}, lengths)

    def step() -> None:
        optimizer.zero_grad()
        module.loss_gpt(module(padded).payload, padded.payload, is_train_step=True).backward()
        optimizer.step()

    return step, "eager, float32"
