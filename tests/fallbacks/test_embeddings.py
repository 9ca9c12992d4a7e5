from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_checks import (
    backward,
    gradient,
    itself,
    loop,
    randn,
)
from torch import tensor
from torch.func import functionalize, grad, jacrev, vmap
from torch.testing import assert_close

import batchrules
from batchrules.testing import assert_vmap_matches_loop

INDICES = tensor([4, 1, 1, 0, 2, 4, 1])
OFFSETS = tensor([0, 2, 2, 5])
BATCH = tensor([[4, 1, 1, 0, 2, 4, 1], [3, 3, 3, 1, 0, 0, 4], [1, 1, 2, 2, 2, 2, 0]])


def embed(table, indices, **options):
    return F.embedding(indices, table, **options)


def bag(table, indices, offsets=OFFSETS, weights=None, **options):
    return F.embedding_bag(indices, table, offsets, per_sample_weights=weights, **options)


@pytest.mark.parametrize("lookup", [embed, partial(bag, mode="sum")])
def test_max_norm_rescales_each_examples_own_table(lookup):
    def rescaled(table, indices):
        own = table + torch.zeros_like(indices[0])  # batched if the indices are
        return lookup(own, indices, max_norm=0.8, norm_type=1.5), own

    assert_vmap_matches_loop(rescaled, randn(6, 2), INDICES)
    with batchrules.disabled():
        expected = loop(rescaled, (0, 0))(tables := randn(3, 6, 2), BATCH)
    assert_close(vmap(functionalize(rescaled))(tables, BATCH), expected)


def test_max_norm_leaves_a_shared_table_as_the_loop_does():
    ours, theirs = (table := randn(6, 2)), table.clone()
    limited = partial(embed, max_norm=0.8)
    with batchrules.disabled():
        expected = loop(limited, (None, 0))(theirs, BATCH)
    assert_close((vmap(limited, (None, 0))(ours, BATCH), ours), (expected, theirs))


@pytest.mark.parametrize("lookup", [embed, bag])
def test_a_batch_of_sparse_gradients_is_refused_but_their_sum_works(lookup):
    sparse, table = partial(lookup, sparse=True), randn(5, 2)
    with pytest.raises(NotImplementedError, match="sparse=False"):
        jacrev(sparse)(table, INDICES)
    summed = backward(vmap(sparse, (None, 0)))(table, BATCH)
    assert_close(summed.to_dense(), backward(loop(lookup, (None, 0)))(table, BATCH))


def test_per_sample_sparse_gradients_are_refused_with_advice():
    total = lambda table, indices: F.embedding(indices, table, sparse=True).sum()
    with pytest.raises(NotImplementedError, match="Pass sparse=False"):
        vmap(grad(total), (None, 0))(randn(3, 2), torch.tensor([[0], [1]]))
    assert grad(total)(randn(3, 2), torch.tensor([0])).is_sparse


def test_max_norm_rescales_tables_whose_batch_dim_is_innermost():
    ours = randn(6, 2, 3).movedim(-1, 0)
    theirs, limited = ours.contiguous(), partial(embed, max_norm=0.8)
    with batchrules.disabled():
        expected = loop(limited, (0, 0))(theirs, BATCH)
    assert_close((vmap(limited)(ours, BATCH), ours), (expected, theirs))


@pytest.mark.parametrize("table_dim", [None, 0])
@pytest.mark.parametrize("outer", [itself, gradient, backward])
def test_the_gradient_of_a_bags_weights_is_its_formulas(outer, table_dim):
    def formula(table, indices, offsets, weights, **_):
        in_bag = torch.arange(7) >= offsets[:, None]
        rows = table[indices] * (weights * (indices != 1))[:, None]
        return (in_bag[:-1] & ~in_bag[1:]).to(rows) @ rows

    def of_weights(fn):
        options = {"mode": "sum", "padding_idx": 1, "include_last_offset": True}
        each = grad(lambda *args: fn(*args, **options).sin().sum(), argnums=3)
        return outer(vmap(each, (table_dim, 0, 0, 0)))(*args)

    table = randn(5, 2) if table_dim is None else randn(3, 5, 2)
    args = table, BATCH, tensor([[0, 2, 7], [0, 0, 3], [0, 4, 5]]), randn(3, 7)
    assert_close(of_weights(bag), of_weights(formula))
