import itertools

import pytest
import torch
import torch.nn.functional as F

from batchrules.testing._example import Example


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([0.5, 2.0]),
        torch.zeros(2),
        torch.tensor([1.0, -1.0, -1.0]),
        torch.tensor(1 + 2j),
        torch.tensor([4, 0, 2]),
        torch.tensor(5),
        torch.tensor([True, False, False]),
    ],
    ids=str,
)
def test_rows_differ_and_the_first_is_the_example(tensor):
    (rows,) = Example(torch.clone, (tensor,)).rows
    assert rows[0].equal(tensor)
    assert not any(a.equal(b) for a, b in itertools.combinations(rows, 2))


def test_offsets_stay_sorted_and_keep_their_ends():
    args = torch.arange(9), torch.randn(9, 2), torch.tensor([0, 3, 6, 9])
    *_, offsets = Example(lambda *xs: F.embedding_bag(*xs, include_last_offset=True), args).rows
    assert [row.tolist() for row in offsets] == [[0, 3, 6, 9], [0, 2, 4, 9], [0, 1, 2, 9]]


def test_padding_stays_out_of_reach():
    targets, lengths = torch.tensor([[1, 2, 3], [4, -100, -100]]), torch.tensor([3, 1])
    for row, row_lengths in zip(*Example(lambda *xs: xs, (targets, lengths)).rows, strict=True):
        assert (row >= 0).sum(1).equal(row_lengths)


def test_a_tensor_that_cannot_vary_does_not_hold_the_others_back():
    def fn(fixed, x):
        assert fixed.equal(torch.tensor([1, 2]))
        return x

    fixed, free = Example(fn, (torch.tensor([1, 2]), torch.randn(2))).rows
    assert fixed[1].equal(fixed[0]) and not free[1].equal(free[0])
