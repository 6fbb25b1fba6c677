import numpy as np
import pytest
import torch

from txnflow.config.stages import ModelConfig
from txnflow.training.engine.forward import autocast
from txnflow.training.model import kernels
from txnflow.training.model.dense_embedding import dense_sum_of_embeddings
from txnflow.training.model.lfm2 import Block, Lfm2
from txnflow.training.model.shared_windows import plan_sharing

CONFIG = ModelConfig.model_validate({"width": 32, "blocks": ["conv", "attention", "conv", "attention"], "window": 24})


@pytest.fixture
def backbone():
    torch.manual_seed(0)
    backbone = Lfm2(CONFIG)
    for name, weight in backbone.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return backbone


def in_halves(weight):
    """We rotate neighbouring channels of a head together; transformers pairs its first half with its second."""
    return weight.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2)


def as_transformers(backbone):
    from transformers import Lfm2Config, Lfm2Model  # at the top, it would cost every worker seconds

    config = Lfm2Config(
        vocab_size=4,
        hidden_size=CONFIG.width,
        intermediate_size=CONFIG.mlp_width,
        block_auto_adjust_ff_dim=False,
        num_hidden_layers=len(CONFIG.blocks),
        num_attention_heads=CONFIG.heads,
        num_key_value_heads=CONFIG.kv_heads,
        layer_types=["conv" if kind == "conv" else "full_attention" for kind in CONFIG.blocks],
    )
    weights = {"embed_tokens.weight": torch.zeros(4, CONFIG.width), "embedding_norm.weight": backbone.norm.weight}
    for index, (kind, block) in enumerate(zip(CONFIG.blocks, backbone.blocks, strict=True)):
        mixer = block.mixer
        own = {"operator_norm": block.mixer_norm.weight, "ffn_norm": block.mlp_norm.weight}
        own["feed_forward.w1"], own["feed_forward.w3"] = block.mlp.in_proj.weight.chunk(2)
        own["feed_forward.w2"] = block.mlp.out_proj.weight
        if kind == "conv":
            own |= {"conv.in_proj": mixer.in_proj.weight, "conv.out_proj": mixer.out_proj.weight}
            own["conv.conv"] = mixer.taps.flip(0).T[:, None]
        else:
            q, k, own["self_attn.v_proj"] = mixer.qkv_proj.weight.split([32, 16, 16])
            own |= {"self_attn.q_proj": in_halves(q), "self_attn.k_proj": in_halves(k)}
            own |= {
                "self_attn.q_layernorm": in_halves(mixer.q_norm.weight),
                "self_attn.k_layernorm": in_halves(mixer.k_norm.weight),
            }
            own["self_attn.out_proj"] = mixer.out_proj.weight
        weights |= {f"layers.{index}.{name}.weight": weight for name, weight in own.items()}
    reference = Lfm2Model(config).eval()
    reference.load_state_dict(weights, strict=True)
    return reference


def test_the_backbone_equals_transformers_lfm2_on_the_same_weights(backbone):
    ours, theirs = (torch.randn(3, 24, 32, generator=torch.manual_seed(1), requires_grad=True) for _ in range(2))
    states = backbone(ours, torch.arange(24).expand(3, -1))
    expected = as_transformers(backbone)(inputs_embeds=theirs, use_cache=False).last_hidden_state
    torch.testing.assert_close(states, expected, atol=1e-5, rtol=1e-5)
    for output in (states, expected):
        output.sin().sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-4)


def test_packed_histories_equal_each_one_alone(backbone):
    histories = [torch.randn(1, length, 32) for length in (5, 1, 2, 16)]
    counts = [torch.arange(history.shape[1])[None] for history in histories]
    packed = backbone(torch.cat(histories, 1), torch.cat(counts, 1))
    alone = torch.cat([backbone(*pair) for pair in zip(histories, counts, strict=True)], 1)
    torch.testing.assert_close(packed, alone, atol=1e-5, rtol=1e-5)


def test_a_state_depends_on_its_own_entitys_past_and_on_nothing_else(backbone):
    events = torch.randn(1, 20, 32, requires_grad=True)
    backbone(events, torch.cat([torch.arange(8), torch.arange(12)])[None])[0, 13].sin().sum().backward()
    assert events.grad[0].abs().sum(-1).nonzero().ravel().tolist() == list(range(8, 14))


