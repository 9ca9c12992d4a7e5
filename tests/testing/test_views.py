import itertools

import pytest
import torch

from batchrules.testing._views import merges, parted_by_batch

X = torch.zeros(2, 3, 4)


@pytest.mark.parametrize(
    "x", [X, X.permute(2, 0, 1), X[:, :, :2], X[:, :, ::2], X[:, :2], X[:1].expand(2, 3, 4)]
)
def test_the_merges_are_those_that_view_allows(x):
    allowed = set()
    for outer, inner, other in itertools.permutations(range(3)):
        moved = x.permute(outer, inner, other)
        if moved.flatten(0, 1).data_ptr() == x.data_ptr():
            allowed.add((0, outer, inner))
    assert merges([x]) == allowed == merges([x[None]], batch_dims=1)


def test_only_a_pair_with_the_batch_between_its_dims_is_parted_by_it():
    among_channels = torch.zeros(2, 5, 3, 4).movedim(1, 0)
    transposed = torch.zeros(5, 2, 4, 3).mT
    lost = {(0, 0, 1), (1, 0, 1), (1, 1, 2)}
    assert parted_by_batch(lost, [among_channels, transposed], 1) == {(0, 0, 1)}
