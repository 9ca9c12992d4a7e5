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


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("source_dim", [0, None])
def test_put_at_shared_places_counts_them_in_a_strided_tensors_own_order(accumulate, source_dim):
    places = torch.tensor([[-60, 59], [7, -18]])
    f = lambda x, source: x.clone().permute(2, 0, 1).put_(places, source, accumulate)
    source = randn(4) if source_dim is None else randn(2, 4)
    assert_matches_stock(itself, f, (0, source_dim), randn(2, 3, 4, 5), source)


def test_put_at_a_shared_place_out_of_range_writes_nothing():
    x = torch.zeros(2, 3, 4)
    with pytest.raises(IndexError, match="put_: index"):
        torch.vmap(lambda x: x.t().put_(torch.tensor([0, 12]), torch.ones(2)))(x)
    assert not x.any()