def test_the_forms_for_a_cpu_equal_those_for_the_compiler(backbone, monkeypatch):
    events, table = torch.randn(2, 12, 32), torch.randn(9, 32, requires_grad=True)
    tokens, positions = torch.randint(9, (2, 12, 3)), torch.tensor([[0, 1, 2, 0, 0, 1, 0, 1, 2, 3, 4, 5], range(12)])

    def loss_and_gradients(embed):
        loss = kernels.cross_entropy(backbone(events + embed(table, tokens), positions), tokens[..., 0]).sum()
        return loss, torch.autograd.grad(loss, [table, *backbone.parameters()])

    by_hand = loss_and_gradients(kernels.sum_of_embeddings)
    monkeypatch.setattr(kernels, "eager_on_cpu", lambda x: False)
    monkeypatch.setattr(Block, "may_fuse", False)
    torch.testing.assert_close(by_hand, loss_and_gradients(dense_sum_of_embeddings), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_fused_branches_at_selected_positions_have_autograds_gradients(backbone, monkeypatch, dtype, tolerance):
    events = torch.randn(2, 12, 32, requires_grad=True)
    positions = torch.tensor([[0, 1, 2, 0, 0, 1, 0, 1, 2, 3, 4, 5], range(12)])
    dropout_masks = (torch.rand(2, 9, 32) > 0.2) / 0.8
    selection = torch.eye(12)[torch.tensor([[0, 5, 11], [7, 7, 2]])]
    output_gradient = torch.randn(2, 3, 32)

    def with_gradients(states):
        return states, *torch.autograd.grad(states, [events, *backbone.parameters()], output_gradient)

    with autocast(dtype, torch.device("cpu")):
        states = backbone(events, positions, dropout_masks, selection)
    fused = with_gradients(states)
    monkeypatch.setattr(Block, "may_fuse", False)
    plain = with_gradients(selection @ backbone(events, positions, dropout_masks))
    for found, expected in zip(fused, plain, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("blocks", ["c", "a", "cac", "ccacc", "aca", "cacac"])
@pytest.mark.parametrize("count", [1, 7, 900])
def test_windows_that_share_their_work_give_the_states_of_each_alone(blocks, count):
    torch.manual_seed(0)
    kinds, random = ["conv" if kind == "c" else "attention" for kind in blocks], np.random.default_rng(count)
    backbone = Lfm2(ModelConfig(width=8, blocks=kinds, heads=2, kv_heads=1, mlp_width=8, window=16))
    events, wanted = torch.randn(2000, 8), np.sort(random.choice(2000, count, replace=False))
    earliest = np.maximum.accumulate(wanted // 5 * 5 - random.integers(12, size=400)[wanted // 5]).clip(0)
    start, window = np.unique(earliest, return_inverse=True)
    rows, plan = plan_sharing(kinds, start, window, wanted)
    with torch.no_grad():
        states = backbone.forward_shared(events[rows], plan.map(torch.from_numpy))
        alone = backbone(
            events[(start[:, None] + np.arange(16)).clip(max=1999)], torch.arange(16).expand(len(start), -1)
        )
    torch.testing.assert_close(states, alone[window, wanted - earliest], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("draws", [1, 4])
def test_the_losses_of_a_linear_map_are_torchs_in_both_forms(monkeypatch, draws):
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, requires_grad=True) for shape in ((2, 9, 8), (10, 8), (10,))]
    targets, weights = torch.randint(3, (2, 9, draws, 2)), torch.rand(2, 9)
    fields = zip(torch.nn.functional.linear(*inputs).split([3, 7], -1), targets.unbind(-1), strict=True)
    forms = [torch.stack([-(own.log_softmax(-1).gather(-1, drawn).mean(-1) * weights).sum() for own, drawn in fields])]
    forms.append(kernels.linear_cross_entropies(*inputs, [3, 7], targets, weights))
    monkeypatch.setattr(kernels, "eager_on_cpu", lambda x: False)
    forms.append(kernels.linear_cross_entropies(*inputs, [3, 7], targets, weights))
    expected, *found = ((own, torch.autograd.grad(own, inputs, torch.tensor([1.0, 3.0]))) for own in forms)
    torch.testing.assert_close(found, [expected] * 2, atol=1e-4, rtol=1e-4)
