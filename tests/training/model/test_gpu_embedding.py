"""The embedding that a GPU uses, run on a CPU."""

import pytest
import torch

from txnflow.training.model.dense_embedding import gpu_sum_of_embeddings


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("rows", "fields"), [(9, 3), (9, 80), (10_000, 3)])
def test_it_is_the_sum_of_the_tokens_rows_at_any_size(compiled, rows, fields):
    table = torch.randn(rows, 4, requires_grad=True)
    tokens = torch.randint(rows, (2, 6, fields), dtype=torch.int32)
    embed = gpu_sum_of_embeddings
    if compiled:
        embed = torch.compile(embed, backend="aot_eager", dynamic=False, fullgraph=True)
    sums = embed(table, tokens), table[tokens].sum(-2)
    torch.testing.assert_close(*sums, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(total.sin().sum(), table) for total in sums)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_uncompiled_it_keeps_nothing_that_grows_with_the_table():
    table = torch.randn(4_000, 4, requires_grad=True)
    tokens = torch.randint(4_000, (2, 500, 30))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda saved: saved):
        gpu_sum_of_embeddings(table, tokens)
    assert max(sizes) <= tokens.numel()
