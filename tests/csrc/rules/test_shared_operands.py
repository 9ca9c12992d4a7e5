import pytest
import torch
import torch.nn.functional as F
from layer_checks import OUTER, assert_matches_stock, itself, randn

from batchrules.testing import assert_vmap_matches_loop

INDEX = torch.tensor([2, 0, 2])


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("value", [1.5, torch.tensor(1.5)])
def test_index_fill_with_a_shared_index_matches_the_loop(dim, value):
    assert_vmap_matches_loop(lambda x: x.index_fill(dim, INDEX, value), randn(3, 4))
    assert_vmap_matches_loop(lambda x: x.clone().index_fill_(dim, INDEX, value), randn(3, 4))


@pytest.mark.parametrize("outer", [itself, *OUTER])
def test_a_shared_table_counts_frequencies_within_each_example(outer):
    f = lambda table, index: F.embedding(index, table, scale_grad_by_freq=True)
    assert_matches_stock(outer, f, (None, 0), randn(3, 2), torch.stack([INDEX, INDEX // 2]))
